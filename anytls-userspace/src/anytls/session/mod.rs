//! One connection to a node. Its task owns the connection and the local end of every stream on it,
//! so no stream can cut a frame, and no byte crosses between tasks.

mod handle;
mod health;
mod outbox;
mod placement;
mod receive;
mod stream;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

pub use handle::{Event, Handle, Outcome, Owner, Service, Ticket};
pub use health::STALL_LIMIT;
use health::{AUTHENTICATION_LIMIT, Health};
use outbox::Outbox;
use placement::Placement;
use stream::{End, Stream};

use super::peer::Peer;
use super::transport::Transport;
use super::wire::frame::{Command, Decoder, MAX_PAYLOAD};
use crate::flow::Error;
use crate::flow::buffer::{self, BatchSize, MAX_BATCH};

const MAX_GUESTS: usize = 256;
/// Keeps stream ids and probe numbers far from wrapping.
const LAST_ID: u32 = 1 << 30;
/// Bytes that one turn of the loop counts as, so that a trickle also yields to other tasks.
const TURN_COST: usize = 8 * 1024;

pub struct Session<'a> {
    peer: &'a Peer,
    handle: &'a Handle,
    owner: &'a dyn Owner,
    transport: Box<dyn Transport>,
    decoder: Decoder,
    outbox: Outbox,
    health: Health,
    streams: Vec<Stream>,
    /// Streams whose client has closed and most likely wants no more, oldest first. They have
    /// given up their seats, so the session serves the next flow while they linger.
    guests: VecDeque<Stream>,
    last_id: u32,
    next_uploader: usize,
    receive_size: BatchSize,
    send_size: BatchSize,
    /// How long the dial took.
    setup: Duration,
    patience: Duration,
    now: Instant,
    timer: Pin<Box<Sleep>>,
    /// The end of the current period of activity.
    trim_at: Option<Instant>,
    placement: Placement,
    /// What the owner was last told, if it is waiting to hear that all is well.
    doubt: Option<Doubt>,
    proven: bool,
    /// Not reading, because a client is not.
    paused: bool,
    retired: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Doubt {
    Asked,
    Overdue,
}

impl<'a> Session<'a> {
    pub fn new(
        peer: &'a Peer,
        handle: &'a Handle,
        owner: &'a dyn Owner,
        transport: Box<dyn Transport>,
        setup: Duration,
    ) -> Self {
        let now = Instant::now();
        let patience = peer.patience_after(setup);
        let version = peer.learned.lock().version;
        Self {
            peer,
            handle,
            owner,
            transport,
            decoder: Decoder::default(),
            outbox: Outbox::new(peer),
            health: Health::new(now, version, patience),
            streams: Vec::new(),
            guests: VecDeque::new(),
            last_id: 0,
            next_uploader: 0,
            receive_size: BatchSize::default(),
            send_size: BatchSize::default(),
            setup,
            patience,
            now,
            timer: Box::pin(sleep_until(now + patience)),
            trim_at: None,
            placement: Placement::default(),
            doubt: Some(Doubt::Asked),
            proven: false,
            paused: false,
            retired: false,
        }
    }

