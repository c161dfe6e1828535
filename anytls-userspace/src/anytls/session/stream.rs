//! One flow inside a session: what it may send, what waits for its client, and when it is over.

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::handle::{Outcome, Service, Submission};
use super::liveness::STALL_LIMIT;
use super::outbox::Batch;
use crate::anytls::ftp;
use crate::anytls::stream_flow::Destination;
use crate::flow::Error;
use crate::flow::buffer::Spill;
use crate::stats::Gauge;

/// First bytes that are kept so that the flow can start again on another session.
const MAX_FIRST: usize = 16 * 1024;
/// The same while memory is short. It holds a post-quantum hello.
const MIN_FIRST: usize = 3 * 1024;
/// How long an opening stream waits for its echo on a session that is alive but slow.
const OPENING_LIMIT: Duration = Duration::from_secs(10);
/// AnyTLS has no half-close, and TCP does not tell it from a close. So after a client's end of
/// input we listen on: briefly if it has had its answer, and longer if it has not.
pub const LINGER: Duration = Duration::from_millis(1700);
/// A reply of this size is a download, of which the server may have megabytes more on the way.
pub const DOWNLOAD: usize = 256 * 1024;
/// The silence after which a download has more likely ended than been given up by its client.
const DOWNLOAD_GAP: Duration = Duration::from_millis(100);
/// One wait for a reply. By its end, a keepalive has shown whether the path is up.
const REPLY_WAIT: Duration = Duration::from_secs(30);
/// The waits that an outage adds, since the server may retransmit only two minutes after its end.
const WAITS_AFTER_OUTAGE: u8 = 5;
const SETTLE: Duration = Duration::from_secs(1);
const FTP_SETTLE: Duration = Duration::from_millis(50);
/// How long a UDP stream stays on an overdue session. Its flow does better on a new one than by
/// waiting for TCP's next retransmission.
const UDP_OVERDUE_LIMIT: Duration = Duration::from_secs(10);
/// The backlog at which a stream pauses a shared session, and how long it may keep a neighbour waiting.
const SHARED_BACKLOG: usize = 512 * 1024;
const SHARED_STALL_LIMIT: Duration = Duration::from_secs(3);
/// Bytes that a client sent this long before a pause, with no reply since, may be awaiting one.
const RECENT_REQUEST: Duration = Duration::from_secs(10);
/// A stream that ends unanswered within these bounds may never have been dialled.
const DIAL_LIMIT: Duration = Duration::from_secs(10);
const UNDIALLED_UPLOAD: usize = 64 * 1024;

#[expect(clippy::struct_excessive_bools, reason = "each varies independently")]
pub struct Stream {
    pub id: u32,
    pub protocol: Protocol,
    submission: Submission,
    opened: Instant,
    /// The heartbeat that went before SYN, until it is answered.
    heartbeat: Option<u32>,
    /// Bytes that must not be repeated may go out.
    cleared: bool,
    /// Every byte so far is in `flow.first`, and those that were sent are safe to repeat.
    replayable: bool,
    first_sent: usize,
    backlog: Spill,
    /// The last time that the client took bytes, or anything else restarted a wait.
    moved: Instant,
    input: Input,
    /// The client spoke last.
    outstanding: bool,
    /// When the client last sent bytes.
    spoke: Instant,
    uploaded: usize,
    downloaded: usize,
    replied: bool,
    end: Option<End>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Open,
    /// Ended, with nothing outstanding.
    Lingering,
    /// The same, but a download may still be coming, and the session's next flow would wait for it.
    AfterDownload,
    /// Ended; its bytes may still be leaving, or ours may yet draw a reset from a closed client.
    Settling {
        ended: Instant,
    },
    AwaitingReply {
        waits_left: u8,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Other,
    FtpControl,
    FtpData,
}

#[derive(Debug)]
pub enum End {
    ByServer,
    /// The client has finished, and nothing more came for it.
    Quiet,
    /// An FTP upload has reached the server whole.
    Uploaded,
    Cancelled,
    /// The session failed the stream, which starts again elsewhere if it can.
    Abandoned(Error),
    Failed(Error),
}

impl End {
    /// Whether the server may still be busy with the stream's bytes, in either direction.
    pub fn leaves_bytes_behind(&self) -> bool {
        !matches!(
            self,
            Self::ByServer | Self::Quiet | Self::Failed(Error::Refused(_))
        )
    }
}

/// What a stream's deadlines depend on in its session.
#[derive(Clone, Copy)]
pub struct SessionView {
    pub neighbour_waiting: Option<Instant>,
    pub patience: Duration,
    pub progress: Instant,
    pub overdue_since: Option<Instant>,
}

impl Stream {
    pub fn new(
        id: u32,
        submission: Submission,
        now: Instant,
        heartbeat: u32,
        trusted: bool,
        budget: &Gauge,
    ) -> Self {
        Self {
            id,
            outstanding: !submission.flow.first.is_empty(),
            submission,
            protocol: Protocol::Other,
            spoke: now,
            opened: now,
            heartbeat: Some(heartbeat),
            cleared: trusted,
            replayable: true,
            first_sent: 0,
            backlog: Spill::new(budget),
            moved: now,
            input: Input::Open,
            uploaded: 0,
            downloaded: 0,
            replied: false,
            end: None,
        }
    }

