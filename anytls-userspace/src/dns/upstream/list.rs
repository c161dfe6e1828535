//! Asks lists of servers, directly or through an exit, and remembers how each has been doing.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use domain::base::iana::Rcode;
use parking_lot::Mutex;
use tracing::warn;

use super::error::{Error, Failure};
use super::path::Path;
use super::server::Server;
use crate::config::{NameServer, Remote, Target};
use crate::dns::cache::Source;
use crate::dns::host::{HostView, HostWatcher};
use crate::dns::loops::LoopChecks;
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::net::socket::SocketOptions;
use crate::net::{DirectResolver, race};
use crate::outbound::Outbounds;

/// For a whole lookup. Clients give up after five seconds.
pub const TIME_LIMIT: Duration = Duration::from_secs(4);
/// How long a server is asked alone before the next in its list is asked too.
const HEAD_START: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct AskOptions<'a> {
    pub socket: &'a SocketOptions,
    /// For servers that are given by name.
    pub server_names: &'a dyn DirectResolver,
    /// Without them, every server is asked directly.
    pub outbounds: Option<&'a Arc<Outbounds>>,
    /// The device that wants to know.
    pub device: IpAddr,
}

/// A server, and the exit through which it is asked.
type ServerKey = (Arc<Remote>, Target);

#[derive(Default)]
pub struct Upstreams {
    pub host: HostWatcher,
    pub loop_checks: LoopChecks,
    servers: Mutex<HashMap<ServerKey, Arc<Server>>>,
}

impl Upstreams {
    /// Tries `list` in order, with those that have lately been slow last. `exit` is the name's.
    pub async fn ask(
        &self,
        question: &Question,
        list: &[NameServer],
        exit: &Target,
        options: AskOptions<'_>,
    ) -> Result<(Answer, Option<Arc<Source>>), Failure> {
        let view = self.host.view();
        let mut remotes = Vec::new();
        for entry in list {
            match entry {
                NameServer::Remote(remote) => remotes.push(remote),
                NameServer::System => remotes.extend(&view.system_servers),
                NameServer::Fixed(code) => {
                    return Ok((Answer::empty(question, Rcode::masked_from_int(*code)), None));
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
        let source = |remote: &Remote| {
            let exit = match &remote.via {
                _ if options.outbounds.is_none() => Target::Direct,
                Some(via) => via.clone(),
                None if needs_direct(remote, &view) => Target::Direct,
                None => exit.clone(),
            };
            let node = options.outbounds.filter(|_| exit != Target::Direct);
            let node = node.and_then(|outbounds| outbounds.end_of(&exit));
            Source { exit, node }
        };
        let servers = remotes.into_iter().map(|it| self.server(it, source(it)));
        let mut servers: Vec<_> = servers.collect();
        servers.sort_by_cached_key(|server| server.is_slow());

        let asked = race(servers.len(), HEAD_START, |index| {
            Box::pin(self.ask_one(&servers[index], question, options, &view))
        });
        let no_server = || Failure::Broken("the system names no DNS server".into());
        let (winner, answer) = asked.await.ok_or_else(no_server)??;
        servers[..winner].iter().for_each(|loser| loser.mark_slow());
        let source = &servers[winner].source;
        Ok((
            answer,
            (source.exit != Target::Direct).then(|| source.clone()),
        ))
    }

    async fn ask_one(
        &self,
        server: &Server,
        question: &Question,
        options: AskOptions<'_>,
        view: &HostView,
    ) -> Result<Answer, Failure> {
        let (remote, exit, device) = (&server.remote, &server.source.exit, options.device);
        // A server on the LAN is not behind whichever WAN is configured.
        let mut socket = SocketOptions::default();
        if !is_on_lan(remote, view) {
            socket.clone_from(options.socket);
        }
        if let Some(interface) = &remote.interface {
            socket.interface = Some(interface.to_string());
        }
        let path = match options.outbounds {
            Some(outbounds) if *exit != Target::Direct => Path::Through(outbounds, exit),
            _ => Path::Direct(&socket, options.server_names),
        };
        let may_loop = needs_direct(remote, view);
        let outcome = tokio::select! {
            biased;
            outcome = server.ask(question, device, path) => outcome,
            () = server.is_loop(question, device, path, &self.loop_checks), if may_loop => {
                Err(Error::Loop)
            }
        };
        outcome.map_err(|error| match error {
            Error::Answer(BadAnswer::Failure(code)) => Failure::Declined(code),
            Error::Loop => Failure::Broken(format!("forwarding loop: {remote}: {error}").into()),
            _ => Failure::Broken(format!("{remote} via {}: {error}", exit.name()).into()),
        })
    }

    /// When a group moves to another node, the connections through the old one are left to close.
    fn server(&self, remote: &Arc<Remote>, source: Source) -> Arc<Server> {
        let mut servers = self.servers.lock();
        let key = (remote.clone(), source.exit.clone());
        if let Some(server) = servers.get(&key).filter(|it| *it.source == source) {
            return server.clone();
        }
        let server = Arc::new(Server::new(remote.clone(), source));
        servers.insert(key, server.clone());
        server
    }

    /// Closes idle connections, and forgets the servers that are no longer asked.
    pub fn sweep(&self) {
        self.host.refresh();
        self.servers.lock().retain(|_, server| server.sweep());
    }
}

/// Whether no node could reach it.
pub fn needs_direct(remote: &Remote, view: &HostView) -> bool {
    &*remote.host == "localhost" || remote.ip().is_some_and(|ip| view.needs_direct(ip))
}

pub fn is_on_lan(remote: &Remote, view: &HostView) -> bool {
    &*remote.host == "localhost" || remote.ip().is_some_and(|ip| view.is_on_lan(ip))
}

/// Whether it is beyond the WAN and yet out of any node's reach, as a modem is.
fn would_leak(remote: &Remote, view: &HostView) -> bool {
    remote.via.is_none() && needs_direct(remote, view) && !is_on_lan(remote, view)
}
