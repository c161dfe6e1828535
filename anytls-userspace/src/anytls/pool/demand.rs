//! How many spare sessions a node should keep.

use std::time::Duration;

use tokio::time::Instant;

/// A browser opens six connections to a site at once.
const FEWEST_SPARES: usize = 6;
const MOST_SPARES: usize = 16;
/// A node with no flow for this long keeps no spares.
const IN_USE: Duration = Duration::from_mins(10);
/// Flows that start within this time are one burst.
const BURST: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Demand {
    last_used: Option<Instant>,
    /// When the current burst began, and the fewest flows that were open during it.
    burst: Option<(Instant, usize)>,
    largest_burst: usize,
}

impl Demand {
    /// A flow has arrived, and `open` others were there.
    pub fn record(&mut self, now: Instant, open: usize) {
        self.touch(now);
        self.burst.take_if(|(began, _)| now - *began > BURST);
        let (_, fewest) = self.burst.get_or_insert((now, open));
        *fewest = open.min(*fewest);
        self.largest_burst = self.largest_burst.max(open + 1 - *fewest).min(MOST_SPARES);
    }

    pub fn touch(&mut self, now: Instant) {
        self.last_used = Some(now);
    }

    pub fn decay(&mut self) {
        self.largest_burst = self.largest_burst * 3 / 4;
    }

    pub fn largest_burst(&self) -> usize {
        self.largest_burst
    }

    pub fn in_use(&self, now: Instant) -> bool {
        self.last_used.is_some_and(|used| now - used < IN_USE)
    }

    pub fn spares(&self, now: Instant, configured: Option<usize>) -> usize {
        if self.in_use(now) {
            configured.unwrap_or(self.largest_burst.max(FEWEST_SPARES))
        } else {
            0
        }
    }
}
