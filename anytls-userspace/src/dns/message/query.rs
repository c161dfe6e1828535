//! A client's query, and the replies to it.

use std::time::Duration;

use domain::base::iana::{Opcode, Rcode, Rtype};
use domain::base::{Header, HeaderCounts, Message};

use super::answer::Answer;
use super::question::{Question, push_opt, start};
use super::record::HEADER;

const PLAIN_SIZE: u16 = 512;
const MAX_UDP_SIZE: u16 = 4096;
const OPT_LENGTH: usize = 11;
/// The high bits of the response code BADVERS.
const BAD_VERSION: u8 = 1;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Datagram,
    Stream,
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
            subnet: None,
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
        push_opt(&mut wire, false, BAD_VERSION, &[]);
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
        let theirs = answer.header();
        let mut header = self.reply_header(theirs.rcode());
        header.set_ad(theirs.ad() && (self.header.ad() || self.question.dnssec_ok));
        let room = match (carrier, self.edns) {
            (Carrier::Stream, _) => u16::MAX,
            (Carrier::Datagram, Some(edns)) => edns.size.clamp(PLAIN_SIZE, MAX_UDP_SIZE),
            (Carrier::Datagram, None) => PLAIN_SIZE,
        };
        let room = usize::from(room) - self.edns.map_or(0, |_| OPT_LENGTH);
        let (mut wire, is_truncated) = answer.copy(age, room, self.question.dnssec_ok);
        header.set_tc(is_truncated);
        *Header::for_message_slice_mut(&mut wire) = header;
        wire[HEADER..][..self.spelling.len()].copy_from_slice(&self.spelling);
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
            push_opt(&mut wire, self.question.dnssec_ok, 0, &[]);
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
