//! A flow of datagrams.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::net::Address;

pub struct UdpFlow {
    pub endpoint: Box<dyn DatagramEndpoint>,
    /// An address is the first datagram's peer, and later ones may go anywhere in its family.
    /// A name takes every datagram, whatever its peer.
    pub destination: Address,
    pub sharing: Sharing,
    /// Datagrams that an earlier exit took and gave back, which go out before any others.
    pub first: Vec<(Option<SocketAddr>, Box<[u8]>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram<'a> {
    /// Where it goes. `None` stands for the flow's destination.
    pub peer: Option<SocketAddr>,
    pub data: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Has a session to itself while `max-sessions` allows, so TCP's back-pressure works.
    Alone,
    /// Moves little and never blocks (DNS, NTP), so it joins others of its kind.
    Small,
}

/// The local end of a UDP flow.
pub trait DatagramEndpoint: Send + Unpin + 'static {
    /// Gives the waiting datagrams to `take`, oldest first, while it returns that it wants more.
    /// Pending while none waits.
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        take: &mut dyn FnMut(Datagram<'_>) -> bool,
    ) -> Poll<()>;

    /// Takes replies from one source, which is `None` for the name that the flow goes to.
    /// Never waits: what the client cannot take now is dropped, as on any UDP path.
    fn deliver(&mut self, source: Option<SocketAddr>, replies: &[&[u8]]);

    /// Whether a datagram could reach `port` twice without harm: a DNS query, or a QUIC Initial
    /// packet, which holds a ClientHello.
    fn is_repeatable(&self, port: u16, data: &[u8]) -> bool {
        port == 53 || matches!(data, [0xc0..=0xcf, 0, 0, 0, 1, ..])
    }

    /// Called each time that the flow is put on a session.
    fn attached(&mut self, _node: &Arc<str>, _session: u64) {}

    /// Called when a node gives the flow back, having failed to carry it.
    fn failed_on(&mut self, _node: &str) {}

    /// Frees the buffers that are empty.
    fn trim(&mut self) {}
}

impl UdpFlow {
    /// Takes the datagrams in `first`.
    pub fn take_first(&mut self, mut take: impl FnMut(Datagram<'_>)) {
        for (peer, data) in std::mem::take(&mut self.first) {
            take(Datagram { peer, data: &data });
        }
    }
}
