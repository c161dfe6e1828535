//! A pool's decisions: which session takes a flow, when to dial, and what to close.
//!
//! After [`State::settle`]:
//! - sessions and dials together number at most `max-sessions`;
//! - `idle` holds exactly the open sessions without a stream, oldest first;
//! - no flow waits while a session could take it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::Backoff;
use super::demand::Demand;
use super::record::Record;
use crate::anytls::peer::Peer;
use crate::anytls::session::{Event, Handle, Service, Ticket};
use crate::anytls::transport::{Path, SocketId};
use crate::anytls::{Error, Sharing};
use crate::stats::Share;

const MAX_WAITERS: usize = 16_384;
const MAX_DIALS: usize = 32;
/// Dials and unauthenticated sessions at once, while the node is failing.
const MAX_TRIALS: usize = 3;
/// Rounds of failed dials after which the node is down, and each failure is passed on at once.
const ROUNDS: u32 = 4;
pub const MAX_STREAMS: usize = 128;
const MAX_SMALL_STREAMS: usize = 32;
/// A session that fails younger than this counts against redialling spares.
const YOUNG: Duration = Duration::from_secs(5);

pub struct Waiter {
    pub ticket: Ticket,
    pub deadline: Instant,
    /// Another node could take the flow, so the first failed dial ends its wait.
    pub has_alternative: bool,
}

pub struct Member {
    pub handle: Arc<Handle>,
    pub stage: Stage,
    pub streams: usize,
    standing: Standing,
    proven: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    /// Its authentication is on the way.
    Fresh,
    Trusted,
    /// Not used until it has answered a heartbeat.
    Suspect,
    Overdue,
}

impl Member {
    fn is_usable(&self) -> bool {
        matches!(self.standing, Standing::Fresh | Standing::Trusted)
    }

    fn suspect(&mut self) {
        if self.standing == Standing::Trusted {
            self.standing = Standing::Suspect;
            self.handle.order(|orders| orders.probe = true);
        }
    }
}

pub struct State {
    peer: Arc<Peer>,
    pub members: BTreeMap<u64, Member>,
    pub idle: Vec<u64>,
    pub waiters: VecDeque<Waiter>,
    pub dialing: usize,
    pub streams: usize,
    pub record: Record,
    pub retired: bool,
    /// Dials that began together and fail together are one round.
    pub round: u32,
    backoff: Backoff,
    spare_backoff: Backoff,
    demand: Demand,
    next_check: Option<Instant>,
    /// No waiter's deadline is earlier.
    next_deadline: Option<Instant>,
    /// Sessions, idle sessions, streams and dials, as the daemon's gauges have them.
    shares: [Share; 4],
}

impl State {
    pub fn new(peer: Arc<Peer>) -> Self {
        let counters = &peer.counters;
        let gauges = [
            &counters.sessions,
            &counters.idle_sessions,
            &counters.active_streams,
            &counters.dials_in_flight,
        ];
        Self {
            shares: gauges.map(|gauge| gauge.hold(0)),
            peer,
            members: BTreeMap::new(),
            idle: Vec::new(),
            waiters: VecDeque::new(),
            dialing: 0,
            streams: 0,
            record: Record::new(),
            retired: false,
            round: 0,
            backoff: Backoff::new(Duration::from_secs(2)),
            spare_backoff: Backoff::new(Duration::from_secs(30)),
            demand: Demand::default(),
            next_check: None,
            next_deadline: None,
        }
    }

