//! Everything in a session that happens because time has passed. One timer serves it all.

use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use super::Session;
use super::stream::{End, LINGER, Stream, Surroundings};
use crate::anytls::wire::frame::Command;
use crate::flow::Error;

/// With this many guests, flows are passing far faster than in any household, and each lingers
/// for less time so that their sockets stay few.
const CROWD: usize = 32;
const CROWDED_LINGER: Duration = Duration::from_millis(250);
/// A guest's FIN waits this long for the opening of another stream, to share its write.
const GUEST_SLACK: Duration = Duration::from_millis(100);
/// How long empty buffers are kept for the next burst.
pub const TRIM_AFTER: Duration = Duration::from_secs(1);

impl Session<'_> {
    /// Acts on what is due and arms the timer for the rest. Returns whether anything was due.
    pub(super) fn run_timers(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let around = self.surroundings();
        let health = (!self.paused).then(|| self.health.deadline());
        let streams = self.streams.iter().map(|stream| stream.deadline(around));
        let guests = self.guest_deadline().map(|at| at + GUEST_SLACK);
        let Some(deadline) = streams
            .chain([health, guests, self.trim_at])
            .flatten()
            .min()
        else {
            return Ok(false);
        };
        if deadline <= self.now {
            self.expire()?;
            return Ok(true);
        }
        // Deadlines mostly move later, and one early wake-up is cheaper than moving the timer.
        if deadline < self.timer.deadline() || self.timer.is_elapsed() {
            self.timer.as_mut().reset(deadline);
        }
        Ok(self.timer.as_mut().poll(cx).is_ready())
    }

    fn expire(&mut self) -> Result<(), Error> {
        let now = self.now;
        if self.trim_at.take_if(|at| *at <= now).is_some() {
            self.trim();
            self.placement.end_period();
            self.trim_at = self.placement.is_away().then_some(now + TRIM_AFTER);
        }
        if self.dismiss_guests() {
            self.probe();
        }

        let around = self.surroundings();
        let health_due = !self.paused && self.health.deadline() <= now;
        let is_due = |stream: &Stream| stream.deadline(around).is_some_and(|at| at <= now);
        if !health_due && !self.streams.iter().any(is_due) {
            return Ok(());
        }
        let delivery = self.transport.delivery();
        if !self.paused {
            self.health
                .check(now, !self.streams.is_empty(), around.patience, delivery)?;
            if self.health.wants_keepalive(now) {
                self.keep_alive();
            }
            self.follow_health();
        }
        let (around, uploading) = (
            self.surroundings(),
            delivery.acknowledged < self.transport.sent(),
        );
        for stream in &mut self.streams {
            stream.expire(now, around, uploading);
        }
        Ok(())
    }

    /// Ends the guests that have lingered long enough. Returns whether one must wait for a sign
    /// that its silence is the target's, and not the session's.
    pub(super) fn dismiss_guests(&mut self) -> bool {
        while self
            .guest_deadline()
            .is_some_and(|deadline| deadline <= self.now)
        {
            let Some(end) = self.guest_verdict() else {
                return true;
            };
            if let Some(mut guest) = self.guests.pop_front() {
                guest.end(end);
                self.outbox.queue(Command::Fin, guest.id, &[]);
                guest.conclude();
            }
        }
        false
    }

    fn guest_verdict(&self) -> Option<End> {
        if self.paused || self.health.is_overdue() {
            // More of its reply may be stuck on the way, so it must not look complete.
            return Some(End::Failed(Error::NoReply));
        }
        (self.now - self.health.progress() <= GUEST_SLACK).then_some(End::Quiet)
    }

    fn keep_alive(&mut self) {
        if self.health.is_waiting() {
            // A second heartbeat would say nothing new, but TCP must have something to retransmit.
            self.outbox.queue(Command::Waste, 0, &[]);
            self.streams.iter_mut().for_each(Stream::check_client);
        } else {
            self.probe();
        }
    }

    fn guest_deadline(&self) -> Option<Instant> {
        let linger = if self.guests.len() >= CROWD {
            CROWDED_LINGER
        } else {
            LINGER
        };
        let deadline = self.guests.front()?.lingering_since()? + linger;
        (!self.health.is_waiting() || self.guest_verdict().is_some()).then_some(deadline)
    }

    fn surroundings(&self) -> Surroundings {
        Surroundings {
            shared: self.streams.len() > 1,
            patience: self.patience,
            progress: self.health.progress(),
            overdue: self.health.is_overdue(),
        }
    }

    fn trim(&mut self) {
        self.transport.trim();
        self.streams.iter_mut().for_each(Stream::trim);
        self.streams.shrink_to_fit();
        if self.guests.is_empty() {
            self.guests.shrink_to_fit();
        }
    }
}
