//! A second try by name, for a web flow whose address the node could not reach.
//!
//! Without `dns.enhanced-mode` a node is given the client's address, which a lying resolver may have
//! supplied. The flow is lost by then anyway, so the name in its hello is worth a try.

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::flow::{Endpoint, Spliced};

/// A client that sends more before its first reply gets no second try.
const MAX_KEPT: usize = 16 * 1024;
const MAX_ADDRESSES: usize = 1024;
/// Short, since the address may be a true one that was only down for a moment.
const MEMORY: Duration = Duration::from_mins(5);

/// The addresses that a node has lately failed to reach. Their flows go by name at once, since a
/// server takes seconds to give up.
#[derive(Default)]
pub struct Unreached(Mutex<HashMap<IpAddr, Instant>>);

impl Unreached {
    pub fn insert(&self, address: IpAddr) {
        let mut failed = self.0.lock();
        if failed.len() >= MAX_ADDRESSES {
            failed.retain(|_, at| at.elapsed() < MEMORY);
        }
        if failed.len() < MAX_ADDRESSES {
            failed.insert(address, Instant::now());
        }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        (self.0.lock().get(&address)).is_some_and(|at| at.elapsed() < MEMORY)
    }
}

/// A client, and all that it has sent.
pub type Unanswered<E> = (E, Vec<u8>);

/// A client that comes back if its exit drops it before writing anything to it.
pub struct Returnable<E> {
    /// `None` only while it is dropped.
    client: Option<E>,
    sent: Vec<u8>,
    back: Option<oneshot::Sender<Unanswered<E>>>,
}

impl<E> Returnable<E> {
    /// It never comes back unless [`Self::ask_back`] is called.
    pub fn new(client: E) -> Self {
        Self {
            client: Some(client),
            sent: Vec::new(),
            back: None,
        }
    }

    /// `first` has been read from the client already.
    pub fn ask_back(&mut self, first: &[u8]) -> oneshot::Receiver<Unanswered<E>> {
        let (back, returned) = oneshot::channel();
        (self.sent, self.back) = (first.to_vec(), Some(back));
        returned
    }

    fn client(&self) -> &E {
        self.client.as_ref().expect("it has not been dropped")
    }

    fn client_mut(&mut self) -> &mut E {
        self.client.as_mut().expect("it has not been dropped")
    }

    /// Gives up the second try.
    fn commit(&mut self) -> &mut E {
        if self.back.take().is_some() {
            self.sent = Vec::new();
        }
        self.client_mut()
    }
}

impl<E> Drop for Returnable<E> {
    fn drop(&mut self) {
        if let (Some(back), Some(client)) = (self.back.take(), self.client.take()) {
            // If nobody waits, this drops the client.
            let _ = back.send((client, std::mem::take(&mut self.sent)));
        }
    }
}

impl<E: Endpoint> Endpoint for Returnable<E> {
    fn is_repeatable(&self, first: &[u8]) -> bool {
        self.client().is_repeatable(first)
    }

    fn attached(&mut self, node: &Arc<str>, session: u64) {
        self.client_mut().attached(node, session);
    }

    fn check(&mut self) -> io::Result<()> {
        self.client_mut().check()
    }

    fn is_drained(&self) -> bool {
        self.client().is_drained()
    }

    fn follow_task(&mut self) {
        self.client_mut().follow_task();
    }

    fn trim(&mut self) {
        self.client_mut().trim();
    }

    fn ended_cleanly(&mut self) {
        self.commit().ended_cleanly();
    }

    /// Only DIRECT splices, and its failures get no second try.
    fn spliced(&self) -> Option<Spliced<'_>> {
        self.client().spliced()
    }
}

impl<E: Endpoint> AsyncRead for Returnable<E> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(self.client_mut()).poll_read(cx, into))?;
        let new = &into.filled()[before..];
        if self.back.is_some() && self.sent.len() + new.len() <= MAX_KEPT {
            self.sent.extend_from_slice(new);
        } else {
            self.commit();
        }
        Poll::Ready(Ok(()))
    }
}

impl<E: Endpoint> AsyncWrite for Returnable<E> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.commit()).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.commit()).poll_write_vectored(cx, pieces)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.client_mut()).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.commit()).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// What comes back of a client that sends `ab` and then `more` bytes, and gets `reply`.
    async fn returned(more: usize, reply: &[u8]) -> Option<Vec<u8>> {
        let (ours, mut theirs) = tokio::io::duplex(2 * MAX_KEPT);
        let mut client = Returnable::new(ours);
        let returned = client.ask_back(b"ab");
        theirs.write_all(&vec![b'c'; more]).await.unwrap();
        client.read_exact(&mut vec![0; more]).await.unwrap();
        client.write_all(reply).await.unwrap();
        drop(client);
        returned.await.ok().map(|(_, sent)| sent)
    }

    #[tokio::test]
    async fn a_client_comes_back_only_unanswered_and_with_all_that_it_sent() {
        assert_eq!(returned(2, b"").await, Some(b"abcc".to_vec()));
        assert_eq!(returned(2, b"!").await, None);
        assert_eq!(returned(MAX_KEPT, b"").await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn unreached_addresses_are_bounded_and_get_another_chance() {
        let unreached = Unreached::default();
        let host = |n: u32| IpAddr::from(n.to_be_bytes());
        (0..2000).for_each(|n| unreached.insert(host(n)));
        assert!(unreached.contains(host(0)) && !unreached.contains(host(1999)));
        tokio::time::advance(MEMORY).await;
        unreached.insert(host(1999));
        assert!(!unreached.contains(host(0)) && unreached.contains(host(1999)));
    }
}
