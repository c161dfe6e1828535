//! UDP flows: each datagram finds its association, or starts one.

pub(super) mod association;
mod held;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::choice::Choice;
use super::{Inbound, dns};
use crate::config::{Network, Target};
use crate::datapath::{Replier, UdpIngress};
use crate::dns::{Carrier, Entrance};
use crate::flow::{InboundKind, Metadata};
use crate::net::Address;
use crate::sniff::Quic;
use association::{Association, Pushed};
use held::{Held, Opening};

/// Public servers end a stream that brings a larger datagram, so those travel apart.
const SERVER_LIMIT: usize = 16_384;
/// Pairs of client and destination whose exit is remembered; others are decided each time.
const MAX_ROUTES: usize = 8192;
/// Further ones for pairs with a sniffed name, which could not be decided again.
const MAX_SNIFFED_ROUTES: usize = 4096;
const SWEEP: Duration = Duration::from_secs(10);

/// A client and a destination.
type Pair = (SocketAddr, SocketAddr);

/// The way back to clients.
pub trait Replies: Clone + Send + Sync + Unpin + 'static {
    /// Sends datagrams under the address `from`, without waiting. Returns how many went.
    fn send(&self, from: SocketAddr, to: SocketAddr, datagrams: &[&[u8]]) -> usize;

    /// Tells a client, if there is a way to, that `from` has refused `length` bytes.
    fn refuse(&self, _from: SocketAddr, _to: SocketAddr, _length: usize) {}
}

impl Replies for Replier {
    fn send(&self, from: SocketAddr, to: SocketAddr, datagrams: &[&[u8]]) -> usize {
        Self::send(self, from, to, datagrams)
    }

    fn refuse(&self, from: SocketAddr, to: SocketAddr, length: usize) {
        Self::refuse(self, from, to, length);
    }
}

