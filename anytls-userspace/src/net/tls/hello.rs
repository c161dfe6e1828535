//! A ClientHello as plain fields (RFC 8446, section 4.1.2).

pub const CLIENT_HELLO: u8 = 1;
/// A handshake message's type and length.
pub const MESSAGE_HEADER: usize = 4;

/// The types of extensions.
pub mod kind {
    pub const SERVER_NAME: u16 = 0x0000;
    pub const STATUS_REQUEST: u16 = 0x0005;
    pub const GROUPS: u16 = 0x000a;
    pub const POINT_FORMATS: u16 = 0x000b;
    pub const SIGNATURES: u16 = 0x000d;
    pub const ALPN: u16 = 0x0010;
    pub const CERTIFICATE_TIMESTAMPS: u16 = 0x0012;
    pub const EXTENDED_MASTER_SECRET: u16 = 0x0017;
    pub const CERTIFICATE_COMPRESSION: u16 = 0x001b;
    pub const RECORD_SIZE_LIMIT: u16 = 0x001c;
    pub const DELEGATED_CREDENTIALS: u16 = 0x0022;
    pub const SESSION_TICKET: u16 = 0x0023;
    pub const PRE_SHARED_KEY: u16 = 0x0029;
    pub const VERSIONS: u16 = 0x002b;
    pub const COOKIE: u16 = 0x002c;
    pub const PSK_MODES: u16 = 0x002d;
    pub const KEY_SHARES: u16 = 0x0033;
    pub const APPLICATION_SETTINGS: u16 = 0x44cd;
    pub const TRUST_ANCHORS: u16 = 0xca34;
    pub const ECH_OUTER_EXTENSIONS: u16 = 0xfd00;
    pub const ECH: u16 = 0xfe0d;
    pub const RENEGOTIATION: u16 = 0xff01;
}

/// An extension or a key share: a 16-bit type, and a body.
pub type Entry = (u16, Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub random: [u8; 32],
    pub session_id: Vec<u8>,
    pub ciphers: Vec<u16>,
    pub extensions: Vec<Entry>,
}

impl Hello {
    /// Reads a message that has no header. Whatever follows the extensions is ignored.
    pub fn parse_body(mut body: &[u8]) -> Option<Self> {
        body.split_off(..2)?;
        let random = body.split_off(..32)?.try_into().ok()?;
        let session_id = vector(&mut body, 1)?.to_vec();
        let ciphers = words(vector(&mut body, 2)?).collect();
        vector(&mut body, 1)?;
        Some(Self {
            random,
            session_id,
            ciphers,
            extensions: entries(body)?,
        })
    }

    /// Reads exactly one whole message.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut rest = message.strip_prefix(&[CLIENT_HELLO])?;
        Self::parse_body(vector(&mut rest, 3)?).filter(|_| rest.is_empty())
    }

    pub fn body(&self) -> Vec<u8> {
        let (version, no_compression): (&[u8], &[u8]) = (&[3, 3], &[1, 0]);
        [
            version,
            &self.random,
            &prefixed(1, &self.session_id),
            &list(2, self.ciphers.iter().copied()),
            no_compression,
            &encode_entries(&self.extensions),
        ]
        .concat()
    }

    pub fn message(&self) -> Vec<u8> {
        [vec![CLIENT_HELLO], prefixed(3, &self.body())].concat()
    }

    pub fn get(&self, kind: u16) -> Option<&[u8]> {
        let found = self.extensions.iter().find(|entry| entry.0 == kind);
        found.map(|(_, body)| &body[..])
    }

    /// Replaces the body of an extension; `None` if there is no such one.
    pub fn replace(&mut self, kind: u16, body: Vec<u8>) -> Option<()> {
        self.extensions.iter_mut().find(|entry| entry.0 == kind)?.1 = body;
        Some(())
    }
}

/// Whether it is one of the values that RFC 8701 reserves for clients to send as noise.
pub fn is_grease(value: u16) -> bool {
    let [high, low] = value.to_be_bytes();
    high == low && low & 0x0f == 0x0a
}

/// Takes a big-endian number of `width` bytes.
pub fn number(input: &mut &[u8], width: usize) -> Option<usize> {
    let bytes = input.split_off(..width)?.iter();
    Some(bytes.fold(0, |sum, byte| (sum << 8) | usize::from(*byte)))
}

/// Takes the bytes behind a length of `width` bytes.
pub fn vector<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = number(input, width)?;
    input.split_off(..length)
}

pub fn words(bytes: &[u8]) -> impl Iterator<Item = u16> {
    bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes)
}

/// Puts a length of `width` bytes in front. No hello is sent that is too long for one of two.
pub fn prefixed(width: usize, body: &[u8]) -> Vec<u8> {
    let length = body.len().to_be_bytes();
    [&length[length.len() - width..], body].concat()
}

pub fn list(width: usize, values: impl Iterator<Item = u16>) -> Vec<u8> {
    prefixed(
        width,
        &values.flat_map(u16::to_be_bytes).collect::<Vec<_>>(),
    )
}

pub fn entries(mut input: &[u8]) -> Option<Vec<Entry>> {
    let mut rest = vector(&mut input, 2)?;
    let mut found = Vec::new();
    while !rest.is_empty() {
        let kind = number(&mut rest, 2)?.try_into().ok()?;
        found.push((kind, vector(&mut rest, 2)?.to_vec()));
    }
    Some(found)
}

pub fn encode_entries(entries: &[Entry]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (kind, body) in entries {
        bytes.extend(kind.to_be_bytes());
        bytes.extend(prefixed(2, body));
    }
    prefixed(2, &bytes)
}
