//! What one TCP socket takes of the memory budget, and how large its buffers may be.
//!
//! Bytes that a socket has queued cannot be taken back, so a buffer is granted before it fills.
//! While the budget can grant what the kernel's own tuning asks for, nothing is changed.

#![expect(
    unsafe_code,
    reason = "another thread inspects the socket by its number"
)]

use std::net::IpAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::buffers::Direction::{Receive, Send};
use super::buffers::{self, Buffer, Direction, SMALL_RECEIVE_BUFFER};
use crate::memory::{Budget, Claim, Held};

/// Unsent bytes that a TCP socket may queue. It keeps kernel memory small behind a slow peer, and
/// control frames from waiting behind megabytes.
pub const UNSENT_LIMIT: u32 = 256 * 1024;
/// The kernel's default.
pub const USUAL_RECEIVE_BUFFER: usize = 128 * 1024;
/// What any socket may have without a grant, by [`Direction`].
const SMALL: [usize; 2] = [SMALL_RECEIVE_BUFFER, 16 * 1024];
/// The same for a busy socket while the budget is crowded: one TLS record.
const SMALLEST: usize = 16 * 1024;
/// A socket that moves less than this costs no system call.
const FIRST_STEP: usize = 8 * 1024;
/// The kernel adds writes to its last packet up to this size, however small the buffer is.
const LARGEST_PACKET: usize = 64 * 1024;
/// The kernel's objects for a socket, and our TLS state for one that we have dialled.
pub(super) const KERNEL_COST: usize = 4 * 1024;
const DIALLED_COST: usize = 7 * 1024;
/// Audits with no byte moved after which a socket is quiet.
const QUIET: u8 = 2;

pub struct Account {
    budget: &'static Budget,
    /// The client, for a socket that we have accepted.
    pub device: Option<IpAddr>,
    /// Bytes moved since the last review, and how many call for the next. By [`Direction`].
    unreviewed: [AtomicUsize; 2],
    step: [AtomicUsize; 2],
    unsent_limit: AtomicUsize,
    /// Since the last audit.
    has_moved: AtomicBool,
    is_send_reviewed: AtomicBool,
    is_send_small: AtomicBool,
    /// `None` once the socket is closed.
    state: Mutex<Option<State>>,
}

struct State {
    /// `None` until it has connected.
    socket: Option<RawFd>,
    sides: [Side; 2],
    quiet_audits: u8,
    _held: [Held; 2],
}

#[derive(Clone, Copy, Default)]
struct Side {
    claim: Claim,
    /// Since the socket last gave its grant back.
    moved: usize,
    /// Absent while the kernel tunes the buffer.
    fixed: Option<Fixed>,
}

#[derive(Clone, Copy)]
struct Fixed {
    size: usize,
    /// What the kernel had tuned it to. It grows a receive buffer only when the speed sets a new
    /// record, so it would never find its way back there.
    tuned: usize,
}

impl Account {
    pub fn new(budget: &'static Budget, device: Option<IpAddr>) -> Self {
        let heap = if device.is_some() { 0 } else { DIALLED_COST };
        Self {
            budget,
            device,
            unreviewed: Default::default(),
            step: [FIRST_STEP; 2].map(AtomicUsize::new),
            unsent_limit: (UNSENT_LIMIT as usize).into(),
            has_moved: true.into(),
            is_send_reviewed: false.into(),
            is_send_small: false.into(),
            state: Mutex::new(Some(State {
                socket: None,
                sides: Default::default(),
                quiet_audits: 0,
                _held: [budget.hold_kernel(KERNEL_COST), budget.hold_heap(heap)],
            })),
        }
    }

    /// Before a dial: whether the socket may start with the usual receive buffer.
    pub fn grant_usual_buffer(&self) -> bool {
        let is_granted = self.budget.unproven_allowance(Claim::default()) >= USUAL_RECEIVE_BUFFER;
        if let Some(state) = &mut *self.state.lock() {
            let receiving = &mut state.sides[Receive as usize];
            if is_granted {
                let claim = Claim {
                    granted: USUAL_RECEIVE_BUFFER,
                    ..Claim::default()
                };
                self.budget.change(&mut receiving.claim, claim);
            } else {
                let (size, tuned) = (SMALL_RECEIVE_BUFFER, USUAL_RECEIVE_BUFFER);
                receiving.fixed = Some(Fixed { size, tuned });
            }
        }
        is_granted
    }

    /// # Safety
    ///
    /// `socket` must stay open until the next call, or [`Self::close`].
    pub unsafe fn attach(&self, socket: RawFd) {
        if let Some(state) = &mut *self.state.lock()
            && state.socket.replace(socket).is_none()
            && let Some(fixed) = state.sides[Receive as usize].fixed
        {
            state.act(|socket| buffers::resize(socket, Receive, fixed.size));
        }
    }

    pub fn close(&self) {
        if let Some(mut state) = self.state.lock().take() {
            for side in &mut state.sides {
                self.budget.change(&mut side.claim, Claim::default());
            }
        }
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().is_some()
    }

    /// Only the socket's owner calls this, so the counts need no atomic addition.
    #[inline]
    pub fn record(&self, direction: Direction, bytes: usize) {
        let unreviewed = &self.unreviewed[direction as usize];
        let total = unreviewed.load(Relaxed) + bytes;
        unreviewed.store(total, Relaxed);
        self.has_moved.store(true, Relaxed);
        if total >= self.step[direction as usize].load(Relaxed) {
            self.review(direction);
        }
    }

