//! The ClientHello in a QUIC client's Initial packets, whose keys anyone can derive.

use rustls::Side;
use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::quic::{DirectionalKeys, Version};

use super::name::{MAX_BYTES, Miss, Sniffed};
use super::reader::Reader;
use super::tls;

const PADDING: usize = 0;
const PING: usize = 1;
const CRYPTO: usize = 6;
const MAX_NUMBER_BYTES: usize = 4;
const SAMPLE_BYTES: usize = 16;
const MAX_GAPS: usize = 128;

/// Gathers a hello from fragments that come in any order, in any number of datagrams.
#[derive(Default)]
pub struct Quic {
    hello: Vec<u8>,
    /// How much of `hello` has come without a gap.
    whole: usize,
    /// The start and end of each fragment beyond that.
    ahead: Vec<(usize, usize)>,
}

impl Quic {
    /// Whether a datagram starts with an Initial packet. It costs next to nothing.
    pub fn recognises(datagram: &[u8]) -> bool {
        initial_version(datagram).is_some()
    }

    pub fn feed(&mut self, mut datagram: &[u8]) -> Sniffed {
        while let Some(version) = initial_version(datagram) {
            let Some((frames, rest)) = unprotect(datagram, version) else {
                break;
            };
            self.frames(Reader(&frames)).map_err(|_| Miss::Nameless)?;
            datagram = rest;
        }
        if self.hello.is_empty() {
            return Err(Miss::Nameless);
        }
        tls::hello(&self.hello[..self.whole])
    }

    /// `frames` is a packet's plaintext.
    pub(super) fn frames(&mut self, mut frames: Reader<'_>) -> Result<(), Miss> {
        while !frames.0.is_empty() {
            match frames.varint()? {
                PADDING | PING => {}
                CRYPTO => {
                    let (offset, length) = (frames.varint()?, frames.varint()?);
                    self.place(offset, frames.take(length)?)?;
                }
                // The others answer the server, which has not spoken if this is a new flow.
                _ => return Err(Miss::Nameless),
            }
        }
        Ok(())
    }

    fn place(&mut self, start: usize, fragment: &[u8]) -> Result<(), Miss> {
        let end = start.saturating_add(fragment.len());
        if end > MAX_BYTES || self.ahead.len() == MAX_GAPS {
            return Err(Miss::Nameless);
        }
        self.hello.resize(self.hello.len().max(end), 0);
        self.hello[start..end].copy_from_slice(fragment);
        self.ahead.push((start, end));
        while let Some(index) = self
            .ahead
            .iter()
            .position(|(start, _)| *start <= self.whole)
        {
            self.whole = self.whole.max(self.ahead.swap_remove(index).1);
        }
        Ok(())
    }
}

fn initial_version(packet: &[u8]) -> Option<Version> {
    // The fixed bit may be greased.
    match (packet.first()? & 0b1011_0000, packet.get(1..5)?) {
        (0b1000_0000, [0, 0, 0, 1]) => Some(Version::V1),
        (0b1001_0000, [0x6b, 0x33, 0x43, 0xcf]) => Some(Version::V2),
        _ => None,
    }
}

/// The keys with which a client protects its Initial packets.
pub(super) fn keys(connection: &[u8], version: Version) -> Option<DirectionalKeys> {
    let suite = TLS13_AES_128_GCM_SHA256.tls13()?.quic_suite()?;
    Some(suite.keys(connection, Side::Server, version).remote)
}

/// Returns the first packet's frames, and the packets that follow it.
fn unprotect(datagram: &[u8], version: Version) -> Option<(Vec<u8>, &[u8])> {
    let mut reader = Reader(datagram.get(5..)?);
    let connection = reader.vector(1).ok()?;
    let _source_connection = reader.vector(1).ok()?;
    let token_length = reader.varint().ok()?;
    reader.take(token_length).ok()?;
    let length = reader.varint().ok()?;
    let mut header = datagram[..datagram.len() - reader.0.len()].to_vec();
    let (number, after) = reader
        .take(length)
        .ok()?
        .split_first_chunk::<MAX_NUMBER_BYTES>()?;

    let keys = keys(connection, version)?;
    let (mut plain_number, sample) = (*number, after.get(..SAMPLE_BYTES)?);
    (keys
        .header
        .decrypt_in_place(sample, &mut header[0], &mut plain_number))
    .ok()?;
    let number_bytes = usize::from(header[0] & 3) + 1;
    header.extend_from_slice(&plain_number[..number_bytes]);
    let packet_number = Reader(&plain_number).number(number_bytes).ok()? as u64;

    let mut payload = [&number[number_bytes..], after].concat();
    let frames = keys
        .packet
        .decrypt_in_place(packet_number, &header, &mut payload);
    let length = frames.ok()?.len();
    payload.truncate(length);
    Some((payload, reader.0))
}
