//! Which thread a session runs on: a busy one gets a core, and a quiet one goes back home.

use std::time::Duration;

use crate::cores::{self, Away};

/// The time over which bytes are counted. Empty buffers are kept as long, for the next burst.
pub const PERIOD: Duration = Duration::from_secs(1);
/// Bytes in a period at which a move has paid for itself, and below which it is undone.
const BUSY: usize = 1024 * 1024;
const QUIET: usize = 128 * 1024;

#[derive(Default)]
pub struct Placement {
    away: Option<Away>,
    /// Since the period began, or a flow had the session to itself.
    moved: usize,
    due: bool,
}

impl Placement {
    pub fn is_away(&self) -> bool {
        self.away.is_some()
    }

    pub fn is_due(&self) -> bool {
        self.due
    }

    pub fn record(&mut self, bytes: usize) {
        let before = self.moved;
        self.moved = before.saturating_add(bytes);
        self.due |= !self.is_away() && before < BUSY && self.moved >= BUSY;
    }

    pub fn end_period(&mut self) {
        self.due |= std::mem::take(&mut self.moved) < QUIET && self.is_away();
    }

    /// Most flows are short, and those are cheapest on the thread that accepted them.
    pub fn start_afresh(&mut self) {
        (self.moved, self.due) = (0, self.is_away());
    }

    /// Moves the calling task to a bulk thread, or back. Returns whether its thread has changed.
    pub async fn switch_thread(&mut self) -> bool {
        self.due = false;
        if let Some(away) = self.away.take() {
            cores::return_home(away).await;
            return true;
        }
        self.away = cores::leave_home().await;
        self.is_away()
    }
}
