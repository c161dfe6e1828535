//! One handshake's rewriting: what rustls wrote, and what went out in its place.
//!
//! The parts of a rustls provider are `&'static`, and are told nothing of the connection. So each
//! call into rustls is made through [`lend`], and those parts find the shaper through [`with`].

use std::cell::RefCell;

use super::hello::{CLIENT_HELLO, Hello, MESSAGE_HEADER, number, prefixed};
use super::template::Template;
use super::{ech, reality};

const HANDSHAKE_RECORD: u8 = 22;
const RECORD_HEADER: usize = 5;
const MAX_RECORD: usize = 16_384;

pub struct Shaper {
    template: Template,
    /// Whether rustls has real ECH keys. `ech` is set once it has picked one.
    pub wants_ech: bool,
    pub ech: Option<ech::Offer>,
    pub reality: Option<reality::Handshake>,
    sent: Vec<Sent>,
    /// A `ServerHello` has come. The bytes cannot tell: TLS 1.2's encrypted Finished is a handshake
    /// record too, and one in 256 begins like a ClientHello.
    pub is_answered: bool,
}

struct Sent {
    own: Vec<u8>,
    wire: Vec<u8>,
}

thread_local! {
    static LENT: RefCell<Option<Box<Shaper>>> = const { RefCell::new(None) };
}

pub fn lend<T>(shaper: &mut Option<Box<Shaper>>, call: impl FnOnce() -> T) -> T {
    LENT.set(shaper.take());
    let outcome = call();
    *shaper = LENT.take();
    outcome
}

/// `None` unless rustls is at work on a rewritten handshake. Calls must not nest.
pub fn with<T>(call: impl FnOnce(&mut Shaper) -> T) -> Option<T> {
    LENT.with_borrow_mut(|lent| lent.as_deref_mut().map(call))
}

impl Shaper {
    pub fn new(template: Template) -> Self {
        Self {
            template,
            wants_ech: false,
            ech: None,
            reality: None,
            sent: Vec::new(),
            is_answered: false,
        }
    }

    /// What to send for one of rustls's records. `None` for a hello that cannot be rewritten, such
    /// as one that does not fit in a record.
    pub fn outgoing(&mut self, record: &[u8]) -> Option<Vec<u8>> {
        let (header, message) = record.split_at_checked(RECORD_HEADER)?;
        if header[0] != HANDSHAKE_RECORD || self.is_answered {
            return Some(record.to_vec());
        }
        let own = Hello::parse(message)?;
        let mut hello = self.rewrite(&own)?;
        if self.wants_ech {
            self.ech.as_mut()?.seal(&mut hello)?;
        }
        if let Some(reality) = &mut self.reality {
            reality.seal(&mut hello)?;
        }
        let wire = Some(hello.message()).filter(|wire| wire.len() <= MAX_RECORD)?;
        let record = [&header[..3], &prefixed(2, &wire)].concat();
        self.sent.push(Sent {
            own: message.to_vec(),
            wire,
        });
        Some(record)
    }

    /// What the server hashes where rustls hashes this ClientHello of its own.
    pub fn as_the_server_has_it(&self, message: &[u8]) -> Option<Vec<u8>> {
        if let Some(sent) = self.sent.iter().find(|sent| sent.own == message) {
            return Some(sent.wire.clone());
        }
        if let Some(ech) = &self.ech {
            return ech.inner_for(&Hello::parse(message)?);
        }
        // A ticket's binder covers the hello up to the list of binders (RFC 8446, section
        // 4.2.11.2), and rustls makes it before we see the hello. It offers one ticket at most.
        let length = number(&mut message.strip_prefix(&[CLIENT_HELLO])?, 3)?;
        let missing = (MESSAGE_HEADER + length).checked_sub(message.len())?;
        let binder = u8::try_from(missing.checked_sub(3)?).ok()?;
        let binders = prefixed(2, &prefixed(1, &vec![0; binder.into()]));
        let own = Hello::parse(&[message, &binders].concat())?;
        let wire = self.rewrite(&own)?.message();
        wire.strip_suffix(&binders[..]).map(<[u8]>::to_vec)
    }

    fn rewrite(&self, own: &Hello) -> Option<Hello> {
        match self.sent.first() {
            Some(first) => self.template.fill(own, &Hello::parse(&first.own)?),
            None => self.template.fill(own, own),
        }
    }
}
