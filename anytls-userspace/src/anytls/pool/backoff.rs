//! Waits that double after each failure, with jitter so that routers do not retry in step.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Backoff {
    longest: Duration,
    failures: u32,
    until: Option<Instant>,
}

impl Backoff {
    pub const fn new(longest: Duration) -> Self {
        Self {
            longest,
            failures: 0,
            until: None,
        }
    }

    pub fn fail(&mut self, now: Instant) {
        let wait = (FIRST * (1 << self.failures.min(16))).min(self.longest);
        self.until = Some(now + wait.mul_f32(0.5 + fastrand::f32() / 2.0));
        self.failures = self.failures.saturating_add(1);
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.longest);
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// The end of the wait, if it is still ahead.
    pub fn until(&self, now: Instant) -> Option<Instant> {
        self.until.filter(|until| *until > now)
    }
}
