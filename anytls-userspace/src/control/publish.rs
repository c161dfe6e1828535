//! Keeps the BPF maps in step with the daemon.

use std::sync::Arc;
use std::time::Duration;

use anytls_common::stats::SessionEntry;
use tokio::time::MissedTickBehavior;
use tracing::warn;

use super::Gateway;
use super::status::milliseconds;
use crate::anytls::SessionReport;
use crate::text::c_field;

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn publish(gateway: Arc<Gateway>) {
    let Some(datapath) = &gateway.datapath else {
        return;
    };
    let mut ticks = tokio::time::interval(INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut endpoints = Vec::new();
    loop {
        ticks.tick().await;
        let known = gateway.outbounds.endpoints();
        if known != endpoints {
            if let Err(error) = datapath.set_node_endpoints(&known) {
                warn!("cannot exempt the nodes' addresses from proxying: {error:#}");
            }
            endpoints = known;
        }
        let dialers = gateway.outbounds.dialers();
        let sessions = dialers.iter().flat_map(|dialer| dialer.sessions());
        let sessions: Vec<_> = sessions
            .map(|session| (session.id, entry(&session)))
            .collect();
        if let Err(error) = datapath.publish(&gateway.counters.snapshot(), &sessions) {
            warn!("cannot update the counters' maps: {error:#}");
        }
    }
}

fn entry(session: &SessionReport) -> SessionEntry {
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
