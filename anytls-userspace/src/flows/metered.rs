//! A flow's local end, counting what passes through it.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::record::Record;
use crate::flow::{Datagram, DatagramEndpoint, Endpoint, Spliced};
use crate::stats::Counters;

pub struct Metered<E> {
    inner: E,
    record: Arc<Record>,
    /// Present until the first byte of a reply.
    waiting: Option<Waiting>,
}

struct Waiting {
    counters: Arc<Counters>,
    /// When the client first spoke. Browsers open connections long before they use them.
    asked: Option<Instant>,
    through_node: bool,
}

impl<E> Metered<E> {
    pub(super) fn new(
        inner: E,
        record: Arc<Record>,
        counters: Arc<Counters>,
        first: &[u8],
    ) -> Self {
        record.bytes_up.add(first.len());
        record.overhear(first);
        let waiting = (record.bytes_down.get() == 0).then(|| Waiting {
            counters,
            asked: (!first.is_empty()).then_some(record.opened),
            through_node: false,
        });
        Self {
            inner,
            record,
            waiting,
        }
    }

    fn note_session(&mut self, node: &Arc<str>, session: u64) {
        *self.record.node.lock() = Some((node.clone(), Some(session)));
        if let Some(waiting) = &mut self.waiting {
            waiting.through_node = true;
        }
    }

    fn count_down(&mut self, written: usize) -> usize {
        self.record.bytes_down.add(written);
        if let Some(waiting) = self.waiting.take()
            && waiting.through_node
        {
            let since = waiting.asked.unwrap_or(self.record.opened);
            waiting.counters.first_byte_time.observe(since.elapsed());
        }
        written
    }
}

impl<E: Endpoint> Endpoint for Metered<E> {
    fn is_repeatable(&self, first: &[u8]) -> bool {
        self.inner.is_repeatable(first)
    }

    fn attached(&mut self, node: &Arc<str>, session: u64) {
        self.note_session(node, session);
        self.inner.attached(node, session);
    }

    fn failed_on(&mut self, node: &str) {
        *self.record.node.lock() = Some((node.into(), None));
    }

    fn check(&mut self) -> io::Result<()> {
        self.inner.check()
    }

    fn is_drained(&self) -> bool {
        self.inner.is_drained()
    }

    fn follow_task(&mut self) {
        self.inner.follow_task();
    }

    fn trim(&mut self) {
        self.inner.trim();
    }

    fn ended_cleanly(&mut self) {
        self.inner.ended_cleanly();
    }

    fn spliced(&self) -> Option<Spliced<'_>> {
        Some(Spliced {
            totals: Some([&self.record.bytes_up, &self.record.bytes_down]),
            ..self.inner.spliced()?
        })
    }
}

impl<E: DatagramEndpoint> DatagramEndpoint for Metered<E> {
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        take: &mut dyn FnMut(Datagram<'_>) -> bool,
    ) -> Poll<()> {
        let mut bytes = 0;
        ready!(self.inner.poll_take(cx, &mut |datagram| {
            bytes += datagram.data.len();
            take(datagram)
        }));
        self.record.bytes_up.add(bytes);
        if let Some(waiting) = &mut self.waiting {
            waiting.asked.get_or_insert_with(Instant::now);
        }
        Poll::Ready(())
    }

    fn deliver(&mut self, source: Option<SocketAddr>, replies: &[&[u8]]) {
        self.inner.deliver(source, replies);
        self.count_down(replies.iter().map(|data| data.len()).sum());
    }

    fn is_repeatable(&self, port: u16, data: &[u8]) -> bool {
        self.inner.is_repeatable(port, data)
    }

    fn attached(&mut self, node: &Arc<str>, session: u64) {
        self.note_session(node, session);
        self.inner.attached(node, session);
    }

    fn failed_on(&mut self, node: &str) {
        *self.record.node.lock() = Some((node.into(), None));
    }

    fn trim(&mut self) {
        self.inner.trim();
    }
}

impl<E: AsyncRead + Unpin> AsyncRead for Metered<E> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(cx, into))?;
        self.record.bytes_up.add(into.filled().len() - before);
        if let Some(Waiting {
            asked: asked @ None,
            ..
        }) = &mut self.waiting
        {
            *asked = Some(Instant::now());
            self.record.overhear(&into.filled()[before..]);
        }
        Poll::Ready(Ok(()))
    }
}

impl<E: AsyncWrite + Unpin> AsyncWrite for Metered<E> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.inner).poll_write(cx, bytes);
        written.map_ok(|written| self.count_down(written))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.inner).poll_write_vectored(cx, pieces);
        written.map_ok(|written| self.count_down(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
