//! What a session sends: control frames first, then stream bytes, padded as the scheme says.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::ReadBuf;

use crate::anytls::server_info::ServerInfo;
use crate::anytls::transport::Transport;
use crate::anytls::wire::frame::{self, Command, HEADER, MAX_PAYLOAD};
use crate::anytls::wire::settings;
use crate::flow::buffer::FAST_BATCH;
use crate::flow::{Endpoint, Error};
use crate::net::tls::Plaintext;

/// Control frames that may wait for a server that does not read.
const MAX_CONTROL: usize = 64 * 1024;
/// Enough for the frames that open or close a few streams.
const KEPT_CAPACITY: usize = 256;
/// The packets in which the reference client sends its Settings and SYN, and then its first payload.
/// Schemes are written for that, so these keep their lines however many writes they take us.
const OPENING: u32 = 1;
const FIRST_PAYLOAD: u32 = 2;
const MAX_INNER_HEADERS: usize = FAST_BATCH / MAX_PAYLOAD;
static FILLER: [u8; 1000] = [0; 1000];

pub struct Outbox {
    authentication: Option<Vec<u8>>,
    control: Vec<u8>,
    /// The number of the next packet, until padding is over.
    packet: Option<u32>,
}

impl Outbox {
    pub fn new(server: &ServerInfo) -> Self {
        let scheme = server.scheme();
        let password = server.node.password.expose();
        let mut control = Vec::with_capacity(KEPT_CAPACITY);
        settings::encode_settings(&mut control, &server.node.client_metadata, &scheme);
        let authentication = settings::authentication(password, &scheme, &mut fastrand::Rng::new());
        Self {
            authentication: Some(authentication),
            control,
            packet: Some(OPENING),
        }
    }

    pub fn queue(&mut self, command: Command, id: u32, payload: &[u8]) {
        frame::encode(&mut self.control, command, id, payload);
    }

    /// Hides the size of a lone heartbeat or FIN, if the scheme no longer does.
    pub fn add_filler(&mut self, server: &ServerInfo) {
        if (1..KEPT_CAPACITY).contains(&self.control.len())
            && self
                .packet
                .is_none_or(|packet| server.scheme().ends_by(packet))
        {
            self.queue(
                Command::Waste,
                0,
                &FILLER[..fastrand::usize(..=FILLER.len())],
            );
        }
    }

    pub fn is_empty(&self) -> bool {
        self.control.is_empty()
    }

    pub fn check_bound(&self) -> Result<(), Error> {
        if self.control.len() > MAX_CONTROL {
            return Err(Error::Broken(
                "the server does not take our control frames".into(),
            ));
        }
        Ok(())
    }

    /// Starts a packet in `buffer` with the waiting control frames, and room for `limit` more
    /// bytes, of which a stream may add `turn` at a time.
    pub fn start<'a>(&mut self, buffer: &'a mut [u8], limit: usize, turn: usize) -> Batch<'a> {
        let filled = self.control.len();
        buffer[..filled].copy_from_slice(&self.control);
        self.control.clear();
        self.control.shrink_to(KEPT_CAPACITY);
        Batch {
            buffer: &mut buffer[..=filled + limit],
            control: filled,
            filled,
            inner_headers: Default::default(),
            inner_count: 0,
            payload: 0,
            turn,
        }
    }

    pub fn send(
        &mut self,
        cx: &mut Context<'_>,
        transport: &mut dyn Transport,
        server: &ServerInfo,
        batch: &mut Batch<'_>,
    ) -> Result<(), Error> {
        if let Some(message) = self.authentication.take() {
            transport.send(cx, &message)?;
        }
        let Some(packet) = self.packet else {
            return batch.send_unpadded(cx, transport);
        };
        let scheme = server.scheme();
        if scheme.ends_by(packet) {
            self.packet = None;
            return batch.send_unpadded(cx, transport);
        }
        let bytes = &batch.plaintext().to_vec();
        let mut shape = |packet: u32, bytes: &[u8]| {
            self.packet = Some(packet + 1);
            if scheme.ends_by(packet) {
                return transport.send(cx, bytes);
            }
            let mut rng = fastrand::Rng::new();
            scheme.shape(packet, bytes, &mut rng, |record| transport.send(cx, record))
        };
        match (packet, bytes.split_at(batch.control)) {
            (OPENING | FIRST_PAYLOAD, (control, [])) => shape(OPENING, control),
            (OPENING, (control, payload)) => {
                shape(OPENING, control)?;
                shape(FIRST_PAYLOAD, payload)
            }
            _ => shape(packet, bytes),
        }
    }
}

