//! Tries a node one step at a time, on a connection of its own that no pool sees.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::remembered::Remembered;
use super::server_info::ServerInfo;
use super::session::{Event, Handle, Owner, Session, SessionState};
use super::transport::{TlsConnector, Transport};
use crate::config::Node;
use crate::flow::Error;
use crate::net::Resolver;
use crate::stats::Counters;

/// How long a server that has accepted the authentication without a word gets to hang up.
const SILENCE: Duration = Duration::from_secs(2);

/// A step that has succeeded. They come in this order, and the last is `Heartbeat` or `Silence`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Resolved(Vec<SocketAddr>),
    Connected(SocketAddr),
    /// With what the hello had to give up, if anything.
    Secured(Option<&'static str>),
    Authenticated,
    /// With its round trip.
    Heartbeat(Duration),
    /// The server neither answered nor hung up, which is how version 1 behaves.
    Silence,
}

/// Calls `passed` for each step until one fails. Returns the node's round trip.
pub async fn examine(
    node: Arc<Node>,
    resolver: Arc<dyn Resolver>,
    remembered: Arc<Remembered>,
    mut passed: impl FnMut(Step) + Send,
) -> Result<Duration, Error> {
    // The daemon's own counters describe its pools, which this is no part of.
    let counters = Arc::new(Counters::default());
    let budget = counters.buffered_bytes.clone();
    let connector = TlsConnector::new(node.clone(), resolver, budget, remembered.clone());
    let addresses = connector.resolve().await?;
    passed(Step::Resolved(addresses.clone()));
    let began = Instant::now();
    let stream = connector.race(&addresses).await?;
    let connect_time = began.elapsed();
    passed(Step::Connected(stream.peer_addr()?));
    let transport = connector.handshake(stream).await?;
    passed(Step::Secured(remembered.concessions().describe()));
    let server = ServerInfo::new(node, counters, remembered);
    let round_trip = converse(&server, transport, passed).await?;
    Ok(round_trip.unwrap_or(connect_time))
}

async fn converse(
    server: &ServerInfo,
    transport: Box<dyn Transport>,
    mut passed: impl FnMut(Step),
) -> Result<Option<Duration>, Error> {
    let handle = Handle::new(0, transport.socket());
    let (answers, mut answered) = mpsc::channel(1);
    let listener = Listener(answers);
    let mut session = Session::new(server, &handle, &listener, transport, SILENCE / 2);
    let script = async {
        answered.recv().await;
        passed(Step::Authenticated);
        let asked = Instant::now();
        handle.order(|orders| orders.verify = true);
        answered.recv().await;
        asked.elapsed()
    };
    let round_trip = tokio::select! {
        round_trip = script => Some(round_trip),
        ended = session.run() => ended.map(|()| None)?,
    };
    passed(round_trip.map_or(Step::Silence, Step::Heartbeat));
    if round_trip.is_some() {
        handle.order(|orders| orders.retire = true);
        session.run().await?;
    }
    Ok(round_trip)
}

struct Listener(mpsc::Sender<()>);

impl Owner for Listener {
    fn report(&self, event: Event) {
        if event == Event::Entered(SessionState::Ready) {
            // The channel has room: `examine` takes each answer before it sends the next heartbeat.
            let _ = self.0.try_send(());
        }
    }
}
