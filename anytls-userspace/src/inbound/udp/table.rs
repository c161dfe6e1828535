//! The UDP flows of one listener: which association each client and destination uses.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, MissedTickBehavior, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::association::{Association, Pushed, Unsent};
use super::held::{Held, Opening, Pair};
use super::replies::Replies;
use crate::config::{Network, SniffKind, Target};
use crate::cores::on_the_second;
use crate::datapath::{Replier, UdpIngress};
use crate::dns::{Carrier, Entrance};
use crate::flow::InboundKind;
use crate::inbound::arrival::Arrival;
use crate::inbound::choice::Choice;
use crate::inbound::state::MAX_UDP_FLOWS;
use crate::inbound::{Inbound, dns};
use crate::net::Address;
use crate::sniff::Quic;

/// Public servers end a stream that brings a larger datagram, so those travel apart.
const SERVER_LIMIT: usize = 16_384;
/// Pairs of client and destination whose exit is remembered; others are decided each time.
const MAX_ROUTES: usize = 8192;
/// Further ones for pairs with a sniffed name, which could not be decided again.
const MAX_SNIFFED_ROUTES: usize = 4096;
const SWEEP: Duration = Duration::from_secs(10);

pub async fn serve(inbound: Arc<Inbound>, mut ingress: UdpIngress, replier: Replier) {
    let (mut flows, mut unsent) = UdpFlows::new(inbound, InboundKind::Lan, replier);
    let mut sweeps = tokio::time::interval_at(on_the_second(Instant::now()), SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let (mut now, due) = (None, flows.next_due());
        tokio::select! {
            biased;
            _ = sweeps.tick() => flows.sweep(),
            () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => flows.release_due(),
            Some(unsent) = unsent.recv() => flows.reroute(unsent),
            received = ingress.recv(|client, to, data| flows.forward(*now.get_or_insert_with(Instant::now), client, Address::Ip(to), data)) => {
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
    associations: HashMap<Key, Arc<Association>>,
    /// Takes at most one message from each association.
    unsent: UnboundedSender<Unsent>,
    dropped: CancellationToken,
}

/// Its associations end with it.
impl<R> Drop for UdpFlows<R> {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

struct Route {
    /// `None` if the rules had to wait for a lookup.
    exit: Option<Target>,
    /// `None` if the flow is rejected.
    association: Option<Arc<Association>>,
    /// Only a flow's first datagrams show it.
    sniffed: Option<Arc<str>>,
    used: Instant,
}

/// What the datagrams of one association have in common.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    client: SocketAddr,
    peers: Peers,
    oversize: bool,
}

#[derive(PartialEq, Eq, Hash)]
enum Peers {
    /// A full cone. A stream serves one address family.
    Any { exit: Target, ipv6: bool },
    /// As the client knows it. Servers differ on how they label replies from a name, so each name
    /// and port has a connected stream, whose replies need no label.
    One(Address),
}

impl<R: Replies> UdpFlows<R> {
    /// What the receiver brings is for [`Self::reroute`].
    pub fn new(
        inbound: Arc<Inbound>,
        inbound_kind: InboundKind,
        replies: R,
    ) -> (Self, UnboundedReceiver<Unsent>) {
        let (unsent, receiver) = unbounded_channel();
        let flows = Self {
            inbound,
            inbound_kind,
            replies,
            routes: HashMap::new(),
            held: Held::default(),
            associations: HashMap::new(),
            unsent,
            dropped: CancellationToken::new(),
        };
        (flows, receiver)
    }

    pub fn reroute(&mut self, Unsent { client, datagrams }: Unsent) {
        let now = Instant::now();
        for (to, data) in datagrams {
            let pair = (client, to);
            let sniffed = self.routes.get(&pair).and_then(|it| it.sniffed.clone());
            self.route(now, pair, sniffed, None, &data);
        }
    }

    pub fn forward(&mut self, now: Instant, client: SocketAddr, to: Address, data: &[u8]) {
        if let Address::Ip(server) = to
            && server.port() == dns::PORT
            && self.intercept(client, server, data)
        {
            return;
        }
        let pair = (client, to);
        let Some(route) = self.routes.get_mut(&pair) else {
            return self.open(now, pair, data);
        };
        route.used = now;
        let oversize = data.len() > SERVER_LIMIT;
        let association = route.association.as_ref().filter(|_| !oversize);
        match association.map_or(Pushed::Ended, |it| it.push(now, &pair.1, data)) {
            Pushed::Queued => {}
            Pushed::Dropped => self.inbound.counters.udp_dropped.add(1),
            Pushed::Ended => {
                let (sniffed, exit) = (
                    route.sniffed.clone(),
                    route.exit.clone().filter(|_| oversize),
                );
                self.route(now, pair, sniffed, exit, data);
            }
        }
    }

    /// Returns whether the datagram is a DNS query, and will be answered.
    fn intercept(&self, client: SocketAddr, server: SocketAddr, data: &[u8]) -> bool {
        let query = (self.inbound_kind == InboundKind::Lan)
            .then(|| self.inbound.intercept(client.ip(), server.ip(), data));
        let Some(query) = query.flatten() else {
            return false;
        };
        let (replies, to) = (self.replies.clone(), Address::Ip(server));
        let origin = (client.ip(), Entrance::Intercepted, Carrier::Datagram);
        self.inbound.answer(query, origin, move |reply| {
            replies.send(&to, client, &[&reply]);
        });
        true
    }

    /// For a pair that has no route.
    fn open(&mut self, now: Instant, pair: Pair, data: &[u8]) {
        let is_hello =
            || Quic::recognises(data) && self.inbound.wants_sniffing(&self.arrive(&pair));
        if !self.held.holds(&pair) && !is_hello() {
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
            self.route(now, opening.pair.clone(), opening.name.clone(), None, data);
        }
    }

    fn arrive(&self, (client, to): &Pair) -> Arrival {
        (self.inbound).arrive(self.inbound_kind, Network::Udp, *client, to.clone())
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
        let (inbound, mut arrival) = (&self.inbound, self.arrive(&pair));
        if let Some(name) = sniffed.clone() {
            inbound.take_sniffed(&mut arrival, name, SniffKind::Quic);
        }
        let mut choice = (!inbound.needs_lookup(&arrival)).then(|| inbound.decide(&arrival));
        if let (Some(choice), Some(exit)) = (&mut choice, exit) {
            choice.target = exit;
        }
        let exit = choice.as_ref().map(|choice| choice.target.clone());
        let association = match exit.clone().map(|exit| inbound.outbounds.resolve(exit)) {
            Some(Target::Reject) => {
                self.replies.refuse(&pair.1, pair.0, data.len());
                None
            }
            Some(Target::RejectDrop) => None,
            _ => self.send(now, arrival, choice, data),
        };
        let limit = MAX_ROUTES + sniffed.as_ref().map_or(0, |_| MAX_SNIFFED_ROUTES);
        let has_room = self.routes.len() < limit || self.routes.contains_key(&pair);
        if has_room && data.len() <= SERVER_LIMIT && (association.is_some() || sniffed.is_some()) {
            let route = Route {
                exit,
                association,
                sniffed,
                used: now,
            };
            self.routes.insert(pair, route);
        }
    }

    /// Gives a datagram to the association that fits it, which may be a new one.
    fn send(
        &mut self,
        now: Instant,
        arrival: Arrival,
        choice: Option<Choice>,
        data: &[u8],
    ) -> Option<Arc<Association>> {
        let peers = match (&arrival.asked, &choice) {
            (Address::Ip(to), Some(choice)) if choice.destination == arrival.asked => Peers::Any {
                exit: choice.target.clone(),
                ipv6: to.is_ipv6(),
            },
            (asked, _) => Peers::One(asked.clone()),
        };
        let key = Key {
            client: arrival.metadata.source,
            peers,
            oversize: data.len() > SERVER_LIMIT,
        };
        let open = self.associations.get(&key);
        let joined = open.map(|open| (open.clone(), open.push(now, &arrival.asked, data)));
        let joined = joined.filter(|(_, pushed)| *pushed != Pushed::Ended);
        let joined = joined.or_else(|| self.start(now, key, arrival, choice, data));
        if !matches!(joined, Some((_, Pushed::Queued))) {
            self.inbound.counters.udp_dropped.add(1);
        }
        joined.map(|(association, _)| association)
    }

    fn start(
        &mut self,
        now: Instant,
        key: Key,
        arrival: Arrival,
        choice: Option<Choice>,
        data: &[u8],
    ) -> Option<(Arc<Association>, Pushed)> {
        let (inbound, device) = (self.inbound.clone(), key.client.ip());
        let Some(permit) = inbound.udp_admission.admit(device) else {
            warn!("refusing UDP flows from {device}: too many are open");
            inbound.counters.flows_shed.add(1);
            return None;
        };
        // Flows that fail at once must not fill the table between sweeps.
        if self.associations.len() >= 2 * MAX_UDP_FLOWS {
            self.forget_ended();
        }
        let association = Arc::new(Association::new(key.client, now, &inbound.counters));
        // Queued before its task exists, the first datagram cannot be missed.
        let pushed = association.push(now, &arrival.asked, data);
        let (running, replies) = (association.clone(), self.replies.clone());
        let (dropped, table) = (self.dropped.clone(), self.unsent.clone());
        let decided_by = Arc::downgrade(&inbound.router.rule_set());
        self.inbound.spawn(async move {
            let _held = (permit, inbound.counters.udp_flows.hold(1));
            // After a reload, the exit that the old rules chose may stand for another node.
            if decided_by.as_ptr() != Arc::as_ptr(&inbound.router.rule_set()) {
                return drop(table.send(running.take_unsent(&arrival.asked)));
            }
            tokio::select! {
                unsent = running.run(&inbound, arrival, choice, replies) => if let Some(unsent) = unsent {
                    // This fails only if the listener has closed.
                    let _ = table.send(unsent);
                },
                () = dropped.cancelled() => {}
            }
        });
        self.associations.insert(key, association.clone());
        Some((association, pushed))
    }

    /// To be called every few seconds.
    pub fn sweep(&mut self) {
        self.release_due();
        self.forget_ended();
    }

    fn forget_ended(&mut self) {
        let (now, limit) = (Instant::now(), self.inbound.settings().udp_timeout);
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
