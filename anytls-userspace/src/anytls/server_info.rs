//! What the sessions of one node share: its settings, its totals and what they learn of its server.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::ftp::DataPorts;
use super::remembered::Remembered;
use super::wire::padding::Scheme;
use crate::config::Node;
use crate::stats::{Counters, Total};

/// The least that we wait for an echo: a delayed acknowledgement and a busy CPU fit in it.
const MIN_PATIENCE: Duration = Duration::from_millis(300);
const MAX_PATIENCE: Duration = Duration::from_secs(5);
const MAX_TRUST: Duration = Duration::from_secs(1);

pub struct ServerInfo {
    pub node: Arc<Node>,
    pub counters: Arc<Counters>,
    pub bytes_up: Total,
    pub bytes_down: Total,
    pub learned: Mutex<Learned>,
    pub remembered: Arc<Remembered>,
}

pub struct Learned {
    pub version: Option<Version>,
    /// Smoothed.
    pub round_trip: Option<Duration>,
    /// It has sent an error SYNACK, so a bare FIN from it is not a failed dial.
    pub reports_failed_dials: bool,
    /// It claims version 2, but has served a stream without echoing the heartbeat before it.
    pub ignores_heartbeats: bool,
    pub ftp_ports: DataPorts,
    last_answer: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Answers neither Settings nor heartbeats; TCP's acknowledgements stand in for them.
    V1,
    V2,
}

impl ServerInfo {
    pub fn new(node: Arc<Node>, counters: Arc<Counters>, remembered: Arc<Remembered>) -> Self {
        let learned = Learned {
            version: None,
            round_trip: None,
            reports_failed_dials: false,
            ignores_heartbeats: false,
            ftp_ports: DataPorts::default(),
            last_answer: None,
        };
        Self {
            node,
            counters,
            bytes_up: Total::default(),
            bytes_down: Total::default(),
            learned: Mutex::new(learned),
            remembered,
        }
    }

    pub fn scheme(&self) -> Arc<Scheme> {
        static DEFAULT: LazyLock<Arc<Scheme>> = LazyLock::new(Arc::default);
        let sent = self.remembered.scheme.lock().clone();
        sent.unwrap_or_else(|| DEFAULT.clone())
    }

    /// The server has answered an authentication or a heartbeat.
    pub fn record_answer(&self, now: Instant, round_trip: Option<Duration>) {
        let learned = &mut *self.learned.lock();
        learned.last_answer = Some(now);
        if let Some(sample) = round_trip {
            let smoothed = learned
                .round_trip
                .map_or(sample, |old| (old * 3 + sample) / 4);
            learned.round_trip = Some(smoothed);
        }
    }

    pub fn last_answer(&self) -> Option<Instant> {
        self.learned.lock().last_answer
    }

    /// Time for a missed echo and a new dial.
    pub fn brief_wait(&self) -> Duration {
        self.patience() * 2
    }

    /// How long an echo may take before its session is overdue; one lost packet fits in it.
    pub fn patience(&self) -> Duration {
        (self.round_trip() * 3 + Duration::from_millis(200)).clamp(MIN_PATIENCE, MAX_PATIENCE)
    }

    /// The patience for a new session, whose dial is the freshest measure of the path.
    pub fn patience_after(&self, setup: Duration) -> Duration {
        self.patience().max(setup * 2).min(MAX_PATIENCE)
    }

    /// How recently a session must have been heard from for unrepeatable bytes to go out without
    /// waiting for the echo. Waiting costs a round trip, so the risk is taken in proportion.
    pub fn trust_window(&self) -> Duration {
        (self.round_trip() * 8).min(MAX_TRUST)
    }

    fn round_trip(&self) -> Duration {
        self.learned.lock().round_trip.unwrap_or_default()
    }
}
