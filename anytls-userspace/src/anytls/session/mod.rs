//! One connection to a node. Its task owns the connection and the local end of every stream on it,
//! so no stream can cut a frame, and no byte crosses between tasks.

mod handle;
mod liveness;
mod outbox;
mod placement;
mod receive;
mod state;
mod stream;
#[cfg(test)]
mod tests;
mod timers;
mod upload;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

pub use handle::{Event, Handle, Outcome, Owner, Service, Submission};
pub use liveness::STALL_LIMIT;
use liveness::{AUTHENTICATION_LIMIT, Liveness};
use outbox::Outbox;
use placement::{PERIOD, Placement};
pub use state::SessionState;
use stream::{End, Protocol, Stream};
use upload::Upload;

use super::server_info::{ServerInfo, Version};
use super::stream_flow::Destination;
use super::transport::Transport;
use super::wire::frame::{Command, Decoder, MAX_PAYLOAD};
use crate::flow::Error;
use crate::flow::buffer::{self, BatchSize, MAX_BATCH};
use crate::memory;

const MAX_LINGERING: usize = 256;
/// Keeps stream ids and heartbeat numbers far from wrapping.
const LAST_ID: u32 = 1 << 30;
/// After a dial this slow, waiting for the server's first answer would cost a flow too much, so
/// even bytes that cannot be repeated go out at once.
const SLOW_DIAL: Duration = Duration::from_millis(150);
/// Bytes that one turn of the loop counts as, so that a trickle also yields to other tasks.
const TURN_COST: usize = 8 * 1024;

pub struct Session<'a> {
    server: &'a ServerInfo,
    handle: &'a Handle,
    owner: &'a dyn Owner,
    transport: Box<dyn Transport>,
    decoder: Decoder,
    outbox: Outbox,
    liveness: Liveness,
    streams: Vec<Stream>,
    /// Streams whose client has closed and most likely wants no more, oldest first. The pool no
    /// longer counts them, so the session serves the next flow while they linger.
    lingering: VecDeque<Stream>,
    /// Bytes that have come for no stream since the last one opened.
    discarded: usize,
    last_id: u32,
    next_uploader: usize,
    receive_size: BatchSize,
    upload: Upload,
    /// How long the dial took.
    setup: Duration,
    patience: Duration,
    now: Instant,
    timer: Pin<Box<Sleep>>,
    /// The end of the current period of activity.
    trim_at: Option<Instant>,
    placement: Placement,
    /// Since when a stream has needed the session to read, while it is paused for another.
    neighbour_waiting: Option<Instant>,
    /// The state as the owner knows it. [`Liveness`] has the present one.
    reported: SessionState,
    /// What the server has shown on this session. Until it has, the password may be wrong.
    version: Option<Version>,
    /// The session ends with its last stream, whatever its state.
    retired: bool,
}

