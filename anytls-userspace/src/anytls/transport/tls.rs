//! TLS records in borrowed buffers: one large read or write covers many of them, and a quiet
//! connection holds none.

use std::io::{self, IoSlice};
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::interface::{Delivery, SocketId, Transport};
use crate::anytls::wire::frame::HEADER;
use crate::flow::Error;
use crate::flow::buffer::{self, FAST_BATCH, Spill};
use crate::net::socket::{self, BudgetedStream, UNSENT_LIMIT};
use crate::net::tls::{Plaintext, Records, Secured, record_length};
use crate::stats::Gauge;

/// Seconds of silence before a TCP keepalive. Middleboxes are known to forget a connection after
/// 30 s, and the kernel's timer may be 2 s late.
const KEEPALIVE_AFTER: RangeInclusive<u64> = 24..=26;
/// Three minutes of unanswered keepalives end the connection, so it outlasts an outage of two.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_interval(Duration::from_secs(3))
    .with_retries(60);

pub struct TlsTransport {
    records: Records,
    wire: Wire,
    /// Records that have not been opened: the start of one, or what came with the handshake.
    unfinished: Spill,
    /// How the connection ended, held back until the plaintext before it has been handed over.
    end: Option<Error>,
    id: SocketId,
}

/// The socket, and the records that it has not taken yet.
struct Wire {
    stream: BudgetedStream,
    unsent: Spill,
    written: u64,
}

impl TlsTransport {
    pub fn new(stream: BudgetedStream, secured: Secured, budget: &Gauge) -> Result<Self, Error> {
        let after = Duration::from_secs(fastrand::u64(KEEPALIVE_AFTER));
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE.with_time(after))?;
        let mut unfinished = Spill::new(budget);
        unfinished.push(&secured.unfinished);
        Ok(Self {
            id: SocketId {
                local: stream.local_addr()?,
                remote: stream.peer_addr()?,
                cookie: SockRef::from(&stream).cookie()?,
            },
            records: secured.records,
            wire: Wire {
                stream,
                unsent: Spill::new(budget),
                written: 0,
            },
            unfinished,
            end: None,
        })
    }

    /// Reads into `scratch`, leaving room in front for the unfinished bytes.
    fn poll_records(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>> {
        let held = self.unfinished.len();
        let limit = match record_length(self.unfinished.bytes()) {
            // It came with the handshake.
            Some(length) if length <= held => return Poll::Ready(Ok(0)),
            // Then a session whose client stalls is left with no part of the next record.
            Some(length) if self.unfinished.over_budget() => length - held,
            _ => limit,
        };
        let mut space = ReadBuf::new(&mut scratch[held..][..limit]);
        let read = ready!(Pin::new(&mut self.wire.stream).poll_read(cx, &mut space));
        read.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => Error::Silent,
            _ => error.into(),
        })?;
        Poll::Ready(match space.filled().len() {
            0 => Err(Error::Closed),
            received => Ok(received),
        })
    }

    /// Opens what [`Self::poll_records`] has read; returns the plaintext's length.
    fn open(&mut self, scratch: &mut [u8], received: usize) -> usize {
        let bytes = &mut scratch[..self.unfinished.len() + received];
        bytes[..self.unfinished.len()].copy_from_slice(self.unfinished.bytes());
        self.unfinished.clear();
        let opened = self.records.open(bytes);
        self.unfinished.push(&bytes[opened.used..]);
        self.end = (opened.end).map(|end| end.map_or_else(Error::from, |()| Error::Closed));
        opened.plain
    }

    fn write_with(
        &mut self,
        cx: &mut Context<'_>,
        seal: impl FnOnce(&mut Records, &mut [u8]) -> Result<usize, rustls::Error>,
    ) -> Result<(), Error> {
        buffer::with_cipher(|out| {
            let length = seal(&mut self.records, out)?;
            self.wire.write(cx, &mut [IoSlice::new(&out[..length])])
        })
    }
}

