//! UDP straight to its destinations, from one socket: a full cone.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::{Context, Poll};

use socket2::{SockRef, Type};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;

use crate::flow::buffer::with_plain;
use crate::flow::{Datagram, DatagramEndpoint, Error, Failure, Flow, UdpFlow};
use crate::net::socket::{self, SocketOptions};
use crate::net::{Address, DirectResolver};
use crate::stats::Counters;

/// Keeps a busy direction from starving the other, and other tasks.
const READS_PER_TURN: usize = 32;

struct Cone<'a> {
    counters: &'a Counters,
    socket: UdpSocket,
    destination: SocketAddr,
    /// The flow goes to a name, and `destination` is its only peer.
    is_named: bool,
}

pub async fn relay(
    mut flow: UdpFlow,
    names: &dyn DirectResolver,
    options: &SocketOptions,
    counters: &Counters,
) -> Result<(), Failure> {
    let failed = |error: io::Error| Error::Direct(error.to_string());
    let cone = match Cone::open(&flow.destination, names, options, counters).await {
        Ok(cone) => cone,
        Err(error) => return Err(Failure::undelivered(failed(error), Flow::Udp(flow))),
    };
    flow.take_first(|datagram| cone.send(datagram));
    let carry = poll_fn(|cx| with_plain(|scratch| cone.poll(cx, &mut *flow.endpoint, scratch)));
    Ok(carry.await.map_err(failed)?)
}

impl<'a> Cone<'a> {
    async fn open(
        to: &Address,
        names: &dyn DirectResolver,
        options: &SocketOptions,
        counters: &'a Counters,
    ) -> io::Result<Self> {
        let destination = match to {
            Address::Ip(address) => *address,
            Address::Name(name, port) => {
                let found = names.resolve(name.as_str()).await?.into_iter();
                let ip = found.min_by_key(IpAddr::is_ipv6);
                (ip.ok_or(io::ErrorKind::AddrNotAvailable)?, *port).into()
            }
        };
        let any = match destination {
            SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = socket::outgoing(destination, Type::DGRAM, options)?;
        socket.bind(&SocketAddr::new(any, 0).into())?;
        Ok(Self {
            counters,
            socket: UdpSocket::from_std(socket.into())?,
            destination,
            is_named: matches!(to, Address::Name(..)),
        })
    }

    /// Ends only with an error. It is for the flow's owner to tell when the flow is over.
    fn poll(
        &self,
        cx: &mut Context<'_>,
        endpoint: &mut dyn DatagramEndpoint,
        scratch: &mut [u8],
    ) -> Poll<io::Result<()>> {
        for _ in 0..READS_PER_TURN {
            let sent = endpoint.poll_take(cx, &mut |datagram| {
                self.send(datagram);
                true
            });
            let mut space = ReadBuf::new(&mut scratch[..usize::from(u16::MAX)]);
            match self.socket.poll_recv_from(cx, &mut space)? {
                Poll::Ready(source) => {
                    let source = Some(source).filter(|_| !self.is_named);
                    endpoint.deliver(source, &[space.filled()]);
                }
                Poll::Pending if sent.is_pending() => return Poll::Pending,
                Poll::Pending => {}
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Never waits: what the WAN cannot take now is dropped.
    fn send(&self, datagram: Datagram<'_>) {
        let peer = datagram.peer.filter(|_| !self.is_named);
        let to = peer.unwrap_or(self.destination).into();
        if SockRef::from(&self.socket)
            .send_to(datagram.data, &to)
            .is_err()
        {
            self.counters.udp_dropped.add(1);
        }
    }
}
