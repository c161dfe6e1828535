//! One client socket's traffic through one exit, carried by one stream at a time: a full cone, or
//! all that goes to one name.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::replies::Replies;
use crate::config::Target;
use crate::flow::{Datagram, DatagramEndpoint, DatagramQueue, Flow, Sharing, UdpFlow};
use crate::flows::Listed;
use crate::inbound::Inbound;
use crate::inbound::arrival::Arrival;
use crate::inbound::choice::Choice;
use crate::memory::budget;
use crate::net::Address;
use crate::stats::Counters;

/// How long a flow of DNS or NTP alone may be silent; most are one question from a new port.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Association {
    client: SocketAddr,
    state: Mutex<State>,
}

struct State {
    queue: DatagramQueue,
    /// The exit that waits for a datagram.
    reader: Option<Waker>,
    active: Instant,
    only_lookups: bool,
    /// By the current stream.
    was_read: bool,
    ended: bool,
}

/// Datagrams that were waiting for an exit when a reload removed it. The new rules may send each
/// peer's to a different exit, so they go back to the table of flows.
pub struct Unsent {
    pub client: SocketAddr,
    /// Oldest first, each with its destination as the client knows it.
    pub datagrams: Vec<(Address, Box<[u8]>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    Queued,
    Dropped,
    /// The datagram needs a new association.
    Ended,
}

impl Association {
    pub fn new(client: SocketAddr, now: Instant, counters: &Counters) -> Self {
        let queue = DatagramQueue::new(&counters.buffered_bytes, budget(), client.ip());
        Self {
            client,
            state: Mutex::new(State {
                queue,
                reader: None,
                active: now,
                only_lookups: true,
                was_read: false,
                ended: false,
            }),
        }
    }

    pub fn push(&self, now: Instant, to: &Address, data: &[u8]) -> Pushed {
        let (peer, port) = match to {
            Address::Ip(to) => (Some(*to), to.port()),
            Address::Name(_, port) => (None, *port),
        };
        let mut state = self.state.lock();
        if state.ended {
            return Pushed::Ended;
        }
        state.active = now;
        state.only_lookups &= matches!(port, 53 | 123);
        let queued = state.queue.push(Datagram { peer, data });
        let reader = state.reader.take();
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
        if queued {
            Pushed::Queued
        } else {
            Pushed::Dropped
        }
    }

    pub fn has_ended(&self) -> bool {
        self.state.lock().ended
    }

    /// Carries datagrams until they stop. Without a `choice`, the rules wait for a lookup.
    pub async fn run(
        self: Arc<Self>,
        inbound: &Inbound,
        mut arrival: Arrival,
        choice: Option<Choice>,
        replies: impl Replies,
    ) -> Option<Unsent> {
        let _end = EndOnDrop {
            association: &self,
            counters: &inbound.counters,
        };
        if choice.is_none() {
            Box::pin(inbound.look_up(&mut arrival)).await;
        }
        let choice = choice.unwrap_or_else(|| inbound.decide(&arrival));
        if inbound.outbounds.resolve(choice.target.clone()) == Target::Reject {
            replies.refuse(&arrival.asked, self.client, 0);
            return None;
        }
        let to = choice.destination.clone();
        let listed = inbound.list(&arrival, choice);
        tokio::select! {
            unsent = self.carry(inbound, &arrival, &listed, &to, replies) => unsent,
            () = listed.closed() => None,
            () = self.expire(inbound.settings().udp_timeout) => None,
        }
    }

    async fn carry(
        self: &Arc<Self>,
        inbound: &Inbound,
        arrival: &Arrival,
        listed: &Listed,
        to: &Address,
        replies: impl Replies,
    ) -> Option<Unsent> {
        let (counters, exit) = (&inbound.counters, &listed.record().exit);
        loop {
            let sharing = if self.state.lock().only_lookups {
                Sharing::Small
            } else {
                Sharing::Alone
            };
            let endpoint = self.endpoint(&arrival.asked, to, replies.clone(), counters);
            let flow = Flow::udp(listed.meter(endpoint, &[]), to.clone(), sharing);
            if let Err(failure) = inbound.relay(arrival, exit, flow).await {
                debug!("udp {} -> {to} via {exit}: {}", self.client, failure.error);
                listed.fail(&failure.error);
                if let Some(Flow::Udp(flow)) = failure.undelivered {
                    if inbound.successor(arrival, exit, &failure.error).is_some() {
                        return Some(self.give_back(flow, &arrival.asked));
                    }
                    counters.udp_dropped.add(flow.first.len());
                    return None;
                }
            }
            // Servers end idle streams, and datagrams that came meanwhile take a new one.
            let mut state = self.state.lock();
            // An exit that took nothing, as REJECT does, would take nothing the next time either.
            if state.queue.is_empty() || !std::mem::take(&mut state.was_read) {
                state.ended = true;
                return None;
            }
        }
    }

