//! What a pool holds, and how events change it. `plan` acts on the result.

mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::Backoff;
use super::demand::Demand;
use super::history::History;
use super::queues::{Kind, QueueId, Queues, Waiter};
use crate::anytls::server_info::ServerInfo;
use crate::anytls::session::{Event, Handle, Service, SessionState};
use crate::anytls::transport::{Path, SocketId};
use crate::flow::Error;
use crate::stats::Share;

/// On one session.
pub const MAX_STREAMS: usize = 128;
/// Bytes after which a session's streams count as bulk, and others keep away if they can.
const BULK: u64 = 256 * 1024;
/// A session whose streams have moved no byte for this long is a better one to share.
const QUIET: Duration = Duration::from_secs(5);
/// How long a server's limit on connections is believed before it is tested again.
const LIMIT_LASTS: Duration = Duration::from_mins(1);
/// Rounds of failed dials after which the node is down, and each failure is passed on at once.
const ROUNDS: u32 = 4;
/// A session that fails younger than this counts against redialling spares.
const YOUNG: Duration = Duration::from_secs(5);

pub struct PooledSession {
    pub handle: Arc<Handle>,
    pub stage: Stage,
    pub streams: usize,
    pub state: SessionState,
    pub charge: Charge,
    /// The queue of the flow that last found it empty.
    pub queue: QueueId,
    authenticated: bool,
    /// Its total of bytes at that time.
    bytes_before: u64,
}

/// What a session counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charge {
    /// Only `max-sessions`.
    Pool,
    /// Its queue's share too.
    Queue,
    /// Neither. It is stuck or on an old route, and has left its place to a new one.
    Surplus,
}

/// The server has refused a connection while others stayed open.
#[derive(Clone, Copy)]
struct Limit {
    sessions: usize,
    until: Instant,
}

/// A session that is closed has left the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Idle {
        since: Instant,
    },
    Active,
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

    /// Whether the server has accepted it, and nothing is known against it.
    fn is_live(&self) -> bool {
        self.authenticated && self.stage != Stage::Closing && !self.state.is_late()
    }

    fn bytes(&self) -> u64 {
        self.handle.bytes_up.get() + self.handle.bytes_down.get()
    }

    fn carries_bulk(&self) -> bool {
        self.bytes() - self.bytes_before >= BULK
    }

    /// How bad a place it is for one more stream, counted in streams.
    fn crowding(&self, now: Instant) -> usize {
        self.streams
            + 2 * usize::from(!self.state.takes_flows())
            + 4 * usize::from(self.handle.quiet_for(now) < QUIET)
            + 32 * usize::from(self.carries_bulk())
    }
}

