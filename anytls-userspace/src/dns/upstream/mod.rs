//! Asks lists of servers, directly or through an exit, and remembers how each has been doing.

mod datagram;
mod server;
mod stream;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use domain::base::iana::Rcode;
use parking_lot::Mutex;
use tracing::warn;

use self::server::Server;
pub use self::stream::{framed, read_framed};
use super::host::{HostView, HostWatcher};
use super::loops::LoopChecks;
use super::message::{Answer, BadAnswer, Question};
use crate::config::{NameServer, Remote, Target};
use crate::net::socket::SocketOptions;
use crate::net::{DirectResolver, http, race};
use crate::outbound::Outbounds;

/// What each server of a list has on the next.
const HEAD_START: Duration = Duration::from_millis(500);
/// For servers that are not on the WAN, whichever WAN is configured.
const UNBOUND: SocketOptions = SocketOptions {
    routing_mark: None,
    interface: None,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Answer(#[from] BadAnswer),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Http(#[from] http::Error),
    #[error("it forwards our queries back to us")]
    Loop,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// A server works, and has no answer for this name.
    #[error("the DNS server answered {0}")]
    Declined(Rcode),
    #[error("{0}")]
    Broken(Arc<str>),
}

/// The means of reaching servers.
#[derive(Clone, Copy)]
pub struct AskOptions<'a> {
    pub socket: &'a SocketOptions,
    /// For servers that are given by name.
    pub hosts: &'a dyn DirectResolver,
    /// Without them, every server is asked directly.
    pub outbounds: Option<&'a Arc<Outbounds>>,
}

#[derive(Clone, Copy)]
enum Path<'a> {
    Direct(&'a SocketOptions, &'a dyn DirectResolver),
    Through(&'a Arc<Outbounds>, &'a Target),
}

/// A server, and the exit through which it is seen.
type Seen = (Arc<Remote>, Target);

#[derive(Default)]
pub struct Upstreams {
    pub host: HostWatcher,
    pub probes: LoopChecks,
    servers: Mutex<HashMap<Seen, Arc<Server>>>,
}

impl Upstreams {
    /// Tries `list` in order, but for those that have lately been slow. `exit` is the name's.
    pub async fn ask(
        &self,
        question: &Question,
        list: &[NameServer],
        exit: &Target,
        means: AskOptions<'_>,
    ) -> Result<Answer, Failure> {
        let view = self.host.view();
        let mut remotes = Vec::new();
        for entry in list {
            match entry {
                NameServer::Remote(remote) => remotes.push(remote),
                NameServer::System => remotes.extend(&view.system_servers),
                NameServer::Fixed(code) => {
                    return Ok(Answer::empty(question, Rcode::masked_from_int(*code)));
                }
            }
        }
        if *exit != Target::Direct {
            match remotes.first() {
                Some(first) if remotes.iter().all(|it| would_leak(it, &view)) => warn!(
                    "proxied names go in the clear to {first}, which no node can reach: \
                     list a public DNS server too, or put #DIRECT after this one"
                ),
                _ => remotes.retain(|it| !would_leak(it, &view)),
            }
        }
        let exit_for = |remote: &Remote| match &remote.via {
            _ if means.outbounds.is_none() => Target::Direct,
            Some(via) => via.clone(),
            None if needs_direct(remote, &view) => Target::Direct,
            None => exit.clone(),
        };
        let servers = remotes.into_iter().map(|it| self.server(it, exit_for(it)));
        let mut servers: Vec<_> = servers.collect();
        servers.sort_by_cached_key(|server| server.is_slow());

        let asked = race(servers.len(), HEAD_START, |index| {
            Box::pin(self.ask_one(&servers[index], question, means, &view))
        });
        let no_server = || Failure::Broken("the system names no DNS server".into());
        let (winner, answer) = asked.await.ok_or_else(no_server)??;
        servers[..winner].iter().for_each(|loser| loser.was_slow());
        Ok(answer)
    }

    async fn ask_one(
        &self,
        server: &Server,
        question: &Question,
        means: AskOptions<'_>,
        view: &HostView,
    ) -> Result<Answer, Failure> {
        let (remote, exit) = (&server.remote, &server.exit);
        let way = match means.outbounds {
            Some(outbounds) if *exit != Target::Direct => Path::Through(outbounds, exit),
            _ if is_inside(remote, view) => Path::Direct(&UNBOUND, means.hosts),
            _ => Path::Direct(means.socket, means.hosts),
        };
        let outcome = tokio::select! {
            biased;
            outcome = server.ask(question, way) => outcome,
            () = server.is_loop(question, way, &self.probes), if needs_direct(remote, view) => {
                Err(Error::Loop)
            }
        };
        outcome.map_err(|error| match error {
            Error::Answer(BadAnswer::Failure(code)) => Failure::Declined(code),
            Error::Loop => Failure::Broken(format!("forwarding loop: {remote}: {error}").into()),
            _ => Failure::Broken(format!("{remote} via {}: {error}", exit.name()).into()),
        })
    }

    fn server(&self, remote: &Arc<Remote>, exit: Target) -> Arc<Server> {
        let mut servers = self.servers.lock();
        let entry = servers.entry((remote.clone(), exit.clone()));
        let new = || Server::new(remote.clone(), exit).into();
        entry.or_insert_with(new).clone()
    }

    /// Closes idle connections, and forgets the servers that are no longer asked.
    pub fn sweep(&self) {
        self.host.refresh();
        self.servers.lock().retain(|_, server| server.sweep());
    }
}

fn needs_direct(remote: &Remote, view: &HostView) -> bool {
    &*remote.host == "localhost" || remote.ip().is_some_and(|ip| view.needs_direct(ip))
}

pub fn is_inside(remote: &Remote, view: &HostView) -> bool {
    &*remote.host == "localhost" || remote.ip().is_some_and(|ip| view.is_inside(ip))
}

/// Whether it is beyond the WAN and yet out of any proxy's reach, as a modem is.
fn would_leak(remote: &Remote, view: &HostView) -> bool {
    remote.via.is_none() && needs_direct(remote, view) && !is_inside(remote, view)
}

/// An id that no one else can predict.
fn new_id() -> io::Result<u16> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.map_err(|_| io::Error::other("the system has no randomness"))?;
    Ok(u16::from_be_bytes(random.expose()))
}
