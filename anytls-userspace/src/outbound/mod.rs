//! Takes a flow to the node that a rule has named.

mod built_in;
mod dialers;
pub mod http;
mod overview;
mod resolver;
mod steer;
mod stream;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};

use tokio::sync::watch;

use built_in::BuiltIn;
pub use built_in::{DirectResolver, race as connect_to_any};
use dialers::Dialers;
pub use overview::{
    Check, GroupInfo, GroupKind, NodeInfo, Overview, ProviderInfo, ProviderKind, Quota, Skipped,
};
use resolver::NodeAddresses;
pub use resolver::SystemResolver;
pub use steer::{Probe, Refusal, TestResult};
pub use stream::Stream;

use crate::anytls::{Dialer, Error, Failure, Flow, Patience, Resolver, TlsConnector};
use crate::config::{Config, Target};
use crate::stats::Counters;

pub struct Outbounds {
    built_in: BuiltIn,
    dialers: Dialers,
    addresses: Arc<NodeAddresses>,
    resolver: Arc<dyn Resolver>,
    shortcuts: watch::Sender<HashMap<Arc<str>, Target>>,
}

/// What keeps related flows on one member of a `load-balance` group, besides their destination.
#[derive(Clone, Copy, Default)]
pub struct Affinity<'a> {
    pub source: Option<IpAddr>,
    /// The destination's name, where the flow itself has only an address.
    pub name: Option<&'a str>,
}

impl Outbounds {
    pub fn new(counters: Arc<Counters>, resolver: Arc<dyn Resolver>) -> Self {
        let addresses = Arc::new(NodeAddresses::new(resolver.clone()));
        let (remembering, budget) = (addresses.clone(), counters.buffered_bytes.clone());
        let connect =
            move |node| Arc::new(TlsConnector::new(node, remembering.clone(), budget.clone())) as _;
        Self {
            built_in: BuiltIn::new(counters.clone()),
            dialers: Dialers::new(Box::new(connect), counters),
            addresses,
            resolver,
            shortcuts: watch::Sender::default(),
        }
    }

    pub fn apply(&self, config: &Config) {
        self.built_in.apply(&config.defaults.socket);
        self.dialers.replace(&config.nodes);
    }

    /// Sets what looks up the names of flows that go direct.
    pub fn resolve_direct_with(&self, resolver: Weak<dyn DirectResolver>) {
        self.built_in.resolve_with(resolver);
    }

    /// The built-in target that a group stands for right now; otherwise `target` itself.
    pub fn resolve(&self, target: Target) -> Target {
        self.shortcuts
            .borrow()
            .get(target.name())
            .cloned()
            .unwrap_or(target)
    }

    /// The groups whose selection leads to a built-in target, so that the kernel can serve them.
    pub fn shortcuts(&self) -> watch::Receiver<HashMap<Arc<str>, Target>> {
        self.shortcuts.subscribe()
    }

    /// Carries a flow through the exit called `name`, until it ends.
    pub async fn relay(&self, name: &str, mut flow: Flow, _: Affinity<'_>) -> Result<(), Failure> {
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
