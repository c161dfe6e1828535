//! Queries and answers on the wire. An answer's records pass through as the server wrote them.

use std::net::IpAddr;
use std::time::Duration;

use domain::base::iana::{Class, Opcode, Rcode, Rtype};
use domain::base::{Header, HeaderCounts, Message, ParsedName};
use domain::dep::octseq::Parser;

const HEADER: usize = 12;
/// The largest UDP message that we invite, which no usual path has to fragment.
const EDNS_SIZE: u16 = 1232;
const PLAIN_SIZE: u16 = 512;
const MAX_UDP_SIZE: u16 = 4096;
const OPT_LENGTH: usize = 11;
/// The high bits of the response code BADVERS.
const BAD_VERSION: u8 = 1;
const MAX_TTL: u32 = 86_400;

/// All that an answer depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// The name in lower case, the type and the class, as on the wire.
    wire: Box<[u8]>,
    dnssec_ok: bool,
    checking_disabled: bool,
}

/// A client's message.
#[derive(Debug)]
pub struct Query {
    pub question: Question,
    header: Header,
    /// The question in the client's own case, which some check.
    spelling: Box<[u8]>,
    edns: Option<Edns>,
}

#[derive(Clone, Copy, Debug)]
struct Edns {
    size: u16,
    version: u8,
}

#[derive(Debug)]
pub struct Answer {
    /// Without an OPT record.
    wire: Box<[u8]>,
    ttl_offsets: Box<[u16]>,
    /// Those of A and AAAA records, and the hints of HTTPS records.
    pub addresses: Box<[IpAddr]>,
    /// How long it may be cached.
    pub ttl: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Datagram,
    Stream,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadAnswer {
    #[error("the answer is to another query")]
    Unrelated,
    #[error("the answer is truncated")]
    Truncated,
    #[error("the answer is malformed")]
    Malformed,
    #[error("the server answered {0}")]
    Failure(Rcode),
}

impl Question {
    /// `None` if `name` is too long or has an empty label.
    pub fn new(name: &str, kind: Rtype) -> Option<Self> {
        let mut wire = Vec::new();
        for label in name.strip_suffix('.').unwrap_or(name).split('.') {
            wire.push(
                u8::try_from(label.len())
                    .ok()
                    .filter(|it| (1..64).contains(it))?,
            );
            wire.extend(label.bytes().map(|byte| byte.to_ascii_lowercase()));
        }
        wire.push(0);
        let fits = wire.len() <= 255;
        wire.extend(
            [kind.to_int(), Class::IN.to_int()]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        fits.then(|| Self {
            wire: wire.into(),
            dnssec_ok: false,
            checking_disabled: false,
        })
    }

    /// For rules and logs: bytes that no host name has become `?`.
    pub fn name(&self) -> String {
        let mut name = String::with_capacity(self.wire.len());
        let mut rest = &self.wire[..];
        while let [length @ 1..=63, after @ ..] = rest
            && let Some((label, after)) = after.split_at_checked(usize::from(*length))
        {
            let is_plain = |byte: &u8| byte.is_ascii_graphic() && *byte != b'.';
            name.extend(
                label
                    .iter()
                    .map(|it| if is_plain(it) { char::from(*it) } else { '?' }),
            );
            name.push('.');
            rest = after;
        }
        name.pop();
        name
    }

    pub fn kind(&self) -> Rtype {
        let at = self.wire.len() - 4;
        Rtype::from_int(u16::from_be_bytes([self.wire[at], self.wire[at + 1]]))
    }

    pub fn size(&self) -> usize {
        self.wire.len()
    }

    /// A query of our own, which carries nothing about the client that asked.
    pub fn encode(&self, id: u16) -> Vec<u8> {
        let mut header = Header::new();
        header.set_id(id);
        header.set_rd(true);
        header.set_ad(true);
        header.set_cd(self.checking_disabled);
        let mut wire = start(header, &self.wire);
        push_opt(&mut wire, self.dnssec_ok, 0);
        wire
    }
}

impl Query {
    /// `None` for anything but a standard query with one question.
    pub fn parse(wire: &[u8]) -> Option<Self> {
        let message = Message::from_slice(wire).ok()?;
        let header = message.header();
        if header.qr() || header.opcode() != Opcode::QUERY {
            return None;
        }
        let name = message.sole_question().ok()?.into_qname();
        let spelling = &wire[HEADER..message.answer().ok()?.pos()];
        let (mut edns, mut dnssec_ok) = (None, false);
        for record in message.additional().ok()? {
            // A signed message is for the server that shares its key.
            let record = record.ok().filter(|it| it.rtype() == Rtype::OPT)?;
            let [_, version, flags, _] = record.ttl().as_secs().to_be_bytes();
            let size = record.class().to_int();
            (edns, dnssec_ok) = (Some(Edns { size, version }), flags & 0x80 != 0);
        }
        let mut lowered = Box::<[u8]>::from(spelling);
        lowered[..spelling.len() - 4].make_ascii_lowercase();
        let question = Question {
            wire: lowered,
            dnssec_ok,
            checking_disabled: header.cd(),
        };
        let is_transfer = matches!(question.kind(), Rtype::AXFR | Rtype::IXFR);
        let is_whole =
            name.iter().map(|label| label.len() + 1).sum::<usize>() + 4 == spelling.len();
        (is_whole && !name.is_compressed() && !is_transfer).then(|| Self {
            question,
            header,
            spelling: spelling.into(),
            edns,
        })
    }

