//! How long things take.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use portable_atomic::AtomicU64;

use super::Total;

const BOUNDS_MS: [u64; 11] = [5, 10, 25, 50, 100, 200, 400, 800, 1500, 3000, 10_000];

#[derive(Debug, Default)]
pub struct Histogram {
    /// The last one has no bound.
    counts: [Total; BOUNDS_MS.len() + 1],
    microseconds: AtomicU64,
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let bucket = BOUNDS_MS.partition_point(|bound| Duration::from_millis(*bound) < time);
        self.counts[bucket].add(1);
        let microseconds = time.as_micros().try_into().unwrap_or(u64::MAX);
        self.microseconds.fetch_add(microseconds, Relaxed);
    }

    /// Each bound, with how many times were within it. The last has no bound, and counts all.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let buckets = self.counts.iter().enumerate();
        buckets.scan(0, |within, (index, count)| {
            *within += count.get();
            let bound = BOUNDS_MS.get(index).copied().map(Duration::from_millis);
            Some((bound, *within))
        })
    }

    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.microseconds.load(Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_cumulative_and_include_their_bound() {
        let histogram = Histogram::default();
        for milliseconds in [5, 6, 10_000, 60_000] {
            histogram.observe(Duration::from_millis(milliseconds));
        }
        let counts: Vec<_> = histogram.buckets().map(|(_, count)| count).collect();
        assert_eq!(counts, [1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 3, 4]);
        assert_eq!(histogram.sum(), Duration::from_millis(70_011));
    }
}
