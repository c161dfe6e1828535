//! One flow: how it was routed, and how far it has got.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::config::{Network, Rule};
use crate::flow::Metadata;
use crate::sniff;
use crate::stats::Total;

/// A rule's own words, copied so that a long flow does not keep an old rule set in memory.
#[derive(Clone)]
pub struct Matched {
    pub kind: &'static str,
    pub payload: Box<str>,
}

impl From<&Rule> for Matched {
    fn from(rule: &Rule) -> Self {
        Self {
            kind: rule.kind,
            payload: rule.payload.clone(),
        }
    }
}

pub struct Record {
    pub id: u64,
    pub metadata: Metadata,
    /// Absent if the mode decided.
    pub rule: Option<Matched>,
    /// What the rule names: a node, a group or `DIRECT`.
    pub exit: Arc<str>,
    pub opened: Instant,
    pub bytes_up: Total,
    pub bytes_down: Total,
    /// The node that it was last given to, and its session there if it has got one.
    pub(super) node: Mutex<Option<(Arc<str>, Option<u64>)>>,
    /// For a flow that was routed without a name.
    overheard_name: OnceLock<Arc<str>>,
    pub(super) close: Notify,
}

impl Record {
    pub(super) fn new(id: u64, metadata: Metadata, rule: Option<Matched>, exit: Arc<str>) -> Self {
        Self {
            id,
            metadata,
            rule,
            exit,
            opened: Instant::now(),
            bytes_up: Total::default(),
            bytes_down: Total::default(),
            node: Mutex::new(None),
            overheard_name: OnceLock::new(),
            close: Notify::new(),
        }
    }

    pub fn name(&self) -> Option<&str> {
        let name = self.metadata.name.as_ref();
        name.or(self.overheard_name.get()).map(|name| &**name)
    }

    /// Looks for a name in the client's first bytes as they pass, only so that it can be shown.
    pub(super) fn overhear(&self, first: &[u8]) {
        let flow = &self.metadata;
        if flow.name.is_none()
            && flow.network == Network::Tcp
            && let Ok(name) = sniff::stream(first)
        {
            self.overheard_name.get_or_init(|| name);
        }
    }

    pub fn node(&self) -> Option<Arc<str>> {
        self.node.lock().as_ref().map(|(node, _)| node.clone())
    }

    pub fn session(&self) -> Option<u64> {
        self.node.lock().as_ref()?.1
    }

    /// Asks the flow's task to cut it.
    pub fn close(&self) {
        self.close.notify_one();
    }
}