    /// Resolvers that walk the tree themselves do not ask for recursion.
    pub fn wants_recursion(&self) -> bool {
        self.header.rd()
    }

    /// The reply to a version of EDNS that we do not speak.
    pub fn objection(&self) -> Option<Vec<u8>> {
        self.edns.filter(|edns| edns.version != 0)?;
        let mut wire = start(self.reply_header(Rcode::NOERROR), &self.spelling);
        push_opt(&mut wire, false, BAD_VERSION);
        Some(wire)
    }

    pub fn failure(&self) -> Vec<u8> {
        self.empty_reply(Rcode::SERVFAIL)
    }

    /// A reply with no record.
    pub fn empty_reply(&self, code: Rcode) -> Vec<u8> {
        self.finish(start(self.reply_header(code), &self.spelling))
    }

    /// `answer` must be to this query's question, and came `age` ago.
    pub fn reply(&self, answer: &Answer, age: Duration, carrier: Carrier) -> Vec<u8> {
        let theirs = *Header::for_message_slice(&answer.wire);
        let mut header = self.reply_header(theirs.rcode());
        header.set_ad(theirs.ad() && (self.header.ad() || self.question.dnssec_ok));
        let room = match (carrier, self.edns) {
            (Carrier::Stream, _) => u16::MAX,
            (Carrier::Datagram, Some(edns)) => edns.size.clamp(PLAIN_SIZE, MAX_UDP_SIZE),
            (Carrier::Datagram, None) => PLAIN_SIZE,
        };
        let length = answer.wire.len() + self.edns.map_or(0, |_| OPT_LENGTH);
        if length > room.into() {
            header.set_tc(true);
            return self.finish(start(header, &self.spelling));
        }

        let mut wire = Vec::with_capacity(length);
        wire.extend_from_slice(&answer.wire);
        *Header::for_message_slice_mut(&mut wire) = header;
        wire[HEADER..][..self.spelling.len()].copy_from_slice(&self.spelling);
        let age = u32::try_from(age.as_secs()).unwrap_or(u32::MAX);
        for offset in &answer.ttl_offsets {
            if let Some(ttl) = wire[usize::from(*offset)..].first_chunk_mut() {
                *ttl = (sane(u32::from_be_bytes(*ttl)).saturating_sub(age)).to_be_bytes();
            }
        }
        self.finish(wire)
    }

    fn reply_header(&self, code: Rcode) -> Header {
        let mut header = Header::new();
        header.set_id(self.header.id());
        header.set_qr(true);
        header.set_rd(self.header.rd());
        header.set_ra(true);
        header.set_cd(self.header.cd());
        header.set_rcode(code);
        header
    }

    fn finish(&self, mut wire: Vec<u8>) -> Vec<u8> {
        if self.edns.is_some() {
            push_opt(&mut wire, self.question.dnssec_ok, 0);
        }
        wire
    }
}

/// The reply to a message that [`Query::parse`] refuses, if it deserves one.
pub fn refusal(wire: &[u8]) -> Option<Vec<u8>> {
    let message = Message::from_slice(wire).ok()?;
    let mut header = Some(message.header()).filter(|header| !header.qr())?;
    let is_malformed = header.opcode() == Opcode::QUERY && !message.is_xfr();
    header.set_qr(true);
    header.set_rcode(if is_malformed {
        Rcode::FORMERR
    } else {
        Rcode::NOTIMP
    });
    Some([header.as_slice(), HeaderCounts::new().as_slice()].concat())
}

impl Answer {
    /// Reads a server's reply to `question.encode(id)`.
    pub fn parse(question: &Question, id: u16, wire: &[u8]) -> Result<Self, BadAnswer> {
        let message = Message::from_slice(wire).map_err(|_| BadAnswer::Unrelated)?;
        let (header, questions) = (message.header(), message.header_counts().qdcount());
        let (name, kind) = question.wire.split_at(question.size() - 4);
        let echoed = wire[HEADER..].split_at_checked(name.len());
        let is_echoed = questions == 1
            && echoed.is_some_and(|it| it.0.eq_ignore_ascii_case(name) && it.1.starts_with(kind));
        let has_failed = !matches!(header.rcode(), Rcode::NOERROR | Rcode::NXDOMAIN);
        // Servers may leave the question out of a reply that says nothing.
        let is_bare = questions == 0 && (has_failed || header.tc());
        if !header.qr() || header.id() != id || !(is_echoed || is_bare) {
            return Err(BadAnswer::Unrelated);
        }
        if header.tc() {
            return Err(BadAnswer::Truncated);
        }
        if has_failed {
            return Err(BadAnswer::Failure(header.rcode()));
        }
        Self::index(message).ok_or(BadAnswer::Malformed)
    }

