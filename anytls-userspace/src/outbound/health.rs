//! What is known of one node, and when it should next be checked. Does no I/O.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::Check;
use crate::config::{HealthCheck, Page};

/// How long a node that has failed must pass checks before it is trusted again. It doubles with
/// each relapse, which is what stops flapping.
const STEADY: Duration = Duration::from_secs(5);
const MOST_DOUBLINGS: u32 = 5;
const FORGIVEN_AFTER: Duration = Duration::from_mins(15);
const SOONEST_RECHECK: Duration = Duration::from_secs(1);
const LATEST_RECHECK: Duration = Duration::from_mins(1);
/// Pages belong to third parties, which we spare.
const PAGE_RECHECK: Duration = Duration::from_secs(15);
/// A group rechecks its failing members no faster than one in this time.
const RECHECK_PACE: Duration = Duration::from_millis(250);
/// How long every node may be silent before that counts against them.
const BLIP: Duration = Duration::from_secs(15);
/// When the WAN is back, a dial that began without it may take this long to try again.
const RETRANSMISSION: Duration = Duration::from_secs(2);
/// Misses further apart than this have nothing to do with each other.
const MISS_REMEMBERED: Duration = Duration::from_secs(30);
const HISTORY: usize = 5;
const MAX_PAGES: usize = 8;

#[derive(Debug, Default)]
pub struct Health {
    state: State,
    silence: Option<Silence>,
    relapses: u32,
    last_fall: Option<Instant>,
    last_alive: Option<Instant>,
    checked: Option<Instant>,
    /// When a failed check was last overruled by traffic.
    excused: Option<Instant>,
    pub round_trip: Option<Duration>,
    pages: Vec<PageReading>,
    pub history: VecDeque<Check>,
    pub last_error: Option<(Instant, String)>,
    /// A scheduled check is running.
    pub checking: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unknown,
    Up,
    Down {
        since: Instant,
    },
    Recovering {
        since: Instant,
    },
}

/// A run of misses, while it is not known whether the node or the whole WAN is at fault.
#[derive(Debug)]
struct Silence {
    since: Instant,
    last_miss: Instant,
    /// The first sign since then that the WAN was up.
    wan_seen: Option<Instant>,
}

/// What is known when a flow or a check has heard nothing from the node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Miss {
    /// When a flow last got through.
    pub last_success: Option<Instant>,
    pub was_dial: bool,
    /// When any node last answered.
    pub wan_seen: Option<Instant>,
}

#[derive(Debug)]
struct PageReading {
    page: Page,
    at: Instant,
    latency: Option<Duration>,
    /// Checks that must still pass after one has failed.
    owed: u8,
}

/// Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Good,
    /// The node answers but the page does not, which may be the page's fault.
    PageFails,
    Recovering,
    Down,
}

#[derive(Clone, Copy, Debug)]
pub struct Standing {
    pub tier: Tier,
    pub latency: Option<Duration>,
    pub last_alive: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// The node has failed, and may be back.
    Recheck,
    Routine,
}

impl Health {
    /// A flow or a check could not get through. `last_success` is the last time that a flow did.
    pub fn fail(&mut self, now: Instant, error: String, last_success: Option<Instant>) {
        self.last_error = Some((now, error));
        self.last_alive = self.last_alive.max(last_success);
        self.silence = None;
        if matches!(self.state, State::Down { .. }) {
            return;
        }
        let is_relapse = self
            .last_fall
            .is_some_and(|fall| now - fall < FORGIVEN_AFTER);
        self.relapses = if is_relapse {
            (self.relapses + 1).min(MOST_DOUBLINGS)
        } else {
            0
        };
        self.last_fall = Some(now);
        self.state = State::Down { since: now };
    }

    /// Whether the node has worked, and has not failed since.
    pub fn is_trusted(&self, last_success: Option<Instant>) -> bool {
        self.state == State::Up || (self.state == State::Unknown && last_success.is_some())
    }

    /// Fails the node only if it stays silent while the WAN is up, or for longer than a blip.
    /// Returns whether this is the first miss of a run.
    pub fn miss(&mut self, now: Instant, error: String, miss: Miss) -> bool {
        self.silence.take_if(|silence| {
            let has_worked = !miss.was_dial && miss.last_success > Some(silence.since);
            has_worked || now - silence.last_miss > MISS_REMEMBERED
        });
        let is_first = self.silence.is_none();
        let silence = self.silence.get_or_insert(Silence {
            since: now,
            last_miss: now,
            wan_seen: None,
        });
        silence.last_miss = now;
        silence.wan_seen = silence
            .wan_seen
            .or(miss.wan_seen.filter(|at| *at > silence.since));
        let wan_is_up = silence
            .wan_seen
            .is_some_and(|at| now - at >= RETRANSMISSION);
        if wan_is_up || now - silence.since >= BLIP {
            self.fail(now, error, miss.last_success);
        } else {
            self.last_error = Some((now, error));
        }
        is_first
    }

