//! What a pool shows of itself.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::state::{PoolState, Stage};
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

impl PoolState {
    pub fn report(&self) -> NodeReport {
        let server = &self.server;
        let round_trip = server.learned.lock().round_trip;
        NodeReport {
            name: server.node.name.clone(),
            sessions: self.sessions.len(),
            idle_sessions: self.idle.len(),
            streams: self.streams,
            dials_in_flight: self.dialing,
            waiting_flows: self.queues.waiting(),
            bytes_up: server.bytes_up.get(),
            bytes_down: server.bytes_down.get(),
            round_trip,
            last_success: self.history.last_success,
            last_failure: self.history.last_failure.clone(),
            down: self.is_down(),
            retired: self.retired,
        }
    }

    pub fn session_reports(&self, now: Instant) -> Vec<SessionReport> {
        let reports = self.sessions.values().map(|session| SessionReport {
            id: session.handle.id,
            node: self.server.node.name.clone(),
            state: match session.stage {
                Stage::Idle { .. } => "idle",
                Stage::Active => "active",
                Stage::Closing => "closing",
            },
            streams: session.streams,
            bytes_up: session.handle.bytes_up.get(),
            bytes_down: session.handle.bytes_down.get(),
            quiet_for: session.handle.quiet_for(now),
            socket: session.handle.socket,
        });
        reports.collect()
    }
}
