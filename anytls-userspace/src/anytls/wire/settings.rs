//! What a client says first, and the key/value text of settings and padding schemes.

use super::frame::{self, Command};
use super::padding::Scheme;
use super::pairs::pairs;

/// The authentication message: packet 0, which must travel in one TLS record.
pub fn authentication(password: &str, scheme: &Scheme, rng: &mut fastrand::Rng) -> Vec<u8> {
    let pad = scheme.authentication_pad(rng);
    let mut message = ring::digest::digest(&ring::digest::SHA256, password.as_bytes())
        .as_ref()
        .to_vec();
    message.extend(pad.to_be_bytes());
    message.resize(message.len() + usize::from(pad), 0);
    message
}

pub fn encode_settings(out: &mut Vec<u8>, client: &str, scheme: &Scheme) {
    let text = format!("v=2\nclient={client}\npadding-md5={}", scheme.md5());
    frame::encode(out, Command::Settings, 0, text.as_bytes());
}

/// Whether a ServerSettings payload announces version 2 or later.
pub fn announces_v2(payload: &[u8]) -> bool {
    pairs(payload).any(|(key, value)| key == "v" && value.parse().is_ok_and(|v: u32| v >= 2))
}
