//! Samples the rates and memory, and shows the counters in the BPF maps.

use std::sync::Arc;
use std::time::Duration;

use anytls_common::stats::{NodeEntry, SessionEntry, Stats};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior};
use tracing::warn;

use super::View;
use super::status::milliseconds;
use crate::cores::on_the_second;
use crate::datapath::Datapath;
use crate::outbound::{Condition, Exits, NodeReport, SessionReport};
use crate::text::c_field;

const INTERVAL: Duration = Duration::from_millis(500);
/// While no counter moves, so that idle connections cost few wake-ups.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);

pub async fn publish(view: Arc<View>) {
    let mut ticks = tokio::time::interval(INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut previous = Stats::default();
    loop {
        ticks.tick().await;
        let stats = view.counters.snapshot();
        previous.updated_at = stats.updated_at;
        if std::mem::replace(&mut previous, stats) == stats {
            ticks.reset_at(on_the_second(Instant::now() + IDLE_INTERVAL));
        }
        view.counters
            .rates
            .sample(Instant::now(), stats.bytes_up, stats.bytes_down);
        // Each session takes a system call, and a slow router may have thousands.
        let view = view.clone();
        let slow_part = spawn_blocking(move || {
            view.memory.measure(&view.counters);
            if let Some(datapath) = &view.datapath {
                write_maps(datapath, &view.exits, &stats);
            }
        });
        let _ = slow_part.await;
    }
}

fn write_maps(datapath: &Datapath, exits: &Exits, stats: &Stats) {
    let pools = exits.pools();
    let sessions = pools.iter().flat_map(|pool| pool.sessions());
    let sessions: Vec<_> = sessions
        .map(|session| (session.id, session_entry(&session)))
        .collect();
    let nodes: Vec<_> = exits.reports().into_iter().map(node_entry).collect();
    let published = datapath.publish(stats, &sessions);
    if let Err(error) = published.and(datapath.publish_nodes(&nodes)) {
        warn!("cannot update the counters' maps: {error:#}");
    }
}

fn node_entry((node, condition): (NodeReport, Condition)) -> NodeEntry {
    let error = condition.last_error.map(|(_, error)| error);
    NodeEntry {
        name: c_field(&node.name),
        state: c_field(condition.state.name()),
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
