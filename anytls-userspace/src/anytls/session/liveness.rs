//! Tells a dead session from a slow one. It does no I/O: the session feeds it the time and facts.
//!
//! A *heartbeat* is a frame that the server must answer. A session's Settings are heartbeat 0.
//! One late answer keeps new flows away. Open streams get TCP's patience, as a cut is final.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::state::SessionState;
use crate::anytls::server_info::Version;
use crate::anytls::transport::Delivery;
use crate::anytls::wire::frame::Command;
use crate::cores::on_the_second;
use crate::flow::Error;

pub const AUTHENTICATION_LIMIT: Duration = Duration::from_secs(5);
/// Silence after which a session with no stream is given up.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// Silence after which a session with streams is given up. After an outage of two minutes, TCP's
/// next retransmission can be another two minutes away.
const SILENCE_LIMIT: Duration = Duration::from_mins(5);
/// How long a client or a target may refuse to read.
pub const STALL_LIMIT: Duration = Duration::from_mins(15);
const FIRST_POLL: Duration = Duration::from_millis(5);
const LONGEST_POLL: Duration = Duration::from_millis(100);
const OVERDUE_POLL: Duration = Duration::from_secs(1);

/// When the kernel is next asked about a session that is empty, or has bytes on the way.
fn next_watch(now: Instant) -> Instant {
    on_the_second(now + Duration::from_secs(10))
}

