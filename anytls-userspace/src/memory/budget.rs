//! How much of the budget is left, and who may have it.
//!
//! The *load* is what traffic takes. It is counted as it comes and goes, because a flood is faster
//! than any measurement. The *base* is all the rest, and is measured.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::limits::{KIB, Limits, MIB};

/// The load may always take this much, so that large rule lists cannot stop all traffic.
pub const MIN_ROOM: usize = 6 * MIB;
/// Leaves the arithmetic below far from overflowing.
const MAX_BUDGET: usize = usize::MAX / 8;
/// A device may hold this many times what is left free.
const TIMES_FREE: usize = 3;
/// A device with fewer flows than this has not caused a shortage, and is served through it.
const FEW_FLOWS: usize = 64;
/// More than a client's kernel usually takes in for a program that does not read.
const PROOF_OF_READING: usize = 256 * KIB;

static BUDGET: Budget = Budget::new(MAX_BUDGET);

/// The process's own. It has no limit until one is set.
pub fn budget() -> &'static Budget {
    &BUDGET
}

#[derive(Debug)]
pub struct Budget {
    limit: AtomicUsize,
    base: AtomicUsize,
    maps: AtomicUsize,
    /// Bytes that waited in the daemon at the last measurement.
    waiting: AtomicUsize,
    /// Estimates for open flows and sessions: in our heap, and in the kernel.
    heap: AtomicUsize,
    kernel: AtomicUsize,
    /// The sums of all [`Claim`]s.
    queued: AtomicUsize,
    unfilled: AtomicUsize,
    unproven: AtomicUsize,
    /// Bytes of waiting datagrams, in all and by the last byte of their device's address.
    datagrams: AtomicUsize,
    datagrams_by_device: [AtomicUsize; 256],
    refusals: AtomicUsize,
}

/// Part of the load, given back on drop.
#[derive(Debug)]
pub struct Held {
    level: &'static AtomicUsize,
    bytes: usize,
}

/// What one direction of a socket takes of the budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// What the kernel holds for it.
    pub queued: usize,
    /// What the kernel may come to hold.
    pub granted: usize,
    /// It has moved enough to show that its reader reads.
    pub is_proven: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub total: usize,
    pub maps: usize,
    pub sockets: usize,
    /// What the budget would have to be to leave [`MIN_ROOM`] for traffic.
    pub needed: usize,
    /// Flows and queries that were turned away so far.
    pub refusals: usize,
}

impl Budget {
    pub const fn new(limit: usize) -> Self {
        Self {
            limit: AtomicUsize::new(limit),
            base: AtomicUsize::new(0),
            maps: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
            heap: AtomicUsize::new(0),
            kernel: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
            unfilled: AtomicUsize::new(0),
            unproven: AtomicUsize::new(0),
            datagrams: AtomicUsize::new(0),
            datagrams_by_device: [const { AtomicUsize::new(0) }; 256],
            refusals: AtomicUsize::new(0),
        }
    }