    pub fn submit(&mut self, now: Instant, waiter: Waiter) {
        if self.retired {
            return waiter.ticket.dismiss(Error::Retired);
        }
        if self.waiters.len() >= MAX_WAITERS {
            return waiter.ticket.dismiss(Error::Busy);
        }
        self.demand.record(now, self.streams + self.waiters.len());
        self.next_check
            .get_or_insert(now + self.peer.node.pool.idle_check_interval);
        if waiter.ticket.retries > 0 {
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
        self.members.insert(
            id,
            Member {
                handle,
                stage,
                streams: 0,
                standing: Standing::Fresh,
                proven: false,
            },
        );
        self.idle.push(id);
        if self.retired {
            self.close(id);
        }
    }

    /// A dial of `round`, or the session that it became, is over.
    pub fn leave(&mut self, now: Instant, id: u64, round: u32, error: Option<&Error>) {
        let member = self.members.remove(&id);
        self.idle.retain(|idle| *idle != id);
        match &member {
            Some(member) => self.streams -= member.streams,
            None => self.dialing -= 1,
        }
        let Some(error) =
            error.filter(|error| !matches!(error, Error::Retired | Error::AddressChanged))
        else {
            return;
        };
        let young = member
            .as_ref()
            .is_none_or(|member| member.handle.age(now) < YOUNG);
        match member {
            Some(member)
                if member.proven
                    || (!young
                        && member.standing != Standing::Fresh
                        && *error != Error::AuthenticationTimeout) =>
            {
                self.peer.counters.dead_sessions.count(error.cause());
                // Servers reap idle sessions, which is nothing to act on.
                if member.streams > 0 || matches!(error, Error::Alert(_)) {
                    self.record.fail(now, &self.peer.node.name, error);
                }
                if young && self.spare_backoff.until(now).is_none() {
                    self.spare_backoff.fail(now);
                }
                self.members.values_mut().for_each(Member::suspect);
            }
            _ => self.fail_dial(now, round, error),
        }
    }

    fn fail_dial(&mut self, now: Instant, round: u32, error: &Error) {
        self.peer.counters.dial_failures.count(error.cause());
        self.record.fail(now, &self.peer.node.name, error);
        if round == self.round {
            self.round = self.round.wrapping_add(1);
            self.backoff.fail(now);
            self.spare_backoff.fail(now);
        }
        let hopeless = self.is_down()
            && !self
                .members
                .values()
                .any(|member| member.standing == Standing::Trusted);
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
            waiter.ticket.dismiss(error.clone());
        }
    }

    pub fn on_event(&mut self, now: Instant, id: u64, event: Event) {
        let Some(member) = self.members.get_mut(&id) else {
            return;
        };
        match event {
            Event::Proven => {
                member.proven = true;
                self.backoff.reset();
                self.record.succeed(now);
            }
            Event::Answered => member.standing = Standing::Trusted,
            Event::Unsettled => member.standing = Standing::Suspect,
            Event::Overdue => {
                member.standing = Standing::Overdue;
                self.members.values_mut().for_each(Member::suspect);
            }
            Event::Reseated => self.seat(id, Sharing::Alone),
            Event::Vacated(service) => {
                member.streams -= 1;
                self.streams -= 1;
                if member.streams == 0 && member.stage != Stage::Closing {
                    member.stage = Stage::Idle { since: now };
                    self.idle.push(id);
                }
                if matches!(service, Service::Replied { .. }) {
                    self.spare_backoff.reset();
                }
                self.record.serve(now, &self.peer.node.name, service);
            }
            Event::Spent => self.close(id),
        }
    }

