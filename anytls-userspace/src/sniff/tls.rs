//! The server name in a ClientHello.

use super::name::{Miss, Sniffed, host_name};
use super::reader::Reader;

pub const HANDSHAKE: u8 = 22;
const CLIENT_HELLO: usize = 1;
const SERVER_NAME: usize = 0;
const HOST_NAME: usize = 0;
/// The legacy version and the random bytes.
const FIXED_PART: usize = 2 + 32;

/// A hello may be cut into any number of records.
pub fn records(mut bytes: &[u8]) -> Sniffed {
    let mut message = Vec::new();
    while let [HANDSHAKE, 3, _, high, low, rest @ ..] = bytes {
        let length = usize::from(u16::from_be_bytes([*high, *low]));
        let (fragment, after) = rest.split_at(length.min(rest.len()));
        message.extend_from_slice(fragment);
        bytes = after;
    }
    let may_go_on = matches!(bytes, [] | [HANDSHAKE] | [HANDSHAKE, 3, ..]);
    match hello(&message) {
        Err(Miss::Incomplete) if !may_go_on => Err(Miss::Nameless),
        found => found,
    }
}

/// Stops at the name, so the rest of the message need not have come.
pub fn hello(message: &[u8]) -> Sniffed {
    let mut reader = Reader(message);
    if reader.number(1)? != CLIENT_HELLO {
        return Err(Miss::Nameless);
    }
    match reader.0.get(3..).zip(reader.number(3).ok()) {
        Some((body, length)) if body.len() >= length => {
            name_in(Reader(&body[..length])).map_err(|_| Miss::Nameless)
        }
        Some((body, _)) => name_in(Reader(body)),
        None => Err(Miss::Incomplete),
    }
}

fn name_in(mut body: Reader<'_>) -> Sniffed {
    body.take(FIXED_PART)?;
    // The session's id, the cipher suites and the compression methods.
    for size in [1, 2, 1] {
        body.vector(size)?;
    }
    let _extensions_length = body.number(2)?;
    while body.number(2)? != SERVER_NAME {
        body.vector(2)?;
    }
    let mut extension = Reader(body.vector(2)?);
    match (
        extension.number(2),
        extension.number(1),
        extension.vector(2),
    ) {
        (Ok(_), Ok(HOST_NAME), Ok(name)) => host_name(name),
        _ => Err(Miss::Nameless),
    }
}
