//! Loads the eBPF programs and keeps the kernel side in step with the config and the network.
//! See `docs/datapath.md`.

mod attach;
mod block;
mod devices;
mod fake;
mod flows;
mod fragments;
mod interface;
mod local;
mod lock;
mod namespace;
mod netlink;
mod network;
mod nftables;
mod pins;
mod probe;
mod problem;
mod programs;
mod published;
mod readiness;
#[cfg(test)]
pub mod rig;
mod routed;
mod rules;
mod saved;
mod settings;
mod sockets;
mod supervisor;
mod tasks;
mod udp;
mod veth;
mod watchdog;

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use anytls_common::stats::{NodeEntry, SessionEntry, Stats};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::warn;

pub use anytls_common::datapath::Counters;
pub use block::{left_behind, prepare};
pub use devices::{Device, DeviceLink};
pub use fake::FakePrefixes;
pub use interface::Interface;
pub use probe::probe;
pub use problem::Problem;
pub use readiness::readable;
pub use rules::{NamedAddresses, NodeArray, RuleMaps, RuleSwitch};
pub use sockets::Listeners;
pub use supervisor::cleanup;
pub use udp::{Replier, UdpIngress};
pub use watchdog::watchdog;

use self::devices::Devices;
use self::flows::Flows;
use self::local::NodeEndpoints;
use self::lock::KernelLock;
use self::namespace::Namespace;
use self::programs::Object;
use self::published::Published;
use self::sockets::Sockets;
use self::supervisor::Supervisor;
use crate::config::Config;

/// Dropping it without `stop` is a crash to the kernel side, which then follows `on-failure`.
pub struct Datapath {
    supervisor: Arc<Mutex<Supervisor>>,
    node_endpoints: Mutex<NodeEndpoints>,
    published: Mutex<Published>,
    devices: Devices,
    interfaces: watch::Receiver<Vec<Interface>>,
    routed: watch::Receiver<Vec<Interface>>,
    network_changes: watch::Receiver<()>,
    _tasks: JoinSet<()>,
    _lock: KernelLock,
}

impl Datapath {
    /// Loads the programs. They serve no interface until the first [`Self::apply`].
    pub fn load() -> Result<(Self, Listeners, RuleMaps)> {
        Problem::require_privileges()?;
        let lock = KernelLock::take()?;
        let namespace = Namespace::new()?;
        let mut object = Object::load()?;
        object.steer_sockets_of(&namespace)?;
        let sockets = Sockets::open(&namespace, &mut object)?;
        let rule_maps = RuleMaps::new(&mut object)?;
        if let Err(error) = pins::pin(&object) {
            warn!("the maps are not pinned, but bpftool still finds them by name: {error:#}");
        }

        let mut tasks = JoinSet::new();
        if let Some(log) = object.logger() {
            tasks.spawn(tasks::forward_log(log));
        }
        tasks.spawn(fragments::return_held(sockets.held_fragments));
        let node_endpoints = NodeEndpoints::new(&mut object)?;
        let published = Published::new(&mut object)?;
        let devices = Devices::new(&mut object)?;
        let flows = Arc::new(Mutex::new(Flows::new(&mut object)?));

        // Subscribed first, so that no change falls between the first look and the next.
        let events = netlink::Events::subscribe()?;
        let supervisor = Supervisor::new(object, namespace, sockets.alive, flows.clone())?;
        let (interfaces, network_changes) = supervisor.subscribe();
        let routed = supervisor.subscribe_to_routed();
        let supervisor = Arc::new(Mutex::new(supervisor));
        tasks.spawn(tasks::follow_network(events, Arc::clone(&supervisor)));
        tasks.spawn(tasks::expire_flows(flows));

        let datapath = Self {
            supervisor,
            node_endpoints: Mutex::new(node_endpoints),
            published: Mutex::new(published),
            devices,
            interfaces,
            routed,
            network_changes,
            _tasks: tasks,
            _lock: lock,
        };
        Ok((datapath, sockets.listeners, rule_maps))
    }

    /// Switches to a config's settings and, through `switch_rules`, to its rules: to both, or to
    /// neither. It blocks.
    ///
    /// The first call takes over from whatever an earlier run left. The LAN's programs are replaced
    /// last and atomically, so a failure or a kill on the way changes nothing for its traffic.
    pub fn apply(&self, config: &Config, switch_rules: impl FnOnce() -> Result<()>) -> Result<()> {
        self.supervisor.lock().apply(config, switch_rules)
    }

    /// Replaces the set of servers that LAN devices reach directly.
    pub fn set_node_endpoints(&self, endpoints: &[SocketAddr]) -> Result<()> {
        self.node_endpoints.lock().replace(endpoints)
    }

    /// Whether a flow to it is direct without the rules. Only TCP with no name `may_be_node`.
    pub fn is_always_direct(&self, to: SocketAddr, may_be_node: bool) -> bool {
        self.supervisor.lock().local().contains(to.ip())
            || (may_be_node && self.node_endpoints.lock().contains(to))
    }

    /// Fills `anytls_stats` and `anytls_sessions`.
    pub fn publish(&self, stats: &Stats, sessions: &[(u64, SessionEntry)]) -> Result<()> {
        self.published.lock().write(stats, sessions)
    }

    /// What the kernel has in `anytls_stats`, and the keys of `anytls_sessions`.
    pub fn read_back(&self) -> Result<(Stats, HashSet<u64>)> {
        self.published.lock().read_back()
    }

    /// Runs `work` in the private namespace, where the clients' sockets are. It blocks.
    pub fn in_namespace<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.supervisor.lock().namespace.enter(work)
    }

    /// Fills `anytls_nodes`.
    pub fn publish_nodes(&self, nodes: &[NodeEntry]) -> Result<()> {
        self.published.lock().write_nodes(nodes)
    }

    /// The traffic of each LAN address, in their order. It costs three system calls an address.
    pub fn devices(&self) -> Vec<Device> {
        self.devices.all(&self.interfaces())
    }

    /// The sum of `anytls_datapath` over all CPUs.
    pub fn counters(&self) -> Result<Counters> {
        self.published.lock().counters()
    }

    /// The configured LAN interfaces.
    pub fn interfaces(&self) -> Vec<Interface> {
        self.interfaces.borrow().clone()
    }

    /// The interfaces that `lan.firewall: obey` and `lan.router` need programs on.
    pub fn routed_interfaces(&self) -> Vec<Interface> {
        self.routed.borrow().clone()
    }

    /// Where a LAN address was last seen opening a flow.
    pub fn client(&self, address: IpAddr) -> Option<DeviceLink> {
        self.devices.client(address, &self.interfaces.borrow())
    }

    /// Fires when one of the host's addresses or routes has changed.
    pub fn network_changes(&self) -> watch::Receiver<()> {
        let mut changes = self.network_changes.clone();
        changes.mark_unchanged();
        changes
    }

    /// Leaves the host as it was found, except for what upholds `on-failure: block` and what
    /// refuses the fake addresses that clients still hold. Before a restart, nothing is let out.
    pub async fn stop(&self, is_restart: bool) {
        let stop = if is_restart {
            Supervisor::stop_for_restart
        } else {
            Supervisor::stop
        };
        if let Err(error) = tasks::blocking(&self.supervisor, stop).await {
            warn!("some kernel state is left; `anytls-gateway cleanup` removes it: {error:#}");
        }
    }
}
