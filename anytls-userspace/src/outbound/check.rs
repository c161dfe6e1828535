//! One check of a node: a heartbeat, and a page if one is given. Neither wakes the node's pool.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tokio_util::either::Either;

use super::Check;
use super::exits::Exits;
use super::group::Exit;
use super::node::NodeExit;
use super::relay::Outbounds;
use super::stream::Stream;
use super::tunnel::Tunnel;
use crate::anytls::{Patience, Pool, TlsConnector, examine};
use crate::config::{Node, Page, Target};
use crate::flow::{Error, Flow};
use crate::net::http::{self, Url};
use crate::stats::{Counters, Gauge};

/// For all the checks that people have asked for.
const TESTS_AT_ONCE: usize = 16;

/// Finds out which nodes work, for groups to go by.
pub struct Checks {
    pub(super) exits: Arc<Exits>,
    outbounds: Arc<Outbounds>,
    pub(super) tests: Arc<Semaphore>,
    in_flight: Gauge,
}

/// What a check asks for.
#[derive(Clone)]
pub struct Trial {
    pub page: Option<Page>,
    /// For the heartbeat, and again for the page.
    pub limit: Duration,
    /// Whether a failure counts against the node. A dashboard's short time-out should not.
    pub counts: bool,
}

impl Checks {
    pub fn new(outbounds: Arc<Outbounds>) -> Self {
        Self {
            exits: outbounds.exits.clone(),
            outbounds,
            tests: Arc::new(Semaphore::new(TESTS_AT_ONCE)),
            in_flight: Gauge::default(),
        }
    }

    /// How many are under way. Each has a connection that is in no pool.
    pub fn in_flight(&self) -> usize {
        self.in_flight.get()
    }

    /// Checks a node or a built-in target, records what it finds, and returns the latency.
    pub(super) async fn check(
        self: &Arc<Self>,
        end: &Exit,
        trial: &Trial,
    ) -> Result<Duration, String> {
        let _counted = self.in_flight.hold(1);
        let outcome = match (end, &trial.page) {
            (Exit::Node(node), _) => self.check_node(node, trial).await,
            (Exit::BuiltIn(Target::Direct), Some(page)) => {
                let outcome = self.load_page(None, page, trial.limit).await;
                self.exits
                    .context
                    .direct
                    .lock()
                    .read_page(Instant::now(), page, outcome.clone());
                outcome
            }
            _ => return Err("there is nothing to test without a node or a URL".into()),
        };
        if let Some(health) = end.health(&self.exits.context) {
            let check = Check {
                time: unix_time(SystemTime::now()),
                latency_ms: outcome.as_ref().ok().copied().map(milliseconds),
            };
            health.lock().record(Instant::now(), check);
        }
        self.exits.context.changed();
        outcome
    }

    async fn check_node(
        self: &Arc<Self>,
        node: &Arc<NodeExit>,
        trial: &Trial,
    ) -> Result<Duration, String> {
        let (resolver, remembered) = (self.exits.addresses.clone(), node.remembered.clone());
        let heartbeat = examine(node.node.clone(), resolver, remembered, drop);
        let (message, error) = match timeout(trial.limit, heartbeat).await {
            Ok(Ok(round_trip)) => {
                node.health.lock().answer(Instant::now(), round_trip);
                if let Some(pool) = node.pool() {
                    pool.expect_round_trip(round_trip);
                }
                let Some(page) = &trial.page else {
                    return Ok(round_trip);
                };
                let outcome = self.load_page(Some(node), page, trial.limit).await;
                if outcome.is_ok() || trial.counts {
                    node.health
                        .lock()
                        .read_page(Instant::now(), page, outcome.clone());
                }
                return outcome;
            }
            Ok(Err(error)) => (error.to_string(), error),
            Err(_) if !trial.counts => return Err(late(trial.limit)),
            Err(_) => (late(trial.limit), Error::Timeout),
        };
        self.exits
            .blame_for_check(node, &error, message.clone())
            .await;
        Err(message)
    }

    /// Times a HEAD request, from a new connection to the answer. One failure may be chance, so a
    /// second try gets what is left of `limit`.
    async fn load_page(
        self: &Arc<Self>,
        node: Option<&NodeExit>,
        page: &Page,
        limit: Duration,
    ) -> Result<Duration, String> {
        let url = Url::parse(page.url.expose()).map_err(|error| error.to_string())?;
        let once = async || {
            let began = Instant::now();
            let stream = match node {
                Some(node) => self.lone_stream(node, &url),
                None => {
                    self.outbounds
                        .connect(&Target::Direct, url.address.clone())
                        .await?
                }
            };
            match http::head(&url, stream).await? {
                status if page.accepts(status.as_u16()) => Ok(began.elapsed()),
                status => Err(http::Error::Status(status)),
            }
        };
        let twice = async {
            match once().await {
                Err(http::Error::Io(_)) => once().await,
                outcome => outcome,
            }
        };
        let outcome = match timeout(limit, Box::pin(twice)).await {
            Ok(outcome) => outcome.map_err(|error| error.to_string()),
            Err(_) => Err(late(limit)),
        };
        outcome.map_err(|error| format!("the test URL failed: {error}"))
    }

    /// A stream on a pool of its own, which ends with it and which the counters do not see.
    fn lone_stream(&self, exit: &NodeExit, url: &Url) -> Stream {
        let mut node = Node::clone(&exit.node);
        node.pool.min_idle = Some(0);
        let (node, counters) = (Arc::new(node), Arc::new(Counters::default()));
        let connector = TlsConnector::new(
            node.clone(),
            self.exits.addresses.clone(),
            counters.buffered_bytes.clone(),
            exit.remembered.clone(),
        );
        let pool = Pool::new(node, Arc::new(connector), counters);
        let to = url.address.clone();
        Either::Right(Tunnel::open(|far| async move {
            let relayed = pool
                .relay(Flow::tcp(far, to, Vec::new()), Patience::Full, None)
                .await;
            relayed.map(drop).map_err(|failure| failure.error)
        }))
    }
}

fn late(limit: Duration) -> String {
    format!("no answer within {} ms", limit.as_millis())
}

/// At least 1, since dashboards read 0 as a failure.
pub fn milliseconds(latency: Duration) -> u32 {
    latency.as_millis().max(1).try_into().unwrap_or(u32::MAX)
}

pub fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .map_or(0, |since| since.as_secs())
}
