//! The frames that a session receives.

use std::io::IoSlice;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Session;
use super::handle::Event;
use super::stream::{DOWNLOAD, End, Stream};
use crate::anytls::server_info::Version;
use crate::anytls::wire::frame::{Command, Item};
use crate::anytls::wire::padding::Scheme;
use crate::anytls::wire::settings;
use crate::flow::{Error, buffer};
use crate::text;

/// Pieces of one stream that go to its client in one write.
const MAX_PIECES: usize = 64;

impl Session<'_> {
    /// Reads once, and acts on every frame that came. Returns how many bytes that was.
    pub(super) fn receive(&mut self, cx: &mut Context<'_>) -> Result<usize, Error> {
        buffer::with_plain(|scratch| {
            let limit = self.receive_size.get(&self.server.counters.buffered_bytes);
            let Poll::Ready(length) = self.transport.poll_receive(cx, scratch, limit)? else {
                return Ok(0);
            };
            let mut input = &scratch[..length];
            // A server may hand a wrong password over to a web server.
            if !self.is_authenticated() && input.starts_with(b"HTTP/") {
                return Err(Error::Password);
            }
            self.liveness.hear(self.now);

            let mut pieces = [IoSlice::new(&[]); MAX_PIECES];
            let (mut run_id, mut run_length, mut left_waiting) = (0, 0, false);
            loop {
                let item = self.decoder.next(&mut input);
                let continues = matches!(item, Some(Item::Data { id, .. }) if id == run_id);
                if run_length == MAX_PIECES || (run_length > 0 && !continues) {
                    left_waiting |= self.on_data(cx, run_id, &mut pieces[..run_length]);
                    run_length = 0;
                }
                match item {
                    Some(Item::Data { id, bytes }) => {
                        (run_id, pieces[run_length]) = (id, IoSlice::new(bytes));
                        run_length += 1;
                    }
                    Some(Item::Control {
                        command,
                        id,
                        payload,
                    }) => self.on_control(command, id, &payload)?,
                    None => break,
                }
            }
            self.receive_size
                .record(length, left_waiting, buffer::MAX_BATCH);
            Ok(length)
        })
    }

    /// Returns whether some of the bytes were left waiting.
    fn on_data(&mut self, cx: &mut Context<'_>, id: u32, pieces: &mut [IoSlice<'_>]) -> bool {
        self.on_stream_frame(id);
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        if self.active_stream(id).is_none() {
            self.discard(length);
            return false;
        }
        for total in [
            &self.handle.bytes_down,
            &self.server.bytes_down,
            &self.server.counters.bytes_down,
        ] {
            total.add(length);
        }
        self.handle.mark_used(self.now);
        let stream = self.streams.iter_mut().find(|stream| stream.id == id);
        stream.is_some_and(|stream| {
            if let Some((device, port)) = stream.announced_ftp_port(pieces) {
                self.server
                    .learned
                    .lock()
                    .ftp_ports
                    .add(self.now, device, port);
            }
            stream.deliver(cx, pieces, length, self.now)
        })
    }

    /// A FIN cannot call back what the server has queued for a stream. Closing the session does,
    /// and a dial costs far less than the rest of a download that nobody wants.
    fn discard(&mut self, length: usize) {
        if self.streams.is_empty() && self.discarded < DOWNLOAD {
            self.discarded += length;
            if self.discarded >= DOWNLOAD {
                self.owner.report(Event::Spent);
            }
        }
    }

    fn on_control(&mut self, command: Command, id: u32, payload: &[u8]) -> Result<(), Error> {
        match command {
            Command::Fin => {
                self.on_stream_frame(id);
                if let Some(stream) = self.streams.iter_mut().find(|stream| stream.id == id) {
                    stream.close_by_server(self.now, || {
                        self.server.learned.lock().reports_failed_dials
                    });
                } else if let Some(mut stream) = self.take_lingering(id) {
                    stream.end(End::ByServer);
                    stream.conclude();
                }
            }
            Command::SynAck if payload.is_empty() => self.answer_opening(id),
            Command::SynAck => {
                self.answer_opening(id);
                self.server.learned.lock().reports_failed_dials = true;
                if let Some(stream) = self.active_stream(id) {
                    stream.end(End::Failed(Error::Refused(text::reason(payload))));
                }
            }
            Command::HeartRequest => {
                self.outbox.queue(Command::HeartResponse, id, &[]);
                self.outbox.check_bound()?;
            }
            Command::HeartResponse => self.on_echo(),
            Command::ServerSettings if !self.is_authenticated() => {
                self.authenticate(if settings::announces_v2(payload) {
                    Version::V2
                } else {
                    Version::V1
                });
            }
            Command::UpdatePaddingScheme => {
                if let Some(scheme) = Scheme::parse(payload) {
                    *self.server.remembered.scheme.lock() = Some(Arc::new(scheme));
                }
            }
            Command::Alert if !payload.is_empty() => {
                return Err(Error::Alert(text::reason(payload)));
            }
            _ => {}
        }
        Ok(())
    }

    /// An open stream; if it was lingering, it becomes active again.
    fn active_stream(&mut self, id: u32) -> Option<&mut Stream> {
        if !self.streams.iter().any(|stream| stream.id == id) {
            let stream = self.take_lingering(id)?;
            self.streams.push(stream);
            self.owner.report(Event::StreamResumed);
        }
        self.streams.iter_mut().find(|stream| stream.id == id)
    }

    /// A server of version 2 would have sent its settings before any frame of a stream.
    fn on_stream_frame(&mut self, id: u32) {
        if !self.is_authenticated() && (1..=self.last_id).contains(&id) {
            self.authenticate(Version::V1);
        }
        self.answer_opening(id);
    }

    /// Any frame of a stream shows that the server has read the heartbeat before its SYN.
    fn answer_opening(&mut self, id: u32) {
        if !self.liveness.is_waiting() || !self.is_authenticated() {
            return;
        }
        let stream = self.streams.iter().find(|stream| stream.id == id);
        let heartbeat = stream.and_then(Stream::heartbeat);
        let Some(number) = heartbeat.filter(|number| !self.liveness.is_answered(*number)) else {
            return;
        };
        if self.liveness.expects_echoes() {
            self.server.learned.lock().ignores_heartbeats = true;
            self.liveness.expect_echoes(false);
        }
        self.liveness.answer(self.now, number);
        self.server.record_answer(self.now, None);
    }

    /// Echoes come in order, and not every server returns the request's stream id.
    fn on_echo(&mut self) {
        if !self.liveness.expects_echoes() {
            // The server does echo: this one merely came after its stream's first frame.
            self.server.learned.lock().ignores_heartbeats = false;
        } else if let Some(number) = self.liveness.oldest_unanswered() {
            let round_trip = self.liveness.answer(self.now, number);
            self.server.record_answer(self.now, round_trip);
        }
    }

    fn authenticate(&mut self, version: Version) {
        self.version = Some(version);
        self.server.learned.lock().version = Some(version);
        self.liveness.expect_echoes(version == Version::V2);
        // No `HeartRequest` has been sent so far, so no echo will come for what is unanswered.
        let round_trip = self.liveness.answer(self.now, u32::MAX);
        // Version 1 first speaks when a target has, so its handshake is the better measure.
        let round_trip = round_trip.filter(|_| version == Version::V2);
        self.server
            .record_answer(self.now, round_trip.or(Some(self.setup / 2)));
        self.owner.report(Event::Authenticated);
    }
}
