//! A node's connection after its handshake: data, alerts, tickets and key updates (RFC 8446,
//! sections 4.6, 5 and 6).
//!
//! rustls would allocate and copy each record. It still derives the keys and keeps the tickets.

use std::io::IoSlice;
use std::ops::{ControlFlow, Range};

use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::kernel::KernelConnection;
use rustls::{AlertDescription, Error, InvalidMessage, PeerMisbehaved, SupportedCipherSuite};

use super::cipher::{APPLICATION_DATA, Cipher, MAX_PLAINTEXT, MAX_RECORD, record_length};
use super::hello::MESSAGE_HEADER;
use super::plaintext::Plaintext;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const WARNING: u8 = 1;
const CLOSE_NOTIFY: u8 = 0;
const USER_CANCELED: u8 = 90;
const HELLO_REQUEST: u8 = 0;
const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;
/// The largest handshake message that rustls takes.
const MAX_MESSAGE: usize = 0xffff;
/// Records and messages in a row that bring no data. More could keep a thread busy for ever.
const MAX_EMPTY: u8 = 128;
/// Debug builds renew their keys early, so that tests with real servers see it happen.
const MAX_RECORDS_BEFORE_UPDATE: u64 = if cfg!(debug_assertions) {
    1024
} else {
    u64::MAX
};

pub struct Records {
    keys: KernelConnection<ClientConnectionData>,
    sealing: Cipher,
    opening: Cipher,
    /// How many records one key may seal.
    limit: u64,
    /// The server has asked us to renew our key before we send more.
    owes_update: bool,
    /// The start of a handshake message whose end is in a later record.
    message: Vec<u8>,
    empty: u8,
}

/// What became of the bytes given to [`Records::open`].
#[derive(Debug, Default)]
pub struct Opened {
    /// The length of the plaintext, which is at their front.
    pub plain: usize,
    /// Where the record starts whose end has not arrived.
    pub used: usize,
    /// Set if nothing more can follow. `Ok` is the server's goodbye.
    pub end: Option<Result<(), Error>>,
}

impl Records {
    pub(super) fn new(tls: UnbufferedClientConnection) -> Result<Self, Error> {
        let (secrets, keys) = tls.dangerous_into_kernel_connection()?;
        let (is_tls13, limit) = match keys.negotiated_cipher_suite() {
            SupportedCipherSuite::Tls13(suite) => {
                let limit = suite.common.confidentiality_limit;
                (true, limit.min(MAX_RECORDS_BEFORE_UPDATE))
            }
            SupportedCipherSuite::Tls12(suite) => (false, suite.common.confidentiality_limit),
        };
        Ok(Self {
            keys,
            sealing: Cipher::new(secrets.tx, is_tls13)?,
            opening: Cipher::new(secrets.rx, is_tls13)?,
            limit,
            owes_update: false,
            message: Vec::new(),
            empty: 0,
        })
    }

    /// Writes `plain` to `out` as few records, and returns their length.
    pub fn seal(&mut self, plain: &[u8], out: &mut [u8]) -> Result<usize, Error> {
        let mut length: usize = 0;
        for part in plain.chunks(MAX_PLAINTEXT) {
            length += self.prepare_for_data(&mut out[length..])?;
            length += self.seal_one(APPLICATION_DATA, part, &mut out[length..])?;
        }
        Ok(length)
    }

