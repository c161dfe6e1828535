//! One client socket's traffic through one exit: a full cone, carried by one stream at a time.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::Replies;
use crate::flow::{Datagram, DatagramEndpoint, DatagramQueue, Flow, Sharing};
use crate::flows::Listed;
use crate::inbound::Inbound;
use crate::net::Address;
use crate::outbound::Affinity;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pushed {
    Queued,
    Dropped,
    /// The datagram needs a new association.
    Ended,
}

impl Association {
    pub fn new(client: SocketAddr, now: Instant, counters: &Counters) -> Self {
        let queue = DatagramQueue::new(&counters.buffered_bytes);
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

    pub fn push(&self, now: Instant, to: SocketAddr, data: &[u8]) -> Pushed {
        let mut state = self.state.lock();
        if state.ended {
            return Pushed::Ended;
        }
        state.active = now;
        state.only_lookups &= matches!(to.port(), 53 | 123);
        let queued = state.queue.push(Datagram {
            peer: Some(to),
            data,
        });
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

    /// Carries datagrams, the first of which goes to `first`, until they stop.
    pub async fn run(
        self: Arc<Self>,
        inbound: &Inbound,
        listed: &Listed,
        first: SocketAddr,
        replies: impl Replies,
    ) {
        let _end = EndOnDrop {
            association: &self,
            counters: &inbound.counters,
        };
        tokio::select! {
            () = self.carry(inbound, listed, first, replies) => {}
            () = listed.closed() => {}
            () = self.expire(inbound.udp_timeout()) => {}
        }
    }

    async fn carry(
        self: &Arc<Self>,
        inbound: &Inbound,
        listed: &Listed,
        first: SocketAddr,
        replies: impl Replies,
    ) {
        let (counters, exit) = (&inbound.counters, &listed.record().exit);
        loop {
            let sharing = if self.state.lock().only_lookups {
                Sharing::Small
            } else {
                Sharing::Alone
            };
            let endpoint = listed.meter(self.endpoint(first, replies.clone(), counters), &[]);
            let flow = Flow::udp(endpoint, Address::Ip(first), sharing);
            let affinity = Affinity {
                source: Some(self.client.ip()),
                name: listed.record().metadata.name.as_deref(),
            };
            if let Err(failure) = inbound
                .outbounds
                .relay(exit, flow, affinity, &*inbound.dns)
                .await
            {
                debug!(
                    "udp {} -> {first} via {exit}: {}",
                    self.client, failure.error
                );
                if let Some(Flow::Udp(flow)) = failure.undelivered {
                    return counters.udp_dropped.add(flow.first.len());
                }
            }
            // Servers end idle streams, and datagrams that came meanwhile take a new one.
            let mut state = self.state.lock();
            // An exit that took nothing, as REJECT does, would take nothing the next time either.
            if state.queue.is_empty() || !std::mem::take(&mut state.was_read) {
                state.ended = true;
                return;
            }
        }
    }

    /// Replies from a name reach the client from `label`.
    pub fn endpoint<R: Replies>(
        self: &Arc<Self>,
        label: SocketAddr,
        replies: R,
        counters: &Arc<Counters>,
    ) -> impl DatagramEndpoint + use<R> {
        LocalEnd {
            association: self.clone(),
            label,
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
    label: SocketAddr,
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
        state.queue.take(take);
        state.was_read = true;
        Poll::Ready(())
    }

    fn deliver(&mut self, source: Option<SocketAddr>, replies: &[&[u8]]) {
        self.association.state.lock().active = Instant::now();
        let (source, client) = (source.unwrap_or(self.label), self.association.client);
        let sent = self.replies.send(source, client, replies);
        if sent < replies.len() {
            self.counters.udp_dropped.add(replies.len() - sent);
        }
    }

    fn trim(&mut self) {
        self.association.state.lock().queue.trim();
    }
}
