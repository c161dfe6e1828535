//! Bytes to send: cheap to make and to check, even in a debug build.

use std::fmt::Write;
use std::sync::LazyLock;

use ring::digest::{SHA256, digest};
use rustls::{ClientConnection, RootCertStore};

/// `length` bytes of the noise that `seed` selects.
pub fn bytes(seed: u64, length: usize) -> Vec<u8> {
    chunks(seed, length as u64).collect::<Vec<_>>().concat()
}

/// The same bytes as [`bytes`], in pieces of up to 64 KiB.
pub fn chunks(seed: u64, mut length: u64) -> impl Iterator<Item = &'static [u8]> {
    let mut offset = fastrand::Rng::with_seed(seed).usize(..PERIOD);
    std::iter::from_fn(move || {
        let size = (PERIOD - offset).min(length.min(1 << 16) as usize);
        let chunk = &NOISE[offset..offset + size];
        offset = (offset + size) % PERIOD;
        length -= size as u64;
        (size > 0).then_some(chunk)
    })
}

/// A real TLS ClientHello for `name`, different every time.
pub fn client_hello(name: &str) -> Vec<u8> {
    let config = super::certificate::client_config(RootCertStore::empty());
    let name = name.to_owned().try_into().expect("a valid server name");
    let mut client = ClientConnection::new(config, name).expect("a TLS client");
    let mut hello = Vec::new();
    client.write_tls(&mut hello).expect("room in a vector");
    hello
}

pub fn sha256(data: &[u8]) -> Vec<u8> {
    digest(&SHA256, data).as_ref().to_vec()
}

pub fn hex(data: &[u8]) -> String {
    data.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

/// A prime, so that a lost or repeated buffer of any usual size shows.
const PERIOD: usize = 1_048_573;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});