/// One packet's frames, built in place.
pub struct Batch<'a> {
    /// Its last byte stays free, for sealing.
    buffer: &'a mut [u8],
    /// Where the control frames end.
    control: usize,
    filled: usize,
    /// Headers that belong in the middle of one read, each with its place in `buffer`.
    inner_headers: [(usize, [u8; HEADER]); MAX_INNER_HEADERS],
    inner_count: usize,
    payload: usize,
    turn: usize,
}

impl Batch<'_> {
    pub fn len(&self) -> usize {
        self.filled + self.inner_count * HEADER
    }

    fn plaintext(&mut self) -> Plaintext<'_, HEADER> {
        Plaintext {
            buffer: &mut self.buffer[..=self.filled],
            insertions: &self.inner_headers[..self.inner_count],
        }
    }

    fn send_unpadded(
        &mut self,
        cx: &mut Context<'_>,
        transport: &mut dyn Transport,
    ) -> Result<(), Error> {
        // Such a packet has no inner header, and is cheaper to copy than to write in pieces.
        if self.filled <= MAX_PAYLOAD {
            return transport.send(cx, &self.buffer[..self.filled]);
        }
        transport.send_in_place(cx, self.plaintext())
    }

    /// How many stream bytes it holds.
    pub fn payload(&self) -> usize {
        self.payload
    }

    /// How many stream bytes can be added at once.
    pub fn room(&self) -> usize {
        let free = self.buffer.len() - 1 - self.len();
        free.saturating_sub(HEADER * (free / MAX_PAYLOAD + 1))
            .min(self.turn)
    }

    /// Reads into the place of the next frame's payload, for [`Self::commit`] to keep.
    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut dyn Endpoint,
        most: usize,
    ) -> Poll<io::Result<&[u8]>> {
        let room = self.room().min(most);
        let place = &mut self.buffer[self.filled + HEADER..][..room];
        let mut space = ReadBuf::new(place);
        ready!(Pin::new(from).poll_read(cx, &mut space))?;
        let length = space.filled().len();
        Poll::Ready(Ok(&place[..length]))
    }

    /// Makes frames of bytes that are in place. One read may fill several, since every read makes
    /// the kernel send an ACK.
    pub fn commit(&mut self, id: u32, length: usize) {
        for start in (0..length).step_by(MAX_PAYLOAD) {
            let header = frame::header(Command::Psh, id, (length - start).min(MAX_PAYLOAD));
            if start == 0 {
                self.buffer[self.filled..][..HEADER].copy_from_slice(&header);
                self.filled += HEADER;
            } else {
                self.inner_headers[self.inner_count] = (self.filled + start, header);
                self.inner_count += 1;
            }
        }
        self.filled += length;
        self.payload += length;
    }

    /// Adds as much of `bytes` as fits; returns how much that was.
    pub fn push(&mut self, id: u32, bytes: &[u8]) -> usize {
        let length = self.room().min(bytes.len());
        self.buffer[self.filled + HEADER..][..length].copy_from_slice(&bytes[..length]);
        self.commit(id, length);
        length
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::anytls::wire::frame::{Decoder, Item};
    use crate::flow::buffer::with_plain_for;

    #[test]
    fn reads_of_any_size_fill_the_largest_batch_with_whole_frames() {
        let mut rng: fastrand::Rng = fastrand::Rng::with_seed(3);
        let mut sent: Vec<u8> = vec![0; FAST_BATCH];
        rng.fill(&mut sent);
        for read in [FAST_BATCH, 300_000, MAX_PAYLOAD + 1, MAX_PAYLOAD, 1400] {
            let mut outbox: Outbox = Outbox {
                authentication: None,
                control: Vec::new(),
                packet: None,
            };
            outbox.queue(Command::Waste, 0, &vec![0; MAX_CONTROL - HEADER]);
            let (wire, payload): (Vec<u8>, usize) = with_plain_for(FAST_BATCH, |buffer| {
                let mut batch: Batch<'_> = outbox.start(buffer, FAST_BATCH, read);
                while batch.room() > 0 {
                    batch.push(1, &sent[batch.payload()..]);
                }
                (batch.plaintext().to_vec(), batch.payload())
            });
            let (mut decoder, mut rest): (Decoder, &[u8]) = (Decoder::default(), &wire);
            let mut received: Vec<u8> = Vec::new();
            while let Some(Item::Data { id: 1, bytes }) = decoder.next(&mut rest) {
                received.extend(bytes);
            }
            assert!(rest.is_empty() && received == sent[..payload], "{read}");
            assert!(payload > FAST_BATCH / 100 * 99 && wire.len() <= FAST_BATCH + MAX_CONTROL);
        }
    }
}
