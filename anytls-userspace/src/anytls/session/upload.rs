//! How much a session sends at a time. Each read and write wakes a peer, so a very fast upload
//! gets larger ones. At any lesser speed they would only make a longer queue.

use crate::flow::buffer::{BatchSize, FAST_BATCH, MAX_BATCH};
use crate::memory::Limits;
use crate::stats::Gauge;

/// Bytes in a period from which an upload is fast. Its largest batch then leaves within 8 ms.
const FAST: usize = 128 * FAST_BATCH;

#[derive(Default)]
pub struct Upload {
    size: BatchSize,
    /// In this period.
    moved: usize,
    is_fast: bool,
}

impl Upload {
    pub fn is_fast(&self) -> bool {
        self.is_fast
    }

    pub fn batch(&self, budget: &Gauge) -> usize {
        self.size.get(budget)
    }

    /// Returns whether the upload has just become fast.
    pub fn record(&mut self, bytes: usize, left_waiting: bool, limits: Limits) -> bool {
        self.moved = self.moved.saturating_add(bytes);
        let speeds_up: bool = !self.is_fast && self.moved >= FAST && limits.allows_fast_batches();
        self.is_fast |= speeds_up;
        let most: usize = if self.is_fast { FAST_BATCH } else { MAX_BATCH };
        self.size.record(bytes, left_waiting, most);
        speeds_up
    }

    /// Returns whether the upload has just ceased to be fast.
    pub fn end_period(&mut self) -> bool {
        let slows_down: bool = std::mem::take(&mut self.moved) < FAST && self.is_fast;
        if slows_down {
            *self = Self::default();
        }
        slows_down
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends full batches. Returns the size that they reach, and how often it became fast.
    fn send(upload: &mut Upload, bytes: usize, budget_mib: usize) -> (usize, usize) {
        let budget: usize = budget_mib << 20;
        let (mut sent, mut changes): (usize, usize) = (0, 0);
        while sent < bytes {
            let batch: usize = upload.batch(&Gauge::default());
            changes += usize::from(upload.record(batch, false, Limits { budget }));
            sent += batch;
        }
        (upload.batch(&Gauge::default()), changes)
    }

    #[test]
    fn batches_are_large_only_while_an_upload_is_fast_and_memory_is_plenty() {
        let mut upload: Upload = Upload::default();
        for _ in 0..3 {
            assert_eq!(send(&mut upload, FAST / 2, 256), (MAX_BATCH, 0));
            assert!(!upload.end_period());
        }
        assert_eq!(send(&mut upload, 2 * FAST, 256), (FAST_BATCH, 1));
        assert!(!upload.end_period());
        assert_eq!(send(&mut upload, FAST / 2, 256), (FAST_BATCH, 0));
        assert!(upload.end_period());
        assert_eq!(send(&mut upload, 2 * FAST, 255), (MAX_BATCH, 0));
    }
}
