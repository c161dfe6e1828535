//! What must hold for any input to the sniffers. The property tests and the fuzzers share these.

use super::reader::Reader;
use super::{MAX_BYTES, Miss, Quic, Sniffed};

/// However TLS or HTTP is cut into segments, the first verdict is the last one.
pub fn stream(input: &[u8]) {
    let whole = super::stream(input);
    check_name(&whole);
    assert!(whole != Err(Miss::Incomplete) || input.len() < MAX_BYTES);
    let mut has_settled = false;
    for cut in (0..input.len()).step_by(input.len() / 64 + 1) {
        let part = super::stream(&input[..cut]);
        has_settled |= part != Err(Miss::Incomplete);
        assert!(!has_settled || part == whole);
    }
}

/// Takes `input` for a datagram, and for a packet's frames, which no fuzzer could encrypt.
pub fn quic(input: &[u8]) {
    let mut sniffer = Quic::default();
    let once = sniffer.feed(input);
    check_name(&once);
    assert!(Quic::recognises(input) || once == Err(Miss::Nameless));

    let mut sniffer = Quic::default();
    if sniffer.frames(Reader(input)).is_ok() {
        let once = sniffer.feed(&[]);
        check_name(&once);
        // A retransmission changes nothing.
        assert!(sniffer.frames(Reader(input)).is_err() || sniffer.feed(&[]) == once);
    }
}

fn check_name(sniffed: &Sniffed) {
    if let Ok(name) = sniffed {
        assert!((1..=253).contains(&name.len()));
        assert!(
            name.bytes()
                .all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase())
        );
    }
}
