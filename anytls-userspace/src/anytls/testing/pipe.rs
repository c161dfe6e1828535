//! A transport over the client's end of a simulated connection.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};

use super::wire::Link;
use crate::anytls::transport::{Delivery, SocketId, Transport};
use crate::flow::Error;

pub struct Pipe {
    stream: DuplexStream,
    unsent: Vec<u8>,
    written: u64,
    link: Arc<Mutex<Link>>,
    id: SocketId,
}

impl Pipe {
    pub fn new(stream: DuplexStream, link: Arc<Mutex<Link>>, cookie: u64) -> Self {
        let address = ([192, 0, 2, 1], 443).into();
        Self {
            stream,
            unsent: Vec::new(),
            written: 0,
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
        self.link.lock().reads += 1;
        let mut space = ReadBuf::new(&mut scratch[..limit]);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
        Poll::Ready(match space.filled().len() {
            0 if self.link.lock().timed_out => Err(Error::Silent),
            0 => Err(Error::Closed),
            length => Ok(length),
        })
    }

    fn send(&mut self, cx: &mut Context<'_>, plain: &[u8]) -> Result<(), Error> {
        self.link.lock().records.push(plain.len());
        self.unsent.extend_from_slice(plain);
        let _ = self.poll_flush(cx)?;
        Ok(())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while !self.unsent.is_empty() {
            let count = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))?;
            self.written += count as u64;
            self.unsent.drain(..count);
        }
        Poll::Ready(Ok(()))
    }

    fn close(&mut self, _: &mut Context<'_>) {}

    fn sent(&self) -> u64 {
        self.written + self.unsent.len() as u64
    }

    fn delivery(&self) -> Delivery {
        let mut link = self.link.lock();
        Delivery {
            acknowledged: link.acknowledged(),
            ignored_for: link.heard.filter(|_| link.ignored).map(|at| at.elapsed()),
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
