//! A pool's decisions: which session takes a flow, when to dial, and what to close.
//!
//! After [`PoolState::settle`]:
//! - sessions and dials together number at most `max-sessions`;
//! - `idle` holds exactly the open sessions without a stream, oldest first;
//! - no flow waits while a session could take it.

use std::time::Duration;

use tokio::time::Instant;

use super::{PoolState, PooledSession, Stage, Waiter, YOUNG};
use crate::anytls::session::SessionState;
use crate::anytls::stream_flow::{Destination, StreamFlow};
use crate::flow::{Error, Sharing};

const MAX_DIALS: usize = 32;
/// Dials and unauthenticated sessions at once, while the node is failing.
const MAX_TRIALS: usize = 3;
pub const MAX_STREAMS: usize = 128;
const MAX_SMALL_STREAMS: usize = 32;
/// Longer than a server takes to give up a dial, during which its session answers nothing.
const STALL_TOLERANCE: Duration = Duration::from_secs(6);

impl PoolState {
    /// Does whatever is due. Returns how many dials to start, which already count as in flight.
    pub fn settle(&mut self, now: Instant) -> usize {
        if self.next_check.is_some_and(|check| check <= now) {
            self.expire_idle(now);
        }
        while let Some(waiter) = self.waiters.front()
            && let sharing = self.sharing_for(&waiter.submission.flow)
            && let Some(id) = self.session_for(sharing)
            && let Some(Waiter { submission, .. }) = self.waiters.pop_front()
        {
            self.add_stream(id, sharing);
            self.sessions[&id]
                .handle
                .order(|orders| orders.submissions.push(submission));
            if !self.server.node.pool.reuse {
                self.close(id);
            }
        }
        self.watch_deadlines(now);

        self.next_eviction = None;
        let dials = self.dials_wanted(now);
        self.dialing += dials;
        let counts = [
            self.sessions.len(),
            self.idle.len(),
            self.streams,
            self.dialing,
        ];
        self.shares
            .iter_mut()
            .zip(counts)
            .for_each(|(share, count)| share.set(count));
        dials
    }

    fn watch_deadlines(&mut self, now: Instant) {
        if self
            .next_deadline
            .take_if(|deadline| *deadline <= now)
            .is_some()
        {
            let error = self
                .history
                .last_failure
                .as_ref()
                .filter(|_| self.backoff.failures() > 0);
            let error = error.map_or(Error::Timeout, |(_, error)| error.clone());
            self.dismiss(&error, |waiter| waiter.deadline <= now);
            self.next_deadline = self.waiters.iter().map(|waiter| waiter.deadline).min();
        }
        // A newcomer is at one end or the other.
        let ends = [self.waiters.front(), self.waiters.back()]
            .into_iter()
            .flatten();
        self.next_deadline = ends
            .map(|waiter| waiter.deadline)
            .chain(self.next_deadline)
            .min();
    }

    /// UDP never holds a session up, so in a busy pool it leaves the sessions to TCP, which does.
    fn sharing_for(&self, flow: &StreamFlow) -> Sharing {
        let busy =
            (self.sessions.len() - self.idle.len()) * 4 >= self.server.node.pool.max_sessions;
        if busy && matches!(flow.destination, Destination::Udp(_)) {
            Sharing::Small
        } else {
            flow.sharing
        }
    }

    fn session_for(&self, sharing: Sharing) -> Option<u64> {
        let options = &self.server.node.pool;
        let open = || {
            self.sessions
                .values()
                .filter(|session| session.state.takes_flows())
        };
        if sharing == Sharing::Small
            && let Some(session) = open().find(|session| {
                session.stage == Stage::Active(Sharing::Small)
                    && session.streams < MAX_SMALL_STREAMS
            })
        {
            return Some(session.handle.id);
        }
        if let Some(id) = self
            .idle
            .iter()
            .rfind(|id| self.sessions[*id].state.takes_flows())
        {
            return Some(*id);
        }
        if self.sessions.len() + self.dialing < options.max_sessions
            || self.waiters.len() <= self.dialing
        {
            return None;
        }
        // Sessions that are still being dialled will take their part.
        let fair_share = (self.streams + self.waiters.len()).div_ceil(options.max_sessions);
        let most = if self.dialing > 0 {
            fair_share.min(MAX_STREAMS)
        } else {
            MAX_STREAMS
        };
        let active = open()
            .filter(|session| matches!(session.stage, Stage::Active(_)) && session.streams < most);
        let crowding = |session: &&PooledSession| {
            (
                session.handle.is_paused(),
                session.stage != Stage::Active(sharing),
                session.streams,
            )
        };
        active.min_by_key(crowding).map(|session| session.handle.id)
    }

