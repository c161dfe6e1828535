//! A pool's decisions: which session takes a flow, when to dial, and what to close.
//!
//! After [`PoolState::settle`]:
//! - dials and sessions, surplus ones aside, number at most `max-sessions`;
//! - `idle` holds exactly the open sessions without a stream, oldest first;
//! - no flow waits while a session could take it.

use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::{Charge, MAX_STREAMS, PoolState, PooledSession, Stage, YOUNG};
use crate::anytls::pool::queues::{Kind, QueueId};
use crate::anytls::session::SessionState;
use crate::flow::Error;
use crate::memory::budget;

/// Dials in flight, in all and for one queue. A heavy page opens about a hundred connections.
const MAX_DIALS: usize = 256;
const MAX_QUEUE_DIALS: usize = 128;
/// Dials and unauthenticated sessions at once, while the node is failing.
const MAX_TRIALS: usize = 3;
const MAX_LOOKUP_STREAMS: usize = 32;
/// Longer than a server takes to give up a dial, during which its session answers nothing.
const STALL_TOLERANCE: Duration = Duration::from_secs(6);
/// Also no more than `max-sessions`.
const MAX_SURPLUS: usize = 32;
/// Milliseconds between the dials of spares, so that one flow is not followed by a volley.
const SPARE_GAP: RangeInclusive<u64> = 20..=200;

impl PoolState {
    /// Does whatever is due. Returns how many dials to start, which already count as in flight.
    pub fn settle(&mut self, now: Instant) -> usize {
        self.limit.take_if(|limit| limit.until <= now);
        if self.next_check.is_some_and(|check| check <= now) {
            self.expire_idle(now);
        }
        self.next_spare.take_if(|at| *at <= now);
        let waiting = self.queues.waiting();
        self.assign_waiters(now);
        while self.make_room(now) {
            self.assign_waiters(now);
        }
        let served = waiting - self.queues.waiting();
        self.expire_waiters(now);

        let dials = self.dials_wanted(now, served);
        self.dialing += dials;
        let counts = [
            self.sessions.len(),
            self.idle.len(),
            self.streams,
            self.dialing,
        ];
        for (gauge, count) in self.gauges.iter_mut().zip(counts) {
            gauge.set(count);
        }
        dials
    }

    /// The queue that holds the fewest sessions goes first, so a busy device delays only itself.
    fn assign_waiters(&mut self, now: Instant) {
        let mut passed_over = Vec::new();
        loop {
            let waiting = self.queues.with_waiters();
            let next = waiting
                .filter(|queue| !passed_over.contains(queue))
                .min_by_key(|queue| self.queues[*queue].sessions);
            let Some(queue) = next else { return };
            match self.session_for(now, queue) {
                Some(id) => {
                    self.assign(id, queue);
                    // The session may now be one that a queue which was passed over can share.
                    passed_over.clear();
                }
                None => passed_over.push(queue),
            }
        }
    }

    fn assign(&mut self, id: u64, queue: QueueId) {
        let Some(mut waiter) = self.queues.pop(queue) else {
            return;
        };
        // Holding a request back only helps if this session may fail where another would not.
        waiter.submission.eager = self.backoff.failures() == 0
            && self.limit.is_none()
            && (self.history.last_success.is_some() || !waiter.has_alternative);
        self.add_stream(id, Some(queue));
        let handle = &self.sessions[&id].handle;
        handle.order(|orders| orders.submissions.push(waiter.submission));
        if !self.server.node.pool.reuse {
            self.close(id);
        }
    }

