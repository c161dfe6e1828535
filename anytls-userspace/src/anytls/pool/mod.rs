//! A node's pool of sessions.

mod backoff;
mod demand;
#[cfg(test)]
mod field_tests;
mod history;
mod queues;
mod report;
#[cfg(test)]
mod simulation;
mod state;
mod tasks;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use queues::Waiter;
pub use report::{NodeReport, SessionReport};
use tasks::Driver;

use super::closing;
use super::server_info::ServerInfo;
use super::session::{Outcome, Submission};
use super::stream_flow::StreamFlow;
use super::transport::Connector;
use crate::config::Node;
use crate::flow::{Error, Failure, Flow};
use crate::stats::{Counters, Share};

/// How long a flow waits for a session that works.
const WAIT_LIMIT: Duration = Duration::from_secs(10);
const MAX_RETRIES: u8 = 8;
/// How often [`Pool::is_responsive`] looks for a sign of life.
const LISTEN: Duration = Duration::from_millis(25);

/// Carries flows to one node. Dropping it cuts them; [`Self::close`] also waits for its tasks.
pub struct Pool {
    driver: Arc<Driver>,
    _counted: Share,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// There is no other way, so the flow waits out redials.
    Full,
    /// Another node could take the flow: it comes back after the first failed dial, or once a
    /// missed echo and a new dial have had their time (0.6 s on a short path). Time in which the
    /// server answers other flows does not count.
    Brief,
}

impl Pool {
    pub fn new(node: Arc<Node>, connector: Arc<dyn Connector>, counters: Arc<Counters>) -> Self {
        let counted = counters.pools.hold(1);
        let server = Arc::new(ServerInfo::new(node, counters, connector.remembered()));
        Self {
            driver: Arc::new(Driver::new(server, connector)),
            _counted: counted,
        }
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.driver.server.node
    }

    /// Gives a round trip to go by until a session has measured one.
    pub fn expect_round_trip(&self, round_trip: Duration) {
        self.driver
            .server
            .learned
            .lock()
            .round_trip
            .get_or_insert(round_trip);
    }

    /// Carries a flow until it ends. Dropping the future cuts the flow and frees all that it held.
    /// `device` is the client's address, or `None` for the daemon's own flows.
    ///
    /// Returns whether the destination has sent anything.
    pub async fn relay(
        &self,
        flow: Flow,
        patience: Patience,
        device: Option<IpAddr>,
    ) -> Result<bool, Failure> {
        let server = &self.driver.server;
        if flow.is_udp() && !server.node.udp {
            return Err(Failure::undelivered(Error::NoUdp, flow));
        }
        let mut flow = StreamFlow::new(flow, &server.counters);
        let has_alternative = patience == Patience::Brief;
        let limit = if has_alternative {
            server.brief_wait()
        } else {
            WAIT_LIMIT
        };
        let began = Instant::now();
        let mut deadline = began + limit;
        let mut retries = 0;
        server.counters.streams.add(1);
        let (error, undelivered) = loop {
            let (reply, outcome) = oneshot::channel();
            let waiter = Waiter {
                submission: Submission {
                    flow,
                    reply,
                    retries,
                    device,
                    eager: false,
                },
                deadline,
                last_deadline: deadline.max(began + WAIT_LIMIT),
                has_alternative,
            };
            self.driver.update(|state, now| state.submit(now, waiter));
            match (Pending {
                driver: &self.driver,
                outcome: Some(outcome),
            })
            .wait()
            .await
            {
                Outcome::Finished {
                    endpoint,
                    rest,
                    client_done,
                    complete,
                    replied,
                } => match closing::finish(endpoint, rest, client_done, complete).await {
                    Ok(()) => return Ok(replied),
                    Err(error) => break (error, None),
                },
                Outcome::Failed(error) => break (error, None),
                Outcome::Dismissed(back, error) => break (error, Some(back)),
                Outcome::Undelivered(back, error) => {
                    // A flow may sit unused on a good session for long before that one dies.
                    let now = Instant::now();
                    if retries == 0 && now > deadline + limit {
                        deadline = now + limit;
                    }
                    let refused = matches!(error, Error::Password | Error::Alert(_));
                    let hopeless = refused && {
                        let state = self.driver.state.lock();
                        !state.has_live_session() && (has_alternative || state.is_down())
                    };
                    if retries == MAX_RETRIES || now >= deadline || hopeless {
                        break (error, Some(back));
                    }
                    (flow, retries) = (back, retries + 1);
                    server.counters.stream_retries.add(1);
                }
            }
        };
        if !matches!(error, Error::Client(_) | Error::NoReply | Error::Retired) {
            server.counters.stream_failures.count(error.cause());
        }
        let undelivered = undelivered.and_then(StreamFlow::into_flow);
        Err(Failure { error, undelivered })
    }

