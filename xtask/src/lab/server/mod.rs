//! The lab's own AnyTLS server, which records what it sees and misbehaves on request.
//!
//! It shares no code with the gateway's client. Like the public servers, it has one reader a
//! session and next to no buffering, so a stream that takes no data stalls its whole session.

mod behaviour;
mod reality;
mod session;
mod stream;
mod tap;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

pub use self::behaviour::{Behaviour, DEFAULT_PADDING, Greeting, Refusal};
pub use self::reality::Reality;
use super::{Dual, Host, Identity, Lab, NODE_NAME, NODE_PORT, Node};

/// Listens on both families. Origins see its flows come from [`Self::address`].
pub struct Server {
    shared: Arc<Shared>,
    listeners: Mutex<JoinSet<io::Result<()>>>,
    host: Host,
    runtime: Handle,
    ca_file: PathBuf,
}

/// What the server saw of one TCP connection.
#[derive(Clone, Debug, Default)]
pub struct SessionRecord {
    pub peer: Option<SocketAddr>,
    pub open: bool,
    pub sni: Option<String>,
    /// The protocols that the client offered.
    pub alpn: Vec<String>,
    pub resumed: bool,
    pub authenticated: bool,
    pub settings: BTreeMap<String, String>,
    /// The plaintext sizes of the client's first TLS 1.3 records, authentication first.
    pub record_sizes: Vec<usize>,
    pub heartbeats: usize,
    pub streams: usize,
    /// `host:port` of the first 256 streams.
    pub targets: Vec<String>,
    /// Breaches of the protocol by the client.
    pub violations: Vec<String>,
}

struct Shared {
    address: Dual,
    state: Mutex<State>,
    tasks: Mutex<JoinSet<io::Result<()>>>,
}

struct State {
    behaviour: Arc<Behaviour>,
    tls: Arc<ServerConfig>,
    sessions: Vec<SessionRecord>,
    /// Sessions with a lower index neither read nor write.
    frozen_below: usize,
}

impl Lab {
    /// Starts a well-behaved version 2 server, on addresses of its own.
    pub fn server(&self) -> Server {
        let address = self.next_server_address();
        let (v4, v6) = (address.v4.to_string(), address.v6.to_string());
        let state = State {
            behaviour: Arc::default(),
            tls: Arc::new(self.ca.issue(&[NODE_NAME, &v4, &v6]).server_config()),
            sessions: Vec::new(),
            frozen_below: 0,
        };
        let server = Server {
            shared: Arc::new(Shared {
                address,
                state: Mutex::new(state),
                tasks: Mutex::default(),
            }),
            listeners: Mutex::default(),
            host: self.internet.clone(),
            runtime: self.runtime.handle().clone(),
            ca_file: self.ca.path().to_owned(),
        };
        server.start();
        server
    }
}

impl Server {
    /// The config entry that reaches it.
    pub fn node(&self) -> Node {
        Node::new(self.address(), &self.ca_file)
    }

    pub fn address(&self) -> Dual {
        self.shared.address
    }

    /// Where it listens on IPv4.
    pub fn endpoint(&self) -> SocketAddr {
        SocketAddr::new(self.address().v4, NODE_PORT)
    }

    /// Changes how it behaves from now on.
    pub fn set(&self, change: impl FnOnce(&mut Behaviour)) {
        change(Arc::make_mut(&mut self.shared.state().behaviour));
    }

    /// Presents another certificate from now on.
    pub fn set_identity(&self, identity: &Identity) {
        self.shared.state().tls = Arc::new(identity.server_config());
    }

    /// Every connection so far, oldest first.
    pub fn sessions(&self) -> Vec<SessionRecord> {
        self.shared.state().sessions.clone()
    }

    /// How many authenticated sessions are open.
    pub fn open_sessions(&self) -> usize {
        let state = self.shared.state();
        let sessions = state.sessions.iter();
        sessions.filter(|it| it.open && it.authenticated).count()
    }

    /// `host:port` of the streams so far. UDP streams show as `sp.v2.udp-over-tcp.arpa:0`.
    pub fn targets(&self) -> Vec<String> {
        let sessions = self.sessions().into_iter();
        sessions.flat_map(|session| session.targets).collect()
    }

    /// Keeps connections open, new ones too, but stops reading and writing.
    pub fn freeze(&self) {
        self.shared.state().frozen_below = usize::MAX;
    }

    /// Serves new connections again. The frozen ones stay frozen.
    pub fn thaw(&self) {
        let mut state = self.shared.state();
        state.frozen_below = state.sessions.len();
    }

    /// Closes every connection at once, with no word on any stream.
    pub fn cut_sessions(&self) {
        let mut tasks = std::mem::take(&mut *lock(&self.shared.tasks));
        self.runtime.block_on(tasks.shutdown());
    }

    /// Ends like a killed process: connections close, and new ones are refused.
    pub fn stop(&self) {
        let mut listeners = std::mem::take(&mut *lock(&self.listeners));
        self.runtime.block_on(listeners.shutdown());
        self.cut_sessions();
    }

    /// Listens again after [`Self::stop`].
    pub fn start(&self) {
        for address in self.address() {
            // A child that is between fork and exec may still hold the last listener.
            let listener = super::wait_for("a free port", || {
                let on = SocketAddr::new(address, NODE_PORT);
                self.host.try_listen(on).ok()
            });
            let accepting = accept(listener, Arc::clone(&self.shared));
            lock(&self.listeners).spawn_on(accepting, &self.runtime);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        lock(&self.listeners).abort_all();
        lock(&self.shared.tasks).abort_all();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

/// One connection's access to the server.
#[derive(Clone)]
struct Context {
    shared: Arc<Shared>,
    index: usize,
}

impl Context {
    fn behaviour(&self) -> Arc<Behaviour> {
        Arc::clone(&self.shared.state().behaviour)
    }

    fn record(&self, note: impl FnOnce(&mut SessionRecord)) {
        note(&mut self.shared.state().sessions[self.index]);
    }

    fn is_frozen(&self) -> bool {
        self.index < self.shared.state().frozen_below
    }
}

async fn accept(listener: std::net::TcpListener, shared: Arc<Shared>) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (socket, peer) = listener.accept().await?;
        let mut state = shared.state();
        let limit = state.behaviour.max_sessions;
        if state.sessions.len() >= limit
            && state.sessions.iter().filter(|it| it.open).count() >= limit
        {
            continue;
        }
        let context = Context {
            shared: Arc::clone(&shared),
            index: state.sessions.len(),
        };
        state.sessions.push(SessionRecord {
            peer: Some(peer),
            open: true,
            ..SessionRecord::default()
        });
        drop(state);
        let session = session::serve(tap::Tap::new(socket, context.clone()), context);
        let mut tasks = lock(&shared.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(session);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
