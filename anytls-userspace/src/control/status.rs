//! The daemon's state at one moment, as `status --json` prints it.

use std::net::SocketAddr;
use std::time::Duration;

use anytls_common::stats::Stats;
use serde::{Deserialize, Serialize};

use super::Gateway;
use crate::anytls::{NodeReport, SessionReport};
use crate::datapath::{self, Interface};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: u64,
    #[serde(flatten)]
    pub stats: Stats,
    pub interfaces: Vec<Interface>,
    pub nodes: Vec<NodeStatus>,
    pub session_list: Vec<SessionStatus>,
    pub datapath: Option<datapath::Counters>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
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

impl Gateway {
    pub(super) fn status(&self) -> Status {
        let dialers = self.outbounds.dialers();
        let datapath = self.datapath.as_deref();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.started.elapsed().as_secs(),
            stats: self.counters.snapshot(),
            interfaces: datapath
                .map(datapath::Datapath::interfaces)
                .unwrap_or_default(),
            nodes: dialers
                .iter()
                .map(|dialer| dialer.report().into())
                .collect(),
            session_list: dialers
                .iter()
                .flat_map(|dialer| dialer.sessions())
                .map(Into::into)
                .collect(),
            datapath: datapath.and_then(|datapath| datapath.counters().ok()),
        }
    }
}

impl From<NodeReport> for NodeStatus {
    fn from(report: NodeReport) -> Self {
        Self {
            name: report.name.to_string(),
            sessions: report.sessions,
            idle_sessions: report.idle_sessions,
            active_streams: report.streams,
            dials_in_flight: report.dials_in_flight,
            waiting_flows: report.waiting_flows,
            bytes_up: report.bytes_up,
            bytes_down: report.bytes_down,
            round_trip_ms: report.round_trip.map(milliseconds),
            last_error_age_seconds: report
                .last_failure
                .as_ref()
                .map(|(at, _)| at.elapsed().as_secs()),
            last_error: report.last_failure.map(|(_, error)| error.to_string()),
            down: report.down,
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