    /// When the server last answered an authentication or a heartbeat.
    pub fn last_answer(&self) -> Option<Instant> {
        self.driver.server.last_answer()
    }

    /// Whether the server sends bytes, or answers a heartbeat on an idle session, right now.
    pub async fn is_responsive(&self) -> bool {
        let server = &self.driver.server;
        let (began, bytes) = (Instant::now(), server.bytes_down.get());
        self.driver.update(|state, _| state.verify_idle_session());
        while began.elapsed() < server.patience() && self.driver.state.lock().has_live_session() {
            tokio::time::sleep(LISTEN).await;
            if server.bytes_down.get() > bytes || server.last_answer() >= Some(began) {
                return true;
            }
        }
        false
    }

    /// The server has refused a connection that was not the pool's. Returns whether the pool's own
    /// may be the reason, in which case its spares give way.
    pub fn give_way(&self) -> bool {
        let mut has_sessions = false;
        self.driver.update(|state, now| {
            has_sessions = state.has_live_session();
            if has_sessions {
                state.give_way(now);
            }
        });
        has_sessions
    }

    pub fn report(&self) -> NodeReport {
        self.driver.state.lock().report()
    }

    pub fn sessions(&self) -> Vec<SessionReport> {
        self.driver.state.lock().session_reports(Instant::now())
    }

    /// Retires the sessions whose address or route has changed, and makes the rest suspect.
    pub fn network_changed(&self) {
        self.driver.update(|state, _| {
            state.recheck_paths(|socket| self.driver.connector.check_path(socket));
        });
    }

    /// Takes no more flows, and closes each session as its streams end.
    pub fn retire(&self) {
        self.driver.update(|state, _| state.retire());
        self.driver.stop_dials.cancel();
        self.driver.tasks.close();
    }

    /// Completes when a retired pool's last task has ended.
    pub async fn drained(&self) {
        self.driver.tasks.wait().await;
    }

    /// Cuts every stream, closes every session and joins every task.
    pub async fn close(&self) {
        self.abort();
        self.drained().await;
    }

    fn abort(&self) {
        self.retire();
        for session in self.driver.state.lock().sessions.values() {
            session
                .handle
                .order(|orders| orders.abort = Some(Error::Retired));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.abort();
    }
}

/// A submitted flow. If it is dropped while still in the queue, it leaves at once.
struct Pending<'a> {
    driver: &'a Arc<Driver>,
    outcome: Option<oneshot::Receiver<Outcome>>,
}

impl Pending<'_> {
    async fn wait(mut self) -> Outcome {
        let outcome = match &mut self.outcome {
            Some(receiver) => receiver.await.ok(),
            None => None,
        };
        self.outcome = None;
        outcome.unwrap_or(Outcome::Failed(Error::Closed))
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.outcome.take().is_some() {
            self.driver.update(|state, _| {
                state
                    .queues
                    .dismiss(&Error::Closed, |waiter| waiter.submission.reply.is_closed());
            });
        }
    }
}
