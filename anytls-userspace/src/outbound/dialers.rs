//! The pools of the nodes in use, and those of earlier nodes that still drain.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::anytls::{Connector, Dialer};
use crate::config::Node;
use crate::stats::Counters;

/// How long flows may go on through a node that has been changed or removed.
const DRAIN_LIMIT: Duration = Duration::from_hours(1);
/// Past this many draining pools, the oldest is closed.
const MAX_DRAINING: usize = 64;

pub type Connect = Box<dyn Fn(Arc<Node>) -> Arc<dyn Connector> + Send + Sync>;

pub struct Dialers {
    connect: Connect,
    counters: Arc<Counters>,
    current: Mutex<Current>,
    draining: Arc<Mutex<VecDeque<Arc<Dialer>>>>,
    drains: TaskTracker,
}

#[derive(Default)]
struct Current {
    in_order: Vec<Arc<Dialer>>,
    by_name: HashMap<Arc<str>, Arc<Dialer>>,
}

impl Dialers {
    pub fn new(connect: Connect, counters: Arc<Counters>) -> Self {
        Self {
            connect,
            counters,
            current: Mutex::default(),
            draining: Arc::default(),
            drains: TaskTracker::new(),
        }
    }

    /// Switches to `nodes`, whose names differ. Those that have not changed keep their pools.
    pub fn replace<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) {
        let mut current = self.current.lock();
        let mut old = std::mem::take(&mut *current).by_name;
        for node in nodes {
            let unchanged = old
                .get(&node.name)
                .is_some_and(|dialer| **dialer.node() == *node);
            let dialer = unchanged
                .then(|| old.remove(&node.name))
                .flatten()
                .unwrap_or_else(|| {
                    let node = Arc::new(node.clone());
                    Arc::new(Dialer::new(
                        node.clone(),
                        (self.connect)(node),
                        self.counters.clone(),
                    ))
                });
            current.by_name.insert(node.name.clone(), dialer.clone());
            current.in_order.push(dialer);
        }
        drop(current);
        for dialer in old.into_values() {
            self.drain(dialer);
        }
    }

    fn drain(&self, dialer: Arc<Dialer>) {
        dialer.retire();
        let report = dialer.report();
        if report.sessions + report.dials_in_flight == 0 {
            return;
        }
        let draining = self.draining.clone();
        let evicted = {
            let mut list = draining.lock();
            list.push_back(dialer.clone());
            let busy = |dialer: &Arc<Dialer>| dialer.report().streams > 0;
            let crowded = report.streams > 0
                && list.iter().filter(|dialer| busy(dialer)).count() > MAX_DRAINING;
            crowded
                .then(|| {
                    list.iter()
                        .position(busy)
                        .and_then(|oldest| list.remove(oldest))
                })
                .flatten()
        };
        self.drains.spawn(async move {
            if let Some(evicted) = evicted {
                evicted.close().await;
            }
            if timeout(DRAIN_LIMIT, dialer.drained()).await.is_err() {
                dialer.close().await;
            }
            draining.lock().retain(|other| !Arc::ptr_eq(other, &dialer));
        });
    }

    pub fn get(&self, name: &str) -> Option<Arc<Dialer>> {
        self.current.lock().by_name.get(name).cloned()
    }

    /// The current ones in their config's order, then the draining ones.
    pub fn all(&self) -> Vec<Arc<Dialer>> {
        let mut all = self.current.lock().in_order.clone();
        all.extend(self.draining.lock().iter().cloned());
        all
    }

    /// Cuts every flow and joins every task.
    pub async fn close(&self) {
        let all = self.all();
        *self.current.lock() = Current::default();
        for dialer in all {
            dialer.close().await;
        }
        self.drains.close();
        self.drains.wait().await;
    }
}
