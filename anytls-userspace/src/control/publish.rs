//! Keeps the rates and the BPF maps in step with the daemon.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anytls_common::stats::{NodeEntry, SessionEntry, Stats};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior};
use tracing::warn;

use super::Gateway;
use super::status::{NodeState, milliseconds};
use crate::anytls::{NodeReport, SessionReport};
use crate::datapath::Datapath;
use crate::outbound::Outbounds;
use crate::text::c_field;

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn publish(gateway: Arc<Gateway>) {
    let mut ticks = tokio::time::interval(INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut endpoints = Vec::new();
    loop {
        ticks.tick().await;
        let stats = gateway.counters.snapshot();
        gateway
            .counters
            .rates
            .sample(Instant::now(), stats.bytes_up, stats.bytes_down);
        if let Some(datapath) = gateway.datapath.clone() {
            // Each session takes a system call, and a slow router may have thousands.
            let outbounds = gateway.outbounds.clone();
            let write = move || write_maps(&datapath, &outbounds, &stats, &endpoints);
            endpoints = spawn_blocking(write).await.unwrap_or_default();
        }
    }
}

/// Returns the nodes' addresses, which are written only if they differ from `exempted`.
fn write_maps(
    datapath: &Datapath,
    outbounds: &Outbounds,
    stats: &Stats,
    exempted: &[SocketAddr],
) -> Vec<SocketAddr> {
    let endpoints = outbounds.endpoints();
    if endpoints != exempted
        && let Err(error) = datapath.set_node_endpoints(&endpoints)
    {
        warn!("cannot exempt the nodes' addresses from proxying: {error:#}");
    }
    let pools = outbounds.pools();
    let sessions = pools.iter().flat_map(|pool| pool.sessions());
    let sessions: Vec<_> = sessions
        .map(|session| (session.id, session_entry(&session)))
        .collect();
    let nodes: Vec<_> = pools.iter().map(|it| node_entry(&it.report())).collect();
    let published = datapath.publish(stats, &sessions);
    if let Err(error) = published.and(datapath.publish_nodes(&nodes)) {
        warn!("cannot update the counters' maps: {error:#}");
    }
    endpoints
}

fn node_entry(node: &NodeReport) -> NodeEntry {
    let error = node.last_failure.as_ref().map(|(_, it)| it.to_string());
    NodeEntry {
        name: c_field(&node.name),
        state: c_field(NodeState::of(node).name()),
        sessions: node.sessions as u64,
        idle_sessions: node.idle_sessions as u64,
        active_streams: node.streams as u64,
        dials_in_flight: node.dials_in_flight as u64,
        waiting_flows: node.waiting_flows as u64,
        bytes_up: node.bytes_up,
        bytes_down: node.bytes_down,
        round_trip_us: node
            .round_trip
            .map_or(0, |time| time.as_micros().try_into().unwrap_or(u64::MAX)),
        last_error: c_field(&error.unwrap_or_default()),
    }
}

fn session_entry(session: &SessionReport) -> SessionEntry {
    let socket = session.socket;
    SessionEntry {
        node: c_field(&session.node),
        state: c_field(session.state),
        streams: session.streams as u64,
        bytes_up: session.bytes_up,
        bytes_down: session.bytes_down,
        idle_ms: milliseconds(session.quiet_for),
        cookie: socket.cookie,
        local_address: c_field(&socket.local.ip().to_string()),
        local_port: socket.local.port(),
        remote_address: c_field(&socket.remote.ip().to_string()),
        remote_port: socket.remote.port(),
    }
}
