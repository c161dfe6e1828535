//! One client socket's traffic through one exit: a full cone, carried by one stream at a time.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep_until};
use tracing::debug;

use super::Replies;
use crate::anytls::wire::uot;
use crate::anytls::{DatagramQueue, DatagramSink};
use crate::flow::{Destination, Endpoint, Flow, Sharing};
use crate::flows::Listed;
use crate::inbound::Inbound;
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
    /// The session that waits for a datagram.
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
        let queued = state.queue.push(to, data);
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
            let endpoint = self.stream_end(replies.clone(), counters);
            let flow = Flow {
                endpoint: Box::new(listed.meter(endpoint, &[])),
                destination: Destination::Udp(first),
                sharing,
                first: Vec::new(),
            };
            if let Err(failure) = inbound
                .outbounds
                .relay(
                    exit,
                    flow,
                    Affinity {
                        source: Some(self.client.ip()),
                        name: listed.record().metadata.name.as_deref(),
                    },
                )
                .await
            {
                debug!(
                    "udp {} -> {first} via {exit}: {}",
                    self.client, failure.error
                );
                if let Some(flow) = failure.undelivered {
                    return counters
                        .udp_dropped
                        .add(uot::datagrams(&flow.first).count());
                }
            }
            // Servers end idle streams, and datagrams that came meanwhile take a new one.
            let mut state = self.state.lock();
            counters.udp_dropped.add(state.queue.restart().into());
            // An exit that took nothing, as REJECT does, would take nothing the next time either.
            if state.queue.is_empty() || !std::mem::take(&mut state.was_read) {
                state.ended = true;
                return;
            }
        }
    }

    pub fn stream_end<R: Replies>(
        self: &Arc<Self>,
        replies: R,
        counters: &Arc<Counters>,
    ) -> impl Endpoint + use<R> {
        StreamEnd {
            association: self.clone(),
            sink: DatagramSink::new(&counters.buffered_bytes),
            replies,
            counters: counters.clone(),
            shut: false,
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

/// The association as one stream sees it.
struct StreamEnd<R> {
    association: Arc<Association>,
    sink: DatagramSink,
    replies: R,
    counters: Arc<Counters>,
    shut: bool,
}

impl<R: Replies> Endpoint for StreamEnd<R> {
    /// DNS queries, and QUIC's Initial packets, which hold a ClientHello.
    fn is_repeatable(&self, first: &[u8]) -> bool {
        let harmless = |(to, data): (Option<SocketAddr>, &[u8])| {
            to.is_some_and(|to| to.port() == 53) || matches!(data, [0xc0..=0xcf, 0, 0, 0, 1, ..])
        };
        uot::datagrams(first).all(harmless)
    }

    fn trim(&mut self) {
        self.sink.trim();
        self.association.state.lock().queue.trim();
    }
}

impl<R: Replies> AsyncRead for StreamEnd<R> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.shut {
            return Poll::Ready(Ok(()));
        }
        let mut state = self.association.state.lock();
        if state.queue.is_empty() {
            if !state
                .reader
                .as_ref()
                .is_some_and(|reader| reader.will_wake(cx.waker()))
            {
                state.reader = Some(cx.waker().clone());
            }
            return Poll::Pending;
        }
        state.queue.read(into);
        state.was_read = true;
        Poll::Ready(Ok(()))
    }
}

impl<R: Replies> AsyncWrite for StreamEnd<R> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// Never waits: a datagram that the LAN cannot take now is dropped, as on any UDP path.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self {
            association,
            sink,
            replies,
            counters,
            ..
        } = self.get_mut();
        association.state.lock().active = Instant::now();
        let fed = sink.feed(pieces, |source, run| {
            let sent = source.map_or(0, |source| replies.send(source, association.client, run));
            if sent < run.len() {
                counters.udp_dropped.add(run.len() - sent);
            }
        });
        fed.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        Poll::Ready(Ok(pieces.iter().map(|piece| piece.len()).sum()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut = true;
        Poll::Ready(Ok(()))
    }
}
