//! Encrypted Client Hello (RFC 9849) inside a browser's hello.
//!
//! rustls picks the config, and decides whether the server has accepted. But the inner hello shares
//! the outer one's extensions, and its seal covers the outer one, so both are made anew here.

use rustls::crypto::hpke::HpkeSealer;

use super::hello::{Hello, is_grease, kind, list, number, prefixed, vector, words};
use super::hpke::{Cipher, Sender, TAG};

const OUTER: u8 = 0;
const INNER: u8 = 1;
/// The lengths and the type in front of the name in a `server_name` extension's body.
const NAME_HEADER: usize = 5;

pub struct Offer {
    sender: Sender,
    /// The extension's first fields: its type, KDF, cipher and config id.
    head: [u8; 6],
    longest_name: usize,
    /// rustls's inner hello, from when it is made until ours is.
    own_inner: Option<Hello>,
    /// Our last inner hello as the server rebuilds it, and the extension that carried it.
    last: Option<(Hello, Vec<u8>)>,
}

impl Offer {
    /// `info` is what `sender` was set up with, which holds the `ECHConfig` (section 4).
    pub fn new(cipher: Cipher, sender: Sender, info: &[u8]) -> Option<Self> {
        let config = info.strip_prefix(b"tls ech\0")?;
        // The version, the length, the config id and the KEM; then the key and the suites.
        let (&[_, _, _, _, config_id, _, _], mut rest) = config.split_first_chunk()?;
        vector(&mut rest, 2)?;
        vector(&mut rest, 2)?;
        Some(Self {
            sender,
            head: [OUTER, 0, 1, 0, cipher as u8, config_id],
            longest_name: number(&mut rest, 1)?,
            own_inner: None,
            last: None,
        })
    }

    pub fn note_inner(&mut self, own: Hello) {
        self.own_inner = Some(own);
    }

    /// The message to hash in place of rustls's inner hello.
    pub fn inner_for(&self, own: &Hello) -> Option<Vec<u8>> {
        let (inner, _) = self.last.as_ref()?;
        (inner.random == own.random).then(|| inner.message())
    }

    /// Fills in the ECH extension of a hello that is otherwise final (section 6.1).
    pub fn seal(&mut self, outer: &mut Hello) -> Option<()> {
        let Some(own) = self.own_inner.take() else {
            // The server has refused ECH in a `HelloRetryRequest`, so rustls made no new one.
            return outer.replace(kind::ECH, self.last.as_ref()?.1.clone());
        };
        let (inner, encoded) = self.make_inner(&own, outer);
        // A second hello goes on with the first one's context (section 6.1.5).
        let key: &[u8] = match self.last {
            None => &self.sender.encapsulated,
            Some(_) => &[],
        };
        let start = [&self.head[..], &prefixed(2, key)].concat();
        let extension = |payload: &[u8]| [&start[..], &prefixed(2, payload)].concat();
        outer.replace(kind::ECH, extension(&vec![0; encoded.len() + TAG]))?;
        let sealed = extension(&self.sender.seal(&outer.body(), &encoded).ok()?);
        self.last = Some((inner, sealed.clone()));
        outer.replace(kind::ECH, sealed)
    }

    /// The inner hello, and its `EncodedClientHelloInner` (section 5.1). It offers only TLS 1.3.
    fn make_inner(&self, own: &Hello, outer: &Hello) -> (Hello, Vec<u8>) {
        let name = own.get(kind::SERVER_NAME);
        let (mut private, mut shared) = (Vec::new(), Vec::new());
        for (kind, body) in &outer.extensions {
            match *kind {
                kind::SERVER_NAME => private.extend(name.map(|name| (*kind, name.to_vec()))),
                kind::ECH => private.push((*kind, vec![INNER])),
                kind::VERSIONS => {
                    let versions = words(body.get(1..).unwrap_or_default());
                    let kept = versions.filter(|it| *it == 0x0304 || is_grease(*it));
                    private.push((*kind, list(1, kept)));
                }
                kind::POINT_FORMATS
                | kind::EXTENDED_MASTER_SECRET
                | kind::SESSION_TICKET
                | kind::RENEGOTIATION => {}
                _ => shared.push((*kind, body.clone())),
            }
        }
        let mut ciphers = outer.ciphers.clone();
        ciphers.retain(|it| it >> 8 == 0x13 || is_grease(*it));
        let inner = Hello {
            random: own.random,
            session_id: outer.session_id.clone(),
            ciphers,
            extensions: [&private[..], &shared].concat(),
        };

        let references = list(1, shared.iter().map(|(kind, _)| *kind));
        private.push((kind::ECH_OUTER_EXTENSIONS, references));
        let compressed = Hello {
            session_id: Vec::new(),
            extensions: private,
            ..inner.clone()
        };
        // Section 6.1.3.
        let padding = match name {
            Some(name) => (self.longest_name + NAME_HEADER).saturating_sub(name.len()),
            None => self.longest_name + 9,
        };
        let mut encoded = compressed.body();
        encoded.resize((encoded.len() + padding).next_multiple_of(32), 0);
        (inner, encoded)
    }
}