pub async fn serve(inbound: Arc<Inbound>, mut ingress: UdpIngress, replier: Replier) {
    let mut flows = UdpFlows::new(inbound, InboundKind::Lan, replier);
    let mut sweeps = tokio::time::interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (mut now, due) = (None, flows.next_due());
        tokio::select! {
            biased;
            _ = sweeps.tick() => flows.sweep(),
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => flows.release_due(),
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
    inbound_kind: InboundKind,
    replies: R,
    /// Keeps each pair on its exit whatever reloads do, and spares most datagrams the rules.
    routes: HashMap<Pair, Route>,
    held: Held,
    associations: HashMap<Cone, Arc<Association>>,
    dropped: CancellationToken,
}

/// Its associations end with it.
impl<R> Drop for UdpFlows<R> {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

struct Route {
    exit: Target,
    /// `None` if the flow is rejected.
    association: Option<Arc<Association>>,
    /// Only a flow's first datagrams show it.
    sniffed: Option<Arc<str>>,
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
    pub fn new(inbound: Arc<Inbound>, inbound_kind: InboundKind, replies: R) -> Self {
        Self {
            inbound,
            inbound_kind,
            replies,
            routes: HashMap::new(),
            held: Held::default(),
            associations: HashMap::new(),
            dropped: CancellationToken::new(),
        }
    }

    pub fn forward(&mut self, now: Instant, client: SocketAddr, to: SocketAddr, data: &[u8]) {
        let pair = (client, to);
        if to.port() == dns::PORT && self.intercept(pair, data) {
            return;
        }
        let Some(route) = self.routes.get_mut(&pair) else {
            return self.open(now, pair, data);
        };
        route.used = now;
        let oversize = data.len() > SERVER_LIMIT;
        let association = route.association.as_ref().filter(|_| !oversize);
        match association.map_or(Pushed::Ended, |it| it.push(now, to, data)) {
            Pushed::Queued => {}
            Pushed::Dropped => self.inbound.counters.udp_dropped.add(1),
            Pushed::Ended => {
                let (sniffed, exit) = (route.sniffed.clone(), oversize.then(|| route.exit.clone()));
                self.route(now, pair, sniffed, exit, data);
            }
        }
    }

    /// Returns whether the datagram is a DNS query, and will be answered.
    fn intercept(&self, (client, to): Pair, data: &[u8]) -> bool {
        let query = (self.inbound_kind == InboundKind::Lan)
            .then(|| self.inbound.intercept(client.ip(), data));
        let Some(query) = query.flatten() else {
            return false;
        };
        let replies = self.replies.clone();
        let origin = (client.ip(), Entrance::Intercepted, Carrier::Datagram);
        self.inbound.answer(query, origin, move |reply| {
            replies.send(to, client, &[&reply]);
        });
        true
    }

    /// For a pair that has no route.
    fn open(&mut self, now: Instant, pair: Pair, data: &[u8]) {
        let is_hello = || Quic::recognises(data) && self.inbound.wants_name(&self.metadata(pair));
        if !self.held.holds(pair) && !is_hello() {
            self.route(now, pair, None, None, data);
        } else if let Some(opening) = self.held.push(now, pair, data) {
            self.release(now, &opening);
        }
    }

    /// When [`Self::release_due`] must be called.
    pub fn next_due(&self) -> Option<Instant> {
        self.held.next_due()
    }

    pub fn release_due(&mut self) {
        let now = Instant::now();
        while let Some(opening) = self.held.pop_due(now) {
            self.release(now, &opening);
        }
    }

    fn release(&mut self, now: Instant, opening: &Opening) {
        for data in &opening.datagrams {
            self.route(now, opening.pair, opening.name.clone(), None, data);
        }
    }

    fn metadata(&self, (client, to): Pair) -> Metadata {
        self.inbound
            .describe(self.inbound_kind, Network::Udp, client, &Address::Ip(to))
    }

    /// Sends a datagram through `exit`, or else the one that the rules name, and remembers which.
    fn route(
        &mut self,
        now: Instant,
        pair: Pair,
        sniffed: Option<Arc<str>>,
        exit: Option<Target>,
        data: &[u8],
    ) {
        let (client, to) = pair;
        let metadata = Metadata {
            name: sniffed,
            ..self.metadata(pair)
        };
        let mut choice = self.inbound.decide(&metadata);
        choice.target = exit.unwrap_or(choice.target);
        let (exit, oversize) = (choice.target.clone(), data.len() > SERVER_LIMIT);
        let association = match self.inbound.outbounds.resolve(exit.clone()) {
            Target::Reject => {
                self.replies.refuse(to, client, data.len());
                None
            }
            Target::RejectDrop => None,
            _ => {
                let cone = Cone {
                    client,
                    exit: exit.clone(),
                    ipv6: to.is_ipv6(),
                    oversize,
                };
                let open = self.associations.get(&cone);
                let joined = open.map(|open| (open.clone(), open.push(now, to, data)));
                let joined = joined.filter(|(_, pushed)| *pushed != Pushed::Ended);
                let joined = joined.or_else(|| self.start(now, cone, &metadata, choice, to, data));
                if !matches!(joined, Some((_, Pushed::Queued))) {
                    self.inbound.counters.udp_dropped.add(1);
                }
                joined.map(|(association, _)| association)
            }
        };
        let limit = MAX_ROUTES + metadata.name.as_ref().map_or(0, |_| MAX_SNIFFED_ROUTES);
        let has_room = self.routes.len() < limit || self.routes.contains_key(&pair);
        if has_room && !oversize && (association.is_some() || metadata.name.is_some()) {
            let route = Route {
                exit,
                association,
                sniffed: metadata.name,
                used: now,
            };
            self.routes.insert(pair, route);
        }
    }

    fn start(
        &mut self,
        now: Instant,
        cone: Cone,
        metadata: &Metadata,
        choice: Choice,
        to: SocketAddr,
        data: &[u8],
    ) -> Option<(Arc<Association>, Pushed)> {
        let inbound = self.inbound.clone();
        let Some(permit) = inbound.udp_admission.admit(cone.client.ip()) else {
            warn!(
                "refusing UDP flows from {}: too many are open",
                cone.client.ip()
            );
            inbound.counters.flows_shed.add(1);
            return None;
        };
        // Flows that fail at once must not fill the table between sweeps.
        if self.associations.len() >= 2 * super::MAX_UDP_FLOWS {
            self.forget_ended();
        }
        let association = Arc::new(Association::new(cone.client, now, &inbound.counters));
        // Queued before its task exists, the first datagram cannot be missed.
        let pushed = association.push(now, to, data);
        let (running, replies) = (association.clone(), self.replies.clone());
        let listed = inbound.list(metadata, choice);
        let dropped = self.dropped.clone();
        self.inbound.spawn(async move {
            let _held = (permit, inbound.counters.udp_flows.hold(1));
            tokio::select! {
                () = running.run(&inbound, &listed, to, replies) => {}
                () = dropped.cancelled() => {}
            }
        });
        self.associations.insert(cone, association.clone());
        Some((association, pushed))
    }

    /// To be called every few seconds.
    pub fn sweep(&mut self) {
        self.release_due();
        self.forget_ended();
    }

    fn forget_ended(&mut self) {
        let (now, limit) = (Instant::now(), self.inbound.udp_timeout());
        self.routes.retain(|_, route| {
            route.association.take_if(|it| it.has_ended());
            let (is_carried, is_recent) = (route.association.is_some(), now - route.used < limit);
            match route.sniffed {
                Some(_) => is_carried || is_recent,
                None => is_carried && is_recent,
            }
        });
        self.associations
            .retain(|_, association| !association.has_ended());
        self.routes.shrink_to(self.routes.len() * 2);
        self.associations.shrink_to(self.associations.len() * 2);
    }
}
