//! A browser's hello with one connection's random choices made, waiting for rustls's keys.

use ring::digest::{SHA256, digest};
use rustls::Error;
use rustls::crypto::ring::kx_group::X25519;

use super::browser::{Body, EchLength, GREASE, Profile};
use super::hello::{Entry, Hello, encode_entries, entries, kind, list, prefixed};
use super::random;

pub struct Template {
    profile: &'static Profile,
    ciphers: Vec<u16>,
    extensions: Vec<Entry>,
    /// The GREASE value among the groups, which gets a key share too.
    grease_group: Option<u16>,
    /// Gives the decoy ECH extension its payload.
    seed: [u8; 32],
}

impl Template {
    pub fn draw(profile: &'static Profile, has_aes: bool) -> Result<Self, Error> {
        let [cipher, group, signature, version, first, last] =
            random::bytes()?.map(|byte: u8| u16::from_be_bytes([(byte & 0xf0) | 0x0a; 2]));
        let greased = |values: &'static [u16], drawn: u16| {
            let replace = move |value: &u16| if *value == GREASE { drawn } else { *value };
            values.iter().map(replace)
        };
        let (ciphers, ech_ciphers) = if has_aes {
            (profile.ciphers, profile.ech_ciphers)
        } else {
            (profile.ciphers_without_aes, profile.ech_ciphers_without_aes)
        };

        let mut extensions = Vec::new();
        let mut grease_group = None;
        for (kind, body) in profile.extensions {
            let body = match (*kind, body) {
                (_, Body::Bytes(bytes)) => bytes.to_vec(),
                (kind::GROUPS, Body::List(width, values)) => {
                    grease_group = values.contains(&GREASE).then_some(group);
                    list(*width, greased(values, group))
                }
                (kind::VERSIONS, Body::List(width, values)) => {
                    list(*width, greased(values, version))
                }
                (_, Body::List(width, values)) => list(*width, greased(values, signature)),
                (kind::ECH, Body::PerConnection) => decoy_start(ech_ciphers)?,
                (_, Body::PerConnection) => Vec::new(),
            };
            extensions.push((*kind, body));
        }
        if profile.shuffles {
            for index in (1..extensions.len()).rev() {
                extensions.swap(index, usize::from_ne_bytes(random::bytes()?) % (index + 1));
            }
            extensions.insert(0, (first, Vec::new()));
            extensions.push((if last == first { last ^ 0x1010 } else { last }, vec![0]));
        }
        Ok(Self {
            profile,
            ciphers: greased(ciphers, cipher).collect(),
            extensions,
            grease_group,
            seed: random::bytes()?,
        })
    }

    /// The browser's hello with the random, names, keys and tickets of rustls's `own`. The same
    /// input always gives the same output, which binders and second hellos rely on.
    ///
    /// `first` is rustls's first hello on this connection. A second one may differ from it only in
    /// its key share, cookie and ticket (RFC 8446, section 4.1.2).
    pub fn fill(&self, own: &Hello, first: &Hello) -> Option<Hello> {
        // The share that a `HelloRetryRequest` has asked for goes alone.
        let new_share = own.get(kind::KEY_SHARES) != first.get(kind::KEY_SHARES);
        let copy = |kind: u16| Some((kind, own.get(kind)?.to_vec()));
        let offers_h2 = own
            .get(kind::ALPN)
            .is_some_and(|names| names.windows(3).any(|name| name == b"\x02h2"));
        let resumes = first.get(kind::PRE_SHARED_KEY).is_some();
        let mut extensions = Vec::new();
        for (kind, body) in &self.extensions {
            match *kind {
                kind::SERVER_NAME | kind::ALPN => extensions.extend(copy(*kind)),
                kind::APPLICATION_SETTINGS if !offers_h2 => {}
                kind::SESSION_TICKET if resumes && !self.profile.always_asks_for_ticket => {}
                kind::SESSION_TICKET => extensions.push(copy(*kind).unwrap_or((*kind, Vec::new()))),
                kind::KEY_SHARES => {
                    let mut shares = entries(own.get(*kind)?)?;
                    if let Some(group) = self.grease_group.filter(|_| !new_share) {
                        shares.insert(0, (group, vec![0]));
                    }
                    extensions.push((*kind, encode_entries(&shares)));
                    extensions.extend(copy(kind::COOKIE));
                }
                kind::ECH => {
                    let payload = prefixed(2, &self.decoy_payload(first));
                    extensions.push((*kind, [&body[..], &payload].concat()));
                }
                _ => extensions.push((*kind, body.clone())),
            }
        }
        // It must be the last (RFC 8446, section 4.2.11).
        extensions.extend(copy(kind::PRE_SHARED_KEY));
        Some(Hello {
            random: own.random,
            session_id: own.session_id.clone(),
            ciphers: self.ciphers.clone(),
            extensions,
        })
    }

    fn decoy_payload(&self, own: &Hello) -> Vec<u8> {
        let length = match self.profile.ech_length {
            EchLength::OneOf(lengths) => pick(lengths, self.seed[0]),
            EchLength::Padded { fixed, more } => {
                let ticket = own.get(kind::PRE_SHARED_KEY).map_or(0, |it| 4 + it.len());
                (fixed + ticket).next_multiple_of(32) + more
            }
        };
        let block = |index: u32| {
            let input = [&self.seed[..], &index.to_be_bytes()].concat();
            digest(&SHA256, &input).as_ref().to_vec()
        };
        (0..).flat_map(block).take(length).collect()
    }
}

/// All but the payload of what a browser sends to a server whose ECH keys it does not have
/// (RFC 9849, section 6.2).
fn decoy_start(ciphers: &[u8]) -> Result<Vec<u8>, Error> {
    let [cipher, config_id] = random::bytes()?;
    // A real key, since half of all random strings are not on the curve.
    let key = X25519.start()?;
    let head = vec![0, 0, 1, 0, pick(ciphers, cipher), config_id];
    Ok([head, prefixed(2, key.pub_key())].concat())
}

fn pick<T: Copy>(choices: &[T], draw: u8) -> T {
    choices[usize::from(draw) % choices.len()]
}
