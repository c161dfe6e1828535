//! The list of open flows, from which those that fail pass into the history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::failed::{FailedFlow, History};
use super::metered::Metered;
use super::record::{Matched, Record};
use crate::flow::{Error, Metadata};
use crate::stats::Counters;

/// Bounded by the inbound's limits on open flows.
pub struct Flows {
    counters: Arc<Counters>,
    table: Mutex<OpenFlows>,
    history: Mutex<History>,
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
    has_failed: AtomicBool,
}

impl Flows {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self {
            counters,
            table: Mutex::default(),
            history: Mutex::default(),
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
            has_failed: AtomicBool::new(false),
        }
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Record>> {
        self.table.lock().open.values().cloned().collect()
    }

    /// Newest first.
    pub fn failed(&self) -> Vec<FailedFlow> {
        self.history.lock().recent()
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

    /// Enters the flow in the history. A client that leaves is no failure by itself.
    pub fn fail(&self, error: &Error) {
        if !matches!(error, Error::Client(_)) {
            self.has_failed.store(true, Ordering::Relaxed);
            let (record, error) = (self.record.clone(), error.clone());
            self.flows.history.lock().add(record, Some(error));
        }
    }

    /// Completes when someone asks for the flow to be closed.
    pub fn closed(&self) -> impl Future<Output = ()> {
        self.record.close.notified()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.flows.table.lock().open.remove(&self.record.id);
        // A site that hangs raises no error: its client gives up, or its UDP flow expires.
        let is_unanswered = self.record.bytes_down.get() == 0 && self.record.bytes_up.get() > 0;
        if is_unanswered && !*self.has_failed.get_mut() {
            self.flows.history.lock().add(self.record.clone(), None);
        }
    }
}
