//! The daemon's state at one moment, as `status --json` prints it.

use std::net::SocketAddr;
use std::time::Duration;

use anytls_common::stats::Stats;
use serde::{Deserialize, Serialize};

use super::View;
use super::devices::{self, DeviceStatus};
use super::lists::ListStatus;
use super::memory::MemoryStatus;
use super::process::Process;
use crate::config::Mode;
use crate::datapath::{self, Datapath, Interface};
use crate::dns;
use crate::outbound::{Condition, NodeReport, NodeState, SessionReport};
use crate::stats::Rate;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: u64,
    #[serde(flatten)]
    pub stats: Stats,
    #[serde(flatten)]
    pub rate: Rate,
    pub mode: Mode,
    /// The group or node that takes most proxied traffic: the one that global mode would use.
    #[serde(default)]
    pub main_exit: String,
    /// Why an earlier config is in force in place of the one on disk.
    #[serde(default)]
    pub config_error: Option<String>,
    pub open_flows: usize,
    pub process: Process,
    #[serde(default)]
    pub memory: MemoryStatus,
    pub interfaces: Vec<Interface>,
    /// Those that `lan.firewall: obey` and `lan.router` need programs on.
    #[serde(default)]
    pub routed_interfaces: Vec<Interface>,
    pub nodes: Vec<NodeStatus>,
    #[serde(default)]
    pub nodes_without_ipv6: Vec<String>,
    #[serde(default)]
    pub fake_addresses: usize,
    /// Queries that should have got a fake address, and could not.
    #[serde(default)]
    pub fake_addresses_refused: u64,
    pub devices: Vec<DeviceStatus>,
    pub session_list: Vec<SessionStatus>,
    pub datapath: Option<datapath::Counters>,
    /// Absent unless `dns.enable` is set.
    pub dns: Option<dns::Report>,
    #[serde(default)]
    pub lists: Vec<ListStatus>,
    /// About the config and the nodes in force, the most important first.
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub state: NodeState,
    pub sessions: usize,
    pub idle_sessions: usize,
    pub active_streams: usize,
    pub dials_in_flight: usize,
    pub waiting_flows: usize,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub round_trip_ms: Option<u64>,
    pub last_error: Option<String>,
    pub last_error_age_seconds: Option<u64>,
    pub down: bool,
    /// Changed or removed by a reload, and still draining.
    pub retired: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SessionStatus {
    pub id: u64,
    pub node: String,
    pub state: String,
    pub streams: usize,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub idle_ms: u64,
    pub cookie: u64,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl View {
    /// It blocks.
    pub(super) fn status(&self) -> Status {
        let pools = self.exits.pools();
        let datapath = self.datapath.as_deref();
        let (fake_addresses, fake_addresses_refused) = self.router.fake.counts();
        let without_ipv6 = self.exits.nodes_without_ipv6();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            dns: self.dns.report(),
            stats: self.counters.snapshot(),
            rate: self.counters.rates.get(),
            mode: self.router.rule_set().mode(),
            main_exit: self.router.rule_set().global().name().into(),
            config_error: self.config_error.lock().clone(),
            open_flows: self.flows.count(),
            interfaces: datapath.map(Datapath::interfaces).unwrap_or_default(),
            routed_interfaces: datapath
                .map(Datapath::routed_interfaces)
                .unwrap_or_default(),
            nodes: self.exits.reports().into_iter().map(Into::into).collect(),
            nodes_without_ipv6: without_ipv6.iter().map(ToString::to_string).collect(),
            fake_addresses,
            fake_addresses_refused,
            session_list: pools
                .iter()
                .flat_map(|pool| pool.sessions())
                .map(Into::into)
                .collect(),
            datapath: datapath.and_then(|datapath| datapath.counters().ok()),
            // Last, as they are slow, and the counts above should be of one moment.
            process: Process::measure(),
            memory: self.memory.status(),
            devices: self.devices(),
            lists: self.lists(),
            warnings: self.warnings(),
        }
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = self.config_warnings.lock().clone();
        warnings.append(self.exits.warnings());
        for provider in self.exits.providers() {
            warnings.append(provider.list().warnings.clone());
        }
        warnings.lines()
    }

    /// It blocks.
    pub(super) fn devices(&self) -> Vec<DeviceStatus> {
        let addresses = self.datapath.as_deref().map(Datapath::devices);
        devices::summarise(addresses.unwrap_or_default())
    }
}

impl From<(NodeReport, Condition)> for NodeStatus {
    fn from((report, condition): (NodeReport, Condition)) -> Self {
        Self {
            name: report.name.to_string(),
            state: condition.state,
            sessions: report.sessions,
            idle_sessions: report.idle_sessions,
            active_streams: report.streams,
            dials_in_flight: report.dials_in_flight,
            waiting_flows: report.waiting_flows,
            bytes_up: report.bytes_up,
            bytes_down: report.bytes_down,
            round_trip_ms: report.round_trip.map(milliseconds),
            last_error_age_seconds: condition
                .last_error
                .as_ref()
                .map(|(at, _)| at.elapsed().as_secs()),
            last_error: condition.last_error.map(|(_, error)| error),
            down: condition.state == NodeState::Down,
            retired: report.retired,
        }
    }
}

impl From<SessionReport> for SessionStatus {
    fn from(report: SessionReport) -> Self {
        Self {
            id: report.id,
            node: report.node.to_string(),
            state: report.state.into(),
            streams: report.streams,
            bytes_up: report.bytes_up,
            bytes_down: report.bytes_down,
            idle_ms: milliseconds(report.quiet_for),
            cookie: report.socket.cookie,
            local: report.socket.local,
            remote: report.socket.remote,
        }
    }
}

pub(super) fn milliseconds(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