impl<'a> Session<'a> {
    pub fn new(
        server: &'a ServerInfo,
        handle: &'a Handle,
        owner: &'a dyn Owner,
        transport: Box<dyn Transport>,
        setup: Duration,
    ) -> Self {
        let now = Instant::now();
        let patience = server.patience_after(setup);
        let version = server.learned.lock().version;
        Self {
            server,
            handle,
            owner,
            transport,
            decoder: Decoder::default(),
            outbox: Outbox::new(server),
            liveness: Liveness::new(now, version, patience),
            streams: Vec::new(),
            lingering: VecDeque::new(),
            discarded: 0,
            last_id: 0,
            next_uploader: 0,
            receive_size: BatchSize::default(),
            upload: Upload::default(),
            setup,
            patience,
            now,
            timer: Box::pin(sleep_until(now + patience)),
            trim_at: None,
            placement: Placement::default(),
            neighbour_waiting: None,
            reported: SessionState::Authenticating,
            version: None,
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
                Err(Error::Closed | Error::Broken(_))
                    if !self.is_authenticated() && self.is_young() =>
                {
                    return Err(Error::Password);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Cuts the streams of a failed session, or hands them back to be tried elsewhere.
    pub fn abandon(self, error: &Error) {
        for mut stream in self.streams.into_iter().chain(self.lingering) {
            stream.end(End::Abandoned(error.clone()));
            stream.conclude();
        }
    }

    async fn relocate(&mut self) {
        if !self.placement.switch_thread().await {
            return;
        }
        self.timer.set(sleep_until(self.timer.deadline()));
        self.transport.follow_task();
        self.streams.iter_mut().for_each(Stream::follow_task);
    }

    fn is_authenticated(&self) -> bool {
        self.version.is_some()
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
            let received = if self.handle.is_paused() {
                0
            } else {
                self.receive(cx)?
            };
            self.follow_liveness();
            let sent = self.send(cx)?;
            let swept = self.sweep();

            if self.is_done() && (self.outbox.is_empty() || (sent == 0 && !swept)) {
                self.transport.close(cx);
                let never_spoke = self.liveness.is_presumed() && !self.is_young();
                return Poll::Ready(if never_spoke {
                    Err(Error::AuthenticationTimeout)
                } else {
                    Ok(ControlFlow::Break(()))
                });
            }
            if received + sent > 0 || unblocked {
                self.trim_at.get_or_insert(self.now + PERIOD);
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
            && self.lingering.is_empty()
            && (self.retired || self.liveness.is_presumed())
    }

    fn take_orders(&mut self, cx: &Context<'_>) -> Result<(), Error> {
        let Some(orders) = self.handle.take_orders(cx) else {
            return Ok(());
        };
        if let Some(error) = orders.abort {
            // They go back once the pool knows that this session is gone.
            self.handle
                .order(|kept| kept.submissions.extend(orders.submissions));
            return Err(error);
        }
        self.retired |= orders.retire;
        if orders.verify {
            if self.reported == SessionState::Ready {
                self.reported = SessionState::Suspect;
            }
            self.liveness.suspect();
            self.verify();
        }
        for submission in orders.submissions {
            self.open(submission);
        }
        Ok(())
    }

    /// Sends a heartbeat if the session needs one, and has no stream that it could harm: a server
    /// closes the session if it cannot write the echo within 5 s, as behind a stalled download.
    fn verify(&mut self) {
        let needs_one = !self.liveness.state().takes_flows() && !self.liveness.is_waiting();
        if needs_one && self.streams.is_empty() {
            self.heartbeat();
        }
    }

    fn heartbeat(&mut self) -> u32 {
        if self.is_authenticated() {
            self.patience = self.server.patience();
        }
        if self.version == Some(Version::V2) && !self.liveness.is_waiting() {
            let echoes = !self.server.learned.lock().ignores_heartbeats;
            self.liveness.expect_echoes(echoes);
        }
        let (number, command) = self.liveness.heartbeat(self.now, self.patience);
        if let Some(command) = command {
            self.outbox.queue(
                command,
                if command == Command::Waste { 0 } else { number },
                &[],
            );
        }
        number
    }

    fn open(&mut self, mut submission: Submission) {
        self.end_lingering();
        if self.streams.is_empty() {
            self.placement.start_afresh();
        } else if self.placement.is_away() {
            submission.flow.endpoint.follow_task();
        }
        self.discarded = 0;
        let trusted = self.is_trusted_with(&submission);
        let heartbeat = self.heartbeat();
        self.last_id += 1;
        if self.last_id == LAST_ID {
            self.owner.report(Event::Spent);
        }
        self.outbox.queue(Command::Syn, self.last_id, &[]);
        self.outbox.queue(
            Command::Psh,
            self.last_id,
            &submission.flow.destination.encode(),
        );
        submission
            .flow
            .endpoint
            .attached(&self.server.node.name, self.handle.id);
        self.handle.mark_used(self.now);
        let budget = &self.server.counters.buffered_bytes;
        self.streams.reserve_exact(1);
        let is_ftp_data = matches!(&submission.flow.destination, Destination::Tcp(to)
            if self.server.learned.lock().ftp_ports.contains(self.now, submission.device, to.port()));
        let mut stream = Stream::new(
            self.last_id,
            submission,
            self.now,
            heartbeat,
            trusted,
            budget,
        );
        if is_ftp_data {
            stream.protocol = Protocol::FtpData;
        }
        self.streams.push(stream);
    }

    /// Whether bytes that must not be repeated may go out before the heartbeat is answered.
    fn is_trusted_with(&self, submission: &Submission) -> bool {
        let just_dialled = self.setup >= SLOW_DIAL && self.handle.age(self.now) < self.setup;
        let just_heard = self
            .liveness
            .heard_within(self.now, self.server.trust_window());
        submission.retries == 0
            && self.liveness.state().takes_flows()
            && (just_heard || (just_dialled && submission.eager))
    }

    /// Drains backlogs, and decides whether to read. Returns whether a pause has just ended.
    fn tend_streams(&mut self, cx: &mut Context<'_>) -> bool {
        let shared = self.streams.len() > 1;
        let mut full = false;
        for stream in &mut self.streams {
            stream.tend(cx, self.now);
            full |= stream.is_full(shared);
        }
        let was_paused = self.handle.is_paused();
        if was_paused {
            self.liveness.excuse(self.now);
        }

        if was_paused != full {
            self.handle.set_paused(full);
            self.neighbour_waiting = None;
        }
        if full && shared && self.neighbour_waiting.is_none() && self.holds_up_a_neighbour() {
            self.neighbour_waiting = Some(self.now);
        }
        was_paused && !full
    }

    fn holds_up_a_neighbour(&self) -> bool {
        let stalled = self.streams.iter().filter_map(Stream::stalled_since).min();
        stalled.is_some_and(|since| {
            self.streams
                .iter()
                .any(|stream| stream.expects_bytes(since))
        })
    }

    /// Passes on what [`Liveness`] has found to the streams and the owner.
    fn follow_liveness(&mut self) {
        for stream in &mut self.streams {
            stream.confirm_if(|heartbeat| self.liveness.is_answered(heartbeat));
        }
        let state = self.liveness.state();
        if std::mem::replace(&mut self.reported, state) != state {
            self.owner.report(Event::Entered(state));
        }
    }

    /// Sends one packet: control frames, then a frame from each stream in turn.
    fn send(&mut self, cx: &mut Context<'_>) -> Result<usize, Error> {
        self.outbox.check_bound()?;
        if self.transport.poll_flush(cx)?.is_pending() {
            return Ok(0);
        }
        if self.streams.is_empty() {
            self.outbox.add_filler(self.server);
        }
        let limit = self.upload.batch(&self.server.counters.buffered_bytes);
        buffer::with_plain_for(limit, |scratch| {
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
                .send(cx, &mut *self.transport, self.server, &mut batch)?;
            self.liveness
                .sent(self.now, self.transport.sent(), batch.payload() > 0);
            if batch.payload() > 0 {
                for total in [
                    &self.handle.bytes_up,
                    &self.server.bytes_up,
                    &self.server.counters.bytes_up,
                ] {
                    total.add(batch.payload());
                }
                self.handle.mark_used(self.now);
                let left_waiting = self.transport.poll_flush(cx)?.is_pending();
                if (self.upload).record(batch.len(), left_waiting, memory::budget().limits()) {
                    self.transport.set_fast(true);
                }
            }
            Ok(batch.len())
        })
    }

    /// Takes out the streams that have ended or only linger. Returns whether there were any.
    fn sweep(&mut self) -> bool {
        let before = self.streams.len();
        loop {
            let may_linger = self.is_authenticated() && self.lingering.len() < MAX_LINGERING;
            let leaves = |stream: &Stream| {
                stream.ending().is_some() || (may_linger && stream.lingering_since().is_some())
            };
            let Some(index) = self.streams.iter().position(leaves) else {
                return self.streams.len() < before;
            };
            let stream = self.streams.swap_remove(index);
            let service = stream.service();
            self.server
                .counters
                .udp_dropped
                .add(stream.lost_datagrams());
            if !matches!(stream.ending(), None | Some(End::ByServer)) {
                self.outbox.queue(Command::Fin, stream.id, &[]);
            }
            if self.streams.is_empty() {
                self.become_empty(stream.ending().is_some_and(End::leaves_bytes_behind));
            }
            if self.liveness.is_presumed() {
                self.owner.report(Event::Spent);
            }
            self.owner.report(Event::StreamReleased(service));
            if stream.ending().is_some() {
                stream.conclude();
            } else {
                self.lingering.push_back(stream);
            }
        }
    }

    /// After a stream that was cut short, the session is suspect until an echo shows that the
    /// server has dealt with that stream's bytes.
    fn become_empty(&mut self, cut: bool) {
        self.liveness.watch(self.now);
        if cut {
            self.heartbeat();
            self.liveness.suspect();
        } else {
            self.liveness.forget_data();
            self.verify();
        }
        self.follow_liveness();
    }

    fn take_lingering(&mut self, id: u32) -> Option<Stream> {
        self.lingering
            .remove(self.lingering.iter().rposition(|stream| stream.id == id)?)
    }
}