    /// Serves until the session is retired and empty, or fails. [`Self::abandon`] follows a failure.
    pub async fn run(&mut self) -> Result<(), Error> {
        loop {
            // The session paces itself: a write that tokio refused would be copied for nothing.
            match unconstrained(poll_fn(|cx| self.poll(cx))).await {
                Ok(ControlFlow::Continue(())) if self.placement.is_due() => self.relocate().await,
                Ok(ControlFlow::Continue(())) => tokio::task::yield_now().await,
                Ok(ControlFlow::Break(())) => return Ok(()),
                Err(Error::Closed | Error::Broken(_)) if !self.proven && self.is_young() => {
                    return Err(Error::Password);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Cuts the streams of a failed session, or hands them back to be tried elsewhere.
    pub fn abandon(self, error: &Error) {
        for mut stream in self.streams.into_iter().chain(self.guests) {
            stream.end(End::Abandoned(error.clone()));
            stream.conclude();
        }
    }

    fn is_young(&self) -> bool {
        self.handle.age(self.now) < AUTHENTICATION_LIMIT
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<ControlFlow<()>, Error>> {
        let mut work = 0;
        while work < MAX_BATCH && !self.placement.is_due() {
            self.now = Instant::now();
            self.take_orders(cx)?;
            let unblocked = self.tend_streams(cx);
            let received = if self.paused { 0 } else { self.receive(cx)? };
            self.follow_health();
            let sent = self.send(cx)?;
            let swept = self.sweep();

            if self.is_done() && (self.outbox.is_empty() || (sent == 0 && !swept)) {
                self.transport.close(cx);
                let never_spoke = self.health.is_presumed() && !self.is_young();
                return Poll::Ready(if never_spoke {
                    Err(Error::AuthenticationTimeout)
                } else {
                    Ok(ControlFlow::Break(()))
                });
            }
            if received + sent > 0 || unblocked {
                self.trim_at.get_or_insert(self.now + timers::TRIM_AFTER);
                self.placement.record(received + sent);
            } else if !swept && !self.placement.is_due() && !self.run_timers(cx)? {
                return Poll::Pending;
            }
            work += TURN_COST + received + sent;
        }
        // A session that is never short of work must still keep its deadlines.
        self.run_timers(cx)?;
        Poll::Ready(Ok(ControlFlow::Continue(())))
    }

    fn is_done(&self) -> bool {
        self.streams.is_empty()
            && self.guests.is_empty()
            && (self.retired || self.health.is_presumed())
    }

    fn take_orders(&mut self, cx: &Context<'_>) -> Result<(), Error> {
        let Some(orders) = self.handle.take_orders(cx) else {
            return Ok(());
        };
        if let Some(error) = orders.abort {
            // They go back once the pool knows that this session is gone.
            self.handle
                .order(|kept| kept.tickets.extend(orders.tickets));
            return Err(error);
        }
        self.retired |= orders.retire;
        if orders.probe {
            self.doubt.get_or_insert(Doubt::Asked);
            // Servers give up on a session if their echo cannot be written, as behind a download.
            let downloading =
                !self.streams.is_empty() && self.health.heard_within(self.now, self.patience);
            if !self.paused && !downloading && !self.health.is_waiting() {
                self.probe();
            }
        }
        for ticket in orders.tickets {
            self.open(ticket);
        }
        Ok(())
    }

    fn probe(&mut self) -> u32 {
        if self.proven {
            self.patience = self.peer.patience();
        }
        let (number, command) = self
            .health
            .probe(self.now, self.transport.sent(), self.patience);
        if let Some(command) = command {
            self.outbox.queue(
                command,
                if command == Command::Waste { 0 } else { number },
                &[],
            );
        }
        number
    }

    fn open(&mut self, mut ticket: Ticket) {
        self.dismiss_guests();
        if self.streams.is_empty() {
            self.placement.start_afresh();
        } else if self.placement.is_away() {
            ticket.flow.endpoint.follow_task();
        }
        let trusted =
            ticket.retries == 0 && self.health.heard_within(self.now, self.peer.trust_window());
        let probe = self.probe();
        self.last_id += 1;
        if self.last_id == LAST_ID {
            self.owner.report(Event::Spent);
        }
        self.outbox.queue(Command::Syn, self.last_id, &[]);
        self.outbox.queue(
            Command::Psh,
            self.last_id,
            &ticket.flow.destination.encode(),
        );
        ticket
            .flow
            .endpoint
            .attached(&self.peer.node.name, self.handle.id);
        self.handle.mark_used(self.now);
        let budget = &self.peer.counters.buffered_bytes;
        self.streams.reserve_exact(1);
        self.streams.push(Stream::new(
            self.last_id,
            ticket,
            self.now,
            probe,
            trusted,
            budget,
        ));
    }

    /// Drains backlogs, and decides whether to read. Returns whether a pause has just ended.
    fn tend_streams(&mut self, cx: &mut Context<'_>) -> bool {
        let shared = self.streams.len() > 1;
        let mut full = false;
        for stream in &mut self.streams {
            stream.tend(cx, self.now);
            full |= stream.is_full(shared);
        }
        if self.paused {
            self.health.excuse(self.now);
        }
        let was_paused = std::mem::replace(&mut self.paused, full);
        if was_paused != full {
            self.handle.set_paused(full);
        }
        was_paused && !full
    }

    /// Passes on what [`Health`] has found to the streams and the owner.
    fn follow_health(&mut self) {
        for stream in &mut self.streams {
            stream.confirm_if(|probe| self.health.is_answered(probe));
        }
        if self.health.is_overdue() {
            if self.doubt.replace(Doubt::Overdue) != Some(Doubt::Overdue) {
                self.owner.report(Event::Overdue);
            }
        } else if !self.health.is_waiting()
            && !self.health.is_presumed()
            && self.doubt.take().is_some()
        {
            self.owner.report(Event::Answered);
        }
    }

    /// Sends one packet: control frames, then a frame from each stream in turn.
    fn send(&mut self, cx: &mut Context<'_>) -> Result<usize, Error> {
        self.outbox.check_bound()?;
        if self.transport.poll_flush(cx)?.is_pending() {
            return Ok(0);
        }
        buffer::with_plain(|scratch| {
            let limit = self.send_size.get(&self.peer.counters.buffered_bytes);
            let turn = if self.streams.len() > 1 {
                MAX_PAYLOAD
            } else {
                limit
            };
            let mut batch = self.outbox.start(scratch, limit, turn);
            let mut quiet = 0;
            while quiet < self.streams.len() && batch.room() > 0 {
                self.next_uploader = (self.next_uploader + 1) % self.streams.len();
                let more = self.streams[self.next_uploader].upload(cx, &mut batch, self.now);
                quiet = if more { 0 } else { quiet + 1 };
            }
            if batch.len() == 0 {
                return Ok(0);
            }
            self.outbox
                .send(cx, &mut *self.transport, self.peer, &batch)?;
            self.health.sent(self.transport.sent(), batch.payload() > 0);
            if batch.payload() > 0 {
                for total in [
                    &self.handle.bytes_up,
                    &self.peer.bytes_up,
                    &self.peer.counters.bytes_up,
                ] {
                    total.add(batch.payload());
                }
                self.handle.mark_used(self.now);
                let left_waiting = self.transport.poll_flush(cx)?.is_pending();
                self.send_size.record(batch.len(), left_waiting);
            }
            Ok(batch.len())
        })
    }

    /// Takes out the streams that have ended or only linger. Returns whether there were any.
    fn sweep(&mut self) -> bool {
        let before = self.streams.len();
        loop {
            let takes_guests = self.proven && self.guests.len() < MAX_GUESTS;
            let leaves = |stream: &Stream| {
                stream.ending().is_some() || (takes_guests && stream.lingering_since().is_some())
            };
            let Some(index) = self.streams.iter().position(leaves) else {
                return self.streams.len() < before;
            };
            let stream = self.streams.swap_remove(index);
            let service = stream.service();
            self.peer.counters.udp_dropped.add(stream.lost_datagrams());
            match stream.ending() {
                None | Some(End::ByServer) => {}
                Some(End::Quiet | End::Failed(Error::Refused(_))) => {
                    self.outbox.queue(Command::Fin, stream.id, &[]);
                }
                Some(_) => {
                    self.outbox.queue(Command::Fin, stream.id, &[]);
                    self.unsettle();
                }
            }
            if self.health.is_presumed() {
                self.owner.report(Event::Spent);
            }
            self.owner.report(Event::Vacated(service));
            if stream.ending().is_some() {
                stream.conclude();
            } else {
                self.guests.push_back(stream);
            }
        }
    }

    /// Keeps new flows away until the server has got past a stream that was cut short.
    fn unsettle(&mut self) {
        if self.streams.is_empty() {
            self.probe();
            if self.doubt.is_none() {
                self.doubt = Some(Doubt::Asked);
                self.owner.report(Event::Unsettled);
            }
        }
    }

    fn take_guest(&mut self, id: u32) -> Option<Stream> {
        self.guests
            .remove(self.guests.iter().rposition(|guest| guest.id == id)?)
    }
}
