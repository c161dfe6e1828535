//! Takes flows from clients, and gives each to the exit that the rules name.

mod acceptor;
mod arrival;
mod choice;
mod client;
mod dns;
mod mixed;
mod sniffing;
#[cfg(test)]
mod steady_state;
mod tcp;
mod udp;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::config::{Config, KeepAlive};
use crate::datapath::{Datapath, Listeners};
use crate::dns::Dns;
use crate::flows::Flows;
pub use crate::net::{Admission, Permit};
use crate::outbound::Outbounds;
use crate::route::Router;
use crate::stats::Counters;
use acceptor::Acceptor;
pub use dns::DnsListener;
pub use mixed::MixedPorts;

const MAX_TCP_FLOWS: usize = 32_768;
const MAX_UDP_FLOWS: usize = 8192;
/// Descriptors that flows leave for sessions and everything else.
const RESERVED_DESCRIPTORS: usize = 2048;

pub struct Inbound {
    pub flows: Arc<Flows>,
    counters: Arc<Counters>,
    datapath: Option<Arc<Datapath>>,
    dns: Arc<Dns>,
    outbounds: Arc<Outbounds>,
    router: Arc<Router>,
    settings: Mutex<Settings>,
    tcp_admission: Admission,
    udp_admission: Admission,
    dns_admission: Admission,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

#[derive(Clone, Copy)]
struct Settings {
    udp_timeout: Duration,
    keep_alive: KeepAlive,
    /// Nodes are given the names that we answered with real addresses.
    is_enhanced: bool,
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
            settings: Mutex::new(Settings::of(config)),
            tcp_admission: Admission::new(tcp_flow_limit()),
            udp_admission: Admission::new(MAX_UDP_FLOWS),
            dns_admission: Admission::new(dns::MAX_QUERIES),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }
    }

    /// Affects new flows only.
    pub fn apply(&self, config: &Config) {
        *self.settings.lock() = Settings::of(config);
    }

    /// Serves the flows that the datapath steers to us.
    pub fn serve_lan(self: &Arc<Self>, listeners: Listeners) -> io::Result<()> {
        for listener in listeners.tcp {
            self.spawn(tcp::serve(self.clone(), Acceptor::new(listener)?));
        }
        for ingress in listeners.udp {
            self.spawn(udp::serve(self.clone(), ingress, listeners.replier.clone()));
        }
        Ok(())
    }

    /// Stops listening and cancels every flow.
    pub async fn close(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Runs `work` until it ends or we stop.
    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        // Boxed, or the wrapper would hold room for it twice.
        self.tasks.spawn(
            self.stopping
                .clone()
                .run_until_cancelled_owned(Box::pin(work)),
        );
    }

    fn settings(&self) -> Settings {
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
