//! Everything in a session that happens because time has passed. One timer serves it all.

use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use super::Session;
use super::placement::PERIOD;
use super::stream::{End, LINGER, SessionView, Stream};
use crate::anytls::wire::frame::Command;
use crate::flow::Error;

/// With this many lingering streams, flows are passing far faster than in any household. Each then
/// lingers for less time so that their sockets stay few.
const MANY_LINGERING: usize = 32;
const SHORT_LINGER: Duration = Duration::from_millis(250);
/// A lingering stream's FIN waits this long for another stream to open, to share its write.
const LINGER_SLACK: Duration = Duration::from_millis(100);

impl Session<'_> {
    /// Acts on what is due and arms the timer for the rest. Returns whether anything was due.
    pub(super) fn run_timers(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let session = self.view();
        let liveness = (!self.handle.is_paused()).then(|| self.liveness.deadline());
        let streams = self.streams.iter().map(|stream| stream.deadline(session));
        let lingering = self.linger_deadline().map(|at| at + LINGER_SLACK);
        let Some(deadline) = streams
            .chain([liveness, lingering, self.trim_at])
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
            self.trim_at = self.placement.is_away().then_some(now + PERIOD);
        }
        if self.end_lingering() {
            self.heartbeat();
        }

        let session = self.view();
        let liveness_due = !self.handle.is_paused() && self.liveness.deadline() <= now;
        let is_due = |stream: &Stream| stream.deadline(session).is_some_and(|at| at <= now);
        if !liveness_due && !self.streams.iter().any(is_due) {
            return Ok(());
        }
        let delivery = self.transport.delivery();
        if !self.handle.is_paused() {
            self.liveness
                .check(now, !self.streams.is_empty(), session.patience, delivery)?;
            if self.liveness.wants_keepalive(now) {
                self.keep_alive();
            }
            self.follow_liveness();
        }
        let (session, uploading) = (self.view(), delivery.acknowledged < self.transport.sent());
        for stream in &mut self.streams {
            stream.expire(now, session, uploading);
        }
        Ok(())
    }

    /// Ends the streams that have lingered long enough. Returns whether one must wait for a sign
    /// that its silence is the target's, and not the session's.
    pub(super) fn end_lingering(&mut self) -> bool {
        while self
            .linger_deadline()
            .is_some_and(|deadline| deadline <= self.now)
        {
            let Some(end) = self.linger_outcome() else {
                return true;
            };
            if let Some(mut stream) = self.lingering.pop_front() {
                stream.end(end);
                self.outbox.queue(Command::Fin, stream.id, &[]);
                stream.conclude();
            }
        }
        false
    }

    fn linger_outcome(&self) -> Option<End> {
        if self.handle.is_paused() || self.liveness.state().is_late() {
            // More of its reply may be stuck on the way, so it must not look complete.
            return Some(End::Failed(Error::NoReply));
        }
        (self.now - self.liveness.progress() <= LINGER_SLACK).then_some(End::Quiet)
    }

    fn keep_alive(&mut self) {
        if self.liveness.is_waiting() {
            // A second heartbeat would say nothing new, but TCP must have something to retransmit.
            self.outbox.queue(Command::Waste, 0, &[]);
            self.streams.iter_mut().for_each(Stream::check_client);
        } else {
            self.heartbeat();
        }
    }

    fn linger_deadline(&self) -> Option<Instant> {
        let linger = if self.lingering.len() >= MANY_LINGERING {
            SHORT_LINGER
        } else {
            LINGER
        };
        let deadline = self.lingering.front()?.lingering_since()? + linger;
        (!self.liveness.is_waiting() || self.linger_outcome().is_some()).then_some(deadline)
    }

    fn view(&self) -> SessionView {
        SessionView {
            shared: self.streams.len() > 1,
            patience: self.patience,
            progress: self.liveness.progress(),
            overdue: self.liveness.state().is_late(),
        }
    }

    fn trim(&mut self) {
        self.transport.trim();
        self.streams.iter_mut().for_each(Stream::trim);
        self.streams.shrink_to_fit();
        if self.lingering.is_empty() {
            self.lingering.shrink_to_fit();
        }
    }
}
