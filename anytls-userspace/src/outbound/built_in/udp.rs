//! UDP straight to its destinations, from one socket: a full cone.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::{SockRef, Type};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;

use super::{failed, unreachable};
use crate::anytls::DatagramSink;
use crate::anytls::wire::uot;
use crate::flow::buffer::with_plain;
use crate::flow::{Endpoint, Error, Failure, Flow};
use crate::net::socket::{self, SocketOptions};
use crate::stats::Counters;

/// Keeps a busy direction from starving the other, and other tasks.
const READS_PER_TURN: usize = 32;

pub async fn relay(
    counters: &Counters,
    options: &SocketOptions,
    first: SocketAddr,
    flow: Flow,
) -> Result<(), Failure> {
    let socket = match open(first, options) {
        Ok(socket) => socket,
        Err(error) => return Err(unreachable(&error, flow)),
    };
    let mut cone = Cone {
        counters,
        socket,
        endpoint: flow.endpoint,
        sink: DatagramSink::new(&counters.buffered_bytes),
        unwritten: Vec::new(),
    };
    let carry = async move {
        cone.send(&{ flow.first })?;
        poll_fn(|cx| with_plain(|scratch| cone.poll(cx, scratch))).await
    };
    carry
        .await
        .map_err(|error| failed(Error::Direct(error.to_string())))
}

fn open(to: SocketAddr, options: &SocketOptions) -> io::Result<UdpSocket> {
    let any = match to {
        SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = socket::outgoing(to, Type::DGRAM, options)?;
    socket.bind(&SocketAddr::new(any, 0).into())?;
    UdpSocket::from_std(socket.into())
}

struct Cone<'a> {
    counters: &'a Counters,
    socket: UdpSocket,
    endpoint: Box<dyn Endpoint>,
    sink: DatagramSink,
    /// What the endpoint has not taken of the last reply.
    unwritten: Vec<u8>,
}

impl Cone<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, scratch: &mut [u8]) -> Poll<io::Result<()>> {
        let (mut sending, mut receiving) = (true, true);
        for _ in 0..READS_PER_TURN {
            if sending {
                let mut space = ReadBuf::new(scratch);
                let read = Pin::new(&mut *self.endpoint).poll_read(cx, &mut space)?;
                sending = read.is_ready();
                if sending && space.filled().is_empty() {
                    return Poll::Ready(Ok(()));
                }
                self.send(space.filled())?;
            }
            receiving = receiving && self.poll_reply(cx, scratch)?.is_ready();
            if !sending && !receiving {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Never waits: what the WAN cannot take now is dropped.
    fn send(&mut self, framed: &[u8]) -> io::Result<()> {
        let socket = SockRef::from(&self.socket);
        let fed = self.sink.feed(&[IoSlice::new(framed)], |to, run| {
            for data in run {
                if to.is_none_or(|to| socket.send_to(data, &to.into()).is_err()) {
                    self.counters.udp_dropped.add(1);
                }
            }
        });
        fed.map_err(io::Error::other)
    }

    fn poll_reply(&mut self, cx: &mut Context<'_>, scratch: &mut [u8]) -> Poll<io::Result<()>> {
        let mut endpoint = Pin::new(&mut *self.endpoint);
        if !self.unwritten.is_empty() {
            let written = ready!(endpoint.poll_write(cx, &self.unwritten))?;
            self.unwritten = self.unwritten.split_off(written);
            return Poll::Ready(Ok(()));
        }
        let mut space = ReadBuf::new(&mut scratch[..usize::from(u16::MAX)]);
        let from = ready!(self.socket.poll_recv_from(cx, &mut space))?;
        let data = space.filled();
        let header = uot::Header::new(from, u16::try_from(data.len()).unwrap_or(u16::MAX));
        let pieces = [header.bytes(), data];
        let written = match endpoint
            .as_mut()
            .poll_write_vectored(cx, &pieces.map(IoSlice::new))?
        {
            Poll::Ready(written) => written,
            Poll::Pending => 0,
        };
        if written < header.bytes().len() + data.len() {
            self.unwritten = pieces.concat().split_off(written);
        }
        Poll::Ready(Ok(()))
    }
}
