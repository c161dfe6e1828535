//! The groups and key shares of a browser, among them X25519MLKEM768, which ring lacks.

use ml_kem::DecapsulationKey768;
use ml_kem::kem::{Decapsulate, KeyExport};
use rustls::client::{KeyShareSelection, KeyShareSelector};
use rustls::crypto::ring::kx_group;
use rustls::crypto::{ActiveKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved, ProtocolVersion};

use super::browser::Profile;
use super::{random, shaper};

const ML_KEM_CIPHERTEXT: usize = 1088;

pub fn groups(profile: &Profile) -> Vec<&'static dyn SupportedKxGroup> {
    let hybrid: &Hybrid = if profile.repeats_key {
        &Hybrid { repeats_key: true }
    } else {
        &Hybrid { repeats_key: false }
    };
    vec![hybrid, &X25519, kx_group::SECP256R1, kx_group::SECP384R1]
}

/// The same shares each time. By itself, rustls would send only the one that the server last chose.
impl KeyShareSelector for Profile {
    fn select_key_shares(
        &self,
        _hint: Option<usize>,
        _groups: &[&'static dyn SupportedKxGroup],
    ) -> KeyShareSelection {
        (0..self.shares).fold(KeyShareSelection::new(), KeyShareSelection::with)
    }
}

/// ring's, unless REALITY needs the private key too.
#[derive(Debug)]
struct X25519;

impl SupportedKxGroup for X25519 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let kept = shaper::with(|it| Some(it.reality.as_mut()?.new_key()));
        kept.flatten().unwrap_or_else(|| kx_group::X25519.start())
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519
    }
}

/// In its shares and in its secret alike, ML-KEM's part comes first and X25519's second.
#[derive(Debug)]
struct Hybrid {
    repeats_key: bool,
}

struct HybridKey {
    ml_kem: DecapsulationKey768,
    x25519: Box<dyn ActiveKeyExchange>,
    public: Vec<u8>,
    repeats_key: bool,
}

impl SupportedKxGroup for Hybrid {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let ml_kem = DecapsulationKey768::from_seed(random::bytes::<64>()?.into());
        let x25519 = X25519.start()?;
        Ok(Box::new(HybridKey {
            public: [&ml_kem.encapsulation_key().to_bytes()[..], x25519.pub_key()].concat(),
            ml_kem,
            x25519,
            repeats_key: self.repeats_key,
        }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl ActiveKeyExchange for HybridKey {
    fn complete(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        let (ciphertext, point) = share
            .split_at_checked(ML_KEM_CIPHERTEXT)
            .ok_or(PeerMisbehaved::InvalidKeyShare)?;
        let first = self.ml_kem.decapsulate_slice(ciphertext);
        let first = first.map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        let second = self.x25519.complete(point)?;
        Ok([&first[..], second.secret_bytes()].concat().into())
    }

    fn hybrid_component(&self) -> Option<(NamedGroup, &[u8])> {
        self.repeats_key
            .then(|| (NamedGroup::X25519, self.x25519.pub_key()))
    }

    fn complete_hybrid_component(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        self.x25519.complete(share)
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}
