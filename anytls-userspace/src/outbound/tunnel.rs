//! A byte stream whose other end is relayed as a flow.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio_util::task::AbortOnDropHandle;

use crate::flow::{Endpoint, Error};

const PIPE_BYTES: usize = 32 * 1024;

/// A stream through a node. It opens in the background, so a failure shows on the first read.
pub struct Tunnel {
    pipe: DuplexStream,
    clean: Arc<AtomicBool>,
    relay: Option<AbortOnDropHandle<Result<(), Error>>>,
}

impl Tunnel {
    /// `carry` relays the other end as a flow, until the tunnel is dropped.
    pub fn open<F>(carry: impl FnOnce(FarEnd) -> F) -> Self
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        let clean = Arc::<AtomicBool>::default();
        let far = FarEnd {
            pipe: far,
            clean: clean.clone(),
        };
        let relay = tokio::spawn(carry(far));
        Self {
            pipe: near,
            clean,
            relay: Some(AbortOnDropHandle::new(relay)),
        }
    }

    /// Why the pipe has closed, if the flow did not end cleanly.
    fn poll_cause(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.clean.load(Ordering::Acquire) {
            return Poll::Ready(Ok(()));
        }
        let Some(relay) = &mut self.relay else {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        };
        let outcome = ready!(Pin::new(relay).poll(cx));
        self.relay = None;
        Poll::Ready(outcome?.map_err(io::Error::other))
    }
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = into.remaining();
        ready!(Pin::new(&mut self.pipe).poll_read(cx, into))?;
        if room > 0 && into.remaining() == room {
            return self.poll_cause(cx);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.pipe).poll_write(cx, bytes));
        if written.is_err() {
            ready!(self.poll_cause(cx))?;
        }
        Poll::Ready(written)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_shutdown(cx)
    }
}

pub struct FarEnd {
    pipe: DuplexStream,
    clean: Arc<AtomicBool>,
}

impl Endpoint for FarEnd {
    fn ended_cleanly(&mut self) {
        self.clean.store(true, Ordering::Release);
    }
}

impl AsyncRead for FarEnd {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_read(cx, into)
    }
}

impl AsyncWrite for FarEnd {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.pipe).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.pipe).poll_shutdown(cx)
    }
}