    /// One that no other test shares, with a base of `base` MiB.
    #[cfg(test)]
    pub fn for_test(mib: usize, base: usize) -> &'static Self {
        let budget = Box::leak(Box::new(Self::new(mib * MIB)));
        budget.record(base * MIB, 0, 0);
        budget
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes.min(MAX_BUDGET), Relaxed);
    }

    pub fn limits(&self) -> Limits {
        let budget = self.limit.load(Relaxed);
        Limits { budget }
    }

    /// Takes in a measurement. `waiting` is the part of `resident` that holds bytes on their way.
    pub fn record(&self, resident: usize, maps: usize, waiting: usize) {
        self.maps.store(maps, Relaxed);
        self.waiting.store(waiting, Relaxed);
        self.base.store(self.base_with(resident), Relaxed);
    }

    fn base_with(&self, resident: usize) -> usize {
        let load = self.heap.load(Relaxed) + self.waiting.load(Relaxed);
        resident.saturating_sub(load) + self.maps.load(Relaxed)
    }

    pub fn usage(&self) -> Usage {
        let base = self.base.load(Relaxed);
        Usage {
            total: base + self.load(),
            maps: self.maps.load(Relaxed),
            sockets: self.sockets(),
            needed: base + MIN_ROOM,
            refusals: self.refusals.load(Relaxed),
        }
    }

    fn sockets(&self) -> usize {
        self.kernel.load(Relaxed) + self.queued.load(Relaxed)
    }

    fn load(&self) -> usize {
        self.heap.load(Relaxed) + self.waiting.load(Relaxed) + self.sockets()
    }

    /// What the load may take.
    fn room(&self) -> usize {
        (self.limits().budget.saturating_sub(self.base.load(Relaxed))).max(MIN_ROOM)
    }

    fn free(&self) -> usize {
        self.room().saturating_sub(self.load())
    }

    /// What is free and has not been granted to a socket.
    fn spare(&self) -> usize {
        self.free().saturating_sub(self.unfilled.load(Relaxed))
    }

    /// Whether buffers should be as small as they can be.
    pub fn is_short(&self) -> bool {
        self.free() < self.room() / 8
    }

    /// By how much the load is past the point at which stalled transfers are reset.
    pub fn excess(&self) -> usize {
        (self.load()).saturating_sub(self.room() + self.limits().budget / 8)
    }

    /// Whether the process, with this much resident, still leaves room for traffic.
    pub fn fits(&self, resident: usize) -> bool {
        self.base_with(resident) + self.load().max(MIN_ROOM) <= self.limits().budget
    }

    pub fn hold_heap(&'static self, bytes: usize) -> Held {
        Held::new(&self.heap, bytes)
    }

    pub fn hold_kernel(&'static self, bytes: usize) -> Held {
        Held::new(&self.kernel, bytes)
    }

    /// One more flow or query that takes `cost` of the heap, for a device that has `open` of them.
    pub fn admit(&'static self, open: usize, cost: usize) -> Option<Held> {
        let ceiling = self.room() + self.limits().budget / 16 * 3;
        if open * cost < TIMES_FREE * self.free() || (open < FEW_FLOWS && self.load() < ceiling) {
            return Some(self.hold_heap(cost));
        }
        self.refusals.fetch_add(1, Relaxed);
        None
    }

    /// Whether `device` is within its share of the waiting datagrams with `bytes` more.
    pub fn has_room_for_datagram(&self, device: IpAddr, bytes: usize) -> bool {
        let free = (self.limits().datagram_bytes()).saturating_sub(self.datagrams.load(Relaxed));
        self.datagrams_of(device).load(Relaxed) + bytes <= TIMES_FREE * free
    }

    /// Counts the waiting datagrams of one queue: in all, and for its device.
    pub fn hold_datagrams(&'static self, device: IpAddr) -> [Held; 2] {
        [&self.datagrams, self.datagrams_of(device)].map(|level| Held::new(level, 0))
    }

    fn datagrams_of(&self, device: IpAddr) -> &AtomicUsize {
        let last = match device {
            IpAddr::V4(ip) => ip.octets()[3],
            IpAddr::V6(ip) => ip.octets()[15],
        };
        &self.datagrams_by_device[usize::from(last)]
    }

    /// The buffer that a socket which has `claim` may have if nothing shows that its reader reads.
    /// All of those share a sixth of the room, since each may be about to stall.
    pub fn unproven_allowance(&self, claim: Claim) -> usize {
        let others = (self.unproven.load(Relaxed)).saturating_sub(claim.unproven());
        let left = (self.room() / 6).saturating_sub(others);
        left.min(self.spare() + claim.unfilled()) / 12
    }

    /// The buffer that it has earned by moving `moved` bytes. Past the proof, it grows as fast as
    /// TCP's slow start.
    pub fn proven_allowance(&self, claim: Claim, moved: usize) -> usize {
        let share = (self.spare() + claim.bytes()) / (TIMES_FREE + 1) * TIMES_FREE;
        // Some growth in every round trip, or a server with BBR would take the path for full.
        let early = (moved / 2).min(self.spare().saturating_sub(self.room() / 2));
        share.min(early.max(moved.saturating_sub(PROOF_OF_READING).saturating_mul(2)))
    }

    /// Whether half of the room is taken or granted.
    pub fn is_crowded(&self) -> bool {
        self.spare() < self.room() / 2
    }

    /// Whether quiet sockets should give back what they were granted. `usual` is a new one's buffer.
    pub fn wants_grants_back(&self, usual: usize) -> bool {
        self.is_crowded() || self.unproven_allowance(Claim::default()) < usual
    }

    /// Replaces a claim. The default one stands for none.
    pub fn change(&self, claim: &mut Claim, new: Claim) {
        let old = std::mem::replace(claim, new);
        adjust(&self.queued, old.queued, new.queued);
        adjust(&self.unfilled, old.unfilled(), new.unfilled());
        adjust(&self.unproven, old.unproven(), new.unproven());
    }
}