    /// One with no record, which is not for caching.
    pub fn empty(question: &Question, code: Rcode) -> Self {
        let mut header = Header::new();
        header.set_rcode(code);
        Self {
            wire: start(header, &question.wire).into(),
            ttl_offsets: Box::default(),
            addresses: Box::default(),
            ttl: Duration::ZERO,
        }
    }

    /// The memory that it holds.
    pub fn size(&self) -> usize {
        self.wire.len() + size_of_val(&*self.ttl_offsets) + size_of_val(&*self.addresses)
    }

    fn index(message: &Message<[u8]>) -> Option<Self> {
        let (wire, counts) = (message.as_slice(), message.header_counts());
        let answers = usize::from(counts.ancount());
        let required = answers + usize::from(counts.nscount());
        let mut parser = Parser::from_ref(wire);
        let mut end = message.answer().ok()?.pos();
        parser.seek(end).ok()?;

        let (mut ttl_offsets, mut addresses) = (Vec::new(), Vec::new());
        let (mut shortest, mut has_soa) = (MAX_TTL, false);
        for index in 0..required + usize::from(counts.arcount()) {
            let record = domain::base::ParsedRecord::parse(&mut parser).ok()?;
            let data = &wire[parser.pos() - usize::from(record.rdlen())..parser.pos()];
            let ttl = record.ttl().as_secs();
            match record.rtype() {
                // It speaks of one hop. With an extended code in it, this is no answer.
                Rtype::OPT if index >= required && ttl >> 24 == 0 => break,
                Rtype::OPT => return None,
                Rtype::SOA if (answers..required).contains(&index) => {
                    shortest = shortest.min(u32::from_be_bytes(*data.last_chunk()?));
                    has_soa = true;
                }
                _ if index >= answers => {}
                Rtype::A => addresses.extend(<[u8; 4]>::try_from(data).map(IpAddr::from)),
                Rtype::AAAA => addresses.extend(<[u8; 16]>::try_from(data).map(IpAddr::from)),
                Rtype::HTTPS => drop(push_hints(data, &mut addresses)),
                _ => {}
            }
            shortest = shortest.min(sane(ttl));
            end = parser.pos();
            ttl_offsets.push(u16::try_from(end - data.len() - 6).ok()?);
        }

        let mut wire = Box::<[u8]>::from(&wire[..end]);
        let extra = u16::try_from(ttl_offsets.len() - required).ok()?;
        HeaderCounts::for_message_slice_mut(&mut wire).set_arcount(extra);
        // Without an SOA record, nothing says how long an absence lasts.
        let ttl = if answers > 0 || has_soa { shortest } else { 0 };
        Some(Self {
            wire,
            ttl_offsets: ttl_offsets.into(),
            addresses: addresses.into(),
            ttl: Duration::from_secs(ttl.into()),
        })
    }
}

/// Clients may connect to an HTTPS record's hints without asking for addresses.
fn push_hints(data: &[u8], addresses: &mut Vec<IpAddr>) -> Option<()> {
    let mut parser = Parser::from_ref(data.get(2..)?);
    ParsedName::skip(&mut parser).ok()?;
    while let Ok(key) = parser.parse_u16_be() {
        let length = parser.parse_u16_be().ok()?;
        let value = parser.parse_octets(length.into()).ok()?;
        match key {
            4 => addresses.extend(value.as_chunks::<4>().0.iter().map(|it| IpAddr::from(*it))),
            6 => addresses.extend(value.as_chunks::<16>().0.iter().map(|it| IpAddr::from(*it))),
            _ => {}
        }
    }
    Some(())
}

/// A TTL with its top bit set counts as zero (RFC 2181).
fn sane(ttl: u32) -> u32 {
    if ttl >> 31 == 0 { ttl.min(MAX_TTL) } else { 0 }
}

fn start(header: Header, question: &[u8]) -> Vec<u8> {
    let mut counts = HeaderCounts::new();
    counts.set_qdcount(1);
    [header.as_slice(), counts.as_slice(), question].concat()
}

fn push_opt(wire: &mut Vec<u8>, dnssec_ok: bool, extended_code: u8) {
    let counts = HeaderCounts::for_message_slice_mut(wire);
    counts.set_arcount(counts.arcount().saturating_add(1));
    wire.push(0);
    wire.extend(
        [Rtype::OPT.to_int(), EDNS_SIZE]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    wire.extend([extended_code, 0, u8::from(dnssec_ok) << 7, 0, 0, 0]);
}
