//! What a name can stand for: a node, a group or a built-in target.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::group::GroupExit;
use super::health::{Health, Standing};
use super::pools::Pools;
use super::saved::Selections;
use crate::anytls::Pool;
use crate::config::{Node, Page, Target};

#[derive(Clone)]
pub enum Exit {
    Node(Arc<NodeExit>),
    Group(Arc<GroupExit>),
    BuiltIn(Target),
}

/// A node outlives reloads and updates, with its pool and its health, for as long as it is the same.
pub struct NodeExit {
    pub node: Arc<Node>,
    pub health: Mutex<Health>,
    slot: Mutex<PoolSlot>,
}

enum PoolSlot {
    /// Most nodes of a subscription never carry a flow.
    Unused,
    Live(Arc<Pool>),
    Retired,
}

/// What the choices of all groups depend on, besides the health of their nodes.
#[derive(Default)]
pub struct Context {
    pub selections: Selections,
    /// How DIRECT has fared with the pages that groups ask for.
    pub direct: Mutex<Health>,
    epoch: AtomicUsize,
}

impl Context {
    /// To be called after any change to a selection or to health.
    pub fn changed(&self) {
        self.epoch.fetch_add(1, Ordering::Release);
    }

    pub fn epoch(&self) -> usize {
        self.epoch.load(Ordering::Acquire)
    }
}

impl Exit {
    pub fn name(&self) -> &str {
        match self {
            Self::Node(node) => &node.node.name,
            Self::Group(group) => &group.config.name,
            Self::BuiltIn(target) => target.name(),
        }
    }

    /// The node or built-in target to which it leads right now.
    pub fn end(&self, context: &Context) -> Option<Self> {
        match self {
            Self::Group(group) => group.plan(context).end.clone(),
            end => Some(end.clone()),
        }
    }

    pub fn health<'a>(&'a self, context: &'a Context) -> Option<&'a Mutex<Health>> {
        match self {
            Self::Node(node) => Some(&node.health),
            Self::BuiltIn(Target::Direct) => Some(&context.direct),
            _ => None,
        }
    }

    /// For a node or a built-in target.
    pub fn standing(&self, context: &Context, page: Option<&Page>) -> Standing {
        match self.health(context) {
            Some(health) => health.lock().standing(page),
            None => Health::default().standing(None),
        }
    }

    /// Whether it leads anywhere, as long as nothing is selected.
    pub fn is_usable(&self) -> bool {
        !matches!(self, Self::Group(group) if group.start().is_none())
    }

    /// Whether any node is among what it could lead to.
    pub fn has_nodes(&self) -> bool {
        match self {
            Self::Node(_) => true,
            Self::Group(group) => group.has_nodes,
            Self::BuiltIn(_) => false,
        }
    }
}

impl NodeExit {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            health: Mutex::default(),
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
                let pool = pools.open(self.node.clone());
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