    /// The host's addresses or routes have changed.
    pub fn recheck_paths(&mut self, check: impl Fn(&SocketId) -> Path) {
        self.backoff.reset();
        self.spare_backoff.reset();
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            match check(&self.members[&id].handle.socket) {
                Path::Same => self
                    .members
                    .get_mut(&id)
                    .into_iter()
                    .for_each(Member::suspect),
                Path::Moved => self.close(id),
                Path::Lost => self.abort(id, Error::AddressChanged),
            }
        }
    }

    pub fn retire(&mut self) {
        self.retired = true;
        self.dismiss(&Error::Retired, |_| true);
        for id in self.members.keys().copied().collect::<Vec<_>>() {
            self.close(id);
        }
    }

    fn close(&mut self, id: u64) {
        self.idle.retain(|idle| *idle != id);
        if let Some(member) = self.members.get_mut(&id) {
            member.stage = Stage::Closing;
            member.handle.order(|orders| orders.retire = true);
        }
    }

    fn abort(&mut self, id: u64, error: Error) {
        self.close(id);
        self.members[&id]
            .handle
            .order(|orders| orders.abort = Some(error));
    }

    /// Does whatever is due. Returns how many dials to start, which already count as in flight.
    pub fn settle(&mut self, now: Instant) -> usize {
        if self.next_check.is_some_and(|check| check <= now) {
            self.expire_idle(now);
        }
        while let Some(waiter) = self.waiters.front()
            && let Some(id) = self.session_for(waiter.ticket.flow.sharing)
            && let Some(Waiter { ticket, .. }) = self.waiters.pop_front()
        {
            self.seat(id, ticket.flow.sharing);
            self.members[&id]
                .handle
                .order(|orders| orders.tickets.push(ticket));
            if !self.peer.node.pool.reuse {
                self.close(id);
            }
        }
        self.watch_deadlines(now);

        let dials = self.dials_wanted(now);
        self.dialing += dials;
        let counts = [
            self.members.len(),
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
                .record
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

    fn session_for(&self, sharing: Sharing) -> Option<u64> {
        let options = &self.peer.node.pool;
        let open = || self.members.values().filter(|member| member.is_usable());
        if sharing == Sharing::Small
            && let Some(member) = open().find(|member| {
                member.stage == Stage::Active(Sharing::Small) && member.streams < MAX_SMALL_STREAMS
            })
        {
            return Some(member.handle.id);
        }
        if let Some(id) = self.idle.iter().rfind(|id| self.members[*id].is_usable()) {
            return Some(*id);
        }
        if self.members.len() + self.dialing < options.max_sessions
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
            .filter(|member| matches!(member.stage, Stage::Active(_)) && member.streams < most);
        let crowding = |member: &&Member| {
            (
                member.handle.is_paused(),
                member.stage != Stage::Active(sharing),
                member.streams,
            )
        };
        active.min_by_key(crowding).map(|member| member.handle.id)
    }

    fn seat(&mut self, id: u64, sharing: Sharing) {
        let Some(member) = self.members.get_mut(&id) else {
            return;
        };
        member.streams += 1;
        self.streams += 1;
        if let Some(index) = self.idle.iter().rposition(|idle| *idle == id) {
            self.idle.remove(index);
            member.stage = Stage::Active(sharing);
        } else if member.stage != Stage::Closing && sharing == Sharing::Alone {
            member.stage = Stage::Active(sharing);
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
            .filter(|id| self.members[*id].standing != Standing::Overdue)
            .take(spares)
            .count();
        let wanted = (self.waiters.len() + spares - held).saturating_sub(self.dialing);
        if wanted == 0 {
            return 0;
        }
        let room = self
            .peer
            .node
            .pool
            .max_sessions
            .saturating_sub(self.members.len() + self.dialing);
        if room == 0 && !self.waiters.is_empty() {
            let overdue = self
                .idle
                .iter()
                .find(|id| self.members[*id].standing == Standing::Overdue);
            if let Some(&id) = overdue {
                self.abort(id, Error::Silent);
            }
        }
        let pace = if self.backoff.failures() > 0 {
            let fresh = |member: &&Member| {
                member.standing == Standing::Fresh && member.handle.age(now) < YOUNG
            };
            MAX_TRIALS.saturating_sub(self.members.values().filter(fresh).count())
        } else {
            MAX_DIALS
        };
        wanted.min(room).min(pace.saturating_sub(self.dialing))
    }

    fn spares(&self, now: Instant) -> usize {
        // Until the node has worked once, spares would only multiply its failures.
        self.record
            .last_success
            .map_or(0, |_| self.demand.spares(now, self.peer.node.pool.min_idle))
    }

    fn expire_idle(&mut self, now: Instant) {
        let options = self.peer.node.pool;
        if self.streams > 0 {
            self.demand.touch(now);
        }
        self.demand.decay();
        while self.idle.len() > self.spares(now)
            && matches!(self.members[&self.idle[0]].stage, Stage::Idle { since } if now - since >= options.idle_timeout)
        {
            self.close(self.idle[0]);
        }
        if self.members.values().any(|member| {
            member.standing == Standing::Trusted && member.proven && member.handle.age(now) > YOUNG
        }) && self.backoff.failures() == 0
        {
            self.record.recover(now, &self.peer.node.name);
        }
        let dormant = self.members.is_empty() && self.dialing == 0 && !self.demand.in_use(now);
        self.next_check = (!dormant).then(|| now + options.idle_check_interval);
    }

    /// When [`Self::settle`] must next be called if nothing else happens.
    pub fn next_wake(&self, now: Instant) -> Option<Instant> {
        let times = [
            self.next_check,
            self.next_deadline,
            self.backoff.until(now),
            self.spare_backoff.until(now),
        ];
        times.into_iter().flatten().min().filter(|_| !self.retired)
    }
}
