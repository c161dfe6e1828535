//! Tells a dead session from a slow one. It does no I/O: the session feeds it the time and facts.
//!
//! A *heartbeat* is a frame that the server must answer. A session's Settings are heartbeat 0.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::state::SessionState;
use crate::anytls::server_info::Version;
use crate::anytls::transport::Delivery;
use crate::anytls::wire::frame::Command;
use crate::flow::Error;

pub const AUTHENTICATION_LIMIT: Duration = Duration::from_secs(5);
/// Silence after which a session with no stream is given up.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// Silence after which a session with streams is given up, when nothing can explain it.
const BUSY_LIMIT: Duration = Duration::from_secs(20);
/// How long a client or a target may refuse to read.
pub const STALL_LIMIT: Duration = Duration::from_mins(15);
/// Milliseconds. Middleboxes are known to forget a connection after 30 s.
const KEEPALIVE: Range<u64> = 8_000..14_000;
const FIRST_POLL: Duration = Duration::from_millis(5);
const LONGEST_POLL: Duration = Duration::from_millis(100);
const OVERDUE_POLL: Duration = Duration::from_secs(1);

/// What counts as the answer to a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Proof {
    /// ServerSettings; or silence, which means version 1, from a node that we have never heard.
    Settings {
        may_be_v1: bool,
    },
    Echo,
    /// TCP's acknowledgement, which is all that version 1 offers.
    Acknowledgement {
        presumed: bool,
    },
}

#[derive(Debug)]
struct Heartbeat {
    number: u32,
    at: Instant,
    /// Stream bytes went before it, and the server may be stuck handing them to a slow target.
    behind_data: bool,
    /// Its place among the transport's bytes; `end` is unknown while it waits to be sent.
    start: u64,
    end: Option<u64>,
}

#[derive(Debug)]
pub struct Liveness {
    state: SessionState,
    proof: Proof,
    heard: Option<Instant>,
    /// The last sign that a late answer is only slow.
    progress: Instant,
    /// Unanswered, oldest first.
    heartbeats: VecDeque<Heartbeat>,
    next_number: u32,
    sent_data: bool,
    acknowledged: u64,

    next_check: Instant,
    quiet_since: Instant,
    keepalive: Duration,
}

impl Liveness {
    pub fn new(now: Instant, version: Option<Version>, patience: Duration) -> Self {
        let mut liveness = Self {
            state: SessionState::Authenticating,
            proof: match version {
                Some(Version::V1) => Proof::Acknowledgement { presumed: false },
                _ => Proof::Settings {
                    may_be_v1: version.is_none(),
                },
            },
            heard: None,
            progress: now,
            heartbeats: VecDeque::with_capacity(1),
            next_number: 0,
            sent_data: false,
            acknowledged: 0,

            next_check: now,
            quiet_since: now,
            keepalive: Duration::from_millis(fastrand::u64(KEEPALIVE)),
        };
        liveness.add_heartbeat(now, 0, patience);
        liveness
    }

    /// Starts a heartbeat at `position`. Returns its number, and the frame to send, unless the
    /// Settings are still unanswered and serve as one.
    pub fn heartbeat(
        &mut self,
        now: Instant,
        position: u64,
        patience: Duration,
    ) -> (u32, Option<Command>) {
        let command = match self.proof {
            Proof::Settings { .. } => return (0, None),
            Proof::Echo => Command::HeartRequest,
            Proof::Acknowledgement { .. } => Command::Waste,
        };
        (self.add_heartbeat(now, position, patience), Some(command))
    }

    fn add_heartbeat(&mut self, now: Instant, start: u64, patience: Duration) -> u32 {
        if self.heartbeats.is_empty() {
            self.next_check = now + if self.polls() { FIRST_POLL } else { patience };
        }
        let number = self.next_number;
        self.next_number += 1;
        let behind_data = std::mem::take(&mut self.sent_data);
        self.heartbeats.push_back(Heartbeat {
            number,
            at: now,
            behind_data,
            start,
            end: None,
        });
        number
    }

    /// A packet, with every heartbeat so far, has gone to the transport and ends at `position`.
    pub fn sent(&mut self, position: u64, with_data: bool) {
        self.sent_data |= with_data;
        for heartbeat in self
            .heartbeats
            .iter_mut()
            .rev()
            .take_while(|heartbeat| heartbeat.end.is_none())
        {
            heartbeat.end = Some(position);
        }
    }

    pub fn hear(&mut self, now: Instant) {
        self.heard = Some(now);
        self.excuse(now);
    }

    /// Restarts the count of silence: the server has been heard, or we were not reading.
    pub fn excuse(&mut self, now: Instant) {
        self.progress = now;
        self.quiet_since = now;
    }

    /// The server has shown its version, which also answers Settings. Returns the round trip.
    pub fn learn(&mut self, now: Instant, version: Version) -> Option<Duration> {
        self.proof = match version {
            Version::V1 => Proof::Acknowledgement { presumed: false },
            Version::V2 => Proof::Echo,
        };
        // No `HeartRequest` has been sent so far, so no echo will come for what is unanswered.
        self.answer(now, self.next_number - 1)
    }

