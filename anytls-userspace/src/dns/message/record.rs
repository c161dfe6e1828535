//! Records apart from their message, and the compressed form in which they are sent.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use domain::base::ParsedName;
use domain::base::iana::{Class, Rtype};
use domain::dep::octseq::Parser;

pub const HEADER: usize = 12;
pub const MAX_TTL: u32 = 86_400;
const POINTER: u16 = 0xc000;
/// Keys of the parameters in HTTPS and SVCB records.
const MANDATORY: u16 = 0;
const IPV4_HINT: u16 = 4;
const ECH: u16 = 5;
const IPV6_HINT: u16 = 6;

/// Its names are as on the wire, with no pointers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub owner: Vec<u8>,
    pub kind: Rtype,
    pub class: u16,
    pub ttl: u32,
    pub data: Vec<u8>,
}

/// Appends records to a message, pointing back to each name that it already holds.
pub struct Writer<'a> {
    pub wire: Vec<u8>,
    offsets: HashMap<&'a [u8], u16>,
}

impl Record {
    pub fn address(owner: &[u8], address: IpAddr, ttl: Duration) -> Self {
        match address {
            IpAddr::V4(ip) => Self::new(owner, Rtype::A, ttl, &ip.octets()),
            IpAddr::V6(ip) => Self::new(owner, Rtype::AAAA, ttl, &ip.octets()),
        }
    }

    pub fn new(owner: &[u8], kind: Rtype, ttl: Duration, data: &[u8]) -> Self {
        Self {
            owner: owner.into(),
            kind,
            class: Class::IN.to_int(),
            ttl: ttl.as_secs().try_into().unwrap_or(MAX_TTL),
            data: data.into(),
        }
    }

    pub(super) fn parse(parser: &mut Parser<'_, [u8]>) -> Option<Self> {
        let mut owner = Vec::new();
        expand_name(parser, &mut owner)?;
        let kind = Rtype::from_int(parser.parse_u16_be().ok()?);
        let (class, ttl) = (parser.parse_u16_be().ok()?, parser.parse_u32_be().ok()?);
        let length = parser.parse_u16_be().ok()?;
        let end = parser.pos() + usize::from(length);
        let (before, names) = names_in(kind);
        let mut data = parser.parse_octets(before).ok()?.to_vec();
        if kind == Rtype::NAPTR {
            // Three strings come before its name.
            for _ in 0..3 {
                let length = usize::from(*parser.peek(1).ok()?.first()?);
                data.extend_from_slice(parser.parse_octets(1 + length).ok()?);
            }
        }
        for _ in 0..names {
            expand_name(parser, &mut data)?;
        }
        data.extend_from_slice(parser.parse_octets(end.checked_sub(parser.pos())?).ok()?);
        Some(Self {
            owner,
            kind,
            class,
            ttl,
            data,
        })
    }

