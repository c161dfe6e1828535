//! The server's side of REALITY. A client that fails meets the ordinary certificate, as it would
//! meet a cover site's.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::{aead, hkdf, hmac};
use rustls::pki_types::{PrivatePkcs8KeyDer, UnixTime};
use rustls::sign::{CertifiedKey, Signer, SigningKey, SingleCertAndKey};
use rustls::{ServerConfig, SignatureAlgorithm, SignatureScheme};
use serde_json::{Value, json};
use x25519_dalek::{PublicKey, StaticSecret};

use crate::lab::{Hello, payload};

const PRIVATE_KEY: [u8; 32] = [0x48; 32];
const SHORT_ID: [u8; 8] = [0x01, 0x23, 0xab, 0, 0, 0, 0, 0];
const MAX_CLOCK_ERROR: u64 = 600;

#[derive(Clone, Copy, Debug, Default)]
pub struct Reality {
    pub clock_ahead: Duration,
    /// Shows the right certificate, but signs the handshake with another key.
    pub forges_signature: bool,
}

impl Reality {
    pub fn private_key() -> String {
        BASE64_URL_SAFE_NO_PAD.encode(PRIVATE_KEY)
    }

    pub fn public_key() -> String {
        BASE64_URL_SAFE_NO_PAD.encode(PublicKey::from(&StaticSecret::from(PRIVATE_KEY)))
    }

    pub fn short_id() -> String {
        payload::hex(&SHORT_ID[..3])
    }

    /// A node's `reality-opts`.
    pub fn options() -> Value {
        json!({"public-key": Self::public_key(), "short-id": Self::short_id()})
    }

    /// What to answer with, if the hello's token is good.
    pub(super) fn admit(self, hello: &Hello, cover: &ServerConfig) -> Option<ServerConfig> {
        let share: [u8; 32] = hello.x25519_share()?.try_into().ok()?;
        let shared = StaticSecret::from(PRIVATE_KEY).diffie_hellman(&share.into());
        let (salt, nonce) = hello.random.split_at(20);
        let mut secret = [0; 32];
        let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(shared.as_bytes());
        let expanded = extracted.expand(&[b"REALITY"], hkdf::HKDF_SHA256).ok()?;
        expanded.fill(&mut secret).ok()?;

        let (mut message, mut token) = (hello.record[5..].to_vec(), hello.session_id.clone());
        message[39..71].fill(0);
        let nonce = aead::Nonce::try_assume_unique_for_key(nonce).ok()?;
        let token =
            aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &secret).ok()?)
                .open_in_place(nonce, aead::Aad::from(message), &mut token)
                .ok()?;
        let sent = u32::from_be_bytes(token[4..8].try_into().ok()?);
        let now = UnixTime::now().as_secs() + self.clock_ahead.as_secs();
        if token[8..] != SHORT_ID || now.abs_diff(sent.into()) > MAX_CLOCK_ERROR {
            return None;
        }

        let new_key = || rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).ok();
        let mut key = new_key()?;
        let certificate = rcgen::CertificateParams::default().self_signed(&key);
        let mut certificate = certificate.ok()?.der().to_vec();
        let proof = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA512, &secret),
            key.public_key_raw(),
        );
        certificate
            .last_chunk_mut::<64>()?
            .copy_from_slice(proof.as_ref());
        if self.forges_signature {
            key = new_key()?;
        }
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let key = cover
            .crypto_provider()
            .key_provider
            .load_private_key(key.into());
        let identity = CertifiedKey::new(vec![certificate.into()], Arc::new(Unasked(key.ok()?)));
        let mut config = cover.clone();
        config.cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        Some(config)
    }
}

/// Signs with Ed25519, which no browser's hello offers.
#[derive(Debug)]
struct Unasked(Arc<dyn SigningKey>);

impl SigningKey for Unasked {
    fn choose_scheme(&self, _: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(&[SignatureScheme::ED25519])
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
