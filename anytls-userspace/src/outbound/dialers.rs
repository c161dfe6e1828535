//! Makes the nodes' pools, and sees those of retired nodes out.

use std::collections::VecDeque;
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
    draining: Arc<Mutex<VecDeque<Arc<Dialer>>>>,
    drains: TaskTracker,
}

impl Dialers {
    pub fn new(connect: Connect, counters: Arc<Counters>) -> Self {
        Self {
            connect,
            counters,
            draining: Arc::default(),
            drains: TaskTracker::new(),
        }
    }

    pub fn open(&self, node: Arc<Node>) -> Arc<Dialer> {
        let connector = (self.connect)(node.clone());
        Arc::new(Dialer::new(node, connector, self.counters.clone()))
    }

    pub fn drain(&self, dialer: Arc<Dialer>) {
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

    pub fn draining(&self) -> Vec<Arc<Dialer>> {
        self.draining.lock().iter().cloned().collect()
    }

    /// Cuts the flows that still drain, and joins every task.
    pub async fn close(&self) {
        for dialer in self.draining() {
            dialer.close().await;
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
        let dialers = Dialers::new(Box::new(|_| Arc::<Server>::default()), counters.clone());
        let mut clients = Vec::new();
        for _ in 0..=MAX_DRAINING {
            let dialer = dialers.open(Arc::new(node("old", PoolOptions::default())));
            let mut client = Client::open(dialer.clone(), port::ECHO, Patience::Full);
            client.echo(b"ping").await;
            dialers.drain(dialer);
            clients.push(client);
        }
        assert_eq!(clients.remove(0).failure().await, (Error::Retired, false));
        pass(59 * 60_000).await;
        assert_eq!(counters.dialers.get(), MAX_DRAINING);
        clients[0].echo(b"still here").await;
        pass(61_000).await;
        assert_eq!((counters.dialers.get(), counters.sessions.get()), (0, 0));
    }
}
