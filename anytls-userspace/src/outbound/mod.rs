//! Takes a flow to the node that a rule has named.

mod built_in;
mod dialers;
mod resolver;

use std::net::SocketAddr;
use std::sync::Arc;

use built_in::BuiltIn;
use dialers::Dialers;
use resolver::NodeAddresses;
pub use resolver::SystemResolver;

use crate::anytls::{Dialer, Error, Failure, Flow, Patience, Resolver, TlsConnector};
use crate::config::{Config, Target};
use crate::stats::Counters;

pub struct Outbounds {
    built_in: BuiltIn,
    dialers: Dialers,
    addresses: Arc<NodeAddresses>,
}

impl Outbounds {
    pub fn new(counters: Arc<Counters>, resolver: Arc<dyn Resolver>) -> Self {
        let addresses = Arc::new(NodeAddresses::new(resolver));
        let (resolver, budget) = (addresses.clone(), counters.buffered_bytes.clone());
        let connect =
            move |node| Arc::new(TlsConnector::new(node, resolver.clone(), budget.clone())) as _;
        Self {
            built_in: BuiltIn::new(counters.clone()),
            dialers: Dialers::new(Box::new(connect), counters),
            addresses,
        }
    }

    pub fn apply(&self, config: &Config) {
        self.built_in.apply(&config.defaults.socket);
        self.dialers.replace(&config.nodes);
    }

    /// Carries a flow through the exit called `name`, until it ends.
    pub async fn relay(&self, name: &str, mut flow: Flow) -> Result<(), Failure> {
        if let Some(target) = Target::built_in(name) {
            return self.built_in.relay(&target, flow).await;
        }
        while let Some(dialer) = self.dialers.get(name) {
            match dialer.relay(flow, Patience::Full).await {
                // A reload has replaced the node while the flow was waiting.
                Err(Failure {
                    error: Error::Retired,
                    undelivered: Some(back),
                }) => flow = back,
                outcome => return outcome,
            }
        }
        Err(Failure {
            error: Error::Retired,
            undelivered: Some(flow),
        })
    }

    pub fn dialers(&self) -> Vec<Arc<Dialer>> {
        self.dialers.all()
    }

    /// The nodes' own addresses, as far as they are known.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        let nodes: Vec<_> = self
            .dialers()
            .iter()
            .map(|dialer| dialer.node().clone())
            .collect();
        self.addresses.endpoints(&nodes)
    }

    pub fn network_changed(&self) {
        for dialer in self.dialers() {
            dialer.network_changed();
        }
    }

    pub async fn close(&self) {
        self.dialers.close().await;
    }
}