/// What counts as the answer to a heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Proof {
    /// ServerSettings. A version 1 server sends none, so silence counts too while the node's
    /// version is unknown.
    Settings {
        may_be_v1: bool,
    },
    Echo,
    /// TCP's acknowledgement, for a server that sends no echo.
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
    /// Positions among the transport's bytes.
    sent: u64,
    acknowledged: u64,
    /// `None` while only quiet streams are open. The kernel's keepalives watch over those.
    next_check: Option<Instant>,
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
            sent: 0,
            acknowledged: 0,
            next_check: None,
        };
        liveness.add_heartbeat(now, patience);
        liveness
    }

    /// Starts a heartbeat. Returns its number, and the frame to send, unless the Settings are
    /// still unanswered and serve as one.
    pub fn heartbeat(&mut self, now: Instant, patience: Duration) -> (u32, Option<Command>) {
        let command = match self.proof {
            Proof::Settings { .. } => return (0, None),
            Proof::Echo => Command::HeartRequest,
            Proof::Acknowledgement { .. } => Command::Waste,
        };
        (self.add_heartbeat(now, patience), Some(command))
    }

    fn add_heartbeat(&mut self, now: Instant, patience: Duration) -> u32 {
        if self.heartbeats.is_empty() {
            self.next_check = Some(now + if self.polls() { FIRST_POLL } else { patience });
        }
        let number = self.next_number;
        self.next_number += 1;
        self.heartbeats.push_back(Heartbeat {
            number,
            at: now,
            behind_data: std::mem::take(&mut self.sent_data),
            start: self.sent,
            end: None,
        });
        number
    }

    /// A packet, with every heartbeat so far, has gone to the transport and ends at `position`.
    pub fn sent(&mut self, now: Instant, position: u64, with_data: bool) {
        self.sent = position;
        self.sent_data |= with_data;
        self.watch(now);
        let newest = self.heartbeats.iter_mut().rev();
        for heartbeat in newest.take_while(|heartbeat| heartbeat.end.is_none()) {
            heartbeat.end = Some(position);
        }
    }

    /// Makes sure that [`Self::check`] is due before long.
    pub fn watch(&mut self, now: Instant) {
        if self.next_check.is_none() {
            (self.next_check, self.progress) = (Some(next_watch(now)), now);
        }
    }

    /// The last stream has ended in order, so none of its bytes hold up the server.
    pub fn forget_data(&mut self) {
        self.sent_data = false;
    }

    /// Bytes have come from the server.
    pub fn hear(&mut self, now: Instant) {
        (self.heard, self.progress) = (Some(now), now);
        self.recover();
    }

    /// Restarts the count of silence, because we were not reading.
    pub fn excuse(&mut self, now: Instant) {
        self.progress = now;
    }

    fn recover(&mut self) {
        if self.heartbeats.is_empty() {
            self.state = if self.is_presumed() {
                SessionState::Authenticating
            } else {
                SessionState::Ready
            };
        }
    }

    /// Says whether the server echoes heartbeats.
    pub fn expect_echoes(&mut self, echoes: bool) {
        self.proof = if echoes {
            Proof::Echo
        } else {
            Proof::Acknowledgement { presumed: false }
        };
    }

    pub fn expects_echoes(&self) -> bool {
        self.proof == Proof::Echo
    }

    /// The server has read everything up to a heartbeat. Returns the time that took, unless
    /// something other than the path has delayed it.
    pub fn answer(&mut self, now: Instant, number: u32) -> Option<Duration> {
        let mut round_trip = None;
        while let Some(heartbeat) = self.heartbeats.pop_front_if(|it| it.number <= number) {
            let unhindered = !heartbeat.behind_data || now - heartbeat.at < OVERDUE_POLL;
            round_trip = (unhindered && !self.state.is_late()).then(|| now - heartbeat.at);
            self.progress = now;
        }
        if self.heartbeats.is_empty() {
            self.next_check = Some(next_watch(now));
        }
        self.recover();
        round_trip
    }

    pub fn oldest_unanswered(&self) -> Option<u32> {
        self.heartbeats.front().map(|heartbeat| heartbeat.number)
    }

    pub fn is_answered(&self, number: u32) -> bool {
        self.oldest_unanswered()
            .is_none_or(|oldest| oldest > number)
    }

    pub fn is_waiting(&self) -> bool {
        !self.heartbeats.is_empty()
    }

    pub fn state(&self) -> SessionState {
        self.state
    }

    /// Holds a ready session back until the server is heard, and has answered every heartbeat.
    pub fn suspect(&mut self) {
        if self.state == SessionState::Ready {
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

    /// When [`Self::check`] is next of use.
    pub fn deadline(&self) -> Option<Instant> {
        self.next_check
    }

    /// Brings the state up to date, and fails if the session is dead. `busy` is whether it has
    /// streams.
    pub fn check(
        &mut self,
        now: Instant,
        busy: bool,
        patience: Duration,
        delivery: Delivery,
    ) -> Result<(), Error> {
        if delivery
            .ignored_for
            .is_some_and(|time| time >= SILENCE_LIMIT)
        {
            return Err(Error::Silent);
        }
        self.take_acknowledgements(now, patience, delivery.acknowledged);
        let Some(oldest) = self.heartbeats.front() else {
            return self.check_delivery(now, busy, delivery.ignored_for.is_some());
        };
        let since = oldest.at.max(self.progress);
        let silence = now - since;
        let limit = match self.proof {
            _ if busy && oldest.behind_data => STALL_LIMIT,
            _ if busy => SILENCE_LIMIT,
            Proof::Settings { .. } if now - oldest.at >= AUTHENTICATION_LIMIT.max(patience * 2) => {
                return Err(Error::AuthenticationTimeout);
            }
            _ => IDLE_LIMIT,
        };
        if silence >= limit {
            return Err(Error::Silent);
        }
        if silence >= patience {
            let since = self.state.late_since().unwrap_or(now);
            let delivered = oldest.end.is_some_and(|end| end <= self.acknowledged);
            self.state = if delivered && oldest.behind_data {
                SessionState::Blocked { since }
            } else {
                SessionState::Overdue { since }
            };
        }
        self.next_check = Some(if self.state.is_late() {
            now + OVERDUE_POLL
        } else if self.polls() {
            (now + (now - oldest.at).clamp(FIRST_POLL, LONGEST_POLL)).min(since + patience)
        } else {
            since + patience
        });
        Ok(())
    }

    /// With no heartbeat under way, TCP's acknowledgements are all there is to go by.
    fn check_delivery(&mut self, now: Instant, busy: bool, ignored: bool) -> Result<(), Error> {
        let uploading = self.acknowledged < self.sent;
        if uploading && now - self.progress >= STALL_LIMIT {
            return Err(Error::Silent);
        }
        match (ignored, self.state.is_late()) {
            (true, false) if busy => self.state = SessionState::Overdue { since: now },
            (true, false) => self.suspect(),
            (false, true) => self.recover(),
            _ => {}
        }
        self.next_check = (uploading || ignored || !busy).then_some(next_watch(now));
        Ok(())
    }

    fn take_acknowledgements(&mut self, now: Instant, patience: Duration, position: u64) {
        let before = std::mem::replace(&mut self.acknowledged, position);
        let Some(oldest) = self.heartbeats.front() else {
            if position > before || position >= self.sent {
                self.progress = now;
            }
            return;
        };
        // On a slow uplink, the heartbeat may not have left yet: the bytes before it still are.
        if (before + 1..oldest.start).contains(&position) {
            self.progress = now;
        }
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