    /// The node has answered a check's heartbeat.
    pub fn answer(&mut self, now: Instant, round_trip: Duration) {
        self.round_trip = Some(round_trip);
        self.silence = None;
        self.last_alive = Some(now);
        self.state = match self.state {
            State::Down { .. } => State::Recovering { since: now },
            State::Recovering { since } if now - since < self.steady() => self.state,
            _ => State::Up,
        };
    }

    pub fn read_page(&mut self, now: Instant, page: &Page, outcome: Result<Duration, String>) {
        let index = self.pages.iter().position(|reading| reading.page == *page);
        let owed = index.map_or(0, |index| self.pages.remove(index).owed);
        if self.pages.len() == MAX_PAGES {
            self.pages.remove(0);
        }
        self.pages.reserve_exact(1);
        self.pages.push(PageReading {
            page: page.clone(),
            at: now,
            owed: if outcome.is_ok() {
                owed.saturating_sub(1)
            } else {
                2
            },
            latency: outcome
                .map_err(|error| self.last_error = Some((now, error)))
                .ok(),
        });
    }

    /// A check has ended, whatever it found.
    pub fn record(&mut self, now: Instant, check: Check) {
        self.checked = Some(now);
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(check);
    }

    /// A check has failed while the node was carrying flows, and is not to be repeated at once.
    pub fn excuse(&mut self, now: Instant) {
        self.excused = Some(now);
    }

    /// Asks for a check as soon as possible.
    pub fn doubt(&mut self) {
        self.checked = None;
    }

    /// `None` until something has tried the node.
    pub fn is_alive(&self) -> Option<bool> {
        (self.state != State::Unknown).then_some(!matches!(self.state, State::Down { .. }))
    }

    pub fn standing(&self, page: Option<&Page>) -> Standing {
        let reading = page.and_then(|page| self.reading(page));
        Standing {
            tier: match self.state {
                State::Down { .. } => Tier::Down,
                State::Recovering { .. } => Tier::Recovering,
                _ if reading.is_some_and(|reading| reading.owed > 0) => Tier::PageFails,
                _ => Tier::Good,
            },
            latency: page.map_or(self.round_trip, |_| reading.and_then(|it| it.latency)),
            last_alive: self.last_alive,
        }
    }

    /// `active` is false while a lazy group is idle; `failing` counts the group's failing members.
    pub fn due(
        &self,
        now: Instant,
        check: &HealthCheck,
        active: bool,
        failing: u32,
    ) -> Option<Due> {
        if self.checking || self.excused.is_some_and(|at| now - at < PAGE_RECHECK) {
            return None;
        }
        let Some(checked) = self.checked else {
            return Some(Due::Routine);
        };
        let reading = check.page.as_ref().map(|page| self.reading(page));
        let (due, last, wait) = match (self.state, reading) {
            (State::Down { since }, _) => {
                let wait = ((now - since) / 10).clamp(SOONEST_RECHECK, LATEST_RECHECK);
                (Due::Recheck, checked.max(since), wait)
            }
            _ if self.silence.is_some() => (Due::Recheck, checked, SOONEST_RECHECK),
            (State::Recovering { .. }, _) => (Due::Recheck, checked, self.steady() / 5),
            (_, Some(Some(reading))) if reading.owed > 0 => {
                (Due::Recheck, reading.at, PAGE_RECHECK)
            }
            (_, Some(Some(reading))) => (Due::Routine, reading.at, check.interval),
            // Past the limit on pages, readings push each other out and would be due for ever.
            (_, Some(None)) if self.pages.len() < MAX_PAGES && self.state == State::Up => {
                return Some(Due::Routine);
            }
            _ => (Due::Routine, checked, check.interval),
        };
        let wait = wait.max(RECHECK_PACE * failing).min(check.interval);
        (active && now - last >= wait).then_some(due)
    }

    fn reading(&self, page: &Page) -> Option<&PageReading> {
        self.pages.iter().find(|reading| reading.page == *page)
    }

    fn steady(&self) -> Duration {
        STEADY * (1 << self.relapses)
    }
}
