//! What a pool shows of itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Pool;
use super::state::Stage;
use crate::anytls::transport::SocketId;
use crate::flow::Error;

#[derive(Clone, Debug)]
pub struct NodeReport {
    pub name: Arc<str>,
    pub sessions: usize,
    pub idle_sessions: usize,
    pub streams: usize,
    pub dials_in_flight: usize,
    pub waiting_flows: usize,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Smoothed, from heartbeats.
    pub round_trip: Option<Duration>,
    pub last_success: Option<Instant>,
    pub last_failure: Option<(Instant, Error)>,
    /// Its dials have failed for several rounds in a row.
    pub down: bool,
    pub retired: bool,
}

#[derive(Clone, Debug)]
pub struct SessionReport {
    pub id: u64,
    pub node: Arc<str>,
    /// `active`, `idle` or `closing`.
    pub state: &'static str,
    pub streams: usize,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub quiet_for: Duration,
    pub socket: SocketId,
}

impl Pool {
    pub fn report(&self) -> NodeReport {
        let peer = &self.driver.peer;
        let round_trip = peer.learned.lock().round_trip;
        let state = &self.driver.shared.lock().state;
        NodeReport {
            name: peer.node.name.clone(),
            sessions: state.members.len(),
            idle_sessions: state.idle.len(),
            streams: state.streams,
            dials_in_flight: state.dialing,
            waiting_flows: state.waiters.len(),
            bytes_up: peer.bytes_up.get(),
            bytes_down: peer.bytes_down.get(),
            round_trip,
            last_success: state.record.last_success,
            last_failure: state.record.last_failure.clone(),
            down: state.is_down(),
            retired: state.retired,
        }
    }

    pub fn sessions(&self) -> Vec<SessionReport> {
        let now = Instant::now();
        let state = &self.driver.shared.lock().state;
        let reports = state.members.values().map(|member| SessionReport {
            id: member.handle.id,
            node: self.node().name.clone(),
            state: match member.stage {
                Stage::Idle { .. } => "idle",
                Stage::Active(_) => "active",
                Stage::Closing => "closing",
            },
            streams: member.streams,
            bytes_up: member.handle.bytes_up.get(),
            bytes_down: member.handle.bytes_down.get(),
            quiet_for: member.handle.quiet_for(now),
            socket: member.handle.socket,
        });
        reports.collect()
    }
}
