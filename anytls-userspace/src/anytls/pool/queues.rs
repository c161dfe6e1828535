//! The flows that wait for a session, in one queue for each device and kind of flow. A queue is
//! also charged for the sessions that its flows occupy, so that no device can take them all.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::Index;

use tokio::time::Instant;

use crate::anytls::session::Submission;
use crate::anytls::stream_flow::{Destination, StreamFlow};
use crate::flow::{Error, Sharing};

const MAX_WAITERS: usize = 16_384;
/// Past this many queues in use, further devices are treated as one.
const MAX_QUEUES: usize = 256;
/// A queue may hold this many times what is left free, of sessions and of places to wait.
const TIMES_FREE: usize = 3;

pub struct Waiter {
    pub submission: Submission,
    pub deadline: Instant,
    /// The deadline is put off while the server is answering others, but not past this.
    pub last_deadline: Instant,
    /// Another node could take the flow, so a failed dial ends its wait.
    pub has_alternative: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Tcp,
    Udp,
    /// DNS and NTP, which move little and share sessions from the start.
    Lookup,
}

impl Kind {
    pub fn of(flow: &StreamFlow) -> Self {
        match (&flow.destination, flow.sharing) {
            (Destination::Tcp(_), _) => Self::Tcp,
            (Destination::Udp(_), Sharing::Alone) => Self::Udp,
            (Destination::Udp(_), Sharing::Small) => Self::Lookup,
        }
    }
}

/// Stays valid while its queue has a waiter or is charged for a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueId(usize);

pub struct Queue {
    /// `None` for the daemon's own flows.
    device: Option<IpAddr>,
    pub kind: Kind,
    pub sessions: usize,
    pub waiters: VecDeque<Waiter>,
}

#[derive(Default)]
pub struct Queues {
    all: Vec<Queue>,
    sessions: usize,
    waiting: usize,
}

impl Queues {
    /// The sessions that any queue is charged for.
    pub fn sessions(&self) -> usize {
        self.sessions
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// The queues in which flows wait.
    pub fn with_waiters(&self) -> impl Iterator<Item = QueueId> {
        let all = if self.waiting == 0 {
            &[]
        } else {
            &self.all[..]
        };
        let waiting = all.iter().enumerate();
        waiting.filter_map(|(index, queue)| (!queue.waiters.is_empty()).then_some(QueueId(index)))
    }

    /// Queues a flow, or turns it away if its device has its share waiting already.
    pub fn push(&mut self, waiter: Waiter) {
        let index = self.find(waiter.submission.device, Kind::of(&waiter.submission.flow));
        let waiters = &mut self.all[index].waiters;
        if waiters.len() >= TIMES_FREE * (MAX_WAITERS - self.waiting) {
            return waiter.submission.dismiss(Error::Busy);
        }
        self.waiting += 1;
        if waiter.submission.retries > 0 {
            waiters.push_front(waiter);
        } else {
            waiters.push_back(waiter);
        }
    }

    fn find(&mut self, device: Option<IpAddr>, kind: Kind) -> usize {
        let is_its = |queue: &Queue| queue.device == device && queue.kind == kind;
        if let Some(index) = self.all.iter().position(is_its) {
            return index;
        }
        let is_unused = |queue: &Queue| queue.sessions == 0 && queue.waiters.is_empty();
        if let Some(index) = self.all.iter().position(is_unused) {
            (self.all[index].device, self.all[index].kind) = (device, kind);
            return index;
        }
        if self.all.len() >= MAX_QUEUES && device.is_some() {
            return self.find(None, kind);
        }
        self.all.push(Queue {
            device,
            kind,
            sessions: 0,
            waiters: VecDeque::new(),
        });
        self.all.len() - 1
    }

    pub fn pop(&mut self, id: QueueId) -> Option<Waiter> {
        let waiter = self.all[id.0].waiters.pop_front()?;
        self.waiting -= 1;
        Some(waiter)
    }

    /// Hands back the flows that `leaves` picks.
    pub fn dismiss(&mut self, error: &Error, mut leaves: impl FnMut(&mut Waiter) -> bool) {
        for queue in &mut self.all {
            let mut waiters = Vec::from(std::mem::take(&mut queue.waiters));
            for waiter in waiters.extract_if(.., &mut leaves) {
                self.waiting -= 1;
                waiter.submission.dismiss(error.clone());
            }
            queue.waiters = waiters.into();
        }
    }

    pub fn charge(&mut self, id: QueueId) {
        self.all[id.0].sessions += 1;
        self.sessions += 1;
    }

    pub fn refund(&mut self, id: QueueId) {
        self.all[id.0].sessions -= 1;
        self.sessions -= 1;
    }

    /// How many more sessions a queue may take in a pool that holds `capacity`.
    pub fn allowance(&self, id: QueueId, capacity: usize) -> usize {
        let queue = &self[id];
        // Games, calls and DNS must find a session without TCP on it even in a full pool.
        let reserved = if queue.kind == Kind::Tcp {
            capacity / 16
        } else {
            0
        };
        let free = (capacity - reserved).saturating_sub(self.sessions);
        (TIMES_FREE * free)
            .saturating_sub(queue.sessions)
            .div_ceil(TIMES_FREE + 1)
    }

    /// Frees the room that a burst has left behind.
    pub fn trim(&mut self) {
        for queue in &mut self.all {
            queue.waiters.shrink_to_fit();
        }
    }
}

impl Index<QueueId> for Queues {
    type Output = Queue;

    fn index(&self, id: QueueId) -> &Queue {
        &self.all[id.0]
    }
}
