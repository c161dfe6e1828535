//! Open and failed flows, as `flows --json` prints them.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::View;
use crate::config::Network;
use crate::flow::InboundKind;
use crate::flows::{FailedFlow, Record};

#[derive(Debug, Serialize, Deserialize)]
pub struct FlowStatus {
    pub id: u64,
    pub inbound: InboundKind,
    pub network: String,
    pub source: SocketAddr,
    pub address: Option<IpAddr>,
    pub port: u16,
    pub name: Option<String>,
    /// Without its target, which is `exit`.
    pub rule: Option<String>,
    pub exit: String,
    pub node: Option<String>,
    pub session: Option<u64>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub age_seconds: u64,
}

/// The latest of `count` flows that failed in the same way.
#[derive(Debug, Serialize, Deserialize)]
pub struct FailedFlowStatus {
    #[serde(flatten)]
    pub flow: FlowStatus,
    pub cause: String,
    pub error: String,
    /// From its start to its failure.
    pub duration_ms: u64,
    pub seconds_ago: u64,
    pub count: u32,
    pub first_seconds_ago: u64,
}

impl View {
    pub(super) fn list_flows(&self) -> Vec<FlowStatus> {
        self.flows.all().iter().map(|it| (&**it).into()).collect()
    }

    pub(super) fn list_failed_flows(&self) -> Vec<FailedFlowStatus> {
        self.flows.failed().iter().map(Into::into).collect()
    }

    /// Returns those that were still open.
    pub(super) fn close_flows(&self, ids: &[u64]) -> Vec<u64> {
        let close = |id: &u64| self.flows.get(*id).inspect(|flow| flow.close()).is_some();
        ids.iter().copied().filter(close).collect()
    }
}

impl From<&Record> for FlowStatus {
    fn from(record: &Record) -> Self {
        let flow = &record.metadata;
        Self {
            id: record.id,
            inbound: flow.inbound_kind,
            network: network_name(flow.network).into(),
            source: flow.source,
            address: flow.address,
            port: flow.port,
            name: record.name().map(Into::into),
            rule: record.rule.as_ref().map(|rule| match &*rule.payload {
                "" => rule.kind.into(),
                payload => format!("{},{payload}", rule.kind),
            }),
            exit: record.exit.to_string(),
            node: record.node().as_deref().map(Into::into),
            session: record.session(),
            bytes_up: record.bytes_up.get(),
            bytes_down: record.bytes_down.get(),
            age_seconds: record.opened.elapsed().as_secs(),
        }
    }
}

impl From<&FailedFlow> for FailedFlowStatus {
    fn from(failed: &FailedFlow) -> Self {
        let duration = failed.failed - failed.record.opened;
        Self {
            flow: (&*failed.record).into(),
            cause: failed.cause().into(),
            error: failed.message(),
            duration_ms: duration.as_millis().try_into().unwrap_or(u64::MAX),
            seconds_ago: failed.failed.elapsed().as_secs(),
            count: failed.count,
            first_seconds_ago: failed.first_failed.elapsed().as_secs(),
        }
    }
}

pub(super) fn network_name(network: Network) -> &'static str {
    match network {
        Network::Tcp => "tcp",
        Network::Udp => "udp",
    }
}