    /// The server has read everything up to a heartbeat. Returns the time that took, unless
    /// something other than the path has delayed it.
    pub fn answer(&mut self, now: Instant, number: u32) -> Option<Duration> {
        let mut round_trip = None;
        while let Some(heartbeat) = self
            .heartbeats
            .pop_front_if(|heartbeat| heartbeat.number <= number)
        {
            let unhindered = !heartbeat.behind_data || now - heartbeat.at < OVERDUE_POLL;
            round_trip = (unhindered && !self.state.is_late()).then(|| now - heartbeat.at);
            self.excuse(now);
        }
        if self.heartbeats.is_empty() {
            self.state = if self.is_presumed() {
                SessionState::Authenticating
            } else {
                SessionState::Ready
            };
        }
        round_trip
    }

    pub fn is_answered(&self, number: u32) -> bool {
        self.heartbeats
            .front()
            .is_none_or(|oldest| oldest.number > number)
    }

    pub fn is_waiting(&self) -> bool {
        !self.heartbeats.is_empty()
    }

    pub fn state(&self) -> SessionState {
        self.state
    }

    /// Holds a ready session back until its heartbeats have been answered.
    pub fn suspect(&mut self) {
        if self.state == SessionState::Ready && self.is_waiting() {
            self.state = SessionState::Suspect;
        }
    }

    pub fn heard_within(&self, now: Instant, window: Duration) -> bool {
        self.heard.is_some_and(|heard| now - heard < window)
    }

    pub fn progress(&self) -> Instant {
        self.progress
    }

    /// Whether we only presume version 1. The server has acknowledged our Settings and said
    /// nothing, which a server that has hung does too.
    pub fn is_presumed(&self) -> bool {
        self.proof == Proof::Acknowledgement { presumed: true }
    }

    fn polls(&self) -> bool {
        matches!(self.proof, Proof::Acknowledgement { .. })
    }

    /// When [`Self::check`] or [`Self::wants_keepalive`] is next of use.
    pub fn deadline(&self) -> Instant {
        let keepalive = self.quiet_since + self.keepalive;
        if self.is_waiting() {
            keepalive.min(self.next_check)
        } else {
            keepalive
        }
    }

    pub fn wants_keepalive(&mut self, now: Instant) -> bool {
        let due = now >= self.quiet_since + self.keepalive;
        if due {
            self.quiet_since = now;
            self.keepalive = Duration::from_millis(fastrand::u64(KEEPALIVE));
        }
        due
    }

    /// Judges the oldest unanswered heartbeat, and fails if the session is dead.
    pub fn check(
        &mut self,
        now: Instant,
        busy: bool,
        patience: Duration,
        delivery: Delivery,
    ) -> Result<(), Error> {
        self.take_acknowledgements(now, patience, delivery.acknowledged);
        let Some(oldest) = self.heartbeats.front() else {
            return Ok(());
        };
        let since = oldest.at.max(self.progress);
        let silence = now - since;

        let limit = match self.proof {
            Proof::Settings { .. } if now - oldest.at >= AUTHENTICATION_LIMIT.max(patience * 2) => {
                return Err(Error::AuthenticationTimeout);
            }
            _ if !busy => IDLE_LIMIT,
            _ if delivery.ignored_for.is_some_and(|time| time >= BUSY_LIMIT) => {
                return Err(Error::Silent);
            }
            Proof::Echo if !oldest.behind_data => BUSY_LIMIT,
            _ => STALL_LIMIT,
        };
        if silence >= limit {
            return Err(Error::Silent);
        }
        if silence >= patience && !self.state.is_late() {
            self.state = SessionState::Overdue { since: now };
        }
        self.next_check = if self.state.is_late() {
            now + OVERDUE_POLL
        } else if self.polls() {
            (now + (now - oldest.at).clamp(FIRST_POLL, LONGEST_POLL)).min(since + patience)
        } else {
            since + patience
        };
        Ok(())
    }

    fn take_acknowledgements(&mut self, now: Instant, patience: Duration, position: u64) {
        let Some(oldest) = self.heartbeats.front() else {
            return;
        };
        // A thin uplink: the bytes ahead of the heartbeat are still leaving.
        if (self.acknowledged + 1..oldest.start).contains(&position) {
            self.progress = now;
        }
        self.acknowledged = position;

        let arrived = |heartbeat: &&Heartbeat| heartbeat.end.is_some_and(|end| end <= position);
        let Some(last) = self.heartbeats.iter().take_while(arrived).last() else {
            return;
        };
        if self.proof == (Proof::Settings { may_be_v1: true }) && now - last.at >= patience {
            self.proof = Proof::Acknowledgement { presumed: true };
        }
        if self.polls() {
            self.answer(now, last.number);
        }
    }
}
