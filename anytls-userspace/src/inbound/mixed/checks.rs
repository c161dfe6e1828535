//! What must hold for anything that a SOCKS client sends.

use futures_util::FutureExt;

use super::address::split_address;
use super::socks::handshake;

/// Takes `input` for a handshake, and for the address in front of a datagram.
pub fn socks(input: &[u8]) {
    for needs_password in [false, true] {
        let mut stream = tokio::io::join(input, Vec::new());
        let request = handshake(&mut stream, needs_password, |it| it == b"u:p");
        let request = request.now_or_never().expect("nothing waits");
        let gave_password = input.windows(4).any(|it| it == b"\x01u\x01p");
        assert!(request.is_err() || !needs_password || gave_password);
    }
    if let Some((address, rest)) = split_address(input) {
        let text = address.to_string();
        assert!(text.bytes().all(|byte| byte.is_ascii_graphic()));
        assert!(rest.len() + 5 <= input.len());
    }
}