    pub fn heartbeat(&self) -> Option<u32> {
        self.heartbeat
    }

    pub fn confirm_if(&mut self, is_answered: impl FnOnce(u32) -> bool) {
        if self
            .heartbeat
            .take_if(|heartbeat| is_answered(*heartbeat))
            .is_some()
        {
            self.cleared = true;
        }
    }

    /// Adds one read to `batch`, which has room. Returns whether to ask again.
    pub fn upload(&mut self, cx: &mut Context<'_>, batch: &mut Batch<'_>, now: Instant) -> bool {
        if self.end.is_some() {
            return false;
        }
        let max_first = if self.replayable && self.backlog.over_budget() {
            MIN_FIRST
        } else {
            MAX_FIRST
        };
        let flow = &mut self.submission.flow;
        if self.first_sent < flow.first.len() {
            let repeatable =
                flow.first.len() < max_first && flow.endpoint.is_repeatable(&flow.first);
            if !repeatable && !self.cleared {
                return false;
            }
            self.replayable &= repeatable;
            let sent = batch.push(self.id, &flow.first[self.first_sent..]);
            self.first_sent += sent;
            self.uploaded += sent;
            return true;
        }
        if !self.replayable && self.first_sent > 0 {
            (flow.first, self.first_sent) = (Vec::new(), 0);
        }
        if self.input != Input::Open {
            return false;
        }

        let most = if self.replayable {
            max_first
        } else {
            usize::MAX
        };
        match batch.poll_read(cx, &mut *flow.endpoint, most) {
            Poll::Pending => return false,
            Poll::Ready(Err(error)) => self.fail(&error),
            Poll::Ready(Ok([])) => {
                self.input = if self.outstanding {
                    Input::Settling { ended: now }
                } else if self.downloaded >= DOWNLOAD && now - self.moved < DOWNLOAD_GAP {
                    Input::AfterDownload
                } else {
                    Input::Lingering
                };
                self.moved = now;
            }
            Poll::Ready(Ok(bytes)) => {
                self.outstanding |= !is_tls_goodbye(bytes);
                self.spoke = now;
                if self.replayable {
                    flow.first.extend_from_slice(bytes);
                } else {
                    let length = bytes.len();
                    self.uploaded = self.uploaded.saturating_add(length);
                    batch.commit(self.id, length);
                }
            }
        }
        true
    }

