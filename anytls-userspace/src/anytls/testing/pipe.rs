//! A transport over an in-memory pipe, whose far end can vanish without a word.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::time::Instant;

use crate::anytls::transport::{Delivery, SocketId, Transport};
use crate::flow::Error;

/// What a test can see and do of one connection.
#[derive(Default)]
pub struct Link {
    /// When the path began to drop everything, and the bytes that had got through by then.
    pub dropped: Option<(Instant, u64)>,
    pub written: u64,
    /// The size of each write, which TLS would make a record.
    pub records: Vec<usize>,
    pub closed: bool,
}

pub struct Pipe {
    stream: DuplexStream,
    unsent: Vec<u8>,
    link: Arc<Mutex<Link>>,
    id: SocketId,
}

impl Pipe {
    pub fn new(stream: DuplexStream, link: Arc<Mutex<Link>>, cookie: u64) -> Self {
        let address = ([192, 0, 2, 1], 443).into();
        Self {
            stream,
            unsent: Vec::new(),
            link,
            id: SocketId {
                local: address,
                remote: address,
                cookie,
            },
        }
    }
}

impl Transport for Pipe {
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>> {
        if self.link.lock().dropped.is_some() {
            return Poll::Pending;
        }
        let mut space = ReadBuf::new(&mut scratch[..limit]);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
        Poll::Ready(
            Some(space.filled().len())
                .filter(|length| *length > 0)
                .ok_or(Error::Closed),
        )
    }

    fn send(&mut self, cx: &mut Context<'_>, plain: &[u8]) -> Result<(), Error> {
        self.link.lock().records.push(plain.len());
        self.unsent.extend_from_slice(plain);
        let _ = self.poll_flush(cx)?;
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut link = self.link.lock();
        while !self.unsent.is_empty() {
            let count = match link.dropped {
                Some(_) => self.unsent.len(),
                None => ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))?,
            };
            link.written += count as u64;
            self.unsent.drain(..count);
        }
        Poll::Ready(Ok(()))
    }

    fn close(&mut self, _: &mut Context<'_>) {}

    fn sent(&self) -> u64 {
        self.link.lock().written + self.unsent.len() as u64
    }

    fn delivery(&self) -> Delivery {
        let link = self.link.lock();
        let lost = link.dropped.filter(|(_, arrived)| *arrived < link.written);
        Delivery {
            acknowledged: lost.map_or(link.written, |(_, arrived)| arrived),
            ignored_for: lost.map(|(since, _)| since.elapsed()),
        }
    }

    fn trim(&mut self) {}

    fn socket(&self) -> SocketId {
        self.id
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.link.lock().closed = true;
    }
}
