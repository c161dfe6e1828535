//! The flows that the daemon carries now, for people to list and close.

mod metered;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use metered::Metered;

use crate::config::{Network, Rule};
use crate::flow::Metadata;
use crate::sniff;
use crate::stats::{Counters, Total};

/// Bounded by the inbound's limits on open flows.
pub struct Flows {
    counters: Arc<Counters>,
    table: Mutex<OpenFlows>,
}

#[derive(Default)]
struct OpenFlows {
    last_id: u64,
    open: BTreeMap<u64, Arc<Record>>,
}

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
    /// The node and the session that it was last put on.
    session: Mutex<Option<(Arc<str>, u64)>>,
    /// For a flow that was routed without a name.
    overheard_name: OnceLock<Arc<str>>,
    close: Notify,
}

/// A flow's place in the list, given up on drop.
pub struct Listed {
    flows: Arc<Flows>,
    record: Arc<Record>,
}

impl Flows {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self {
            counters,
            table: Mutex::default(),
        }
    }

    pub fn open(
        self: &Arc<Self>,
        metadata: Metadata,
        rule: Option<Matched>,
        exit: Arc<str>,
    ) -> Listed {
        let opened = Instant::now();
        let mut table = self.table.lock();
        table.last_id += 1;
        let record = Arc::new(Record {
            id: table.last_id,
            metadata,
            rule,
            exit,
            opened,
            bytes_up: Total::default(),
            bytes_down: Total::default(),
            session: Mutex::new(None),
            overheard_name: OnceLock::new(),
            close: Notify::new(),
        });
        table.open.insert(record.id, record.clone());
        Listed {
            flows: self.clone(),
            record,
        }
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Record>> {
        self.table.lock().open.values().cloned().collect()
    }

    pub fn get(&self, id: u64) -> Option<Arc<Record>> {
        self.table.lock().open.get(&id).cloned()
    }

    pub fn count(&self) -> usize {
        self.table.lock().open.len()
    }
}

impl Record {
    pub fn name(&self) -> Option<&str> {
        let name = self.metadata.name.as_ref();
        name.or(self.overheard_name.get()).map(|name| &**name)
    }

    /// Looks for a name in the client's first bytes as they pass, only so that it can be shown.
    fn overhear(&self, first: &[u8]) {
        let flow = &self.metadata;
        if flow.name.is_none()
            && flow.network == Network::Tcp
            && let Ok(name) = sniff::stream(first)
        {
            self.overheard_name.get_or_init(|| name);
        }
    }

    pub fn session(&self) -> Option<(Arc<str>, u64)> {
        self.session.lock().clone()
    }

    /// Asks the flow's task to cut it.
    pub fn close(&self) {
        self.close.notify_one();
    }
}

impl Listed {
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Wraps the flow's local end, from which `first` has been read.
    pub fn meter<E>(&self, endpoint: E, first: &[u8]) -> Metered<E> {
        let counters = self.flows.counters.clone();
        Metered::new(endpoint, self.record.clone(), counters, first)
    }

    /// Completes when someone asks for the flow to be closed.
    pub fn closed(&self) -> impl Future<Output = ()> {
        self.record.close.notified()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.flows.table.lock().open.remove(&self.record.id);
    }
}
