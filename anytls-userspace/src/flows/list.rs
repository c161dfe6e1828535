//! The list of open flows.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::metered::Metered;
use super::record::{Matched, Record};
use crate::flow::Metadata;
use crate::stats::Counters;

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
        let mut table = self.table.lock();
        table.last_id += 1;
        let record = Arc::new(Record::new(table.last_id, metadata, rule, exit));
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
