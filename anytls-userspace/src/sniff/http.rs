//! The `Host` of an HTTP/1 request.

use super::name::{Miss, Sniffed, host_name};

/// Anything else is another protocol, and must not wait for more bytes.
const METHODS: [&[u8]; 11] = [
    b"GET ",
    b"POST ",
    b"HEAD ",
    b"PUT ",
    b"DELETE ",
    b"OPTIONS ",
    b"PATCH ",
    b"TRACE ",
    b"PROPFIND ",
    b"REPORT ",
    b"MKCOL ",
];

pub fn request(bytes: &[u8]) -> Sniffed {
    let agrees = |method: &&[u8]| method.starts_with(bytes) || bytes.starts_with(method);
    if !METHODS.iter().any(agrees) {
        return Err(Miss::Nameless);
    }
    let lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let mut lines = lines
        .filter(|line| line.ends_with(b"\n"))
        .map(<[u8]>::trim_ascii_end);
    match lines.next().ok_or(Miss::Incomplete)? {
        [.., b' ', b'H', b'T', b'T', b'P', b'/', b'1', b'.', _] => {}
        _ => return Err(Miss::Nameless),
    }
    for line in lines {
        match line.split_at_checked(5) {
            Some((key, value)) if key.eq_ignore_ascii_case(b"host:") => {
                let host = value.trim_ascii().split(|byte| *byte == b':').next();
                return host_name(host.unwrap_or_default());
            }
            _ if line.is_empty() => return Err(Miss::Nameless),
            _ => {}
        }
    }
    Err(Miss::Incomplete)
}