    /// Grants the send buffer anew, for a socket that may now queue this many unsent bytes.
    pub fn set_unsent_limit(&self, bytes: usize) {
        self.unsent_limit.store(bytes, Relaxed);
        self.review(Send);
    }

    /// Before a write. Returns whether it must be a packet of its own for the buffer's size to hold.
    #[inline]
    pub fn prepare_write(&self, bytes: impl FnOnce() -> usize) -> bool {
        if !self.is_send_reviewed.load(Relaxed) && bytes() >= FIRST_STEP {
            self.review(Send);
        }
        self.is_send_small.load(Relaxed)
    }

    /// Gives a busy direction the buffer that it wants, or as much of it as the budget allows.
    #[cold]
    fn review(&self, direction: Direction) {
        let index = direction as usize;
        let Some(state) = &mut *self.state.lock() else {
            return;
        };
        let Some(buffer) = state.act(buffers::inspect).map(|both| both[index]) else {
            return;
        };
        let side = &mut state.sides[index];
        side.moved = (side.moved).saturating_add(self.unreviewed[index].swap(0, Relaxed));
        let unproven = self.budget.unproven_allowance(side.claim);
        let proven = self.budget.proven_allowance(side.claim, side.moved);
        let least = if self.budget.is_crowded() {
            SMALLEST
        } else {
            SMALL[index]
        };
        let allowed = unproven.max(proven).max(least);
        let unsent: usize = self.unsent_limit.load(Relaxed);
        let (grant, is_fixed) = match direction {
            Receive => {
                let tuned = side.fixed.map_or(buffer.size, |fixed| fixed.tuned);
                (
                    tuned.min(allowed),
                    tuned > allowed || allowed <= SMALL[index],
                )
            }
            // Its size means little, since the kernel queues only what is in flight or unsent.
            Send if 2 * (buffer.queued + unsent) <= allowed => (buffer.queued + unsent, false),
            Send => ((2 * buffer.queued).clamp(least, allowed), true),
        };
        let claim = Claim {
            queued: buffer.queued,
            granted: if grant > SMALL[index] { grant } else { 0 },
            is_proven: proven >= grant,
        };
        self.budget.change(&mut side.claim, claim);
        self.apply(state, direction, buffer, grant, is_fixed);
    }

    fn apply(&self, state: &mut State, direction: Direction, now: Buffer, size: usize, fix: bool) {
        let index = direction as usize;
        let before = state.sides[index].fixed;
        let tuned = before.map_or(now.size, |fixed| fixed.tuned);
        state.sides[index].fixed = fix.then_some(Fixed { size, tuned });
        if before.map_or(fix, |fixed| fixed.size != size) {
            state.act(|socket| buffers::resize(socket, direction, size));
        }
        if before.is_some() && !fix {
            let fixed = state.sides.map(|side| side.fixed.is_some());
            state.act(|socket| buffers::tune(socket, fixed));
        }
        // The larger the budget, the less one socket's growth matters.
        let slack = self.budget.limits().budget / 4096;
        let step = (size / 2).max(if fix { 0 } else { slack });
        self.step[index].store(step, Relaxed);
        if direction == Send {
            self.is_send_reviewed.store(true, Relaxed);
            (self.is_send_small).store(fix && size < 2 * LARGEST_PACKET, Relaxed);
        }
    }

    /// Measures the socket if it may have changed, or if `anyway`. A quiet one gives its grants back
    /// if `take_back`. Returns what it holds, if it is quiet with bytes waiting.
    pub fn audit(&self, anyway: bool, take_back: bool) -> Option<usize> {
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        state.quiet_audits = if self.has_moved.swap(false, Relaxed) {
            0
        } else {
            QUIET.min(state.quiet_audits + 1)
        };
        let is_quiet = state.quiet_audits == QUIET;
        let gives_back = |claim: Claim| is_quiet && take_back && claim.granted > 0;
        let is_due = |side: &Side| side.claim.queued > 0 || gives_back(side.claim);
        if is_quiet && !anyway && !state.sides.iter().any(is_due) {
            return None;
        }
        let both = state.act(buffers::inspect)?;
        for direction in [Receive, Send] {
            let (index, buffer) = (direction as usize, both[direction as usize]);
            let mut claim = state.sides[index].claim;
            claim.queued = buffer.queued;
            if gives_back(claim) {
                (claim.granted, state.sides[index].moved) = (0, 0);
                self.apply(state, direction, buffer, SMALL[index], true);
            }
            self.budget.change(&mut state.sides[index].claim, claim);
        }
        Some(both[0].queued + both[1].queued).filter(|queued| is_quiet && *queued > 0)
    }

    /// Returns whether there was a connection to reset.
    pub fn reset(&self) -> bool {
        let state = self.state.lock();
        (state.as_ref()).is_some_and(|state| state.act(buffers::reset).is_some())
    }
}

impl State {
    /// A call that fails leaves a buffer as it was, and the next audit counts what it holds.
    fn act<T>(&self, call: impl FnOnce(BorrowedFd<'_>) -> std::io::Result<T>) -> Option<T> {
        // SAFETY: the socket is open by the contract of `attach`, and our lock holds off its end.
        call(unsafe { BorrowedFd::borrow_raw(self.socket?) }).ok()
    }
}
