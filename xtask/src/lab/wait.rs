//! Waiting on conditions, with bounds that `LAB_PATIENCE` stretches for slow machines.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// Multiplies a bound by `LAB_PATIENCE`.
pub fn stretch(bound: Duration) -> Duration {
    static FACTOR: LazyLock<f64> = LazyLock::new(|| {
        std::env::var("LAB_PATIENCE").map_or(1.0, |factor| {
            factor.parse().expect("LAB_PATIENCE must be a number")
        })
    });
    bound.mul_f64(*FACTOR)
}

/// How long anything that should be prompt may take.
pub fn patience() -> Duration {
    stretch(Duration::from_secs(30))
}

/// Polls until `probe` yields a value.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(patience(), probe).unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

/// Polls until `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let held = poll(patience(), || condition().then_some(()));
    assert!(held.is_some(), "gave up waiting for {what}");
}

/// Polls until `condition` holds, for a bound of the caller's own, which is stretched too.
#[track_caller]
pub fn wait_within(bound: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let held = poll(stretch(bound), || condition().then_some(()));
    assert!(held.is_some(), "waited over {bound:?} for {what}");
}

pub(super) fn poll<T>(bound: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + bound;
    let mut pause = Duration::from_millis(2);
    loop {
        let last_try = Instant::now() >= deadline;
        let found = probe();
        if found.is_some() || last_try {
            return found;
        }
        std::thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}
