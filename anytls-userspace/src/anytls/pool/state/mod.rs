//! What a pool holds, and how events change it. `plan` acts on the result.

pub mod plan;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::Backoff;
use super::demand::Demand;
use super::history::History;
use crate::anytls::server_info::ServerInfo;
use crate::anytls::session::{Event, Handle, Service, SessionState, Submission};
use crate::anytls::transport::{Path, SocketId};
use crate::flow::{Error, Sharing};
use crate::stats::Share;

const MAX_WAITERS: usize = 16_384;
/// Rounds of failed dials after which the node is down, and each failure is passed on at once.
const ROUNDS: u32 = 4;
/// A session that fails younger than this counts against redialling spares.
const YOUNG: Duration = Duration::from_secs(5);

pub struct Waiter {
    pub submission: Submission,
    pub deadline: Instant,
    /// Another node could take the flow, so the first failed dial ends its wait.
    pub has_alternative: bool,
}

pub struct PooledSession {
    pub handle: Arc<Handle>,
    pub stage: Stage,
    pub streams: usize,
    pub state: SessionState,
    authenticated: bool,
}

/// A session that is closed has left the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle {
        since: Instant,
    },
    Active(Sharing),
    /// Takes no more streams, and ends with its last one.
    Closing,
}

impl PooledSession {
    fn suspect(&mut self) {
        if self.state == SessionState::Ready {
            self.state = SessionState::Suspect;
            self.handle.order(|orders| orders.verify = true);
        }
    }
}

pub struct PoolState {
    pub server: Arc<ServerInfo>,
    pub sessions: BTreeMap<u64, PooledSession>,
    pub idle: Vec<u64>,
    pub waiters: VecDeque<Waiter>,
    pub dialing: usize,
    pub streams: usize,
    pub history: History,
    pub retired: bool,
    /// Dials that began together and fail together are one round.
    pub round: u32,
    /// When the pool's timer task will wake. An unused node has none.
    pub timer_at: Option<Instant>,
    backoff: Backoff,
    spare_backoff: Backoff,
    demand: Demand,
    next_check: Option<Instant>,
    /// No waiter's deadline is earlier.
    next_deadline: Option<Instant>,
    next_eviction: Option<Instant>,
    /// The last busy session that was given up to make room.
    evicted: Option<u64>,
    /// Sessions, idle sessions, streams and dials, as the daemon's gauges have them.
    shares: [Share; 4],
}

impl PoolState {
    pub fn new(server: Arc<ServerInfo>) -> Self {
        let counters = &server.counters;
        let gauges = [
            &counters.sessions,
            &counters.idle_sessions,
            &counters.active_streams,
            &counters.dials_in_flight,
        ];
        Self {
            shares: gauges.map(|gauge| gauge.hold(0)),
            server,
            sessions: BTreeMap::new(),
            idle: Vec::new(),
            waiters: VecDeque::new(),
            dialing: 0,
            streams: 0,
            history: History::new(),
            retired: false,
            round: 0,
            timer_at: None,
            backoff: Backoff::new(Duration::from_secs(2)),
            spare_backoff: Backoff::new(Duration::from_secs(30)),
            demand: Demand::default(),
            next_check: None,
            next_deadline: None,
            next_eviction: None,
            evicted: None,
        }
    }

    pub fn submit(&mut self, now: Instant, waiter: Waiter) {
        if self.retired {
            return waiter.submission.dismiss(Error::Retired);
        }
        if self.waiters.len() >= MAX_WAITERS {
            return waiter.submission.dismiss(Error::Busy);
        }
        self.demand.record(now, self.streams + self.waiters.len());
        self.next_check
            .get_or_insert(now + self.server.node.pool.idle_check_interval);
        if waiter.submission.retries > 0 {
            self.waiters.push_front(waiter);
        } else {
            self.waiters.push_back(waiter);
        }
    }

    /// A dial has become a session.
    pub fn join(&mut self, now: Instant, handle: Arc<Handle>) {
        let id = handle.id;
        self.dialing -= 1;
        let stage = Stage::Idle { since: now };
        self.sessions.insert(
            id,
            PooledSession {
                handle,
                stage,
                streams: 0,
                state: SessionState::Authenticating,
                authenticated: false,
            },
        );
        self.idle.push(id);
        if self.retired {
            self.close(id);
        }
    }

