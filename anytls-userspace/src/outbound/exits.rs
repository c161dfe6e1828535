//! The exits in force. A change is prepared aside, and then takes effect in one step.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::context::Context;
use super::group::Exit;
use super::health::Health;
use super::node::{Condition, NodeExit};
use super::pools::Pools;
use super::provider::Provider;
use super::providers::Providers;
use super::refusal::{Refusal, missing};
use super::resolver::NodeAddresses;
use super::table::{ExitTable, Sources};
use crate::anytls::{NodeReport, Pool, TlsConnector};
use crate::config::{Config, Strategy, Target, Warnings, quote};
use crate::flow::Error;
use crate::net::Resolver;
use crate::route::Shortcuts;
use crate::stats::Counters;

pub struct Exits {
    table: Mutex<Arc<ExitTable>>,
    shortcuts: Mutex<Arc<Shortcuts>>,
    pub(super) context: Context,
    pub(super) pools: Pools,
    pub(super) addresses: Arc<NodeAddresses>,
    endpoints_changed: Arc<Notify>,
    ipv6_lost: Notify,
}

/// A change that is ready for [`Exits::commit`]. Dropping it leaves all as it was.
pub struct NextExits {
    table: Arc<ExitTable>,
    /// A group, and the member that is chosen for it.
    selection: Option<(String, Option<String>)>,
    pub shortcuts: Arc<Shortcuts>,
}

impl Exits {
    /// Starts with none. The groups' selections come from `state_file`, and are saved there.
    pub fn new(counters: Arc<Counters>, resolver: Arc<dyn Resolver>, state_file: PathBuf) -> Self {
        let endpoints_changed = Arc::<Notify>::default();
        let addresses = Arc::new(NodeAddresses::new(resolver, endpoints_changed.clone()));
        let (resolver, budget) = (addresses.clone(), counters.buffered_bytes.clone());
        let connect = move |node, remembered| {
            let (resolver, budget) = (resolver.clone(), budget.clone());
            Arc::new(TlsConnector::new(node, resolver, budget, remembered)) as _
        };
        let context = Context::default();
        context.selections.restore(state_file);
        Self {
            table: Mutex::default(),
            shortcuts: Mutex::default(),
            context,
            pools: Pools::new(Box::new(connect), counters, endpoints_changed.clone()),
            addresses,
            endpoints_changed,
            ipv6_lost: Notify::new(),
        }
    }

    /// The exits of a new config. Nodes that have not changed keep their pools. It blocks.
    pub fn prepare(&self, config: &Config, providers: Providers) -> NextExits {
        let old = self.table();
        let providers =
            providers
                .0
                .into_iter()
                .map(|provider| match old.provider(&provider.config.name) {
                    Some((before, _)) => provider.succeed(before),
                    None => provider,
                });
        let sources = Sources::new(config, providers.collect());
        self.next(ExitTable::build(&sources, &old).into(), None)
    }

    /// The same config, with the lists that the providers have now. It blocks.
    pub fn prepare_update(&self) -> NextExits {
        let old = self.table();
        self.next(ExitTable::build(&old.sources, &old).into(), None)
    }

    /// Chooses a group's member for new flows. `None` withdraws the choice.
    pub fn prepare_selection(
        &self,
        group: &str,
        member: Option<&str>,
    ) -> Result<NextExits, Refusal> {
        let table = self.table();
        let groups = table.groups.iter().map(|group| &*group.config.name);
        let found = table
            .group(group)
            .ok_or_else(|| Refusal::Unknown(missing("no group is named", group, groups)))?;
        if let Some(member) = member {
            if matches!(found.config.strategy, Strategy::LoadBalance(_)) {
                return Err(Refusal::Invalid(format!(
                    "{} balances its load, so there is nothing to select",
                    quote(group)
                )));
            }
            if found.position(member).is_none() {
                let complaint = format!("{} has no member named", quote(group));
                return Err(Refusal::Invalid(missing(
                    &complaint,
                    member,
                    found.members.iter().map(Exit::name),
                )));
            }
        }
        Ok(self.next(table.clone(), Some((group.into(), member.map(Into::into)))))
    }

    fn next(
        &self,
        table: Arc<ExitTable>,
        selection: Option<(String, Option<String>)>,
    ) -> NextExits {
        let shortcuts = table.shortcuts(|group| match &selection {
            Some((chosen_in, member)) if chosen_in == group => member.clone(),
            _ => self.context.selections.get(group),
        });
        NextExits {
            table,
            selection,
            shortcuts: shortcuts.into(),
        }
    }

