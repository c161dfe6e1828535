//! How a session's task and its pool talk: orders go down through a mailbox, events come up.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use portable_atomic::AtomicU64;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::state::SessionState;
use crate::anytls::stream_flow::StreamFlow;
use crate::anytls::transport::SocketId;
use crate::flow::buffer::Spill;
use crate::flow::{Endpoint, Error};
use crate::stats::Total;

/// A flow, and the way back to the task that waits for its end.
pub struct Submission {
    pub flow: StreamFlow,
    /// Dropping the receiver cancels the flow.
    pub reply: oneshot::Sender<Outcome>,
    /// How many sessions have handed this flow back.
    pub retries: u8,
    /// The client's address.
    pub device: Option<IpAddr>,
    /// A new session is expected to work, so on a long path the flow's bytes need not wait for
    /// the server to accept its authentication.
    pub eager: bool,
}

pub enum Outcome {
    /// The stream ended in order; `rest` has yet to reach the endpoint.
    Finished {
        endpoint: Box<dyn Endpoint>,
        rest: Spill,
        client_done: bool,
        /// Otherwise we have given up on the target, which may have had more to say.
        complete: bool,
        replied: bool,
    },
    /// The flow can start again elsewhere without harm.
    Undelivered(StreamFlow, Error),
    /// As `Undelivered`, but this node has nothing more to offer it.
    Dismissed(StreamFlow, Error),
    Failed(Error),
}

impl Submission {
    pub fn hand_back(self, error: Error) {
        // With no one waiting, dropping the flow is all that is left to do.
        let _ = self.reply.send(Outcome::Undelivered(self.flow, error));
    }

    pub fn dismiss(self, error: Error) {
        let _ = self.reply.send(Outcome::Dismissed(self.flow, error));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The server's first frame has come, so the password is right.
    Authenticated,
    Entered(SessionState),
    /// A stream has ended or only lingers, so the session has room for another.
    StreamReleased(Service),
    /// More bytes have come for a lingering stream, which is active again.
    StreamResumed,
    /// The session must take no more streams.
    Spent,
}

/// What a stream's life says about the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Replied { reused: bool },
    Ignored { reused: bool },
    Unknown,
}

/// Receives a session's events.
pub trait Owner: Send + Sync {
    fn report(&self, event: Event);
}

#[derive(Default)]
pub struct Orders {
    pub submissions: Vec<Submission>,
    /// Become suspect, until the server has shown that the session works.
    pub verify: bool,
    /// End once the streams have.
    pub retire: bool,
    pub abort: Option<Error>,
}

/// The part of a session that other tasks may touch.
pub struct Handle {
    pub id: u64,
    pub socket: SocketId,
    pub bytes_up: Total,
    pub bytes_down: Total,
    born: Instant,
    /// Milliseconds from `born` to the last stream byte.
    used: AtomicU64,
    paused: AtomicBool,
    mailbox: Mutex<(Option<Orders>, Option<Waker>)>,
}

impl Handle {
    pub fn new(id: u64, socket: SocketId) -> Self {
        Self {
            id,
            socket,
            bytes_up: Total::default(),
            bytes_down: Total::default(),
            born: Instant::now(),
            used: AtomicU64::new(0),
            paused: AtomicBool::new(false),
            mailbox: Mutex::default(),
        }
    }

    pub fn order(&self, change: impl FnOnce(&mut Orders)) {
        let mut mailbox = self.mailbox.lock();
        change(mailbox.0.get_or_insert_default());
        let waker = mailbox.1.take();
        drop(mailbox);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub(super) fn take_orders(&self, cx: &Context<'_>) -> Option<Orders> {
        let (orders, waker) = &mut *self.mailbox.lock();
        // A session that has moved to another thread is a new task.
        if !waker
            .as_ref()
            .is_some_and(|waker| waker.will_wake(cx.waker()))
        {
            *waker = Some(cx.waker().clone());
        }
        orders.take()
    }

    /// The flows that were sent to a session which has ended.
    pub fn unopened(&self) -> Vec<Submission> {
        let (orders, _) = std::mem::take(&mut *self.mailbox.lock());
        orders.unwrap_or_default().submissions
    }

    pub fn age(&self, now: Instant) -> Duration {
        now - self.born
    }

    /// The time since a stream last moved a byte.
    pub fn quiet_for(&self, now: Instant) -> Duration {
        self.age(now)
            .saturating_sub(Duration::from_millis(self.used.load(Relaxed)))
    }

    pub(super) fn mark_used(&self, now: Instant) {
        self.used.store(
            self.age(now).as_millis().try_into().unwrap_or(u64::MAX),
            Relaxed,
        );
    }

    /// Whether the session has stopped reading for a slow client.
    pub fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }

    pub(super) fn set_paused(&self, paused: bool) {
        self.paused.store(paused, Relaxed);
    }
}
