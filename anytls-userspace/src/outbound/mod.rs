//! Takes a flow to the node that a rule has named, or that a group chooses.

mod built_in;
mod check;
mod describe;
pub mod download;
mod exit;
mod group;
mod health;
mod overview;
mod pools;
mod provider;
mod refresh;
mod relay;
mod resolver;
mod saved;
mod steer;
mod stream;
mod table;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::sync::watch::{Receiver, Sender};

use built_in::BuiltIn;
use exit::Context;
pub use overview::{
    Check, GroupInfo, GroupKind, NodeInfo, Overview, ProviderInfo, ProviderKind, Quota, Skipped,
};
use pools::Pools;
pub use provider::Lists;
use resolver::NodeAddresses;
pub use steer::{Refusal, TestOptions, TestResult};
pub use stream::{Stream, Tunnel};
use table::{ExitTable, Sources};

use crate::anytls::{Pool, TlsConnector};
use crate::config::{Config, Target};
use crate::net::Resolver;
use crate::stats::{Counters, Gauge};

pub struct Outbounds {
    built_in: BuiltIn,
    pools: Pools,
    addresses: Arc<NodeAddresses>,
    resolver: Arc<dyn Resolver>,
    /// Held while a table is built, which flows therefore never wait for.
    sources: Mutex<Sources>,
    table: Mutex<Arc<ExitTable>>,
    context: Context,
    shortcuts: Sender<HashMap<Arc<str>, Target>>,
    tests: Arc<Semaphore>,
    checks: Gauge,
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
            pools: Pools::new(Box::new(connect), counters),
            addresses,
            resolver,
            sources: Mutex::default(),
            table: Mutex::default(),
            context: Context::default(),
            shortcuts: Sender::default(),
            tests: Arc::new(Semaphore::new(steer::TESTS_AT_ONCE)),
            checks: Gauge::default(),
        }
    }

    /// Takes the groups' selections from this file, and saves them there from now on.
    pub fn restore(&self, state_file: PathBuf) {
        self.context.selections.restore(state_file);
        self.context.changed();
    }

    /// Blocks. Nodes that have not changed keep their pools, and open flows go on in any case.
    pub fn apply(self: &Arc<Self>, config: &Config, lists: Lists) {
        self.built_in.apply(&config.defaults.socket);
        let mut sources = self.sources.lock();
        let mut old = std::mem::take(&mut sources.providers);
        let mut providers = Vec::new();
        for mut provider in lists.0 {
            let before = old
                .iter()
                .position(|it| it.config.name == provider.config.name);
            if let Some(index) = before {
                provider = provider.succeed(&old[index]);
            }
            if let Some(kept) = before.filter(|index| Arc::ptr_eq(&old[*index], &provider)) {
                old.remove(kept);
            } else {
                let work = self.clone().keep_fresh(provider.clone());
                tokio::spawn(provider.retired.clone().run_until_cancelled_owned(work));
            }
            providers.push(provider);
        }
        for provider in old {
            provider.retired.cancel();
        }
        *sources = Sources::new(config, providers);
        self.rebuild(&sources);
    }

    fn rebuild(&self, sources: &Sources) {
        let old = self.table();
        let new = Arc::new(ExitTable::build(sources, &old));
        // So that `status` lists the nodes that the user has written down, used or not.
        for node in &new.own_nodes {
            node.open(&self.pools);
        }
        *self.table.lock() = new.clone();
        for node in old.nodes().filter(|node| !new.holds(node)) {
            node.retire(&self.pools);
        }
        self.publish_shortcuts();
        let nodes: Vec<_> = new.nodes().map(|node| node.node.clone()).collect();
        self.addresses.keep_only(&nodes);
    }

    fn table(&self) -> Arc<ExitTable> {
        self.table.lock().clone()
    }

    fn publish_shortcuts(&self) {
        // Worked out under the channel's lock, so that the latest state is also the last sent.
        self.shortcuts.send_if_modified(|published| {
            let shortcuts = self.table().shortcuts(&self.context);
            std::mem::replace(published, shortcuts) != *published
        });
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
    pub fn shortcuts(&self) -> Receiver<HashMap<Arc<str>, Target>> {
        self.shortcuts.subscribe()
    }

    /// The pools of the current nodes, as far as they have one, then those that still drain.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        let table = self.table();
        let current = table.nodes().filter_map(|node| node.pool());
        current.chain(self.pools.draining()).collect()
    }

    /// How many health checks are under way. Each has a connection that is in no pool.
    pub fn checks_in_flight(&self) -> usize {
        self.checks.get()
    }

    /// The nodes' own addresses, as far as they are known.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        let nodes: Vec<_> = self
            .pools()
            .iter()
            .map(|pool| pool.node().clone())
            .collect();
        self.addresses.endpoints(&nodes)
    }

    pub fn network_changed(&self) {
        for pool in self.pools() {
            pool.network_changed();
        }
        let table = self.table();
        for node in table.nodes() {
            let mut health = node.health.lock();
            if health.is_alive() == Some(false) {
                health.doubt();
            }
        }
        for (provider, _) in &table.providers {
            provider.retry.notify_waiters();
        }
    }

    /// Cuts every flow.
    pub async fn close(&self) {
        {
            let mut sources = self.sources.lock();
            for provider in std::mem::take(&mut *sources).providers {
                provider.retired.cancel();
            }
            let table = std::mem::take(&mut *self.table.lock());
            table.nodes().for_each(|node| node.retire(&self.pools));
        }
        self.pools.close().await;
    }
}