    /// Open flows go on. The pools of nodes that are gone take no new ones.
    pub fn commit(&self, next: NextExits) {
        if let Some((group, member)) = &next.selection {
            self.context.selections.set(group, member.as_deref());
            self.context.changed();
        }
        *self.shortcuts.lock() = next.shortcuts;
        let new = next.table;
        let old = std::mem::replace(&mut *self.table.lock(), new.clone());
        // So that `status` lists the nodes that the user has written down, used or not.
        for node in &new.own_nodes {
            node.open(&self.pools);
        }
        for node in old.nodes().filter(|node| !new.holds(node)) {
            node.retire(&self.pools);
        }
        let nodes: Vec<_> = new.nodes().map(|node| node.node.clone()).collect();
        self.addresses.keep_only(&nodes);
        self.context.wake_checks.notify_one();
        self.endpoints_changed.notify_one();
    }

    /// It blocks.
    pub fn save_selections(&self) -> Result<(), Refusal> {
        self.context.selections.save().map_err(|error| {
            Refusal::Failed(format!(
                "the selection holds until a restart, since it cannot be saved: {error}"
            ))
        })
    }

    pub(super) fn table(&self) -> Arc<ExitTable> {
        self.table.lock().clone()
    }

    pub(super) fn get(&self, name: &str) -> Option<Exit> {
        self.table.lock().get(name)
    }

    /// The built-in target that a group's selections lead to, if they do.
    pub(super) fn shortcut(&self, group: &str) -> Option<Target> {
        self.shortcuts.lock().get(group).cloned()
    }

    /// About groups that do not lead where the file meant them to.
    pub fn warnings(&self) -> Warnings {
        self.table().warnings()
    }

    pub fn providers(&self) -> Vec<Arc<Provider>> {
        self.table().sources.providers.clone()
    }

    pub fn provider(&self, name: &str) -> Result<(Arc<Provider>, Vec<Arc<NodeExit>>), Refusal> {
        let table = self.table();
        let names = table.providers.iter().map(|(it, _)| &*it.config.name);
        let unknown = || Refusal::Unknown(missing("no provider is named", name, names));
        table.provider(name).cloned().ok_or_else(unknown)
    }

    /// The pools of the current nodes, as far as they have one, then those that still drain.
    pub fn pools(&self) -> Vec<Arc<Pool>> {
        let table = self.table();
        let current = table.nodes().filter_map(|node| node.pool());
        current.chain(self.pools.draining()).collect()
    }

    /// A report on each of [`Self::pools`], and how its node is doing.
    pub fn reports(&self) -> Vec<(NodeReport, Condition)> {
        let table = self.table();
        let current = table.nodes().filter_map(|node| {
            let report = node.pool()?.report();
            let condition = Condition::new(&node.health.lock(), Some(&report));
            Some((report, condition))
        });
        let draining = self.pools.draining().into_iter().map(|pool| {
            let report = pool.report();
            let condition = Condition::new(&Health::default(), Some(&report));
            (report, condition)
        });
        current.chain(draining).collect()
    }

    /// The addresses of the nodes that have a pool, as far as they are known.
    pub fn endpoints(&self) -> Vec<SocketAddr> {
        let nodes: Vec<_> = self.pools().iter().map(|it| it.node().clone()).collect();
        self.addresses.endpoints(&nodes)
    }

    /// Completes when [`Self::endpoints`] may have changed. It serves one listener.
    pub async fn endpoints_changed(&self) {
        self.endpoints_changed.notified().await;
    }

    /// Takes the end of a TCP flow through a node.
    pub(super) fn note_dial(&self, node: &NodeExit, to_ipv6: bool, error: Option<&Error>) {
        if node.ipv6.lock().note(to_ipv6, error) {
            let name = quote(&node.node.name);
            warn!("node {name} has no IPv6: it is given names, or clients are made to use IPv4");
            self.ipv6_lost.notify_one();
        }
    }

    pub fn nodes_without_ipv6(&self) -> Vec<Arc<str>> {
        let table = self.table();
        let found = table.nodes().filter(|it| it.ipv6.lock().is_missing());
        found.map(|it| it.node.name.clone()).collect()
    }

    /// Those nodes, and the groups that lead to one of them right now.
    pub fn without_ipv6(&self) -> BTreeSet<Arc<str>> {
        let mut names = BTreeSet::from_iter(self.nodes_without_ipv6());
        if !names.is_empty() {
            for group in &self.table().groups {
                let end = Exit::Group(group.clone()).end(&self.context);
                if matches!(end, Some(Exit::Node(node)) if node.ipv6.lock().is_missing()) {
                    names.insert(group.config.name.clone());
                }
            }
        }
        names
    }

    /// Completes when a node has been found to have no IPv6. It serves one listener.
    pub async fn ipv6_lost(&self) {
        self.ipv6_lost.notified().await;
    }

    pub fn network_changed(&self) {
        for pool in self.pools() {
            pool.network_changed();
        }
        for node in self.table().nodes() {
            let mut health = node.health.lock();
            if health.is_alive() == Some(false) {
                health.doubt();
                self.context.wake_checks.notify_one();
            }
        }
    }

    /// Cuts every flow.
    pub async fn close(&self) {
        let table = std::mem::take(&mut *self.table.lock());
        table.nodes().for_each(|node| node.retire(&self.pools));
        self.pools.close().await;
    }
}
