//! REALITY. The server passes every connection on to a real site, its cover, unless the hello's
//! session id holds a token sealed to its key. It then answers with a throwaway certificate, whose
//! signature is an HMAC under a secret that only it and we can have derived.

use std::fmt;
use std::sync::Arc;

use ring::{aead, hkdf, hmac};
use rustls::crypto::{ActiveKeyExchange, SharedSecret};
use rustls::pki_types::UnixTime;
use rustls::{Error, NamedGroup, PeerMisbehaved};
use x25519_dalek::{PublicKey, StaticSecret};

use super::hello::{Hello, entries, kind};
use super::{random, x509};

/// The server gives no reason, so these look alike.
pub const REFUSED: &str = "REALITY did not let us in: `public-key`, `short-id` or this router's \
                           clock is wrong (if all are right, check `sni`)";
/// The version of Xray that other clients claim, and a reserved byte. A server may insist on one.
const CLIENT_VERSION: [u8; 4] = [1, 8, 2, 0];

/// Whoever has these can tell the server from its cover, so they are never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct RealityKey {
    pub public_key: [u8; 32],
    pub short_id: [u8; 8],
}

impl RealityKey {
    /// A few keys, such as all zeros, give everyone the same secret.
    pub(super) fn check(&self) -> Result<(), super::Error> {
        let agreed = Box::new(Key::new([1; 32])).complete(&self.public_key);
        let cause = "REALITY's `public-key` is not one that a server can have";
        agreed
            .map(drop)
            .map_err(|_| super::Error::Protocol(cause.into()))
    }
}

impl fmt::Debug for RealityKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

pub struct Handshake {
    server: Arc<RealityKey>,
    /// The X25519 keys in rustls's hello, until one has sealed the token.
    keys: Vec<Key>,
    secret: Option<[u8; 32]>,
    /// The certificate has come, whether or not it was the right one.
    pub saw_certificate: bool,
}

impl Handshake {
    pub fn new(server: Arc<RealityKey>) -> Self {
        Self {
            server,
            keys: Vec::new(),
            secret: None,
            saw_certificate: false,
        }
    }

    pub fn new_key(&mut self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let key = Key::new(random::bytes()?);
        self.keys.push(key.clone());
        Ok(Box::new(key))
    }

    /// Puts the token in the session id of a hello that is otherwise final.
    pub fn seal(&mut self, hello: &mut Hello) -> Option<()> {
        // A second hello would use the nonce again, and only a cover site asks for one.
        if self.secret.is_some() {
            return None;
        }
        let mut offered = entries(hello.get(kind::KEY_SHARES)?)?.into_iter();
        let (_, share) = offered.find(|(group, _)| *group == u16::from(NamedGroup::X25519))?;
        let key = self.keys.drain(..).find(|key| key.pub_key() == share)?;
        let agreed = Box::new(key).complete(&self.server.public_key).ok()?;

        hello.session_id = vec![0; 32];
        let (salt, nonce) = hello.random.split_at(20);
        let mut secret = [0; 32];
        let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(agreed.secret_bytes());
        let expanded = extracted.expand(&[b"REALITY"], hkdf::HKDF_SHA256).ok()?;
        expanded.fill(&mut secret).ok()?;

        let now = UnixTime::now().as_secs().to_be_bytes();
        let mut token = [&CLIENT_VERSION, &now[4..], &self.server.short_id].concat();
        let nonce = aead::Nonce::try_assume_unique_for_key(nonce).ok()?;
        aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &secret).ok()?)
            .seal_in_place_append_tag(nonce, aead::Aad::from(hello.message()), &mut token)
            .ok()?;
        (hello.session_id, self.secret) = (token, Some(secret));
        Some(())
    }

    /// Whether the certificate is the server's answer to our token. rustls then checks that its key
    /// has signed the handshake.
    pub fn check(&mut self, certificate: &[u8]) -> bool {
        self.saw_certificate = true;
        let key = x509::public_key(certificate).and_then(x509::ed25519);
        let (Some(secret), Some(key), Some(tag)) =
            (self.secret, key, certificate.last_chunk::<64>())
        else {
            return false;
        };
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA512, &secret), key, tag).is_ok()
    }
}

/// An X25519 key that can serve twice, as ring's cannot.
#[derive(Clone)]
pub struct Key(StaticSecret, PublicKey);

impl Key {
    pub fn new(private: [u8; 32]) -> Self {
        let private = StaticSecret::from(private);
        let public = PublicKey::from(&private);
        Self(private, public)
    }
}

impl ActiveKeyExchange for Key {
    fn complete(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        let share = <[u8; 32]>::try_from(share).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        let agreed = self.0.diffie_hellman(&share.into());
        if !agreed.was_contributory() {
            return Err(PeerMisbehaved::InvalidKeyShare.into());
        }
        Ok(agreed.as_bytes()[..].into())
    }

    fn pub_key(&self) -> &[u8] {
        self.1.as_bytes()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}