impl Claim {
    fn bytes(self) -> usize {
        self.granted.max(self.queued)
    }

    fn unfilled(self) -> usize {
        self.granted.saturating_sub(self.queued)
    }

    fn unproven(self) -> usize {
        if self.is_proven { 0 } else { self.bytes() }
    }
}

impl Held {
    fn new(level: &'static AtomicUsize, bytes: usize) -> Self {
        adjust(level, 0, bytes);
        Self { level, bytes }
    }

    pub fn set(&mut self, bytes: usize) {
        adjust(self.level, std::mem::replace(&mut self.bytes, bytes), bytes);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.set(0);
    }
}

fn adjust(level: &AtomicUsize, old: usize, new: usize) {
    if new != old {
        // Wrapping addition also subtracts.
        level.fetch_add(new.wrapping_sub(old), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COST: usize = 8 * KIB;

    fn flood(budget: &'static Budget) -> Vec<Held> {
        (0..).map_while(|open| budget.admit(open, COST)).collect()
    }

    #[test]
    fn a_flood_of_flows_stays_within_the_budget_and_leaves_room_for_others() {
        let budget = Budget::for_test(32, 12);
        let floods = [flood(budget), flood(budget), flood(budget)];
        assert_eq!(floods.each_ref().map(Vec::len), [1920, 480, 120]);
        assert!(budget.usage().total <= 32 * MIB && budget.is_short());

        let others: Vec<_> = (0..20).map(|_| flood(budget)).collect();
        assert!(others[..12].iter().all(|flows| flows.len() == FEW_FLOWS));
        assert_eq!(
            (budget.usage().total, budget.usage().refusals),
            (38 * MIB, 23)
        );
        drop((floods, others));
        assert_eq!(budget.usage().total, 12 * MIB);
    }

    #[test]
    fn a_base_that_outgrows_the_budget_does_not_stop_traffic() {
        let budget = Budget::for_test(32, 50);
        assert_eq!(flood(budget).len(), MIN_ROOM / 4 * 3 / COST);
        assert_eq!((budget.usage().needed, budget.excess()), (56 * MIB, 0));
    }

    #[test]
    fn what_the_estimates_miss_is_found_by_the_next_measurement() {
        let budget = Budget::for_test(32, 12);
        let _flows = budget.hold_heap(4 * MIB);
        budget.record(23 * MIB, 3 * MIB, MIB);
        assert_eq!((budget.usage().total, budget.free()), (26 * MIB, 6 * MIB));
    }

    #[test]
    fn fast_flows_come_to_equal_buffers_within_the_budget() {
        for count in [1, 2, 10] {
            let budget = Budget::for_test(32, 12);
            let mut claims = vec![Claim::default(); count];
            for turn in 0..100 * count {
                let claim = &mut claims[turn % count];
                let new = Claim {
                    granted: budget.proven_allowance(*claim, usize::MAX),
                    is_proven: true,
                    queued: 0,
                };
                budget.change(claim, new);
                assert!(budget.spare() > 0);
            }
            let fair = 20 * MIB / (TIMES_FREE * count + 1) * TIMES_FREE;
            assert!(
                claims
                    .iter()
                    .all(|it| it.granted.abs_diff(fair) < fair / 10)
            );
        }
    }
}
