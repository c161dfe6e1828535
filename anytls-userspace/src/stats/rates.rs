//! How fast bytes have been moving.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub bytes_up_per_second: u64,
    pub bytes_down_per_second: u64,
}

/// The latest samples of the totals: just enough to span [`WINDOW`].
#[derive(Debug, Default)]
pub struct Rates(Mutex<VecDeque<(Instant, u64, u64)>>);

impl Rates {
    pub fn sample(&self, now: Instant, up: u64, down: u64) {
        let mut samples = self.0.lock();
        samples.push_back((now, up, down));
        while samples.get(1).is_some_and(|(at, ..)| now - *at >= WINDOW) {
            samples.pop_front();
        }
    }

    pub fn get(&self) -> Rate {
        let samples = self.0.lock();
        let (Some(first), Some(last)) = (samples.front(), samples.back()) else {
            return Rate::default();
        };
        Rate {
            bytes_up_per_second: per_second(last.1 - first.1, last.0 - first.0),
            bytes_down_per_second: per_second(last.2 - first.2, last.0 - first.0),
        }
    }
}

fn per_second(bytes: u64, time: Duration) -> u64 {
    let rate = (u128::from(bytes) * 1000).checked_div(time.as_millis());
    rate.unwrap_or(0).try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_that_of_the_last_second() {
        let (rates, start) = (Rates::default(), Instant::now());
        let mut seen = Vec::new();
        for (tick, total) in (0..).zip([0, 500, 1000, 1000, 1000]) {
            rates.sample(start + WINDOW / 2 * tick, 0, total);
            seen.push(rates.get().bytes_down_per_second);
        }
        assert_eq!(seen, [0, 1000, 1000, 500, 0]);
    }
}
