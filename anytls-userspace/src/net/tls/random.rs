//! Randomness for keys, and for anything else that an observer sees.

use ring::rand::{SecureRandom, SystemRandom};
use rustls::Error;

pub fn bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map_err(|_| Error::FailedToGetRandomBytes)?;
    Ok(bytes)
}