impl Wire {
    fn write(&mut self, cx: &mut Context<'_>, mut pieces: &mut [IoSlice<'_>]) -> Result<(), Error> {
        if self.unsent.is_empty()
            && let Poll::Ready(count) =
                Pin::new(&mut self.stream).poll_write_vectored(cx, pieces)?
        {
            self.written += count as u64;
            IoSlice::advance_slices(&mut pieces, count);
        }
        self.unsent.push_all(pieces);
        Ok(())
    }
}

impl Transport for TlsTransport {
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>> {
        loop {
            if let Some(end) = &self.end {
                return Poll::Ready(Err(end.clone()));
            }
            let received = ready!(self.poll_records(cx, scratch, limit))?;
            let plain = self.open(scratch, received);
            if plain > 0 {
                return Poll::Ready(Ok(plain));
            }
        }
    }

    fn send(&mut self, cx: &mut Context<'_>, plain: &[u8]) -> Result<(), Error> {
        self.write_with(cx, |records, out| records.seal(plain, out))
    }

    fn send_in_place(
        &mut self,
        cx: &mut Context<'_>,
        plain: Plaintext<'_, HEADER>,
    ) -> Result<(), Error> {
        buffer::with_cipher(|out| {
            let mut pieces: Vec<IoSlice<'_>> = self.records.seal_in_place(plain, out)?;
            self.wire.write(cx, &mut pieces)
        })
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Wire {
            stream,
            unsent,
            written,
        } = &mut self.wire;
        while !unsent.is_empty() {
            let count = ready!(Pin::new(&mut *stream).poll_write(cx, unsent.bytes()))?;
            *written += count as u64;
            unsent.consume(count);
        }
        Poll::Ready(Ok(()))
    }

    fn close(&mut self, cx: &mut Context<'_>) {
        // The socket closes next, whether or not this goes out.
        let _ = self.write_with(cx, Records::seal_goodbye);
    }

    fn sent(&self) -> u64 {
        self.wire.written + self.wire.unsent.len() as u64
    }

    fn delivery(&self) -> Delivery {
        let Wire {
            stream, written, ..
        } = &self.wire;
        Delivery {
            acknowledged: socket::unacknowledged(stream)
                .map_or(0, |queued| written.saturating_sub(queued)),
            ignored_for: socket::ignored_for(stream).unwrap_or(None),
        }
    }

    fn set_fast(&mut self, is_fast: bool) {
        let limit: usize = if is_fast {
            FAST_BATCH
        } else {
            UNSENT_LIMIT as usize
        };
        self.wire.stream.set_unsent_limit(limit);
    }

    fn follow_task(&mut self) {
        self.wire.stream.register_here();
    }

    fn trim(&mut self) {
        self.unfinished.trim();
        self.wire.unsent.trim();
    }

    fn socket(&self) -> SocketId {
        self.id
    }
}

impl Drop for TlsTransport {
    fn drop(&mut self) {
        // Left alone, the kernel would retransmit to a dead peer for minutes, and might deliver a
        // request long after its client was told that it failed.
        if self.delivery().ignored_for.is_some() {
            let _ = self.wire.stream.set_zero_linger();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;
    use crate::net::tls::checks::{sealed, suites};

    #[tokio::test]
    async fn records_that_came_with_the_handshake_need_no_further_read() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let options = socket::SocketOptions::default();
        let stream = socket::connect(listener.local_addr().unwrap(), &options).await;
        let (records, unfinished) = sealed(suites()[0], &[(23, b"last words"), (21, &[1, 0])]);
        let secured = Secured {
            records,
            unfinished,
        };
        let mut transport = TlsTransport::new(stream.unwrap(), secured, &Gauge::default()).unwrap();
        let (cx, scratch) = (&mut Context::from_waker(Waker::noop()), &mut [0; 4096]);
        assert_eq!(
            transport.poll_receive(cx, scratch, 100),
            Poll::Ready(Ok(10))
        );
        assert!(scratch.starts_with(b"last words"));
        let end = transport.poll_receive(cx, scratch, 100);
        assert_eq!(end, Poll::Ready(Err(Error::Closed)));
    }
}