    /// A dial of `round`, or the session that it became, is over.
    pub fn leave(&mut self, now: Instant, id: u64, round: u32, error: Option<&Error>) {
        let session = self.sessions.remove(&id);
        self.idle.retain(|idle| *idle != id);
        match &session {
            Some(session) => self.streams -= session.streams,
            None => self.dialing -= 1,
        }
        let Some(error) =
            error.filter(|error| !matches!(error, Error::Retired | Error::AddressChanged))
        else {
            return;
        };
        let young = session
            .as_ref()
            .is_none_or(|session| session.handle.age(now) < YOUNG);
        match session {
            Some(session)
                if session.authenticated
                    || (!young
                        && session.state != SessionState::Authenticating
                        && *error != Error::AuthenticationTimeout) =>
            {
                self.server.counters.dead_sessions.count(error.cause());
                // Servers reap idle sessions, which is nothing to act on.
                if session.streams > 0 || matches!(error, Error::Alert(_)) {
                    self.history.fail(now, &self.server.node.name, error);
                }
                if young && self.spare_backoff.until(now).is_none() {
                    self.spare_backoff.fail(now);
                }
                self.sessions.values_mut().for_each(PooledSession::suspect);
            }
            _ => self.fail_dial(now, round, error),
        }
    }

    fn fail_dial(&mut self, now: Instant, round: u32, error: &Error) {
        self.server.counters.dial_failures.count(error.cause());
        self.history.fail(now, &self.server.node.name, error);
        if round == self.round {
            self.round = self.round.wrapping_add(1);
            self.backoff.fail(now);
            self.spare_backoff.fail(now);
        }
        let hopeless = self.is_down()
            && !self
                .sessions
                .values()
                .any(|session| session.state == SessionState::Ready);
        self.dismiss(error, |waiter| hopeless || waiter.has_alternative);
    }

    /// Whether dials have failed for several rounds in a row.
    pub fn is_down(&self) -> bool {
        self.backoff.failures() >= ROUNDS
    }

    pub fn dismiss(&mut self, error: &Error, leaves: impl Fn(&Waiter) -> bool) {
        let (leaving, staying) = std::mem::take(&mut self.waiters)
            .into_iter()
            .partition(leaves);
        self.waiters = staying;
        for waiter in leaving {
            waiter.submission.dismiss(error.clone());
        }
    }

    pub fn on_event(&mut self, now: Instant, id: u64, event: Event) {
        let Some(session) = self.sessions.get_mut(&id) else {
            return;
        };
        match event {
            Event::Authenticated => {
                session.authenticated = true;
                self.backoff.reset();
                self.history.succeed(now);
            }
            Event::Entered(state) => {
                session.state = state;
                if state.is_late() {
                    self.sessions.values_mut().for_each(PooledSession::suspect);
                }
            }
            Event::StreamResumed => self.add_stream(id, Sharing::Alone),
            Event::StreamReleased(service) => {
                session.streams -= 1;
                self.streams -= 1;
                if session.streams == 0 && session.stage != Stage::Closing {
                    session.stage = Stage::Idle { since: now };
                    self.idle.push(id);
                }
                if matches!(service, Service::Replied { .. }) {
                    self.spare_backoff.reset();
                }
                self.history.serve(now, &self.server.node.name, service);
            }
            Event::Spent => self.close(id),
        }
    }

    /// The host's addresses or routes have changed.
    pub fn recheck_paths(&mut self, check: impl Fn(&SocketId) -> Path) {
        self.backoff.reset();
        self.spare_backoff.reset();
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            match check(&self.sessions[&id].handle.socket) {
                Path::Same => self
                    .sessions
                    .get_mut(&id)
                    .into_iter()
                    .for_each(PooledSession::suspect),
                Path::Moved => self.close(id),
                Path::Lost => self.abort(id, Error::AddressChanged),
            }
        }
    }

    pub fn retire(&mut self) {
        self.retired = true;
        self.dismiss(&Error::Retired, |_| true);
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.close(id);
        }
    }

    fn close(&mut self, id: u64) {
        self.idle.retain(|idle| *idle != id);
        if let Some(session) = self.sessions.get_mut(&id) {
            session.stage = Stage::Closing;
            session.handle.order(|orders| orders.retire = true);
        }
    }

    fn abort(&mut self, id: u64, error: Error) {
        self.close(id);
        self.sessions[&id]
            .handle
            .order(|orders| orders.abort = Some(error));
    }
}
