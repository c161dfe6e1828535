//! Gives rustls our HPKE. Where the hello is to be rewritten, what rustls would seal is handed to
//! [`super::ech`] instead, since the seal covers the outer hello.

use rustls::Error;
use rustls::crypto::hpke::{
    EncapsulatedSecret, Hpke, HpkeOpener, HpkePrivateKey, HpkePublicKey, HpkeSealer, HpkeSuite,
};
use rustls::crypto::ring::kx_group::X25519;
use rustls::internal::msgs::enums::{HpkeAead, HpkeKdf, HpkeKem};
use rustls::internal::msgs::handshake::HpkeSymmetricCipherSuite;

use super::error::own;
use super::hello::Hello;
use super::hpke::{Cipher, Sender, TAG};
use super::{ech, shaper};

pub static ALL: [&dyn Hpke; 3] = [
    &Suite(Cipher::Aes128Gcm),
    &Suite(Cipher::Aes256Gcm),
    &Suite(Cipher::ChaCha20Poly1305),
];

#[derive(Debug)]
struct Suite(Cipher);

impl Hpke for Suite {
    fn suite(&self) -> HpkeSuite {
        HpkeSuite {
            kem: HpkeKem::DHKEM_X25519_HKDF_SHA256,
            sym: HpkeSymmetricCipherSuite {
                kdf_id: HpkeKdf::HKDF_SHA256,
                aead_id: HpkeAead::from(self.0 as u16),
            },
        }
    }

    fn setup_sealer(
        &self,
        info: &[u8],
        receiver: &HpkePublicKey,
    ) -> Result<(EncapsulatedSecret, Box<dyn HpkeSealer>), Error> {
        let sender = Sender::new(self.0, X25519.start()?, &receiver.0, info);
        let cause = "the key in the ECH config is not one that a server can have";
        let sender = sender.map_err(|_| own(super::Error::Protocol(cause.into())))?;
        let encapsulated = EncapsulatedSecret(sender.encapsulated.clone());
        if shaper::with(|it| it.wants_ech) != Some(true) {
            return Ok((encapsulated, Box::new(sender)));
        }
        let offer = ech::Offer::new(self.0, sender, info).ok_or(Error::EncryptError)?;
        shaper::with(|it| it.ech = Some(offer));
        Ok((encapsulated, Box::new(Deferred)))
    }

    fn seal(
        &self,
        _: &[u8],
        _: &[u8],
        _: &[u8],
        _: &HpkePublicKey,
    ) -> Result<(EncapsulatedSecret, Vec<u8>), Error> {
        Err(not_for_clients())
    }

    fn open(
        &self,
        _: &EncapsulatedSecret,
        _: &[u8],
        _: &[u8],
        _: &[u8],
        _: &HpkePrivateKey,
    ) -> Result<Vec<u8>, Error> {
        Err(not_for_clients())
    }

    fn setup_opener(
        &self,
        _: &EncapsulatedSecret,
        _: &[u8],
        _: &HpkePrivateKey,
    ) -> Result<Box<dyn HpkeOpener>, Error> {
        Err(not_for_clients())
    }

    fn generate_key_pair(&self) -> Result<(HpkePublicKey, HpkePrivateKey), Error> {
        Err(not_for_clients())
    }
}

fn not_for_clients() -> Error {
    Error::General("an ECH client has no use for this part of HPKE".into())
}

/// Passes rustls's inner hello on, and returns zeros for the rewrite to replace.
#[derive(Debug)]
struct Deferred;

impl HpkeSealer for Deferred {
    fn seal(&mut self, _: &[u8], plain: &[u8]) -> Result<Vec<u8>, Error> {
        let inner = Hello::parse_body(plain).ok_or(Error::EncryptError)?;
        let noted = shaper::with(|it| it.ech.as_mut().map(|offer| offer.note_inner(inner)));
        noted.flatten().ok_or(Error::EncryptError)?;
        Ok(vec![0; plain.len() + TAG])
    }
}
