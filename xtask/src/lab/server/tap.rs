//! A connection as seen below TLS: it notes record sizes, and can be frozen.

use std::io;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::Context;
use crate::lab::Hello;

pub struct Tap {
    socket: TcpStream,
    context: Context,
    /// Bytes of records that have not arrived whole.
    partial: Vec<u8>,
    encrypted_records: usize,
}

impl Tap {
    pub fn new(socket: TcpStream, context: Context) -> Self {
        let _ = socket.set_nodelay(true);
        Self {
            socket,
            context,
            partial: Vec::new(),
            encrypted_records: 0,
        }
    }

    /// Waits for the client's hello, and leaves it to be read.
    pub async fn peek_hello(&self) -> io::Result<Hello> {
        let mut bytes = [0; 4096];
        for _ in 0..500 {
            let length = self.socket.peek(&mut bytes).await?;
            if let Some(hello) = Hello::parse(&bytes[..length]) {
                return Ok(hello);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    fn note(&mut self, bytes: &[u8]) {
        if self.encrypted_records > NOTED_RECORDS {
            return;
        }
        self.partial.extend_from_slice(bytes);
        while let [kind, _, _, high, low, ref body @ ..] = self.partial[..] {
            let length = usize::from(u16::from_be_bytes([high, low]));
            if body.len() < length {
                break;
            }
            self.partial.drain(..5 + length);
            self.encrypted_records += usize::from(kind == ENCRYPTED);
            // The first encrypted record is the handshake's Finished.
            if kind == ENCRYPTED && self.encrypted_records > 1 {
                let size = length.saturating_sub(TYPE_AND_TAG);
                self.context.record(|it| it.record_sizes.push(size));
            }
        }
    }
}

impl AsyncRead for Tap {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.context.is_frozen() {
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.note(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.context.is_frozen() {
            return Poll::Pending;
        }
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.context.record(|it| it.open = false);
    }
}

const ENCRYPTED: u8 = 23;
const TYPE_AND_TAG: usize = 17;
const NOTED_RECORDS: usize = 32;
