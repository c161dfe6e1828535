//! Makes a UDP flow look like a byte stream, which is all that a session carries.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::wire::uot::{self, BadAddressType, Framing, Parsed};
use crate::flow::buffer::Spill;
use crate::flow::{Datagram, DatagramEndpoint, Endpoint, Sharing, UdpFlow};
use crate::net::Address;
use crate::stats::{Counters, Gauge};

/// Datagrams from one source that are handed over together.
const MAX_RUN: usize = 64;

pub struct Framed {
    endpoint: Box<dyn DatagramEndpoint>,
    destination: Address,
    cut: Cut,
    sink: DatagramSink,
    is_shut: bool,
}

/// The end of a datagram for which the last read had no room. It is lost with the stream.
struct Cut {
    rest: Spill,
    counters: Arc<Counters>,
}

impl Framed {
    /// Also returns the stream's first bytes.
    pub fn new(mut flow: UdpFlow, counters: &Arc<Counters>) -> (Self, Vec<u8>) {
        let (destination, budget) = (flow.destination.clone(), &counters.buffered_bytes);
        let mut first = Vec::new();
        flow.take_first(|datagram| {
            first.extend_from_slice(header(&destination, datagram).bytes());
            first.extend_from_slice(datagram.data);
        });
        let framed = Self {
            endpoint: flow.endpoint,
            cut: Cut {
                rest: Spill::new(budget),
                counters: counters.clone(),
            },
            sink: DatagramSink::new(Framing::of(&destination), budget),
            destination,
            is_shut: false,
        };
        (framed, first)
    }

    /// The flow again, given all the bytes that were read.
    pub fn into_flow(mut self, mut read: Vec<u8>, sharing: Sharing) -> UdpFlow {
        read.extend_from_slice(self.cut.rest.bytes());
        self.cut.rest.clear();
        let datagrams = uot::datagrams(self.sink.framing, &read);
        UdpFlow {
            first: datagrams.map(|(peer, data)| (peer, data.into())).collect(),
            endpoint: self.endpoint,
            destination: self.destination,
            sharing,
        }
    }
}

fn header(destination: &Address, datagram: Datagram<'_>) -> uot::Header {
    let peer = match destination {
        Address::Ip(first) => Some(datagram.peer.unwrap_or(*first)),
        Address::Name(..) => None,
    };
    // UDP itself carries nothing longer.
    uot::Header::new(peer, datagram.data.len().try_into().unwrap_or(u16::MAX))
}

impl Drop for Cut {
    fn drop(&mut self) {
        self.counters
            .udp_dropped
            .add((!self.rest.is_empty()).into());
    }
}

impl Endpoint for Framed {
    fn is_repeatable(&self, first: &[u8]) -> bool {
        uot::datagrams(self.sink.framing, first).all(|(peer, data)| {
            let port = peer.map_or(self.destination.port(), |peer| peer.port());
            self.endpoint.is_repeatable(port, data)
        })
    }

    fn attached(&mut self, node: &Arc<str>, session: u64) {
        self.endpoint.attached(node, session);
    }

    fn trim(&mut self) {
        self.cut.rest.trim();
        self.sink.trim();
        self.endpoint.trim();
    }
}

impl AsyncRead for Framed {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let rest = &mut this.cut.rest;
        if this.is_shut {
            return Poll::Ready(Ok(()));
        }
        if !rest.is_empty() {
            let count = rest.len().min(into.remaining());
            into.put_slice(&rest.bytes()[..count]);
            rest.consume(count);
            return Poll::Ready(Ok(()));
        }
        let mut take = |datagram: Datagram<'_>| {
            for piece in [header(&this.destination, datagram).bytes(), datagram.data] {
                let (now, later) = piece.split_at(piece.len().min(into.remaining()));
                into.put_slice(now);
                if !later.is_empty() {
                    rest.push(later);
                }
            }
            into.remaining() > 0
        };
        this.endpoint.poll_take(cx, &mut take).map(Ok)
    }
}

impl AsyncWrite for Framed {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let is_connected = this.sink.framing == Framing::Connected;
        let fed = this.sink.feed(pieces, |source, run| {
            if source.is_some() || is_connected {
                this.endpoint.deliver(source, run);
            } else {
                // The server gave a name for their source, which no client could take.
                this.cut.counters.udp_dropped.add(run.len());
            }
        });
        fed.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        Poll::Ready(Ok(pieces.iter().map(|piece| piece.len()).sum()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shut = true;
        Poll::Ready(Ok(()))
    }
}

/// Finds the datagrams in a stream's bytes, however those are cut.
#[derive(Debug)]
struct DatagramSink {
    framing: Framing,
    unfinished: Spill,
}

impl DatagramSink {
    fn new(framing: Framing, budget: &Gauge) -> Self {
        Self {
            framing,
            unfinished: Spill::new(budget),
        }
    }