    /// Ends the association, and takes what `flow` and the queue still hold.
    fn give_back(&self, mut flow: UdpFlow, asked: &Address) -> Unsent {
        let has_many_peers = flow.destination == *asked;
        let mut datagrams = Vec::new();
        flow.take_first(&mut |Datagram { peer, data }: Datagram<'_>| {
            let peer = peer.filter(|_| has_many_peers);
            datagrams.push((peer.map_or_else(|| asked.clone(), Address::Ip), data.into()));
        });
        let mut unsent = self.take_unsent(asked);
        unsent.datagrams.splice(..0, datagrams);
        unsent
    }

    /// Ends the association, and takes what its queue holds.
    pub fn take_unsent(&self, asked: &Address) -> Unsent {
        let mut datagrams = Vec::new();
        let mut state = self.state.lock();
        state.ended = true;
        state.queue.take(|Datagram { peer, data }| {
            datagrams.push((peer.map_or_else(|| asked.clone(), Address::Ip), data.into()));
            true
        });
        Unsent {
            client: self.client,
            datagrams,
        }
    }

    /// The local end of a flow that the client sent to `asked`, and whose exit is given `to`.
    pub fn endpoint<R: Replies>(
        self: &Arc<Self>,
        asked: &Address,
        to: &Address,
        replies: R,
        counters: &Arc<Counters>,
    ) -> impl DatagramEndpoint + use<R> {
        LocalEnd {
            association: self.clone(),
            asked: asked.clone(),
            replacement: match to {
                Address::Ip(address) if to != asked => Some(*address),
                _ => None,
            },
            replies,
            counters: counters.clone(),
        }
    }

    async fn expire(&self, limit: Duration) {
        loop {
            let deadline = {
                let mut state = self.state.lock();
                let deadline = state.active
                    + if state.only_lookups {
                        limit.min(LOOKUP_TIMEOUT)
                    } else {
                        limit
                    };
                // Under the lock, so that no datagram is taken and then lost.
                state.ended = deadline <= Instant::now();
                if state.ended {
                    return;
                }
                deadline
            };
            sleep_until(deadline).await;
        }
    }
}

struct EndOnDrop<'a> {
    association: &'a Association,
    counters: &'a Counters,
}

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        let mut state = self.association.state.lock();
        state.ended = true;
        state.reader = None;
        self.counters.udp_dropped.add(state.queue.discard());
        state.queue.trim();
    }
}

/// The association as its exit sees it.
struct LocalEnd<R> {
    association: Arc<Association>,
    /// Replies from a name, or from `replacement`, reach the client as from here.
    asked: Address,
    /// The one peer, where `hosts` gives the client's name an address.
    replacement: Option<SocketAddr>,
    replies: R,
    counters: Arc<Counters>,
}

impl<R: Replies> DatagramEndpoint for LocalEnd<R> {
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        take: &mut dyn FnMut(Datagram<'_>) -> bool,
    ) -> Poll<()> {
        let mut state = self.association.state.lock();
        if state.queue.is_empty() {
            let reader = state.reader.as_ref();
            if !reader.is_some_and(|reader| reader.will_wake(cx.waker())) {
                state.reader = Some(cx.waker().clone());
            }
            return Poll::Pending;
        }
        state.queue.take(&mut |datagram: Datagram<'_>| {
            let peer = self.replacement.or(datagram.peer);
            take(Datagram { peer, ..datagram })
        });
        state.was_read = true;
        Poll::Ready(())
    }

    fn deliver(&mut self, source: Option<SocketAddr>, replies: &[&[u8]]) {
        self.association.state.lock().active = Instant::now();
        let source = source
            .filter(|it| Some(*it) != self.replacement)
            .map(Address::Ip);
        let from = source.as_ref().unwrap_or(&self.asked);
        let sent = self.replies.send(from, self.association.client, replies);
        if sent < replies.len() {
            self.counters.udp_dropped.add(replies.len() - sent);
        }
    }

    fn trim(&mut self) {
        self.association.state.lock().queue.trim();
    }
}
