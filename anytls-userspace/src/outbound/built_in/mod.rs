//! The exits that need no node, for flows that the kernel has left to the daemon.

mod splice;
mod tcp;
mod udp;

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{copy, sink};
use tokio::time::timeout;

use crate::config::Target;
use crate::flow::{Destination, Error, Failure, Flow};
use crate::net::BoxFuture;
use crate::net::socket::SocketOptions;
use crate::stats::Counters;

/// How long `REJECT-DROP` keeps a client waiting, unless it gives up first.
const DROP_LIMIT: Duration = Duration::from_mins(1);

/// Finds the addresses of a name that is reached without a proxy.
pub trait DirectResolver: Send + Sync {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>>;
}

pub struct BuiltIn {
    counters: Arc<Counters>,
    options: Mutex<Arc<SocketOptions>>,
    /// Weak, because the resolver's own queries leave through the exits.
    resolver: OnceLock<Weak<dyn DirectResolver>>,
}

impl BuiltIn {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self {
            counters,
            options: Mutex::default(),
            resolver: OnceLock::new(),
        }
    }

    pub fn apply(&self, options: &SocketOptions) {
        *self.options.lock() = Arc::new(options.clone());
    }

    pub fn options(&self) -> Arc<SocketOptions> {
        self.options.lock().clone()
    }

    pub fn resolve_with(&self, resolver: Weak<dyn DirectResolver>) {
        self.resolver.get_or_init(|| resolver);
    }

    /// Carries or refuses a flow. Boxed, so that proxied flows do not hold room for it.
    pub fn relay(
        &self,
        target: &Target,
        mut flow: Flow,
        client: Option<IpAddr>,
    ) -> BoxFuture<'_, Result<(), Failure>> {
        let options = self.options.lock().clone();
        match (target, flow.destination.clone()) {
            (Target::Direct, Destination::Tcp(to)) => {
                Box::pin(async move { tcp::relay(self, &options, &to, flow, client).await })
            }
            (Target::Direct, Destination::Udp(first)) => {
                Box::pin(async move { udp::relay(&self.counters, &options, first, flow).await })
            }
            (Target::RejectDrop, _) => Box::pin(async move {
                let _ = timeout(DROP_LIMIT, copy(&mut flow.endpoint, &mut sink())).await;
                Err(failed(Error::Rejected))
            }),
            // Dropping the endpoint resets it.
            _ => Box::pin(async { Err(failed(Error::Rejected)) }),
        }
    }

    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let resolver = self.resolver.get().and_then(Weak::upgrade);
        resolver
            .ok_or(io::ErrorKind::NotConnected)?
            .resolve(name)
            .await
    }
}

fn failed(error: Error) -> Failure {
    Failure {
        error,
        undelivered: None,
    }
}

fn unreachable(error: &io::Error, flow: Flow) -> Failure {
    Failure {
        error: Error::Direct(error.to_string()),
        undelivered: Some(flow),
    }
}
