//! How a node has been doing, and the few log lines that say so.

use std::mem::discriminant;

use tokio::time::Instant;
use tracing::{info, warn};

use crate::anytls::session::Service;
use crate::flow::Error;

/// Failures in a row on reused sessions, with no success ever, that point at reuse itself.
const REUSE_FAILURES: u8 = 3;

#[derive(Debug, Default)]
pub struct History {
    pub last_success: Option<Instant>,
    pub last_failure: Option<(Instant, Error)>,
    /// The failure that was logged, and has not been followed by a recovery.
    complaint: Option<Error>,
    first_streams_work: bool,
    /// The server's limit on connections, as last logged.
    limit: Option<usize>,
    /// `None` once reuse has been seen to work, or has been warned about.
    reuse_failures: Option<u8>,
}

impl History {
    pub fn new() -> Self {
        Self {
            reuse_failures: Some(0),
            ..Self::default()
        }
    }

    pub fn fail(&mut self, now: Instant, node: &str, error: &Error) {
        if self.complaint.as_ref().map(discriminant) != Some(discriminant(error)) {
            warn!("node {node}: {error}");
            self.complaint = Some(error.clone());
        }
        self.last_failure = Some((now, error.clone()));
    }

    pub fn note_limit(&mut self, node: &str, sessions: usize) {
        if self.limit.replace(sessions) != Some(sessions) {
            warn!(
                "node {node} refuses connections while {sessions} are open, so flows share those"
            );
        }
    }

    pub fn succeed(&mut self, now: Instant) {
        self.last_success = Some(now);
    }

    pub fn serve(&mut self, now: Instant, node: &str, service: Service) {
        match service {
            Service::Replied { reused } => {
                self.recover(now, node);
                self.first_streams_work |= !reused;
                self.reuse_failures.take_if(|_| reused);
            }
            Service::Ignored { reused: true } => {
                self.reuse_failures = self.reuse_failures.map(|count| count.saturating_add(1));
            }
            Service::Ignored { reused: false } | Service::Unknown => {}
        }
        if self.first_streams_work
            && self
                .reuse_failures
                .take_if(|count| *count >= REUSE_FAILURES)
                .is_some()
        {
            warn!(
                "node {node}: streams fail on reused sessions but work on new ones; try `disable-reuse: true`"
            );
        }
    }

    /// Logs the end of a failure. A good dial is not enough for that, since some nodes fail
    /// right after it.
    pub fn recover(&mut self, now: Instant, node: &str) {
        self.succeed(now);
        if self.complaint.take().is_some() {
            info!("node {node} works again");
        }
    }
}
