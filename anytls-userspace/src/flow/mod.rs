//! A flow on its way to an exit: the local end, where it is going, and its first bytes.

pub mod buffer;
mod error;
mod metadata;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::TcpStream;

pub use error::Error;
pub use metadata::{InboundKind, Metadata};

use crate::net::Address;
use crate::stats::Total;

/// The local end of a flow. The session's task reads and writes it directly, so relayed bytes
/// cross no queue between tasks.
pub trait Endpoint: AsyncRead + AsyncWrite + Send + Unpin + 'static {
    /// Whether these first bytes could reach the destination twice without harm.
    fn is_repeatable(&self, first: &[u8]) -> bool {
        is_client_hello(first)
    }

    /// Called each time that the flow is put on a session.
    fn attached(&mut self, _node: &Arc<str>, _session: u64) {}

    /// Fails if the peer is known to be gone. Asked at times when nothing reads or writes.
    fn check(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Whether the peer has received everything that was written.
    fn is_drained(&self) -> bool {
        true
    }

    /// Called from the thread that will poll it from now on.
    fn follow_task(&mut self) {}

    /// Frees the buffers that are empty.
    fn trim(&mut self) {}

    /// Called when the flow has ended cleanly. An endpoint that is dropped without this call must
    /// look cut to its peer, if it can.
    fn ended_cleanly(&mut self) {}

    /// The socket itself, if reading and writing do nothing more than use it.
    fn spliced(&self) -> Option<Spliced<'_>> {
        None
    }
}

/// An endpoint whose bytes the kernel can move by itself.
#[derive(Clone, Copy)]
pub struct Spliced<'a> {
    pub socket: &'a TcpStream,
    /// Where bytes from and to the client are counted.
    pub totals: Option<[&'a Total; 2]>,
}

impl Endpoint for DuplexStream {}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Tcp(Address),
    /// The peer of the first datagram; later ones may go anywhere in its address family.
    Udp(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Has a session to itself while `max-sessions` allows, so TCP's back-pressure works.
    Alone,
    /// Moves little and never blocks (DNS, NTP), so it joins others of its kind.
    Small,
}

pub struct Flow {
    pub endpoint: Box<dyn Endpoint>,
    pub destination: Destination,
    pub sharing: Sharing,
    /// Bytes already read from the endpoint, which go out before any others.
    pub first: Vec<u8>,
}

pub struct Failure {
    pub error: Error,
    /// The flow, if it can be tried on another node without harm.
    pub undelivered: Option<Flow>,
}

impl Flow {
    pub fn tcp(endpoint: impl Endpoint, to: Address) -> Self {
        Self {
            endpoint: Box::new(endpoint),
            destination: Destination::Tcp(to),
            sharing: Sharing::Alone,
            first: Vec::new(),
        }
    }
}

/// Whether `bytes` are a TLS ClientHello record, or the start of one, and nothing more. Anything
/// after it could be early data, which carries a request.
fn is_client_hello(bytes: &[u8]) -> bool {
    matches!(*bytes, [0x16, 3, _, high, low, 1, ..] if bytes.len() <= 5 + usize::from(u16::from_be_bytes([high, low])))
}
