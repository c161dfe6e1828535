//! Makes the nodes' pools, and closes those of retired nodes once their flows have ended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::anytls::{Connector, Pool, Remembered};
use crate::config::Node;
use crate::stats::Counters;

/// How long flows may go on through a node that has been changed or removed.
const DRAIN_LIMIT: Duration = Duration::from_hours(1);
/// Past this many draining pools, the oldest is closed.
const MAX_DRAINING: usize = 64;

pub type Connect = Box<dyn Fn(Arc<Node>, Arc<Remembered>) -> Arc<dyn Connector> + Send + Sync>;

pub struct Pools {
    connect: Connect,
    counters: Arc<Counters>,
    draining: Arc<Mutex<VecDeque<Arc<Pool>>>>,
    drains: TaskTracker,
    /// Told when a pool is made, and when one has drained.
    changed: Arc<Notify>,
}

impl Pools {
    pub fn new(connect: Connect, counters: Arc<Counters>, changed: Arc<Notify>) -> Self {
        Self {
            connect,
            counters,
            draining: Arc::default(),
            drains: TaskTracker::new(),
            changed,
        }
    }

    pub fn open(&self, node: Arc<Node>, remembered: Arc<Remembered>) -> Arc<Pool> {
        self.changed.notify_one();
        let connector = (self.connect)(node.clone(), remembered);
        Arc::new(Pool::new(node, connector, self.counters.clone()))
    }

    pub fn drain(&self, pool: Arc<Pool>) {
        pool.retire();
        let report = pool.report();
        if report.sessions + report.dials_in_flight == 0 {
            return;
        }
        let (draining, changed) = (self.draining.clone(), self.changed.clone());
        let evicted = {
            let mut list = draining.lock();
            list.push_back(pool.clone());
            let busy = |pool: &Arc<Pool>| pool.report().streams > 0;
            let crowded =
                report.streams > 0 && list.iter().filter(|pool| busy(pool)).count() > MAX_DRAINING;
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
            if timeout(DRAIN_LIMIT, pool.drained()).await.is_err() {
                pool.close().await;
            }
            draining.lock().retain(|other| !Arc::ptr_eq(other, &pool));
            changed.notify_one();
        });
    }

    pub fn draining(&self) -> Vec<Arc<Pool>> {
        self.draining.lock().iter().cloned().collect()
    }

    /// Cuts the flows that still drain, and joins every task.
    pub async fn close(&self) {
        for pool in self.draining() {
            pool.close().await;
        }
        self.drains.close();
        self.drains.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::anytls::Patience;
    use crate::anytls::testing::{Client, Server, node, pass, port};
    use crate::config::PoolOptions;
    use crate::flow::Error;

    #[tokio::test(start_paused = true)]
    async fn retired_pools_are_bounded_in_number_and_in_time() {
        let counters = Arc::<Counters>::default();
        let pools = Pools::new(
            Box::new(|_, _| Arc::<Server>::default()),
            counters.clone(),
            Arc::default(),
        );
        let mut clients = Vec::new();
        for _ in 0..=MAX_DRAINING {
            let pool = pools.open(
                Arc::new(node("old", PoolOptions::default())),
                Arc::default(),
            );
            let mut client = Client::open(pool.clone(), port::ECHO, Patience::Full);
            client.echo(b"ping").await;
            pools.drain(pool);
            clients.push(client);
        }
        assert_eq!(clients.remove(0).failure().await, (Error::Retired, false));
        pass(59 * 60_000).await;
        assert_eq!(counters.pools.get(), MAX_DRAINING);
        clients[0].echo(b"still here").await;
        pass(61_000).await;
        assert_eq!((counters.pools.get(), counters.sessions.get()), (0, 0));
    }
}
