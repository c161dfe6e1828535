//! Measures memory against `memory-budget`, and reports what has been shed for it.

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::warn;

use crate::memory::{BpfObjects, MIB, budget, resident_bytes};
use crate::net::socket::ledger;
use crate::stats::Counters;

/// For how long, in seconds, shedding is reported as a trouble.
const RECENT: u64 = 600;
/// Maps grow slowly, and are measured in one round out of this many.
const MAP_ROUNDS: usize = 4;
/// Rounds for which the budget must be too small before that is reported. Loading rules takes
/// memory for a moment.
const LASTING: usize = 20;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MemoryStatus {
    pub budget_bytes: u64,
    /// Resident memory, and the next two.
    pub used_bytes: u64,
    pub map_bytes: u64,
    pub socket_bytes: u64,
    /// Flows and DNS queries that were turned away.
    pub refused: u64,
    /// Stalled transfers that were reset.
    pub reset: u64,
    pub last_shed_age_seconds: Option<u64>,
    /// Set while the daemon and its maps alone leave too little for traffic.
    pub needed_bytes: Option<u64>,
}

#[derive(Default)]
pub struct MemoryWatch {
    bpf: Mutex<BpfObjects>,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    rounds: usize,
    rounds_too_small: usize,
    refused: usize,
    reset: usize,
    last_shed: Option<Instant>,
}

impl MemoryWatch {
    /// It blocks, and is due twice a second.
    pub fn measure(&self, counters: &Counters) {
        let budget = budget();
        let is_maps_turn = self.history.lock().rounds.is_multiple_of(MAP_ROUNDS);
        let maps = is_maps_turn.then(|| self.bpf.lock().bytes()).flatten();
        if let Some(resident) = resident_bytes() {
            let maps = maps.unwrap_or(budget.usage().maps);
            budget.record(resident, maps, counters.buffered_bytes.get());
        }
        let mut reset = ledger().audit();
        counters.flows_shed.add(reset.len());

        let (usage, limit) = (budget.usage(), budget.limits().budget);
        let mib = limit / MIB;
        let mut history = self.history.lock();
        history.rounds = history.rounds.wrapping_add(1);
        history.reset += reset.len();
        let has_refused = std::mem::replace(&mut history.refused, usage.refusals) != usage.refusals;
        if has_refused || !reset.is_empty() {
            history.last_shed = Some(Instant::now());
        }
        if has_refused {
            warn!("`memory-budget` ({mib} MiB) is short: refusing the busiest devices' new flows");
        }
        reset.sort_unstable();
        reset.dedup();
        for device in reset {
            warn!(
                "`memory-budget` ({mib} MiB) is exceeded: resetting stalled transfers of {device}"
            );
        }
        let before = history.rounds_too_small;
        history.rounds_too_small = if usage.needed > limit {
            LASTING.min(before + 1)
        } else {
            0
        };
        if before < LASTING && history.rounds_too_small == LASTING {
            warn!("{}", too_small(limit as u64, usage.needed as u64));
        }
    }

    pub fn status(&self) -> MemoryStatus {
        let (usage, history) = (budget().usage(), self.history.lock());
        MemoryStatus {
            budget_bytes: budget().limits().budget as u64,
            used_bytes: usage.total as u64,
            map_bytes: usage.maps as u64,
            socket_bytes: usage.sockets as u64,
            refused: history.refused as u64,
            reset: history.reset as u64,
            last_shed_age_seconds: history.last_shed.map(|at| at.elapsed().as_secs()),
            needed_bytes: (history.rounds_too_small == LASTING).then_some(usage.needed as u64),
        }
    }
}

impl MemoryStatus {
    pub fn trouble(&self) -> Option<String> {
        let recently = self.last_shed_age_seconds.filter(|age| *age < RECENT);
        let shed = recently.map(|age| {
            format!(
                "`memory-budget` ran short {age} s ago: {} flows refused, {} reset",
                self.refused, self.reset
            )
        });
        shed.or_else(|| Some(too_small(self.budget_bytes, self.needed_bytes?)))
    }
}

fn too_small(budget: u64, needed: u64) -> String {
    let [budget, needed] = [budget, needed].map(|bytes| bytes.div_ceil(MIB as u64));
    format!("`memory-budget` is {budget} MiB, and the gateway needs {needed} with these rules")
}