    /// Makes the same records with almost no copy, and returns their pieces in order. Only the
    /// two ends of each record are put in `out`.
    pub fn seal_in_place<'a, const N: usize>(
        &mut self,
        Plaintext { buffer, insertions }: Plaintext<'a, N>,
        out: &'a mut [u8],
    ) -> Result<Vec<IoSlice<'a>>, Error> {
        let mut insertions = insertions.iter().peekable();
        // Each record's part in `buffer`, and how much of `out` goes before it.
        let mut bodies: Vec<(usize, Range<usize>)> = Vec::new();
        let (mut start, mut used, length): (usize, usize, usize) = (0, 0, buffer.len() - 1);
        while start < length {
            if let Some((at, bytes)) = insertions.next_if(|(at, _)| *at < start + MAX_PLAINTEXT) {
                buffer.copy_within(start..*at, start - N);
                buffer[at - N..*at].copy_from_slice(bytes);
                start -= N;
            }
            let end: usize = length.min(start + MAX_PLAINTEXT);
            used += self.prepare_for_data(&mut out[used..])?;
            let lead: &mut [u8] = &mut out[used..][..self.sealing.lead()];
            used += lead.len();
            let borrowed: u8 = buffer[end];
            let (sealed, tag) =
                (self.sealing).seal_apart(APPLICATION_DATA, lead, &mut buffer[start..=end])?;
            // The record's last bytes move to `out`, which makes room for an insertion in the next.
            let moved: Range<usize> = end.saturating_sub(N).max(start)..start + sealed;
            bodies.push((used, start..moved.start));
            for part in [&buffer[moved], tag.as_ref()] {
                out[used..][..part.len()].copy_from_slice(part);
                used += part.len();
            }
            (buffer[end], start) = (borrowed, end);
        }
        let (mut pieces, mut from): (Vec<IoSlice<'a>>, usize) = (Vec::new(), 0);
        for (to, body) in bodies {
            pieces.extend([&out[from..to], &buffer[body]].map(IoSlice::new));
            from = to;
        }
        pieces.push(IoSlice::new(&out[from..used]));
        Ok(pieces)
    }

    /// Writes the last record to `out`, and returns its length.
    pub fn seal_goodbye(&mut self, out: &mut [u8]) -> Result<usize, Error> {
        self.seal_one(ALERT, &[WARNING, CLOSE_NOTIFY], out)
    }

    fn seal_one(&mut self, kind: u8, plain: &[u8], out: &mut [u8]) -> Result<usize, Error> {
        out[self.sealing.lead()..][..plain.len()].copy_from_slice(plain);
        self.sealing.seal(kind, plain.len(), out)
    }

    /// Writes a key update to `out` if one is due, and returns its length.
    fn prepare_for_data(&mut self, out: &mut [u8]) -> Result<usize, Error> {
        // A long upload may be answered by nothing but key updates.
        self.empty = 0;
        // The key's last record is kept for the update. We then ask for the server's too, since
        // those written in Go never renew a key by themselves.
        let asks = self.sealing.sequence + 1 >= self.limit;
        if !asks && !self.owes_update {
            return Ok(0);
        }
        if !self.sealing.is_tls13 {
            return Err(Error::General("the TLS 1.2 key is used up".into()));
        }
        let length = self.seal_one(HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, asks.into()], out)?;
        self.sealing = Cipher::new(self.keys.update_tx_secret()?, true)?;
        self.owes_update = false;
        Ok(length)
    }

    /// Opens the whole records in `bytes`, and gathers their plaintext at its front.
    pub fn open(&mut self, bytes: &mut [u8]) -> Opened {
        let mut opened = Opened::default();
        while opened.end.is_none()
            && let Some(length) = record_length(&bytes[opened.used..])
        {
            if length > MAX_RECORD {
                opened.end = Some(Err(Error::PeerSentOversizedRecord));
            } else if let Some(place) = bytes.get_mut(opened.plain..opened.used + length) {
                match self.open_one(place, opened.used - opened.plain) {
                    Ok(ControlFlow::Continue(plain)) => opened.plain += plain,
                    end => opened.end = Some(end.map(drop)),
                }
                opened.used += length;
            } else {
                break;
            }
        }
        opened
    }

    /// Goes on with the length of the record's data, unless it is the server's goodbye.
    fn open_one(&mut self, place: &mut [u8], at: usize) -> Result<ControlFlow<(), usize>, Error> {
        let (kind, length) = self.opening.open(place, at)?;
        let is_tls13 = self.opening.is_tls13;
        match (kind, &place[..length]) {
            (HANDSHAKE, part @ [_, ..]) => {
                return self.take_messages(part).map(|()| ControlFlow::Continue(0));
            }
            _ if !self.message.is_empty() => {
                return Err(PeerMisbehaved::MessageInterleavedWithHandshakeMessage.into());
            }
            (APPLICATION_DATA, [_, ..]) => {
                self.empty = 0;
                return Ok(ControlFlow::Continue(length));
            }
            (ALERT, [_, CLOSE_NOTIFY]) => return Ok(ControlFlow::Break(())),
            (APPLICATION_DATA, []) | (ALERT, [WARNING, USER_CANCELED]) => {}
            (ALERT, [WARNING, _]) if !is_tls13 => {}
            (ALERT, &[_, cause]) => {
                return Err(Error::AlertReceived(AlertDescription::from(cause)));
            }
            _ => return Err(InvalidMessage::InvalidContentType.into()),
        }
        self.count_empty()?;
        Ok(ControlFlow::Continue(0))
    }

    fn take_messages(&mut self, part: &[u8]) -> Result<(), Error> {
        let mut joined = std::mem::take(&mut self.message);
        joined.extend_from_slice(part);
        let mut rest = &joined[..];
        while let Some((&[kind, high, middle, low], after)) =
            rest.split_first_chunk::<MESSAGE_HEADER>()
        {
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            if length > MAX_MESSAGE {
                return Err(InvalidMessage::HandshakePayloadTooLarge.into());
            }
            let Some((body, after)) = after.split_at_checked(length) else {
                break;
            };
            rest = after;
            self.count_empty()?;
            match (self.opening.is_tls13, kind, body) {
                (true, NEW_SESSION_TICKET, _) => self.keys.handle_new_session_ticket(body)?,
                // Nothing more may come under the old key.
                (true, KEY_UPDATE, &[asks @ (0 | 1)]) if rest.is_empty() => {
                    self.opening = Cipher::new(self.keys.update_rx_secret()?, true)?;
                    self.owes_update |= asks == 1;
                    tracing::debug!("a server has renewed its TLS key");
                }
                // We do not renegotiate, and need not answer.
                (false, HELLO_REQUEST, []) => {}
                _ => return Err(InvalidMessage::UnexpectedMessage("after the handshake").into()),
            }
        }
        if rest.len() == joined.len() {
            self.count_empty()?;
        }
        self.message = rest.to_vec();
        Ok(())
    }

    fn count_empty(&mut self) -> Result<(), Error> {
        if self.empty == MAX_EMPTY {
            return Err(PeerMisbehaved::TooManyEmptyFragments.into());
        }
        self.empty += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::checks::{receive, sealed, secured, suites, unsent};
    use super::*;

    fn seal(client: &mut Records, plain: &[u8]) -> Result<Vec<u8>, Error> {
        let mut out = vec![0; plain.len() + 1024];
        let length = client.seal(plain, &mut out)?;
        Ok(out[..length].to_vec())
    }

    #[test]
    fn sealing_in_place_gives_full_records_wherever_an_insertion_falls() {
        let mut rng: fastrand::Rng = fastrand::Rng::with_seed(6);
        for suite in suites() {
            let (mut client, mut server) = secured(suite);
            // Around the end of a record, the insertion and the last byte both cross into the next.
            for first in 3 * MAX_PLAINTEXT - 9..3 * MAX_PLAINTEXT + 9 {
                let second: usize = first + rng.usize(2 * MAX_PLAINTEXT + 1..4 * MAX_PLAINTEXT);
                let end: usize = (second + 30).next_multiple_of(MAX_PLAINTEXT) - rng.usize(..20);
                let mut buffer: Vec<u8> = vec![0; rng.choice([second + 1, end]).unwrap() + 1];
                rng.fill(&mut buffer);
                let plain: Plaintext<'_, 7> = Plaintext {
                    buffer: &mut buffer,
                    insertions: &[(first, *b"first.."), (second, *b"second.")],
                };
                let (sent, mut out): (Vec<u8>, [u8; 1024]) = (plain.to_vec(), [0; _]);
                let (before, renews): (u64, bool) = (
                    client.sealing.sequence,
                    suite.tls13().is_some() && rng.bool(),
                );
                client.limit = if renews { 4 } else { u64::MAX };
                let pieces: Vec<IoSlice<'_>> = client.seal_in_place(plain, &mut out).unwrap();
                let wire: Vec<u8> = pieces.iter().flat_map(|it| it.to_vec()).collect();
                assert!(receive(&mut server, &wire) == sent, "{suite:?} {first}");
                let (after, records) =
                    (client.sealing.sequence, sent.len().div_ceil(MAX_PLAINTEXT));
                assert!(if renews {
                    after < 4
                } else {
                    after == before + records as u64
                });
            }
        }
    }

    #[test]
    fn data_survives_every_suite_any_cuts_and_key_updates_from_both_sides() {
        let mut rng = fastrand::Rng::with_seed(5);
        assert_eq!(suites().len(), 6);
        for suite in suites() {
            let (mut client, mut server) = secured(suite);
            if suite.tls13().is_some() {
                client.limit = 4;
            }
            for _ in 0..12 {
                let mut sent = vec![0; rng.choice([1, 7, 1400, 16_384, 16_385, 70_000]).unwrap()];
                rng.fill(&mut sent);
                assert!(receive(&mut server, &seal(&mut client, &sent).unwrap()) == sent);
                assert!(suite.tls13().is_none() || client.sealing.sequence < 4);
                if suite.tls13().is_some() && rng.bool() {
                    server.refresh_traffic_keys().unwrap();
                }
                server.writer().write_all(&sent).unwrap();
                let (wire, mut waiting, mut received) = (unsent(&mut server), vec![], vec![]);
                for piece in wire.chunks(rng.choice([3, 20_000, 1 << 20]).unwrap()) {
                    waiting.extend(piece);
                    let opened = client.open(&mut waiting);
                    assert_eq!(opened.end, None);
                    received.extend(waiting.drain(..opened.used).take(opened.plain));
                }
                assert!(received == sent && waiting.is_empty());
            }
            let mut goodbye = [0; 64];
            let length = client.seal_goodbye(&mut goodbye).unwrap();
            receive(&mut server, &goodbye[..length]);
            assert!(server.process_new_packets().unwrap().peer_has_closed());
        }
    }

    #[test]
    fn a_key_is_renewed_when_the_server_asks_and_never_passes_its_limit() {
        for suite in suites() {
            let (mut client, mut server) = secured(suite);
            let is_aes = !format!("{suite:?}").contains("CHACHA");
            assert!(!is_aes || client.limit <= 1 << 24);
            for _ in 0..3 {
                receive(&mut server, &seal(&mut client, b"a").unwrap());
            }
            if suite.tls13().is_some() {
                server.refresh_traffic_keys().unwrap();
                assert_eq!(client.open(&mut unsent(&mut server)).end, None);
                assert_eq!(
                    receive(&mut server, &seal(&mut client, b"b").unwrap()),
                    b"b"
                );
                assert_eq!(client.sealing.sequence, 1);
            } else {
                client.limit = client.sealing.sequence + 1;
                assert!(seal(&mut client, b"b").is_err());
            }
        }
    }

    #[test]
    fn every_changed_bit_is_noticed_and_the_data_before_it_is_kept() {
        let contents: [(u8, &[u8]); 2] = [(APPLICATION_DATA, b"last words"), (ALERT, &[1, 0])];
        for suite in suites() {
            // From the end: the tag, the ciphertext, and in TLS 1.2 the nonce.
            for back in [0, 1, 16, 17, 19] {
                let (mut client, mut wire) = sealed(suite, &contents);
                let at = wire.len() - back;
                if let Some(byte) = wire.get_mut(at) {
                    *byte ^= 1;
                }
                let opened = client.open(&mut wire);
                assert_eq!(&wire[..opened.plain], b"last words");
                assert_eq!(opened.end == Some(Ok(())), back == 0, "{suite:?} {back}");
            }
        }
    }

    #[test]
    fn a_server_that_breaks_the_rules_ends_the_connection() {
        let end = |contents: &[(u8, &[u8])]| {
            let (mut client, mut wire) = sealed(suites()[0], contents);
            let opened = client.open(&mut wire);
            (opened.plain, format!("{:?}", opened.end))
        };
        let (data, empty): (_, (u8, &[u8])) = ((APPLICATION_DATA, &b"ab"[..]), (23, &[]));
        // A kind of 0 makes the zeros padding, and the byte before them the kind.
        assert_eq!(end(&[(0, b"ab\x17\0\0")]), (2, "None".into()));
        let quiet = [&[empty; 100][..], &[data]].concat().repeat(3);
        assert_eq!(end(&quiet), (6, "None".into()));
        for (contents, cause) in [
            (&[empty; 200][..], "TooManyEmptyFragments"),
            (
                &[(HANDSHAKE, &[4, 0, 9, 9][..]); 200],
                "TooManyEmptyFragments",
            ),
            (&[(0, &[0; 9])], "IllegalTlsInnerPlaintext"),
            (&[(23, &vec![1; MAX_PLAINTEXT + 1])], "Oversized"),
            (&[(20, &[1])], "InvalidContentType"),
            (&[(ALERT, &[2, 80])], "InternalError"),
            (&[(HANDSHAKE, &[4, 1, 0, 0])], "TooLarge"),
            (&[(HANDSHAKE, &[4, 0]), data], "Interleaved"),
            (&[(HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 2])], "Unexpected"),
            (&[(HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0, 4])], "Unexpected"),
            (&[(HANDSHAKE, &[HELLO_REQUEST, 0, 0, 0])], "Unexpected"),
        ] {
            let (plain, end) = end(contents);
            assert!(plain == 0 && end.contains(cause), "{cause}: {end}");
        }
        let opened = secured(suites()[0]).0.open(&mut [23, 3, 3, 0xff, 0xff]);
        assert_eq!(opened.end, Some(Err(Error::PeerSentOversizedRecord)));
    }
}
