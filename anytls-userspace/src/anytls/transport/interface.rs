//! What a pool and a session need of a connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::anytls::remembered::Remembered;
use crate::anytls::wire::frame::HEADER;
use crate::flow::Error;
use crate::net::BoxFuture;
use crate::net::tls::Plaintext;

/// Opens connections to one node, within a bounded time.
pub trait Connector: Send + Sync + 'static {
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Transport>, Error>>;

    /// Whether a connection is still on the path that a new one would take.
    fn check_path(&self, socket: &SocketId) -> Path;

    /// What is known of the server from before, and is kept for after.
    fn remembered(&self) -> Arc<Remembered> {
        Arc::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Same,
    /// New connections leave from another address.
    Moved,
    /// The same, and the connection's own address is gone.
    Lost,
}

pub trait Transport: Send {
    /// Reads about `limit` bytes from the network, and puts their plaintext at the front of
    /// `scratch`. The end of the connection is [`Error::Closed`].
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>>;

    /// Takes all of `plain`, starting a new record; what the network refuses waits for a flush.
    fn send(&mut self, cx: &mut Context<'_>, plain: &[u8]) -> Result<(), Error>;

    /// The same for a write so large that a copy matters.
    fn send_in_place(
        &mut self,
        cx: &mut Context<'_>,
        plain: Plaintext<'_, HEADER>,
    ) -> Result<(), Error> {
        self.send(cx, &plain.to_vec())
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;

    /// Tells the peer that we are done, if that is possible without waiting.
    fn close(&mut self, cx: &mut Context<'_>);

    /// The position in the outgoing byte stream after everything given to `send`.
    fn sent(&self) -> u64;

    /// Asks the kernel how the outgoing bytes are faring.
    fn delivery(&self) -> Delivery;

    /// Lets the kernel queue a fast upload's larger batches, or no longer.
    fn set_fast(&mut self, _is_fast: bool) {}

    /// Called from the thread that will poll it from now on.
    fn follow_task(&mut self) {}

    /// Frees the buffers that are empty.
    fn trim(&mut self);

    fn socket(&self) -> SocketId;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    /// The position up to which the peer's kernel has acknowledged.
    pub acknowledged: u64,
    /// Set while retransmissions or keepalives go unanswered: the time since the last acknowledgement.
    pub ignored_for: Option<Duration>,
}

/// What matches a session to its line in `ss`.
#[derive(Clone, Copy, Debug)]
pub struct SocketId {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub cookie: u64,
}
