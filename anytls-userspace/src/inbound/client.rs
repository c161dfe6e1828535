//! A client's TCP connection, as the local end of a flow.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::flow::{Endpoint, Spliced};
use crate::net::socket::{self, BudgetedStream, ledger};

/// Holds a post-quantum ClientHello.
pub const FIRST_READ: usize = 4096;

/// Resets the connection when dropped, unless its flow has ended cleanly.
pub struct ClientSocket {
    stream: BudgetedStream,
    clean: bool,
}

impl ClientSocket {
    pub fn new(stream: TcpStream, device: IpAddr) -> Self {
        Self {
            stream: BudgetedStream::accepted(ledger(), stream, device),
            clean: false,
        }
    }

    /// Waits for bytes or for the end of input, holding no buffer meanwhile.
    pub async fn read_first(&mut self, first: &mut Vec<u8>) -> io::Result<()> {
        poll_fn(|cx| {
            let mut space = [MaybeUninit::uninit(); FIRST_READ];
            let mut space = ReadBuf::uninit(&mut space);
            let read = Pin::new(&mut self.stream).poll_read(cx, &mut space);
            first.extend_from_slice(space.filled());
            read
        })
        .await
    }
}

impl Endpoint for ClientSocket {
    fn check(&mut self) -> io::Result<()> {
        self.stream.take_error()?.map_or(Ok(()), Err)
    }

    fn is_drained(&self) -> bool {
        !socket::unacknowledged(&self.stream).is_ok_and(|bytes| bytes > 0)
    }

    fn follow_task(&mut self) {
        self.stream.register_here();
    }

    fn ended_cleanly(&mut self) {
        self.clean = true;
    }

    fn spliced(&self) -> Option<Spliced<'_>> {
        Some(Spliced {
            socket: &self.stream,
            totals: None,
        })
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        if !self.clean {
            // This fails only on a socket that is already dead.
            let _ = self.stream.set_zero_linger();
        }
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, pieces)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