    fn session_for(&self, now: Instant, queue: QueueId) -> Option<u64> {
        let kind = self.queues[queue].kind;
        let active = || {
            self.sessions
                .values()
                .filter(|it| it.stage == Stage::Active)
        };
        let kind_of = |session: &PooledSession| self.queues[session.queue].kind;
        if kind == Kind::Lookup
            && let Some(session) = active().find(|session| {
                kind_of(session) == Kind::Lookup
                    && session.state.takes_flows()
                    && session.streams < MAX_LOOKUP_STREAMS
                    && !session.carries_bulk()
            })
        {
            return Some(session.handle.id);
        }
        if self.queues.allowance(queue, self.capacity()) > 0 {
            let newest = self
                .idle
                .iter()
                .rfind(|id| self.sessions[*id].state.takes_flows());
            return newest.copied();
        }
        // A suspect session will do: the stream's own heartbeat tests it.
        let open = active().filter(|session| {
            self.may_share(queue, session)
                && !session.state.is_late()
                && session.streams < MAX_STREAMS
        });
        let best = open.min_by_key(|session| {
            let other_kind = kind_of(session) != kind;
            (
                session.handle.is_paused(),
                other_kind,
                session.crowding(now),
            )
        });
        best.map(|session| session.handle.id)
    }

    /// A stream can hold up all of its session, so a device shares only its own, if it has any.
    fn may_share(&self, queue: QueueId, session: &PooledSession) -> bool {
        session.charge == Charge::Queue
            && (session.queue == queue || self.queues[queue].sessions == 0)
    }

    fn expire_waiters(&mut self, now: Instant) {
        if self.next_deadline.take_if(|at| *at <= now).is_none() {
            return;
        }
        let failure = self.history.last_failure.as_ref();
        let failure = failure.filter(|_| self.backoff.failures() > 0);
        let error = failure.map_or(Error::Timeout, |(_, error)| error.clone());
        // While the server answers others, the wait is in our own queue.
        let window = self.server.brief_wait();
        let is_answering = self
            .server
            .last_answer()
            .is_some_and(|at| now - at < window);
        let next = &mut self.next_deadline;
        self.queues.dismiss(&error, |waiter| {
            if waiter.deadline <= now && is_answering {
                waiter.deadline = waiter.last_deadline.min(now + window);
            }
            if waiter.deadline > now {
                *next = Some(next.map_or(waiter.deadline, |at| at.min(waiter.deadline)));
            }
            waiter.deadline <= now
        });
    }

    /// `max-sessions`, or what the server or the memory budget admits if that is less.
    pub fn capacity(&self) -> usize {
        let limit = self.limit.map_or(usize::MAX, |limit| limit.sessions);
        let affordable = budget().limits().sessions();
        limit
            .min(affordable)
            .min(self.server.node.pool.max_sessions)
    }

    fn room(&self) -> usize {
        let taken = self.sessions.len() - self.surplus + self.dialing;
        self.capacity().saturating_sub(taken)
    }

    /// `served` is how many flows have just got a session.
    fn dials_wanted(&mut self, now: Instant, served: usize) -> usize {
        if self.retired || self.backoff.until(now).is_some() {
            return 0;
        }
        let spares = match self.spare_backoff.until(now) {
            Some(_) => 0,
            None => self.spares(now),
        };
        let idle = self.idle.iter().map(|id| &self.sessions[id]);
        let held =
            idle.filter(|session| session.charge == Charge::Pool && !session.state.is_late());
        let held = held.take(spares).count();
        let for_flows = self.queues.with_waiters().map(|id| {
            let queue = &self.queues[id];
            let needed = match queue.kind {
                Kind::Lookup if self.server.node.pool.reuse => {
                    queue.waiters.len().div_ceil(MAX_LOOKUP_STREAMS)
                }
                _ => queue.waiters.len(),
            };
            let allowed = self.queues.allowance(id, self.capacity());
            needed.min(allowed).min(MAX_QUEUE_DIALS)
        });
        let for_flows: usize = for_flows.sum();
        let dials_for =
            |spares: usize| (for_flows + spares.saturating_sub(held)).saturating_sub(self.dialing);
        // As many spares as flows have come at once are dialled at once, and the rest in turn.
        let urgent = dials_for(spares.min(self.demand.largest_burst()));
        let in_turn = dials_for(0) + served.max(self.next_spare.is_none().into());
        let wanted = dials_for(spares).min(urgent.max(in_turn));
        let has_spares = |dials: usize| dials > dials_for(0);
        if wanted == 0 {
            return 0;
        }
        let pace = if self.backoff.failures() > 0 {
            let on_trial = self.sessions.values().filter(|session| {
                session.state == SessionState::Authenticating && session.handle.age(now) < YOUNG
            });
            MAX_TRIALS.saturating_sub(on_trial.count())
        } else {
            MAX_DIALS
        };
        let dials = wanted
            .min(self.room())
            .min(pace.saturating_sub(self.dialing));
        if has_spares(dials) {
            let gap = Duration::from_millis(fastrand::u64(SPARE_GAP));
            self.next_spare.get_or_insert(now + gap);
        }
        dials
    }

