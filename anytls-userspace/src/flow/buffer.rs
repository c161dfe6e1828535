//! Relay memory: large buffers that each thread lends while bytes move, and small ones for what
//! could not move, which count against one budget.

use std::cell::RefCell;
use std::io::IoSlice;
use std::thread::LocalKey;

use crate::memory;
use crate::stats::{Gauge, Share};

/// The most that one read or write moves, except in a very fast upload.
pub const MAX_BATCH: usize = 256 * 1024;
pub const FAST_BATCH: usize = 1024 * 1024;
/// What a session still moves at a time when memory is short or its peer is slow.
const MIN_BATCH: usize = 16 * 1024;
/// Room beside a batch for TLS overhead, control frames and an unfinished TLS record.
const MARGIN: usize = 128 * 1024;

// Only the pages that have been used take memory.
thread_local! {
    static PLAIN: RefCell<Vec<u8>> = RefCell::new(vec![0; FAST_BATCH + MARGIN]);
    static CIPHER: RefCell<Vec<u8>> = RefCell::new(vec![0; FAST_BATCH + MARGIN]);
}

/// Lends this thread's buffer for plaintext.
pub fn with_plain<R>(work: impl FnOnce(&mut [u8]) -> R) -> R {
    with_plain_for(MAX_BATCH, work)
}

/// The same for a batch of any size up to [`FAST_BATCH`].
pub fn with_plain_for<R>(batch: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
    lend(&PLAIN, |buffer| work(&mut buffer[..batch + MARGIN]))
}

/// Lends this thread's buffer for outgoing TLS records.
pub fn with_cipher<R>(work: impl FnOnce(&mut [u8]) -> R) -> R {
    lend(&CIPHER, work)
}

fn lend<R>(buffer: &'static LocalKey<RefCell<Vec<u8>>>, work: impl FnOnce(&mut [u8]) -> R) -> R {
    buffer.with_borrow_mut(|buffer| work(buffer))
}

/// Whether too many bytes wait in the daemon, or memory is short for another reason.
fn is_spent(waiting: &Gauge) -> bool {
    let budget = memory::budget();
    waiting.get() > budget.limits().waiting_bytes() || budget.is_short()
}

/// A queue of bytes that are waiting for a slow peer or for their own remainder.
#[derive(Debug)]
pub struct Spill {
    bytes: Vec<u8>,
    start: usize,
    charge: Share,
}

impl Spill {
    pub fn new(budget: &Gauge) -> Self {
        Self {
            bytes: Vec::new(),
            start: 0,
            charge: budget.hold(0),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn push(&mut self, more: &[u8]) {
        self.push_all(&[IoSlice::new(more)]);
    }

    /// Grows at most once for all of `pieces`.
    pub fn push_all(&mut self, pieces: &[IoSlice<'_>]) {
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        if self.bytes.capacity() - self.bytes.len() < length {
            self.bytes.drain(..std::mem::take(&mut self.start));
            if self.over_budget() {
                self.bytes.reserve_exact(length);
            } else {
                self.bytes.reserve(length);
            }
        }
        for piece in pieces {
            self.bytes.extend_from_slice(piece);
        }
        self.charge.set(self.bytes.capacity());
    }

    /// Drops bytes from the front. The memory stays for the next push, until [`Self::trim`].
    pub fn consume(&mut self, count: usize) {
        self.start += count;
        if self.is_empty() {
            self.bytes.clear();
            self.start = 0;
            if self.over_budget() {
                self.trim();
            }
        }
    }

    pub fn clear(&mut self) {
        self.consume(self.len());
    }

    /// Gives the memory back if nothing is waiting.
    pub fn trim(&mut self) {
        if self.is_empty() {
            self.bytes = Vec::new();
            self.charge.set(0);
        }
    }

    pub fn over_budget(&self) -> bool {
        is_spent(self.charge.gauge())
    }
}

/// How much to move at a time in one direction. It follows what the receiver takes, so that
/// little is left waiting in front of a slow one.
#[derive(Clone, Copy, Debug)]
pub struct BatchSize(usize);

impl Default for BatchSize {
    fn default() -> Self {
        Self(MIN_BATCH)
    }
}

impl BatchSize {
    pub fn get(self, budget: &Gauge) -> usize {
        if is_spent(budget) { MIN_BATCH } else { self.0 }
    }

    pub fn record(&mut self, moved: usize, left_waiting: bool, most: usize) {
        if left_waiting {
            self.0 = (self.0 / 2).max(MIN_BATCH);
        } else if moved > self.0 / 2 {
            self.0 = (self.0 * 2).min(most);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spill_keeps_order_and_returns_its_memory() {
        let budget = Gauge::default();
        let mut spill = Spill::new(&budget);
        let mut model = Vec::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let more: Vec<u8> = (0..rng.usize(..50)).map(|_| rng.u8(..)).collect();
            spill.push(&more);
            model.extend(more);
            let taken = rng.usize(..=model.len());
            spill.consume(taken);
            model.drain(..taken);
            assert_eq!(spill.bytes(), model);
            assert!(budget.get() >= model.len());
        }
        spill.clear();
        spill.trim();
        assert_eq!(budget.get(), 0);
    }

    #[test]
    fn batches_shrink_when_the_budget_is_spent() {
        let budget = Gauge::default();
        let mut size = BatchSize::default();
        for _ in 0..8 {
            size.record(size.get(&budget), false, MAX_BATCH);
        }
        assert_eq!(size.get(&budget), MAX_BATCH);
        let _others = budget.hold(memory::budget().limits().waiting_bytes() + 1);
        assert_eq!(size.get(&budget), MIN_BATCH);
    }
}
