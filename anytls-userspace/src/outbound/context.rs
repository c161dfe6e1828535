//! What groups go by when they choose a member.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::health::Health;
use super::saved::Selections;

/// What the choices of all groups depend on, besides the health of their nodes.
#[derive(Default)]
pub struct Context {
    pub selections: Selections,
    /// How DIRECT has fared with the pages that groups ask for.
    pub direct: Mutex<Health>,
    /// Told when a check may have become due before its interval is over.
    pub wake_checks: Notify,
    epoch: AtomicUsize,
}

impl Context {
    /// To be called after any change to a selection or to health.
    pub fn changed(&self) {
        self.epoch.fetch_add(1, Ordering::Release);
        self.wake_checks.notify_one();
    }

    pub fn epoch(&self) -> usize {
        self.epoch.load(Ordering::Acquire)
    }
}