    /// Frees a place for flows that can use no session and may not dial. Returns whether they can
    /// have it at once.
    fn make_room(&mut self, now: Instant) -> bool {
        self.next_surplus = None;
        if self.queues.waiting() == 0 {
            return false;
        }
        if self.room() == 0
            && let Some(&id) = self
                .idle
                .iter()
                .find(|id| self.sessions[*id].state.is_late())
        {
            self.abort(id, Error::Silent);
            return false;
        }
        let stuck = self.queues.with_waiters();
        let stuck = stuck.filter(|queue| self.queues.allowance(*queue, self.capacity()) == 0);
        let Some((due, id)) = stuck.filter_map(|queue| self.first_stuck(now, queue)).min() else {
            return false;
        };
        if due > now {
            self.next_surplus = Some(due);
            return false;
        }
        // Its streams may only be in an outage, so they are cut as a last resort.
        if self.surplus < MAX_SURPLUS.min(self.server.node.pool.max_sessions) {
            self.close(id);
            self.set_charge(id, Charge::Surplus);
            return true;
        }
        if !self
            .evicted
            .is_some_and(|id| self.sessions.contains_key(&id))
        {
            self.evicted = Some(id);
            let is_late = self.sessions[&id].state.is_late();
            self.abort(
                id,
                if is_late {
                    Error::Silent
                } else {
                    Error::AddressChanged
                },
            );
        }
        false
    }

    /// If none of a queue's sessions will take a flow again, the one to give up on, and when.
    fn first_stuck(&self, now: Instant, queue: QueueId) -> Option<(Instant, u64)> {
        let own = || {
            self.sessions
                .values()
                .filter(|it| self.may_share(queue, it))
        };
        let will_serve = |session: &PooledSession| {
            session.streams == 0 || (session.stage != Stage::Closing && !session.state.is_late())
        };
        if own().any(will_serve) {
            return None;
        }
        // Without reuse every busy session is closing, and flows simply take turns.
        let closing = self.server.node.pool.reuse.then_some(now);
        let candidates = own().filter_map(|session| {
            let late = session
                .state
                .late_since()
                .map(|since| since + STALL_TOLERANCE);
            Some((late.or(closing)?, session.handle.id))
        });
        candidates.min()
    }

    fn spares(&self, now: Instant) -> usize {
        let wanted = self.demand.spares(now, self.server.node.pool.min_idle);
        match self.history.last_success {
            // Until the node has worked once, spares would only multiply its failures.
            None => 0,
            Some(_) if self.limit.is_some() => wanted.min(1),
            Some(_) => wanted,
        }
    }

    fn expire_idle(&mut self, now: Instant) {
        let options = self.server.node.pool;
        if self.streams > 0 {
            self.demand.touch(now);
        }
        self.demand.decay();
        self.queues.trim();
        while self.idle.len() > self.spares(now)
            && let Stage::Idle { since } = self.sessions[&self.idle[0]].stage
            && now - since >= options.idle_timeout
        {
            self.close(self.idle[0]);
        }
        let has_lasted = |session: &PooledSession| {
            session.state == SessionState::Ready
                && session.authenticated
                && session.handle.age(now) > YOUNG
        };
        if self.backoff.failures() == 0 && self.sessions.values().any(has_lasted) {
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
            self.next_surplus,
            self.next_spare,
            self.limit.map(|limit| limit.until),
            self.backoff.until(now),
            self.spare_backoff.until(now),
        ];
        times.into_iter().flatten().min().filter(|_| !self.retired)
    }
}
