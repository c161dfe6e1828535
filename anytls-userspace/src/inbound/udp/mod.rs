//! UDP flows: each datagram finds its association, or starts one.

pub(super) mod association;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior};
use tracing::warn;

use super::Inbound;
use super::choice::{Choice, Request};
use crate::anytls::wire::address::Address;
use crate::config::{Network, Target};
use crate::datapath::{Replier, UdpIngress};
use crate::flows::Door;
use association::{Association, Pushed};

/// Public servers end a stream that brings a larger datagram, so those travel apart.
const SERVER_LIMIT: usize = 16_384;
/// Pairs of client and destination whose exit is remembered; others are decided each time.
const MAX_ROUTES: usize = 8192;
const SWEEP: Duration = Duration::from_secs(10);

/// The way back to clients.
pub trait Replies: Clone + Send + Sync + Unpin + 'static {
    /// Sends datagrams under the address `from`, without waiting. Returns how many went.
    fn send(&self, from: SocketAddr, to: SocketAddr, datagrams: &[&[u8]]) -> usize;
}

impl Replies for Replier {
    fn send(&self, from: SocketAddr, to: SocketAddr, datagrams: &[&[u8]]) -> usize {
        Self::send(self, from, to, datagrams)
    }
}

pub async fn serve(inbound: Arc<Inbound>, mut ingress: UdpIngress, replier: Replier) {
    let mut flows = UdpFlows::new(inbound, Door::Lan, replier);
    let mut sweeps = tokio::time::interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let mut now = None;
        tokio::select! {
            biased;
            _ = sweeps.tick() => flows.sweep(),
            received = ingress.recv(|client, to, data| flows.forward(*now.get_or_insert_with(Instant::now), client, to, data)) => {
                if let Err(error) = received {
                    warn!("cannot receive UDP: {error}");
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
            }
        }
    }
}

pub struct UdpFlows<R> {
    inbound: Arc<Inbound>,
    door: Door,
    replies: R,
    /// Keeps each pair on its exit whatever reloads do, and spares most datagrams the rules.
    routes: HashMap<(SocketAddr, SocketAddr), Route>,
    associations: HashMap<Cone, Arc<Association>>,
}

struct Route {
    exit: Target,
    association: Arc<Association>,
    used: Instant,
}

#[derive(PartialEq, Eq, Hash)]
struct Cone {
    client: SocketAddr,
    exit: Target,
    /// A stream serves one address family.
    ipv6: bool,
    oversize: bool,
}

impl<R: Replies> UdpFlows<R> {
    pub fn new(inbound: Arc<Inbound>, door: Door, replies: R) -> Self {
        Self {
            inbound,
            door,
            replies,
            routes: HashMap::new(),
            associations: HashMap::new(),
        }
    }

    pub fn forward(&mut self, now: Instant, client: SocketAddr, to: SocketAddr, data: &[u8]) {
        if self.queue(now, client, to, data) != Pushed::Queued {
            self.inbound.counters.udp_dropped.add(1);
        }
    }

    fn queue(&mut self, now: Instant, client: SocketAddr, to: SocketAddr, data: &[u8]) -> Pushed {
        let oversize = data.len() > SERVER_LIMIT;
        let mut exit = None;
        if let Some(route) = self.routes.get_mut(&(client, to)) {
            route.used = now;
            match if oversize {
                Pushed::Ended
            } else {
                route.association.push(now, to, data)
            } {
                Pushed::Ended => exit = oversize.then(|| route.exit.clone()),
                pushed => return pushed,
            }
        }
        let request = Request::new(self.door, Network::Udp, client, &Address::Ip(to));
        let mut choice = self.inbound.decide(&request);
        choice.target = exit.unwrap_or(choice.target);
        let exit = choice.target.clone();
        if exit.rejects() {
            return Pushed::Dropped;
        }

        let cone = Cone {
            client,
            exit: exit.clone(),
            ipv6: to.is_ipv6(),
            oversize,
        };
        let joined = self
            .associations
            .get(&cone)
            .map(|open| (open.clone(), open.push(now, to, data)));
        let joined = joined.filter(|(_, pushed)| *pushed != Pushed::Ended);
        let Some((association, pushed)) =
            joined.or_else(|| self.start(now, cone, &request, choice, to, data))
        else {
            return Pushed::Dropped;
        };
        if !oversize && (self.routes.len() < MAX_ROUTES || self.routes.contains_key(&(client, to)))
        {
            self.routes.insert(
                (client, to),
                Route {
                    exit,
                    association,
                    used: now,
                },
            );
        }
        pushed
    }

    fn start(
        &mut self,
        now: Instant,
        cone: Cone,
        request: &Request,
        choice: Choice,
        to: SocketAddr,
        data: &[u8],
    ) -> Option<(Arc<Association>, Pushed)> {
        let inbound = self.inbound.clone();
        let Some(pass) = inbound.udp_admission.admit(cone.client.ip()) else {
            warn!(
                "refusing UDP flows from {}: too many are open",
                cone.client.ip()
            );
            inbound.counters.flows_shed.add(1);
            return None;
        };
        // Flows that fail at once must not fill the table between sweeps.
        if self.associations.len() >= 2 * super::MAX_UDP_FLOWS {
            self.sweep();
        }
        let association = Arc::new(Association::new(cone.client, now, &inbound.counters));
        // Queued before its task exists, the first datagram cannot be missed.
        let pushed = association.push(now, to, data);
        let (running, replies) = (association.clone(), self.replies.clone());
        let listed = inbound.list(request, choice);
        self.inbound.spawn(async move {
            let _held = (pass, inbound.counters.udp_flows.hold(1));
            running.run(&inbound, &listed, to, replies).await;
        });
        self.associations.insert(cone, association.clone());
        Some((association, pushed))
    }

    /// Forgets what has ended, and gives its memory back.
    pub fn sweep(&mut self) {
        let (now, limit) = (Instant::now(), self.inbound.udp_timeout());
        self.routes
            .retain(|_, route| now - route.used < limit && !route.association.has_ended());
        self.associations
            .retain(|_, association| !association.has_ended());
        self.routes.shrink_to(self.routes.len() * 2);
        self.associations.shrink_to(self.associations.len() * 2);
    }
}