pub struct PoolState {
    pub server: Arc<ServerInfo>,
    pub sessions: BTreeMap<u64, PooledSession>,
    pub idle: Vec<u64>,
    pub queues: Queues,
    /// How many sessions have [`Charge::Surplus`].
    pub surplus: usize,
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
    /// Until then, spares are dialled only in step with flows.
    next_spare: Option<Instant>,
    demand: Demand,
    limit: Option<Limit>,
    next_check: Option<Instant>,
    /// No waiter's deadline is earlier.
    next_deadline: Option<Instant>,
    /// When a stuck session is to become surplus.
    next_surplus: Option<Instant>,
    /// The last busy session that was cut to make room.
    evicted: Option<u64>,
    /// Sessions, idle sessions, streams and dials, as the daemon's gauges have them.
    gauges: [Share; 4],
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
            gauges: gauges.map(|gauge| gauge.hold(0)),
            server,
            sessions: BTreeMap::new(),
            idle: Vec::new(),
            queues: Queues::default(),
            surplus: 0,
            dialing: 0,
            streams: 0,
            history: History::new(),
            retired: false,
            round: 0,
            timer_at: None,
            backoff: Backoff::new(Duration::from_secs(2)),
            next_spare: None,
            spare_backoff: Backoff::new(Duration::from_secs(30)),
            demand: Demand::default(),
            limit: None,
            next_check: None,
            next_deadline: None,
            next_surplus: None,
            evicted: None,
        }
    }

    pub fn submit(&mut self, now: Instant, waiter: Waiter) {
        if self.retired {
            return waiter.submission.dismiss(Error::Retired);
        }
        if Kind::of(&waiter.submission.flow) == Kind::Lookup {
            self.demand.touch(now);
        } else {
            self.demand
                .record(now, self.queues.sessions() + self.queues.waiting());
        }
        self.next_check
            .get_or_insert(now + self.server.node.pool.idle_check_interval);
        self.next_deadline = Some(
            self.next_deadline
                .map_or(waiter.deadline, |at| at.min(waiter.deadline)),
        );
        self.queues.push(waiter);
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
                charge: Charge::Pool,
                queue: QueueId::default(),
                authenticated: false,
                bytes_before: 0,
            },
        );
        self.idle.push(id);
        if self.retired {
            self.close(id);
        }
    }

    /// A dial of `round`, or the session that it became, is over.
    pub fn leave(&mut self, now: Instant, id: u64, round: u32, error: Option<&Error>) {
        self.set_charge(id, Charge::Pool);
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
                // It may have been a restart, and not a limit, that refused us.
                self.limit = None;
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
        let is_overdue = |it: &PooledSession| matches!(it.state, SessionState::Overdue { .. });
        if error.is_refusal() && self.has_live_session() && !self.sessions.values().any(is_overdue)
        {
            // One refusal may be chance.
            if self.backoff.failures() > 1 {
                self.keep_to_open_sessions(now);
            }
            return;
        }
        let is_on_trial = |session: &PooledSession| session.state == SessionState::Authenticating;
        if error.is_refusal()
            && !self.is_down()
            && (self.dialing > 0 || self.sessions.values().any(is_on_trial))
        {
            // A server with a limit refuses some of a burst before it has accepted the others.
            return;
        }
        let is_ready = |session: &PooledSession| session.state == SessionState::Ready;
        let hopeless = self.is_down() && !self.sessions.values().any(is_ready);
        self.queues
            .dismiss(error, |waiter| hopeless || waiter.has_alternative);
    }

    pub fn has_live_session(&self) -> bool {
        self.sessions.values().any(PooledSession::is_live)
    }

    /// Assumes for a while that the server admits no more sessions than are open now.
    fn keep_to_open_sessions(&mut self, now: Instant) {
        let accepted = self
            .sessions
            .values()
            .filter(|it| it.authenticated && it.charge != Charge::Surplus);
        let sessions = accepted.count();
        self.history.note_limit(&self.server.node.name, sessions);
        self.backoff.reset();
        self.limit = Some(Limit {
            sessions,
            until: now + LIMIT_LASTS,
        });
        self.give_way(now);
    }

    /// Keeps at most one spare for a while, so that the server has room for other connections.
    pub fn give_way(&mut self, now: Instant) {
        self.limit.get_or_insert(Limit {
            sessions: usize::MAX,
            until: now + LIMIT_LASTS,
        });
        while self.idle.len() > 1 {
            self.close(self.idle[0]);
        }
    }

    /// Has the newest idle session send a heartbeat.
    pub fn verify_idle_session(&mut self) {
        if let Some(session) = self.idle.last().and_then(|id| self.sessions.get_mut(id)) {
            session.suspect();
        }
    }

    /// Whether dials have failed for several rounds in a row.
    pub fn is_down(&self) -> bool {
        self.backoff.failures() >= ROUNDS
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
                if matches!(state, SessionState::Overdue { .. }) {
                    self.sessions.values_mut().for_each(PooledSession::suspect);
                }
                self.refund_if_free(id);
            }
            Event::StreamResumed => self.add_stream(id, None),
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
                self.refund_if_free(id);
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
        self.queues.dismiss(&Error::Retired, |_| true);
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.close(id);
        }
    }

    /// `queue` is `None` for a stream that was lingering.
    fn add_stream(&mut self, id: u64, queue: Option<QueueId>) {
        let Some(session) = self.sessions.get_mut(&id) else {
            return;
        };
        session.streams += 1;
        self.streams += 1;
        if let Some(index) = self.idle.iter().rposition(|idle| *idle == id) {
            self.idle.remove(index);
            (session.stage, session.bytes_before) = (Stage::Active, session.bytes());
        }
        if session.charge == Charge::Pool {
            session.queue = queue.unwrap_or(session.queue);
            self.set_charge(id, Charge::Queue);
        }
    }

    /// An empty session stays charged to its queue while the last stream's bytes may block it.
    fn refund_if_free(&mut self, id: u64) {
        let session = &self.sessions[&id];
        let held_up = matches!(
            session.state,
            SessionState::Suspect | SessionState::Blocked { .. }
        );
        if session.charge == Charge::Queue && session.streams == 0 && !held_up {
            self.set_charge(id, Charge::Pool);
        }
    }

    fn set_charge(&mut self, id: u64, charge: Charge) {
        let Some(session) = self.sessions.get_mut(&id) else {
            return;
        };
        match std::mem::replace(&mut session.charge, charge) {
            Charge::Pool => {}
            Charge::Queue => self.queues.refund(session.queue),
            Charge::Surplus => self.surplus -= 1,
        }
        match charge {
            Charge::Pool => {}
            Charge::Queue => self.queues.charge(session.queue),
            Charge::Surplus => self.surplus += 1,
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
