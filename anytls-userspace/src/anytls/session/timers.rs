//! Everything in a session that happens because time has passed. One timer serves it all.

use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use super::Session;
use super::placement::PERIOD;
use super::state::SessionState;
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
        let liveness = self.liveness_deadline();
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
            if self.upload.end_period() {
                self.transport.set_fast(false);
            }
            let is_busy: bool = self.placement.is_away() || self.upload.is_fast();
            self.trim_at = is_busy.then_some(now + PERIOD);
        }
        self.end_lingering();

        let session = self.view();
        let liveness_due = self.liveness_deadline().is_some_and(|at| at <= now);
        let is_due = |stream: &Stream| stream.deadline(session).is_some_and(|at| at <= now);
        if !liveness_due && !self.streams.iter().any(is_due) {
            return Ok(());
        }
        let delivery = self.transport.delivery();
        let uploading = delivery.acknowledged < self.transport.sent();
        if liveness_due {
            let busy = !self.streams.is_empty();
            self.liveness.check(now, busy, session.patience, delivery)?;
            self.verify();
            self.follow_liveness();
            if uploading {
                // Nothing may be reading from the clients, so nothing else would notice one go.
                self.streams.iter_mut().for_each(Stream::check_client);
            }
        }
        let (session, in_outage) = (self.view(), delivery.ignored_for.is_some());
        for stream in &mut self.streams {
            stream.expire(now, session, uploading, in_outage);
        }
        Ok(())
    }

    /// Ends the streams that have lingered long enough.
    pub(super) fn end_lingering(&mut self) {
        while self.linger_deadline().is_some_and(|at| at <= self.now)
            && let Some(mut stream) = self.lingering.pop_front()
        {
            stream.end(End::Quiet);
            self.outbox.queue(Command::Fin, stream.id, &[]);
            stream.conclude();
        }
    }

    /// While the session does not read, the server's silence means nothing.
    fn liveness_deadline(&self) -> Option<Instant> {
        self.liveness
            .deadline()
            .filter(|_| !self.handle.is_paused())
    }

    fn linger_deadline(&self) -> Option<Instant> {
        let linger = if self.lingering.len() >= MANY_LINGERING {
            SHORT_LINGER
        } else {
            LINGER
        };
        Some(self.lingering.front()?.lingering_since()? + linger)
    }

    fn view(&self) -> SessionView {
        SessionView {
            neighbour_waiting: self.neighbour_waiting,
            patience: self.patience,
            progress: self.liveness.progress(),
            overdue_since: match self.liveness.state() {
                SessionState::Overdue { since } => Some(since),
                _ => None,
            },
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
