//! What all listeners share: the parts that they hand flows to, the limits, and the flows' tasks.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::retry::Unreached;
use crate::config::{Config, KeepAlive};
use crate::datapath::Datapath;
use crate::dns::Dns;
use crate::flows::Flows;
use crate::net::Admission;
use crate::outbound::Outbounds;
use crate::route::Router;
use crate::stats::Counters;

const MAX_TCP_FLOWS: usize = 32_768;
pub const MAX_UDP_FLOWS: usize = 8192;
/// Queries that may wait for their answers, from all clients.
const MAX_QUERIES: usize = 4096;
/// About what a flow and a query take of the heap. Sockets and sessions are counted apart.
const FLOW_COST: usize = 4 * 1024;
const QUERY_COST: usize = 2 * 1024;
/// Descriptors that flows leave for sessions and everything else.
const RESERVED_DESCRIPTORS: usize = 2048;

pub struct Inbound {
    pub flows: Arc<Flows>,
    pub(super) counters: Arc<Counters>,
    pub(super) datapath: Option<Arc<Datapath>>,
    pub(super) dns: Arc<Dns>,
    pub(super) outbounds: Arc<Outbounds>,
    pub(super) router: Arc<Router>,
    pub(super) unreached: Unreached,
    settings: Mutex<Settings>,
    pub(super) tcp_admission: Admission,
    pub(super) udp_admission: Admission,
    pub(super) dns_admission: Admission,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub udp_timeout: Duration,
    pub keep_alive: KeepAlive,
    /// Nodes are given the names that we answered with real addresses.
    pub is_enhanced: bool,
}

impl Settings {
    fn of(config: &Config) -> Self {
        Self {
            udp_timeout: config.udp_timeout,
            keep_alive: config.keep_alive,
            is_enhanced: config.dns.is_enhanced(),
        }
    }
}

impl Inbound {
    pub fn new(
        config: &Config,
        router: Arc<Router>,
        datapath: Option<Arc<Datapath>>,
        dns: Arc<Dns>,
        outbounds: Arc<Outbounds>,
        counters: Arc<Counters>,
    ) -> Self {
        Self {
            flows: Arc::new(Flows::new(counters.clone())),
            counters,
            datapath,
            dns,
            outbounds,
            router,
            unreached: Unreached::default(),
            settings: Mutex::new(Settings::of(config)),
            tcp_admission: Admission::costing(tcp_flow_limit(), FLOW_COST),
            udp_admission: Admission::costing(MAX_UDP_FLOWS, FLOW_COST),
            dns_admission: Admission::costing(MAX_QUERIES, QUERY_COST),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }
    }

    /// Affects new flows only.
    pub fn apply(&self, config: &Config) {
        *self.settings.lock() = Settings::of(config);
    }

    /// Stops listening and cancels every flow.
    pub async fn close(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Runs `work` until it ends or we stop.
    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        // Boxed, or the wrapper would hold room for it twice.
        self.tasks.spawn(
            self.stopping
                .clone()
                .run_until_cancelled_owned(Box::pin(work)),
        );
    }

    pub(super) fn settings(&self) -> Settings {
        *self.settings.lock()
    }
}

/// Under a low limit on descriptors, each flow may need a session's as well as its own.
fn tcp_flow_limit() -> usize {
    let allowed = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
    let allowed = usize::try_from(allowed).unwrap_or(usize::MAX);
    allowed
        .saturating_sub(RESERVED_DESCRIPTORS)
        .max(allowed / 8 * 3)
        .min(MAX_TCP_FLOWS)
}
