//! Finds the name of a flow's destination in its first bytes. No I/O; see `docs/dns.md`.

#[cfg(any(test, fuzzing))]
pub mod checks;
mod http;
mod name;
mod quic;
mod reader;
#[cfg(test)]
mod tests;
mod tls;

use name::MAX_BYTES;
pub use name::{Miss, Sniffed, is_host_name};
pub use quic::Quic;

/// The name in a TLS ClientHello or an HTTP request, given all of a connection's bytes so far.
pub fn stream(bytes: &[u8]) -> Sniffed {
    let bytes = &bytes[..bytes.len().min(MAX_BYTES)];
    let found = match bytes.first() {
        Some(&tls::HANDSHAKE) => tls::records(bytes),
        _ => http::request(bytes),
    };
    match found {
        Err(Miss::Incomplete) if bytes.len() == MAX_BYTES => Err(Miss::Nameless),
        found => found,
    }
}
