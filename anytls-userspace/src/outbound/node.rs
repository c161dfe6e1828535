//! One node: its pool, and how it is doing.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::health::Health;
use super::ipv6::Ipv6Record;
use super::pools::Pools;
use crate::anytls::{NodeReport, Pool, Remembered};
use crate::config::Node;

/// A node outlives reloads and updates, with its pool and its health, for as long as it is the same.
pub struct NodeExit {
    pub node: Arc<Node>,
    pub health: Mutex<Health>,
    pub(super) ipv6: Mutex<Ipv6Record>,
    pub remembered: Arc<Remembered>,
    slot: Mutex<PoolSlot>,
}

enum PoolSlot {
    /// Most nodes of a subscription never carry a flow.
    Unused,
    Live(Arc<Pool>),
    Retired,
}

/// How a node is doing, by its flows and its checks together. Every view shows this.
#[derive(Clone, Debug)]
pub struct Condition {
    pub state: NodeState,
    pub has_worked: bool,
    pub last_error: Option<(Instant, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Untried,
    Up,
    /// The last thing that happened to it was a failure.
    Failing,
    Down,
    Retired,
}

impl NodeExit {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            health: Mutex::default(),
            ipv6: Mutex::default(),
            remembered: Arc::default(),
            slot: Mutex::new(PoolSlot::Unused),
        }
    }

    /// Makes the pool on first use. `None` once the node is retired.
    pub fn open(&self, pools: &Pools) -> Option<Arc<Pool>> {
        let mut slot = self.slot.lock();
        match &*slot {
            PoolSlot::Live(pool) => Some(pool.clone()),
            PoolSlot::Retired => None,
            PoolSlot::Unused => {
                let pool = pools.open(self.node.clone(), self.remembered.clone());
                if let Some(round_trip) = self.health.lock().round_trip {
                    pool.expect_round_trip(round_trip);
                }
                *slot = PoolSlot::Live(pool.clone());
                Some(pool)
            }
        }
    }

    pub fn pool(&self) -> Option<Arc<Pool>> {
        match &*self.slot.lock() {
            PoolSlot::Live(pool) => Some(pool.clone()),
            PoolSlot::Unused | PoolSlot::Retired => None,
        }
    }

    pub fn is_retired(&self) -> bool {
        matches!(*self.slot.lock(), PoolSlot::Retired)
    }

    pub fn retire(&self, pools: &Pools) {
        let slot = std::mem::replace(&mut *self.slot.lock(), PoolSlot::Retired);
        if let PoolSlot::Live(pool) = slot {
            pools.drain(pool);
        }
    }
}

impl Condition {
    /// `pool` is absent for a node that has carried no flow.
    pub fn new(health: &Health, pool: Option<&NodeReport>) -> Self {
        let pool_error = pool.and_then(|pool| pool.last_failure.as_ref());
        let failed = pool_error.map(|(at, _)| *at);
        let last_error = pool_error
            .map(|(at, error)| (*at, error.to_string()))
            .max(health.last_error.clone());
        let carried = pool.and_then(|pool| pool.last_success);
        let worked = carried.max(health.standing(None).last_alive);
        let state = if pool.is_some_and(|pool| pool.retired) {
            NodeState::Retired
        } else if carried > last_error.as_ref().map(|(at, _)| *at) {
            // A flow has got through since the last failure.
            NodeState::Up
        } else if health.is_alive() == Some(false)
            || (failed > worked && pool.is_some_and(|pool| pool.down))
        {
            NodeState::Down
        } else if failed > worked {
            NodeState::Failing
        } else if worked.is_some() {
            NodeState::Up
        } else {
            NodeState::Untried
        };
        Self {
            state,
            has_worked: worked.is_some(),
            last_error,
        }
    }

    /// `None` until something has tried the node. One failure does not undo a success.
    pub fn is_alive(&self) -> Option<bool> {
        match self.state {
            NodeState::Untried => None,
            NodeState::Up => Some(true),
            NodeState::Failing => Some(self.has_worked),
            NodeState::Down | NodeState::Retired => Some(false),
        }
    }
}

impl NodeState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Untried => "untried",
            Self::Up => "up",
            Self::Failing => "failing",
            Self::Down => "down",
            Self::Retired => "retired",
        }
    }
}
