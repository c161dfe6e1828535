//! Keeps threads from waking more often than their work is worth.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const SECOND: Duration = Duration::from_secs(1);

/// For a runtime that is about to wait: holds it back until `period` has passed since the last
/// time. A quiet thread is never held. A busy one finds many packets at once, and most of a
/// packet's cost is in the wake-up and the system calls that they then share.
pub fn at_most_every(period: Duration) -> impl Fn() + Send + Sync {
    let last = Mutex::new(std::time::Instant::now());
    move || {
        let (now, mut last) = (std::time::Instant::now(), last.lock());
        *last = (*last + period).max(now);
        std::thread::sleep(*last - now);
    }
}

/// The nearest whole second to `at`. Periodic work that keeps to those shares one wake-up.
pub fn on_the_second(at: Instant) -> Instant {
    thread_local! {
        static START: Instant = Instant::now();
    }
    START.with(|start| *start + Duration::from_secs((at - *start + SECOND / 2).as_secs()))
}

/// Sleeps for about `period`, which is a second or more, until a whole second.
pub async fn sleep_about(period: Duration) {
    tokio::time::sleep_until(on_the_second(Instant::now() + period)).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn periodic_work_meets_on_whole_seconds_and_does_not_drift() {
        let start = on_the_second(Instant::now());
        for (late, second) in [(1, 3), (499, 6), (501, 10), (0, 13)] {
            tokio::time::advance(Duration::from_millis(late)).await;
            sleep_about(3 * SECOND).await;
            assert_eq!(start.elapsed(), second * SECOND);
        }
    }
}
