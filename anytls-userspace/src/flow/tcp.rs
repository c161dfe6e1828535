//! A flow of bytes.

use std::any::Any;
use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};

use crate::net::Address;
use crate::net::socket::BudgetedStream;
use crate::stats::Total;

pub struct TcpFlow {
    pub endpoint: Box<dyn Endpoint>,
    pub destination: Address,
    /// Bytes already read from the endpoint, which go out before any others.
    pub first: Vec<u8>,
}

/// The local end of a TCP flow. The session's task reads and writes it directly, so relayed bytes
/// cross no queue between tasks.
pub trait Endpoint: AsyncRead + AsyncWrite + Send + Unpin + Any {
    /// Whether these first bytes could reach the destination twice without harm.
    fn is_repeatable(&self, first: &[u8]) -> bool {
        is_client_hello(first)
    }

    /// Called each time that the flow is put on a session.
    fn attached(&mut self, _node: &Arc<str>, _session: u64) {}

    /// Called when a node gives the flow back, having failed to carry it.
    fn failed_on(&mut self, _node: &str) {}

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
    pub socket: &'a BudgetedStream,
    /// Where bytes from and to the client are counted.
    pub totals: Option<[&'a Total; 2]>,
}

impl Endpoint for DuplexStream {}

/// Whether `bytes` are a TLS ClientHello record, or the start of one, and nothing more. Anything
/// after it could be early data, which carries a request.
fn is_client_hello(bytes: &[u8]) -> bool {
    matches!(*bytes, [0x16, 3, _, high, low, 1, ..] if bytes.len() <= 5 + usize::from(u16::from_be_bytes([high, low])))
}
