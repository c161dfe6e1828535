//! An answer, kept compressed and ready to be copied into replies.

use std::net::IpAddr;
use std::time::Duration;

use domain::base::iana::{Rcode, Rtype};
use domain::base::{Header, HeaderCounts, Message};
use domain::dep::octseq::Parser;

use super::question::{Question, start};
use super::record::{HEADER, MAX_TTL, Record, Writer, name_text};

const MAX_ALIASES: usize = 16;

#[derive(Debug)]
pub struct Answer {
    /// Without an OPT record.
    wire: Box<[u8]>,
    /// One for each record.
    ttl_offsets: Box<[u16]>,
    /// Those of A and AAAA records, and the hints of HTTPS records.
    pub addresses: Box<[IpAddr]>,
    /// The names that its CNAME records lead to.
    pub aliases: Box<[String]>,
    /// How long it may be cached.
    pub ttl: Duration,
}

/// Answer, authority and additional.
type Sections = [Vec<Record>; 3];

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
        let answer = sections(wire).and_then(|it| Self::write(question, header, &it));
        answer.ok_or(BadAnswer::Malformed)
    }

    /// One with no record, which is not for caching.
    pub fn empty(question: &Question, code: Rcode) -> Self {
        let mut header = Header::new();
        header.set_rcode(code);
        Self {
            wire: start(header, &question.wire).into(),
            ttl_offsets: Box::default(),
            addresses: Box::default(),
            aliases: Box::default(),
            ttl: Duration::ZERO,
        }
    }

    /// An answer of our own.
    pub fn of(question: &Question, records: Vec<Record>) -> Self {
        Self::or_failure(question, Header::new(), &[records, Vec::new(), Vec::new()])
    }

    /// This answer to `question`, whose name `cname` leads to the one that was asked about.
    pub fn behind(&self, question: &Question, cname: Record) -> Self {
        let mut sections = sections(&self.wire).unwrap_or_default();
        sections[0].insert(0, cname);
        self.altered(question, &sections)
    }

    /// Leaves out every IPv6 address, whichever record holds it.
    pub fn without_ipv6(self, question: &Question) -> Self {
        let before = sections(&self.wire).unwrap_or_default();
        let strip = |it: Vec<Record>| it.into_iter().filter_map(Record::without_ipv6).collect();
        let after: Sections = before.clone().map(strip);
        if after == before {
            self
        } else {
            self.altered(question, &after)
        }
    }

    pub fn without_additional(self, question: &Question) -> Self {
        if HeaderCounts::for_message_slice(&self.wire).arcount() == 0 {
            return self;
        }
        let [answers, authority, _] = sections(&self.wire).unwrap_or_default();
        Self::or_failure(question, self.header(), &[answers, authority, Vec::new()])
    }

    /// That of the most preferred HTTPS record that has one.
    pub fn ech_list(&self) -> Option<Vec<u8>> {
        let [answers, ..] = sections(&self.wire)?;
        let (_, list) = answers.iter().filter_map(Record::ech_list).min()?;
        Some(list.to_vec())
    }

    /// The memory that it holds.
    pub fn size(&self) -> usize {
        let aliases: usize = self
            .aliases
            .iter()
            .map(|it| size_of_val(it) + it.len())
            .sum();
        self.wire.len() + size_of_val(&*self.ttl_offsets) + size_of_val(&*self.addresses) + aliases
    }

    pub(super) fn header(&self) -> Header {
        *Header::for_message_slice(&self.wire)
    }

    /// As many records as fit in `room`, aged, and whether any that the client needs are missing.
    pub(super) fn copy(&self, age: Duration, room: usize, wants_proof: bool) -> (Vec<u8>, bool) {
        let mut counts = *HeaderCounts::for_message_slice(&self.wire);
        let answers = usize::from(counts.ancount());
        let with_authority = answers + usize::from(counts.nscount());
        let fitting = (self.ttl_offsets).partition_point(|at| self.record_end(*at) <= room);
        let mut kept = fitting;
        if fitting < self.ttl_offsets.len() {
            counts.set_arcount(0);
            kept = with_authority;
        }
        if fitting < with_authority {
            counts.set_nscount(0);
            kept = fitting.min(answers);
            counts.set_ancount(kept.try_into().unwrap_or_default());
        }
        let offsets = &self.ttl_offsets[..kept];
        let end = offsets
            .last()
            .map_or(self.question_end(), |at| self.record_end(*at));
        let mut wire = self.wire[..end].to_vec();
        *HeaderCounts::for_message_slice_mut(&mut wire) = counts;
        let age = u32::try_from(age.as_secs()).unwrap_or(u32::MAX);
        for offset in offsets {
            if let Some(ttl) = wire[usize::from(*offset)..].first_chunk_mut() {
                *ttl = (sane(u32::from_be_bytes(*ttl)).saturating_sub(age)).to_be_bytes();
            }
        }
        (
            wire,
            kept < if wants_proof { with_authority } else { answers },
        )
    }

    fn question_end(&self) -> usize {
        let mut end = HEADER;
        while let length @ 1.. = self.wire[end] {
            end += 1 + usize::from(length);
        }
        end + 5
    }

    fn record_end(&self, ttl_offset: u16) -> usize {
        let data = usize::from(ttl_offset) + 6;
        data + usize::from(u16::from_be_bytes([
            self.wire[data - 2],
            self.wire[data - 1],
        ]))
    }

    /// The server no longer vouches for records that we have changed.
    fn altered(&self, question: &Question, sections: &Sections) -> Self {
        let mut header = self.header();
        header.set_ad(false);
        Self::or_failure(question, header, sections)
    }

    fn or_failure(question: &Question, header: Header, sections: &Sections) -> Self {
        let written = Self::write(question, header, sections);
        written.unwrap_or_else(|| Self::empty(question, Rcode::SERVFAIL))
    }

    /// `None` if the records are too many for a message.
    fn write(question: &Question, header: Header, sections: &Sections) -> Option<Self> {
        let [answers, authority, additional] = sections;
        let records = || sections.iter().flatten();
        let mut writer = Writer::new(start(header, &question.wire), question.wire_name());
        let ttl_offsets = records().map(|it| writer.push(it)).collect::<Option<_>>()?;
        let mut wire = Box::<[u8]>::from(writer.wire);
        let counts = HeaderCounts::for_message_slice_mut(&mut wire);
        counts.set_ancount(answers.len().try_into().ok()?);
        counts.set_nscount(authority.len().try_into().ok()?);
        counts.set_arcount(additional.len().try_into().ok()?);

        let mut addresses = Vec::new();
        for record in answers {
            record.push_addresses(&mut addresses);
        }
        let aliases = answers.iter().filter(|it| it.kind == Rtype::CNAME);
        let soa = authority.iter().find(|it| it.kind == Rtype::SOA);
        let absence = soa.and_then(|it| it.data.last_chunk().copied().map(u32::from_be_bytes));
        let shortest = records().map(|it| it.ttl).chain(absence).map(sane).min();
        // Without an SOA record, nothing says how long an absence lasts.
        let ttl = shortest.filter(|_| !answers.is_empty() || absence.is_some());
        Some(Self {
            wire,
            ttl_offsets,
            addresses: addresses.into(),
            aliases: aliases
                .take(MAX_ALIASES)
                .map(|it| name_text(&it.data))
                .collect(),
            ttl: Duration::from_secs(ttl.unwrap_or(0).into()),
        })
    }
}

fn sections(wire: &[u8]) -> Option<Sections> {
    let message = Message::from_slice(wire).ok()?;
    let counts = message.header_counts();
    let mut parser = Parser::from_ref(wire);
    parser.seek(message.answer().ok()?.pos()).ok()?;
    let mut sections = Sections::default();
    let counts = [counts.ancount(), counts.nscount(), counts.arcount()];
    for (index, count) in counts.into_iter().enumerate() {
        for _ in 0..count {
            let record = Record::parse(&mut parser)?;
            if record.kind == Rtype::OPT {
                // It speaks of one hop. With an extended code in it, this is no answer.
                return (index == 2 && record.ttl >> 24 == 0).then_some(sections);
            }
            sections[index].push(record);
        }
    }
    Some(sections)
}

/// A TTL with its top bit set counts as zero (RFC 2181).
fn sane(ttl: u32) -> u32 {
    if ttl >> 31 == 0 { ttl.min(MAX_TTL) } else { 0 }
}
