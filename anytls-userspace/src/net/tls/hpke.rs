//! The sender's half of HPKE (RFC 9180), which ring lacks: base mode, X25519 and HKDF-SHA256.

use ring::{aead, hmac};
use rustls::Error;
use rustls::crypto::ActiveKeyExchange;
use rustls::crypto::hpke::HpkeSealer;

pub const TAG: usize = 16;
const KEM_ID: &[u8] = b"KEM\x00\x20";

/// By their numbers in section 7.3.
#[derive(Clone, Copy, Debug)]
pub enum Cipher {
    Aes128Gcm = 1,
    Aes256Gcm = 2,
    ChaCha20Poly1305 = 3,
}

pub struct Sender {
    /// The public key that the receiver needs.
    pub encapsulated: Vec<u8>,
    key: aead::LessSafeKey,
    base_nonce: [u8; 12],
    /// A handshake seals two messages at most.
    sequence: u8,
}

impl Sender {
    /// `SetupBaseS`. `ephemeral` must be a new X25519 key.
    pub fn new(
        cipher: Cipher,
        ephemeral: Box<dyn ActiveKeyExchange>,
        receiver: &[u8],
        info: &[u8],
    ) -> Result<Self, Error> {
        // Section 4.1.
        let encapsulated = ephemeral.pub_key().to_vec();
        let agreed = ephemeral.complete(receiver)?;
        let extracted = extract(KEM_ID, b"", "eae_prk", agreed.secret_bytes());
        let context = [&encapsulated, receiver].concat();
        let shared = expand(KEM_ID, &extracted, "shared_secret", &context, 32);

        // Section 5.1.
        let (algorithm, key_length) = match cipher {
            Cipher::Aes128Gcm => (&aead::AES_128_GCM, 16),
            Cipher::Aes256Gcm => (&aead::AES_256_GCM, 32),
            Cipher::ChaCha20Poly1305 => (&aead::CHACHA20_POLY1305, 32),
        };
        let suite = [b'H', b'P', b'K', b'E', 0, 0x20, 0, 1, 0, cipher as u8];
        let psk_id_hash = extract(&suite, b"", "psk_id_hash", b"");
        let info_hash = extract(&suite, b"", "info_hash", info);
        let context = [&[0], psk_id_hash.as_ref(), info_hash.as_ref()].concat();
        let secret = extract(&suite, &shared, "secret", b"");
        let key = expand(&suite, &secret, "key", &context, key_length);
        let key = aead::UnboundKey::new(algorithm, &key).map_err(|_| Error::EncryptError)?;
        let base_nonce = expand(&suite, &secret, "base_nonce", &context, 12);
        Ok(Self {
            encapsulated,
            key: aead::LessSafeKey::new(key),
            base_nonce: base_nonce.try_into().map_err(|_| Error::EncryptError)?,
            sequence: 0,
        })
    }
}

impl HpkeSealer for Sender {
    /// Section 5.2.
    fn seal(&mut self, associated: &[u8], plain: &[u8]) -> Result<Vec<u8>, Error> {
        let mut nonce = self.base_nonce;
        nonce[11] ^= self.sequence;
        self.sequence = self.sequence.checked_add(1).ok_or(Error::EncryptError)?;
        let (nonce, mut sealed) = (aead::Nonce::assume_unique_for_key(nonce), plain.to_vec());
        self.key
            .seal_in_place_append_tag(nonce, aead::Aad::from(associated), &mut sealed)
            .map_err(|_| Error::EncryptError)?;
        Ok(sealed)
    }
}

impl std::fmt::Debug for Sender {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

/// `LabeledExtract`.
fn extract(suite: &[u8], salt: &[u8], label: &str, input: &[u8]) -> hmac::Tag {
    mac(salt, &[b"HPKE-v1", suite, label.as_bytes(), input])
}

/// `LabeledExpand`, for the 32 bytes at most that one block gives.
fn expand(suite: &[u8], key: &hmac::Tag, label: &str, info: &[u8], length: u8) -> Vec<u8> {
    let label = label.as_bytes();
    let parts: [&[u8]; 6] = [&[0, length], b"HPKE-v1", suite, label, info, &[1]];
    mac(key.as_ref(), &parts).as_ref()[..length.into()].to_vec()
}

fn mac(key: &[u8], parts: &[&[u8]]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &parts.concat())
}