    /// The client's device and the port, if these bytes from the target open an FTP transfer.
    pub fn announced_ftp_port(&mut self, pieces: &[IoSlice<'_>]) -> Option<(Option<IpAddr>, u16)> {
        if self.protocol == Protocol::Other && !self.replied && ftp::is_greeting(pieces.first()?) {
            self.protocol = Protocol::FtpControl;
        }
        if self.protocol != Protocol::FtpControl {
            return None;
        }
        let port = pieces.iter().find_map(|piece| ftp::data_port(piece))?;
        Some((self.submission.device, port))
    }

    fn is_ftp_upload(&self) -> bool {
        self.protocol == Protocol::FtpData && !self.replied
    }

    /// Writes `length` bytes to the client, and keeps what it does not take. Returns whether any
    /// is kept.
    pub fn deliver(
        &mut self,
        cx: &mut Context<'_>,
        mut pieces: &mut [IoSlice<'_>],
        length: usize,
        now: Instant,
    ) -> bool {
        if self.end.is_some() {
            return false;
        }
        (self.heartbeat, self.cleared, self.replayable) = (None, true, false);
        (self.replied, self.outstanding) = (true, false);
        self.downloaded = self.downloaded.saturating_add(length);
        if self.input != Input::Open {
            self.input = Input::Settling { ended: now };
        }
        if self.backlog.is_empty() {
            self.moved = now;
            match Pin::new(&mut *self.submission.flow.endpoint).poll_write_vectored(cx, pieces) {
                Poll::Ready(Ok(written)) => IoSlice::advance_slices(&mut pieces, written),
                Poll::Ready(Err(error)) => {
                    self.fail(&error);
                    return false;
                }
                Poll::Pending => {}
            }
        }
        self.backlog.push_all(pieces);
        !self.backlog.is_empty()
    }

    /// Writes what the client will take of the backlog, and notices a cancellation.
    pub fn tend(&mut self, cx: &mut Context<'_>, now: Instant) {
        if self.submission.reply.poll_closed(cx).is_ready() {
            self.end(End::Cancelled);
        }
        while !self.backlog.is_empty() && self.end.is_none() {
            match Pin::new(&mut *self.submission.flow.endpoint).poll_write(cx, self.backlog.bytes())
            {
                Poll::Ready(Ok(0)) => self.fail(&io::ErrorKind::WriteZero.into()),
                Poll::Ready(Ok(written)) => {
                    self.backlog.consume(written);
                    self.moved = now;
                }
                Poll::Ready(Err(error)) => self.fail(&error),
                Poll::Pending => break,
            }
        }
    }

    /// Whether the session must stop reading for this stream's sake.
    pub fn is_full(&self, shared: bool) -> bool {
        let tolerated = if shared && !self.backlog.over_budget() {
            SHARED_BACKLOG
        } else {
            0
        };
        self.backlog.len() > tolerated && self.end.is_none()
    }

    /// Since when the client has taken no bytes, if that pauses a shared session.
    pub fn stalled_since(&self) -> Option<Instant> {
        self.is_full(true).then_some(self.moved)
    }

    /// Whether bytes for this stream are likely to be stuck behind a pause that began `since`.
    pub fn expects_bytes(&self, since: Instant) -> bool {
        let was_receiving = self.replied && self.moved >= since;
        let has_asked = self.outstanding && self.spoke + RECENT_REQUEST > since;
        self.backlog.is_empty() && (self.heartbeat.is_some() || was_receiving || has_asked)
    }

    pub fn deadline(&self, session: SessionView) -> Option<Instant> {
        [
            self.abandon_deadline(session),
            self.client_deadline(session),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// When to leave a session that does not answer, for a stream that loses little by that.
    fn abandon_deadline(&self, session: SessionView) -> Option<Instant> {
        if self.heartbeat.is_none() || !self.replayable {
            let is_udp = matches!(self.submission.flow.destination, Destination::Udp(_));
            return Some(session.overdue_since.filter(|_| is_udp)? + UDP_OVERDUE_LIMIT);
        }
        // Each retry waits longer, so that a path which has merely become slow is used at last.
        let patience = session.patience * (1 << self.submission.retries.min(4));
        Some((self.opened.max(session.progress) + patience).min(self.opened + OPENING_LIMIT))
    }

    fn client_deadline(&self, session: SessionView) -> Option<Instant> {
        if let Some(since) = session.neighbour_waiting
            && self.is_full(true)
        {
            return Some(since.max(self.moved) + SHARED_STALL_LIMIT);
        }
        let wait = match self.input {
            _ if !self.backlog.is_empty() => STALL_LIMIT,
            Input::Open => return None,
            Input::Lingering => LINGER,
            Input::AfterDownload => DOWNLOAD_GAP,
            Input::Settling { .. } if self.is_ftp_upload() => FTP_SETTLE,
            Input::Settling { .. } => SETTLE,
            Input::AwaitingReply { .. } => REPLY_WAIT,
        };
        Some(self.moved + wait)
    }

    /// Acts on a deadline that has passed. `uploading` is whether TCP still holds bytes of ours.
    pub fn expire(&mut self, now: Instant, session: SessionView, uploading: bool, in_outage: bool) {
        if self
            .abandon_deadline(session)
            .is_some_and(|deadline| deadline <= now)
        {
            return self.end(End::Abandoned(Error::Silent));
        }
        if self
            .client_deadline(session)
            .is_none_or(|deadline| deadline > now)
        {
            return;
        }
        match self.input {
            _ if !self.backlog.is_empty() => self.end(End::Failed(Error::Stalled)),
            Input::AfterDownload => self.input = Input::Lingering,
            Input::Settling { ended } if now - ended < STALL_LIMIT => {
                self.check_client();
                self.moved = now;
                if !uploading && self.heartbeat.is_none() {
                    self.await_reply();
                }
            }
            Input::AwaitingReply { waits_left } if in_outage || waits_left > 1 => {
                self.check_client();
                let waits_left = if in_outage {
                    WAITS_AFTER_OUTAGE
                } else {
                    waits_left - 1
                };
                (self.input, self.moved) = (Input::AwaitingReply { waits_left }, now);
            }
            _ if self.outstanding => self.end(End::Failed(Error::NoReply)),
            _ => self.end(End::Quiet),
        }
    }

    /// The client has ended its input, and all of that has reached the server.
    fn await_reply(&mut self) {
        if self.is_ftp_upload() {
            return self.end(End::Uploaded);
        }
        // A reply that has begun gets a second wait, which covers an outage too short to be seen.
        let waits_left = if self.outstanding { 1 } else { 2 };
        self.input = Input::AwaitingReply { waits_left };
    }

    /// Notices a client that has gone while nothing was reading from it.
    pub fn check_client(&mut self) {
        if let Err(error) = self.submission.flow.endpoint.check() {
            self.fail(&error);
        }
    }

    /// The server has sent FIN. Some report a failed dial in no other way.
    pub fn close_by_server(&mut self, now: Instant, reports_failed_dials: impl FnOnce() -> bool) {
        let looks_undialled = !self.replied
            && self.input == Input::Open
            && matches!(self.submission.flow.destination, Destination::Tcp(_))
            && now - self.opened < DIAL_LIMIT
            && self.uploaded <= UNDIALLED_UPLOAD;
        if looks_undialled && !reports_failed_dials() {
            self.end(End::Failed(Error::Refused(Error::NO_REASON.into())));
        }
        self.end(End::ByServer);
    }

    /// The first reason to end is the one that counts.
    pub fn end(&mut self, end: End) {
        self.end.get_or_insert(end);
    }

    fn fail(&mut self, error: &io::Error) {
        self.end(End::Failed(Error::Client(error.kind())));
    }

    pub fn ending(&self) -> Option<&End> {
        self.end.as_ref()
    }

    /// Since when the stream has been all but certainly over.
    pub fn lingering_since(&self) -> Option<Instant> {
        let settled = self.heartbeat.is_none() && self.backlog.is_empty() && self.end.is_none();
        (settled && self.input == Input::Lingering).then_some(self.moved)
    }

    pub fn service(&self) -> Service {
        let reused = self.id > 1;
        let turned_down = matches!(self.end, Some(End::Failed(Error::Refused(_))));
        match self.submission.flow.destination {
            _ if self.replied => Service::Replied { reused },
            _ if self.is_ftp_upload() => Service::Unknown,
            Destination::Tcp(_) if turned_down || self.outstanding => Service::Ignored { reused },
            _ => Service::Unknown,
        }
    }

    /// The datagrams that the stream has taken and that will now never go out.
    pub fn lost_datagrams(&self) -> usize {
        let flow = &self.submission.flow;
        let handed_back = self.replayable && matches!(self.end, Some(End::Abandoned(_)));
        if handed_back {
            return 0;
        }
        flow.datagrams_after(self.first_sent)
    }

    pub fn follow_task(&mut self) {
        self.submission.flow.endpoint.follow_task();
    }

    pub fn trim(&mut self) {
        self.backlog.trim();
        self.submission.flow.endpoint.trim();
    }

    /// Gives the flow back to the task that waits for it.
    pub fn conclude(self) {
        let Submission { flow, reply, .. } = self.submission;
        let outcome = match self.end {
            None | Some(End::Cancelled) => return,
            Some(end @ (End::ByServer | End::Uploaded | End::Quiet)) => Outcome::Finished {
                complete: !matches!(end, End::Quiet),
                endpoint: flow.endpoint,
                rest: self.backlog,
                client_done: self.input != Input::Open,
                replied: self.replied,
            },
            Some(End::Abandoned(error)) if self.replayable => Outcome::Undelivered(flow, error),
            Some(End::Abandoned(error) | End::Failed(error)) => Outcome::Failed(error),
        };
        // With no one waiting, dropping the outcome cuts the endpoint.
        let _ = reply.send(outcome);
    }
}

/// Whether `bytes` look like the alert with which a TLS client says goodbye: a record of the alert
/// type, or a TLS 1.3 record just large enough for one.
fn is_tls_goodbye(bytes: &[u8]) -> bool {
    matches!(
        (bytes, bytes.len()),
        ([0x15, 3, 1..=3, 0, ..], ..=85) | ([0x17, 3, 3, 0, 19, ..], 24)
    )
}
