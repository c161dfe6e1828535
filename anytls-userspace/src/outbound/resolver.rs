//! The addresses of nodes that are given by name.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::config::Node;
use crate::net::socket::SocketOptions;
use crate::net::{BoxFuture, Resolver};

/// Long enough for a burst of dials to share one lookup, short enough to follow a move.
const FRESH_FOR: Duration = Duration::from_secs(10);
/// How long a lookup may take when its previous answer could serve instead.
const REFRESH_LIMIT: Duration = Duration::from_secs(1);

/// Remembers each name's last answer, which serves on when DNS is down.
pub struct NodeAddresses {
    resolver: Arc<dyn Resolver>,
    names: Mutex<HashMap<String, Arc<Name>>>,
    /// Told when a name has new addresses.
    changed: Arc<Notify>,
}

#[derive(Default)]
struct Name {
    /// Held during a lookup. Has the time of the last one, if there is an answer to serve.
    lookup: tokio::sync::Mutex<Option<Instant>>,
    addresses: Mutex<Vec<IpAddr>>,
}

impl NodeAddresses {
    pub fn new(resolver: Arc<dyn Resolver>, changed: Arc<Notify>) -> Self {
        Self {
            resolver,
            names: Mutex::default(),
            changed,
        }
    }

    /// Forgets the names that none of `nodes` has.
    pub fn keep_only(&self, nodes: &[Arc<Node>]) {
        let servers: HashSet<_> = nodes.iter().map(|node| &node.server).collect();
        self.names.lock().retain(|name, _| servers.contains(name));
    }

    /// Where `nodes` are known to listen.
    pub fn endpoints(&self, nodes: &[Arc<Node>]) -> Vec<SocketAddr> {
        let names = self.names.lock();
        let mut endpoints = Vec::new();
        for node in nodes {
            let resolved = names
                .get(&node.server)
                .map(|name| name.addresses.lock().clone());
            let addresses = node
                .server
                .parse::<IpAddr>()
                .into_iter()
                .chain(resolved.unwrap_or_default());
            endpoints.extend(addresses.map(|ip| SocketAddr::new(ip, node.port)));
        }
        endpoints.sort_unstable();
        endpoints.dedup();
        endpoints
    }
}

impl Resolver for NodeAddresses {
    fn ech_list<'a>(
        &'a self,
        name: &'a str,
        socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        self.resolver.ech_list(name, socket)
    }

    fn resolve<'a>(
        &'a self,
        host: &'a str,
        socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(async move {
            let name = self
                .names
                .lock()
                .entry(host.to_owned())
                .or_default()
                .clone();
            let mut last_lookup = name.lookup.lock().await;
            let answer = match *last_lookup {
                Some(at) if at.elapsed() < FRESH_FOR => return Ok(name.addresses.lock().clone()),
                Some(_) => timeout(REFRESH_LIMIT, self.resolver.resolve(host, socket))
                    .await
                    .ok()
                    .and_then(Result::ok),
                None => Some(self.resolver.resolve(host, socket).await?),
            };
            let mut addresses = name.addresses.lock();
            if let Some(answer) =
                answer.filter(|answer| !answer.is_empty() && *answer != *addresses)
            {
                *addresses = answer;
                self.changed.notify_one();
            }
            *last_lookup = (!addresses.is_empty()).then(Instant::now);
            Ok(addresses.clone())
        })
    }
}