    pub(super) fn add_stream(&mut self, id: u64, sharing: Sharing) {
        let Some(session) = self.sessions.get_mut(&id) else {
            return;
        };
        session.streams += 1;
        self.streams += 1;
        if let Some(index) = self.idle.iter().rposition(|idle| *idle == id) {
            self.idle.remove(index);
            session.stage = Stage::Active(sharing);
        } else if session.stage != Stage::Closing && sharing == Sharing::Alone {
            session.stage = Stage::Active(sharing);
        }
    }

    fn dials_wanted(&mut self, now: Instant) -> usize {
        if self.retired || self.backoff.until(now).is_some() {
            return 0;
        }
        let spares = if self.spare_backoff.until(now).is_some() {
            0
        } else {
            self.spares(now)
        };
        let held = self
            .idle
            .iter()
            .filter(|id| self.sessions[*id].state.late_since().is_none())
            .take(spares)
            .count();
        let wanted = (self.waiters.len() + spares - held).saturating_sub(self.dialing);
        if wanted == 0 {
            return 0;
        }
        let room = self
            .server
            .node
            .pool
            .max_sessions
            .saturating_sub(self.sessions.len() + self.dialing);
        if room == 0 && !self.waiters.is_empty() {
            self.make_room(now);
        }
        let pace = if self.backoff.failures() > 0 {
            let fresh = |session: &&PooledSession| {
                session.state == SessionState::Authenticating && session.handle.age(now) < YOUNG
            };
            MAX_TRIALS.saturating_sub(self.sessions.values().filter(fresh).count())
        } else {
            MAX_DIALS
        };
        wanted.min(room).min(pace.saturating_sub(self.dialing))
    }

    /// Gives up one session of a full pool, if the flows that wait could use none.
    fn make_room(&mut self, now: Instant) {
        if let Some(&id) = self
            .idle
            .iter()
            .find(|id| self.sessions[*id].state.late_since().is_some())
        {
            return self.abort(id, Error::Silent);
        }
        let will_serve = |session: &PooledSession| {
            session.streams == 0
                || (session.stage != Stage::Closing && session.state.late_since().is_none())
        };
        let leaving = self
            .evicted
            .is_some_and(|id| self.sessions.contains_key(&id));
        if leaving || self.dialing > 0 || self.sessions.values().any(will_serve) {
            return;
        }
        // Without reuse every busy session is closing, and flows simply take turns.
        let candidates = self.sessions.values().filter_map(|session| {
            let stalled = session
                .state
                .late_since()
                .map(|since| since + STALL_TOLERANCE);
            Some((
                stalled.or(self.server.node.pool.reuse.then_some(now))?,
                session.streams,
                session.handle.id,
            ))
        });
        match candidates.min() {
            Some((due, _, id)) if due <= now => {
                self.evicted = Some(id);
                self.abort(
                    id,
                    self.sessions[&id]
                        .state
                        .late_since()
                        .map_or(Error::AddressChanged, |_| Error::Silent),
                );
            }
            later => self.next_eviction = later.map(|(due, ..)| due),
        }
    }

    fn spares(&self, now: Instant) -> usize {
        // Until the node has worked once, spares would only multiply its failures.
        self.history.last_success.map_or(0, |_| {
            self.demand.spares(now, self.server.node.pool.min_idle)
        })
    }

    fn expire_idle(&mut self, now: Instant) {
        let options = self.server.node.pool;
        if self.streams > 0 {
            self.demand.touch(now);
        }
        self.demand.decay();
        while self.idle.len() > self.spares(now)
            && matches!(self.sessions[&self.idle[0]].stage, Stage::Idle { since } if now - since >= options.idle_timeout)
        {
            self.close(self.idle[0]);
        }
        if self.sessions.values().any(|session| {
            session.state == SessionState::Ready
                && session.authenticated
                && session.handle.age(now) > YOUNG
        }) && self.backoff.failures() == 0
        {
            self.history.recover(now, &self.server.node.name);
        }
        let dormant = self.sessions.is_empty() && self.dialing == 0 && !self.demand.in_use(now);
        self.next_check = (!dormant).then(|| now + options.idle_check_interval);
    }

    /// When [`Self::settle`] must next be called if nothing else happens.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let times = [
            self.next_check,
            self.next_deadline,
            self.next_eviction,
            self.backoff.until(now),
            self.spare_backoff.until(now),
        ];
        times.into_iter().flatten().min().filter(|_| !self.retired)
    }
}
