//! Reads the hellos of a TLS connection, to compare ours with a browser's.

use std::collections::{BTreeMap, BTreeSet};

use super::payload::hex;

const SERVER_NAME: u16 = 0x0000;
const PRE_SHARED_KEY: u16 = 0x0029;
const VERSIONS: u16 = 0x002b;
const KEY_SHARES: u16 = 0x0033;
const ECH: u16 = 0xfe0d;
const X25519: u16 = 0x001d;
pub const X25519_ML_KEM: u16 = 0x11ec;

/// A ClientHello or a `ServerHello`.
#[derive(Clone, Debug)]
pub struct Hello {
    /// With its header.
    pub record: Vec<u8>,
    pub random: Vec<u8>,
    pub session_id: Vec<u8>,
    ciphers: Vec<u8>,
    compression: Vec<u8>,
    extensions: Vec<(u16, Vec<u8>)>,
}

impl Hello {
    /// The hello in the first record of `bytes`, once that is whole.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes.strip_prefix(&[22])?.get(2..)?;
        let mut message = vector(&mut rest, 2)?;
        let record = bytes[..5 + message.len()].to_vec();
        let is_clients = message.split_off(..1)? == [1];
        let body = &mut vector(&mut message, 3)?.get(2..)?;
        let (random, session_id) = (body.split_off(..32)?, vector(body, 1)?);
        let (ciphers, compression) = if is_clients {
            (vector(body, 2)?, vector(body, 1)?)
        } else {
            (body.split_off(..2)?, body.split_off(..1)?)
        };
        Some(Self {
            record,
            random: random.to_vec(),
            session_id: session_id.to_vec(),
            ciphers: ciphers.to_vec(),
            compression: compression.to_vec(),
            extensions: entries(body)?,
        })
    }

    /// Whether it offers, or accepts, a TLS 1.3 ticket.
    pub fn resumes(&self) -> bool {
        self.extension(PRE_SHARED_KEY).is_some()
    }

    pub fn is_retry_request(&self) -> bool {
        self.random
            .starts_with(&[0xcf, 0x21, 0xad, 0x74, 0xe5, 0x9a])
    }

    pub fn has_tls13(&self) -> bool {
        self.extension(VERSIONS).is_some()
    }

    /// The group that a server chose.
    pub fn group(&self) -> Option<u16> {
        Some(u16::from_be_bytes(
            *self.extension(KEY_SHARES)?.first_chunk()?,
        ))
    }

    /// A client's plain X25519 key.
    pub fn x25519_share(&self) -> Option<Vec<u8>> {
        let mut shares = entries(self.extension(KEY_SHARES)?)?.into_iter();
        Some(shares.find(|(group, _)| *group == X25519)?.1)
    }

    pub fn server_name(&self) -> Option<String> {
        Some(String::from_utf8_lossy(self.extension(SERVER_NAME)?.get(5..)?).into())
    }

    /// The types of its extensions, in their order.
    pub fn order(&self) -> String {
        let kinds = self.extensions.iter().map(|(kind, _)| kind.to_be_bytes());
        words(&kinds.flatten().collect::<Vec<u8>>())
    }

    /// One line for each field in which a client's hello is unlike `real`.
    pub fn differences(&self, real: &Self) -> Vec<String> {
        let (ours, theirs) = (self.fields(), real.fields());
        let names: BTreeSet<&String> = ours.keys().chain(theirs.keys()).collect();
        let names = names
            .into_iter()
            .filter(|it| ours.get(*it) != theirs.get(*it));
        let describe = |name: &String| {
            let (ours, theirs) = (ours.get(name), theirs.get(name));
            format!("{name}: ours {ours:?}, the browser's {theirs:?}")
        };
        names.map(describe).collect()
    }

    /// All that is the same in every hello of one browser.
    pub fn fields(&self) -> BTreeMap<String, String> {
        // Only Chromium sends GREASE, and only it shuffles its extensions.
        let is_chromium = words(&self.ciphers).starts_with("GREASE");
        let mut order = self.order();
        if is_chromium {
            let fixed = |kind: &str| matches!(kind, "GREASE" | "0029");
            let places = order.split(' ').map(|it| if fixed(it) { it } else { "-" });
            order = places.collect::<Vec<_>>().join(" ");
        }
        let fields = [
            ("record version", hex(&self.record[1..3])),
            ("version", hex(&self.record[9..11])),
            ("session id", self.session_id.len().to_string()),
            ("ciphers", words(&self.ciphers)),
            ("compression", hex(&self.compression)),
            ("order", order),
        ];
        let mut fields = BTreeMap::from(fields.map(|(name, value)| (name.to_owned(), value)));
        for (kind, body) in &self.extensions {
            let value = match *kind {
                0x000a | 0x000d => words(&body[2..]),
                VERSIONS => words(&body[1..]),
                KEY_SHARES => self.describe_shares(body),
                PRE_SHARED_KEY => "a ticket".into(),
                ECH => self.describe_ech(body, is_chromium),
                _ => hex(body),
            };
            let name = format!("extension {}", words(&kind.to_be_bytes()));
            fields.entry(name).or_default().extend(["[", &value, "]"]);
        }
        fields
    }

    fn describe_shares(&self, body: &[u8]) -> String {
        let shares = entries(body).unwrap_or_default();
        let groups = self.extension(0x000a).unwrap_or_default();
        let plain = self.x25519_share().unwrap_or_default();
        let describe = |(group, key): &(u16, Vec<u8>)| {
            let is_listed = groups.chunks(2).skip(1).any(|it| it == group.to_be_bytes());
            let (name, length) = (words(&group.to_be_bytes()), key.len());
            let repeats = key.ends_with(&plain);
            format!("{name}: {length} bytes, listed {is_listed}, holds the X25519 key {repeats}")
        };
        shares.iter().map(describe).collect::<Vec<_>>().join("; ")
    }

    fn describe_ech(&self, body: &[u8], is_chromium: bool) -> String {
        let mut rest = &body[6..];
        let [key, payload] = [(); 2].map(|()| vector(&mut rest, 2).unwrap_or_default().len());
        // Chromium draws the length, and Firefox the cipher.
        let (cipher, payload) = match (is_chromium, body[4], payload) {
            (true, cipher, 144 | 176 | 208 | 240) => (cipher.to_string(), "usual".into()),
            (false, 1 | 3, _) => ("1 or 3".into(), self.describe_firefox_payload(payload)),
            (_, cipher, _) => (cipher.to_string(), payload.to_string()),
        };
        format!(
            "{}, cipher {cipher}, key {key}, payload {payload}",
            hex(&body[..4])
        )
    }

    /// Firefox's decoy is as long as an inner hello would be, which holds the ticket.
    fn describe_firefox_payload(&self, payload: usize) -> String {
        let ticket = self.extension(PRE_SHARED_KEY).map_or(0, |it| 4 + it.len());
        if payload == (220 + ticket).next_multiple_of(32) + 15 {
            return "usual".into();
        }
        format!("{payload} for a ticket of {ticket}")
    }

    fn extension(&self, kind: u16) -> Option<&[u8]> {
        let found = self.extensions.iter().find(|entry| entry.0 == kind);
        found.map(|(_, body)| &body[..])
    }
}

fn words(bytes: &[u8]) -> String {
    let name = |word: &[u8]| match word {
        [high, low] if high == low && low & 0x0f == 0x0a => "GREASE".into(),
        _ => hex(word),
    };
    bytes.chunks(2).map(name).collect::<Vec<_>>().join(" ")
}

fn vector<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = input.split_off(..width)?.iter();
    input.split_off(..length.fold(0, |sum, byte| sum * 256 + usize::from(*byte)))
}

fn entries(mut input: &[u8]) -> Option<Vec<(u16, Vec<u8>)>> {
    let (mut rest, mut found) = (vector(&mut input, 2)?, Vec::new());
    while let Some(kind) = rest.split_off(..2) {
        let body = vector(&mut rest, 2)?.to_vec();
        found.push((u16::from_be_bytes([kind[0], kind[1]]), body));
    }
    Some(found)
}