    /// Clients may connect to an HTTPS record's hints without asking for addresses.
    pub(super) fn push_addresses(&self, addresses: &mut Vec<IpAddr>) {
        let mut push = |kind: Rtype, bytes: &[u8]| match kind {
            Rtype::A => {
                addresses.extend(bytes.as_chunks::<4>().0.iter().map(|it| IpAddr::from(*it)));
            }
            _ => addresses.extend(bytes.as_chunks::<16>().0.iter().map(|it| IpAddr::from(*it))),
        };
        match (self.kind, self.data.len()) {
            (Rtype::A, 4) | (Rtype::AAAA, 16) => push(self.kind, &self.data),
            (Rtype::HTTPS, _) => {
                for (key, value) in parameters(&self.data).unwrap_or_default().1 {
                    match key {
                        IPV4_HINT => push(Rtype::A, value),
                        IPV6_HINT => push(Rtype::AAAA, value),
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }

    /// An HTTPS record's priority, and its `ECHConfigList`.
    pub(super) fn ech_list(&self) -> Option<([u8; 2], &[u8])> {
        let (head, parameters) = parameters(&self.data).filter(|_| self.kind == Rtype::HTTPS)?;
        let (_, list) = parameters.into_iter().find(|(key, _)| *key == ECH)?;
        Some((*head.first_chunk()?, list))
    }

    /// What is left of it without any IPv6 address.
    pub(super) fn without_ipv6(mut self) -> Option<Self> {
        match self.kind {
            Rtype::AAAA => return None,
            Rtype::HTTPS | Rtype::SVCB => {}
            _ => return Some(self),
        }
        let (head, parameters) = parameters(&self.data)?;
        let mut data = head.to_vec();
        for (key, value) in parameters {
            let mut value = value.to_vec();
            if key == MANDATORY {
                let keys = value.chunks(2).filter(|it| *it != IPV6_HINT.to_be_bytes());
                value = keys.flatten().copied().collect();
            }
            if key != IPV6_HINT && !(key == MANDATORY && value.is_empty()) {
                data.extend(key.to_be_bytes());
                data.extend(u16::try_from(value.len()).ok()?.to_be_bytes());
                data.extend(value);
            }
        }
        self.data = data;
        Some(self)
    }
}

impl<'a> Writer<'a> {
    /// `wire` holds a header and a question about `name`.
    pub fn new(wire: Vec<u8>, name: &'a [u8]) -> Self {
        let mut writer = Self {
            wire,
            offsets: HashMap::new(),
        };
        for suffix in suffixes(name) {
            writer.remember(suffix, HEADER + name.len() - suffix.len());
        }
        writer
    }

    /// Returns where its TTL is, or `None` if the message has grown too long.
    pub fn push(&mut self, record: &'a Record) -> Option<u16> {
        self.push_name(&record.owner)?;
        let kind_and_class = [record.kind.to_int(), record.class].map(u16::to_be_bytes);
        self.wire.extend(kind_and_class.as_flattened());
        let ttl_at = self.wire.len();
        self.wire.extend(record.ttl.to_be_bytes());
        self.wire.extend([0, 0]);
        // Only the types of RFC 1035 may hold pointers (RFC 3597).
        let is_original = record.kind.to_int() <= Rtype::MX.to_int();
        let (before, names) = if is_original {
            names_in(record.kind)
        } else {
            (0, 0)
        };
        let (before, mut rest) = record.data.split_at_checked(before)?;
        self.wire.extend_from_slice(before);
        for _ in 0..names {
            rest = self.push_name(rest)?;
        }
        self.wire.extend_from_slice(rest);
        let (ttl_at, end) = (
            u16::try_from(ttl_at).ok()?,
            u16::try_from(self.wire.len()).ok()?,
        );
        let length = (end - ttl_at - 6).to_be_bytes();
        self.wire[usize::from(ttl_at) + 4..][..2].copy_from_slice(&length);
        Some(ttl_at)
    }

    /// Takes the name at the start of `bytes`, and returns the rest.
    fn push_name(&mut self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        let (name, rest) = bytes.split_at_checked(name_length(bytes))?;
        for suffix in suffixes(name) {
            if let Some(offset) = self.offsets.get(suffix) {
                self.wire.extend((POINTER | offset).to_be_bytes());
                return Some(rest);
            }
            self.remember(suffix, self.wire.len());
            self.wire
                .extend_from_slice(&suffix[..=usize::from(suffix[0])]);
        }
        self.wire.push(0);
        Some(rest)
    }

    fn remember(&mut self, name: &'a [u8], offset: usize) {
        if let Some(offset) = u16::try_from(offset).ok().filter(|it| it & POINTER == 0) {
            self.offsets.insert(name, offset);
        }
    }
}

/// A name on the wire, for rules and logs: in lower case, with `?` for what no host name has.
pub fn name_text(name: &[u8]) -> String {
    let mut text = String::with_capacity(name.len());
    for suffix in suffixes(name) {
        text.extend(suffix[1..=usize::from(suffix[0])].iter().map(|byte| {
            let is_plain = byte.is_ascii_graphic() && *byte != b'.';
            if is_plain {
                char::from(byte.to_ascii_lowercase())
            } else {
                '?'
            }
        }));
        text.push('.');
    }
    text.pop();
    text
}

/// `bytes` from the start of each label of the name that they begin with.
fn suffixes(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = bytes.first().filter(|length| (1..64).contains(*length))?;
        let rest = bytes.get(1 + usize::from(*length)..)?;
        Some(std::mem::replace(&mut bytes, rest))
    })
}

fn name_length(bytes: &[u8]) -> usize {
    1 + suffixes(bytes)
        .map(|it| 1 + usize::from(it[0]))
        .sum::<usize>()
}

fn expand_name(parser: &mut Parser<'_, [u8]>, into: &mut Vec<u8>) -> Option<()> {
    for label in &ParsedName::parse(parser).ok()? {
        into.push(label.len().try_into().ok()?);
        into.extend_from_slice(label.as_slice());
    }
    Some(())
}

/// For the types whose names a server may have compressed: the bytes before them, and their number.
fn names_in(kind: Rtype) -> (usize, usize) {
    match kind {
        Rtype::NS
        | Rtype::MD
        | Rtype::MF
        | Rtype::MB
        | Rtype::MG
        | Rtype::MR
        | Rtype::CNAME
        | Rtype::PTR
        | Rtype::DNAME
        | Rtype::NXT => (0, 1),
        Rtype::SOA | Rtype::MINFO | Rtype::RP => (0, 2),
        Rtype::MX | Rtype::AFSDB | Rtype::RT | Rtype::KX => (2, 1),
        Rtype::PX => (2, 2),
        Rtype::NAPTR => (4, 1),
        Rtype::SRV => (6, 1),
        Rtype::SIG => (18, 1),
        _ => (0, 0),
    }
}

type Parameter<'a> = (u16, &'a [u8]);

/// Splits the data of an HTTPS or SVCB record after its priority and target.
fn parameters(data: &[u8]) -> Option<(&[u8], Vec<Parameter<'_>>)> {
    let (head, rest) = data.split_at_checked(2 + name_length(data.get(2..)?))?;
    let (mut parser, mut parameters) = (Parser::from_ref(rest), Vec::new());
    while let Ok(key) = parser.parse_u16_be() {
        let length = parser.parse_u16_be().ok()?;
        parameters.push((key, parser.parse_octets(length.into()).ok()?));
    }
    Some((head, parameters))
}