    /// Calls `deliver` with each run of datagrams from one source.
    fn feed(
        &mut self,
        pieces: &[IoSlice<'_>],
        mut deliver: impl FnMut(Option<SocketAddr>, &[&[u8]]),
    ) -> Result<(), BadAddressType> {
        let mut run: [&[u8]; MAX_RUN] = [&[]; MAX_RUN];
        let (mut source, mut count) = (None, 0);
        for piece in pieces {
            let mut input: &[u8] = piece;
            while !input.is_empty() {
                let whole = match uot::parse(self.framing, input) {
                    Ok(Parsed::Datagram { peer, data, size }) if self.unfinished.is_empty() => {
                        Some((peer, data, size))
                    }
                    _ => None,
                };
                if count == MAX_RUN || (count > 0 && whole.is_none_or(|(peer, ..)| peer != source))
                {
                    deliver(source, &run[..std::mem::take(&mut count)]);
                }
                if let Some((peer, data, size)) = whole {
                    (source, run[count], input) = (peer, data, &input[size..]);
                    count += 1;
                } else {
                    self.gather(&mut input, &mut deliver)?;
                }
            }
        }
        if count > 0 {
            deliver(source, &run[..count]);
        }
        Ok(())
    }

    /// Copies input until the unfinished datagram is whole, or the input is used up.
    fn gather(
        &mut self,
        input: &mut &[u8],
        deliver: &mut impl FnMut(Option<SocketAddr>, &[&[u8]]),
    ) -> Result<(), BadAddressType> {
        loop {
            match uot::parse(self.framing, self.unfinished.bytes())? {
                Parsed::Datagram { peer, data, .. } => {
                    deliver(peer, &[data]);
                    self.unfinished.clear();
                    return Ok(());
                }
                Parsed::Needs(_) if input.is_empty() => return Ok(()),
                Parsed::Needs(more) => {
                    let (part, rest) = input.split_at(more.min(input.len()));
                    self.unfinished.push(part);
                    *input = rest;
                }
            }
        }
    }

    fn trim(&mut self) {
        self.unfinished.trim();
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use parking_lot::Mutex;

    use super::*;
    use crate::flow::DatagramQueue;
    use crate::memory::budget;

    type Datagrams = Vec<(Option<SocketAddr>, Box<[u8]>)>;

    /// Sends what is in its queue, and keeps the replies.
    struct Client(DatagramQueue, Arc<Mutex<Datagrams>>);

    impl DatagramEndpoint for Client {
        fn poll_take(
            &mut self,
            _: &mut Context<'_>,
            take: &mut dyn FnMut(Datagram<'_>) -> bool,
        ) -> Poll<()> {
            if self.0.is_empty() {
                return Poll::Pending;
            }
            self.0.take(take);
            Poll::Ready(())
        }

        fn deliver(&mut self, source: Option<SocketAddr>, replies: &[&[u8]]) {
            let replies = replies.iter().map(|data| (source, (*data).into()));
            self.1.lock().extend(replies);
        }
    }

    fn flow(host: &str, sent: &Datagrams, counters: &Counters) -> (UdpFlow, Arc<Mutex<Datagrams>>) {
        let mut queue =
            DatagramQueue::new(&counters.buffered_bytes, budget(), [192, 0, 2, 1].into());
        for (peer, data) in sent {
            assert!(queue.push(Datagram { peer: *peer, data }));
        }
        let received = Arc::<Mutex<Datagrams>>::default();
        let flow = UdpFlow {
            endpoint: Box::new(Client(queue, received.clone())),
            destination: Address::new(host, 9).unwrap(),
            sharing: Sharing::Alone,
            first: Vec::new(),
        };
        (flow, received)
    }

    fn read(framed: &mut Framed, most: usize) -> Vec<u8> {
        let mut space = vec![0; most];
        let mut space = ReadBuf::new(&mut space);
        let _ = Pin::new(framed).poll_read(&mut Context::from_waker(Waker::noop()), &mut space);
        space.filled().to_vec()
    }

    #[test]
    fn datagrams_survive_any_cuts_and_a_change_of_stream() {
        let mut rng = fastrand::Rng::with_seed(3);
        let counters = Arc::<Counters>::default();
        for host in ["203.0.113.1", "2001:db8::1", "site.test"].repeat(70) {
            let mut datagram = |index: u8| {
                let peer = host
                    .parse()
                    .ok()
                    .map(|ip| SocketAddr::new(ip, rng.u16(1..3)));
                (peer, vec![index; rng.usize(..4) * rng.usize(..90)].into())
            };
            let sent: Datagrams = (0..100).map(&mut datagram).collect();
            let (flow, received) = flow(host, &sent, &counters);
            let (mut failed, _) = Framed::new(flow, &counters);
            let taken = read(&mut failed, rng.usize(1..500));
            let handed_back = failed.into_flow(taken, Sharing::Alone);

            let (mut framed, first) = Framed::new(handed_back, &counters);
            let mut pieces = [first, Vec::new(), Vec::new()];
            while !pieces[0].is_empty() {
                let slices = pieces.each_ref().map(|piece| IoSlice::new(piece));
                let cx = &mut Context::from_waker(Waker::noop());
                let written = Pin::new(&mut framed).poll_write_vectored(cx, &slices);
                assert!(matches!(written, Poll::Ready(Ok(_))));
                pieces = [1, 40, 900].map(|most| read(&mut framed, rng.usize(1..=most)));
            }
            assert_eq!(*received.lock(), sent);
        }
        assert_eq!(counters.buffered_bytes.get(), 0);
        assert_eq!(counters.udp_dropped.get(), 0);
    }

    #[test]
    fn a_datagram_that_ends_with_its_stream_is_counted() {
        for (taken, lost) in [(12, 1), (13, 0), (14, 1)] {
            let counters = Arc::<Counters>::default();
            let sent: Datagrams = vec![(None, [7; 11].into()); 2];
            let (mut framed, _) = Framed::new(flow("site.test", &sent, &counters).0, &counters);
            read(&mut framed, taken);
            drop(framed);
            assert_eq!(counters.udp_dropped.get(), lost);
        }
    }
}
