//! What must hold for any input to the parsers. The property tests and the fuzzers share these.

use std::convert::Infallible;

use super::frame::{Command, Decoder, HEADER, Item};
use super::padding::{MAX_ITEMS, MAX_SIZE, Scheme};
use super::uot::{self, Framing, Parsed};

/// Frames decode the same however the input is cut.
pub fn frames(input: &[u8]) {
    let piece = usize::from(input.last().copied().unwrap_or(0)) + 1;
    assert_eq!(decode(input, usize::MAX), decode(input, piece));
}

/// All items in `input`, fed `piece` bytes at a time, with each stream's adjacent data joined.
pub fn decode(input: &[u8], piece: usize) -> Vec<(Command, u32, Vec<u8>)> {
    let mut decoder = Decoder::default();
    let mut items: Vec<(Command, u32, Vec<u8>)> = Vec::new();
    for mut chunk in input.chunks(piece) {
        while let Some(item) = decoder.next(&mut chunk) {
            match (item, items.last_mut()) {
                (Item::Data { id, bytes }, Some((Command::Psh, last, data))) if *last == id => {
                    data.extend(bytes);
                }
                (Item::Data { id, bytes }, _) => items.push((Command::Psh, id, bytes.to_vec())),
                (
                    Item::Control {
                        command,
                        id,
                        payload,
                    },
                    _,
                ) => items.push((command, id, payload)),
            }
        }
        assert!(chunk.is_empty());
    }
    items
}

/// Whatever a scheme says, padding adds only a bounded amount of Waste to the frames.
pub fn padding(text: &[u8]) {
    let Some(scheme) = Scheme::parse(text) else {
        return;
    };
    let mut rng = fastrand::Rng::with_seed(text.len() as u64);
    assert!(usize::from(scheme.authentication_pad(&mut rng)) + 34 <= 8192);
    for packet in 1..4 {
        let mut frames = Vec::new();
        super::frame::encode(&mut frames, Command::Psh, 1, &vec![7; rng.usize(1..3000)]);
        let mut sent = Vec::new();
        let Ok(()) = scheme.shape(packet, &frames, &mut rng, |record| {
            assert!((1..=16_384).contains(&record.len()));
            sent.extend_from_slice(record);
            Ok::<(), Infallible>(())
        });
        assert!(sent.len() <= frames.len() + MAX_ITEMS * (usize::from(MAX_SIZE) + HEADER));
        assert_eq!(decode(&sent, usize::MAX), decode(&frames, usize::MAX));
    }
}

/// No prefix of a datagram passes for one, or asks for bytes beyond its end.
pub fn datagrams(input: &[u8]) {
    datagrams_framed(Framing::Unconnected, input);
    datagrams_framed(Framing::Connected, input);
}

fn datagrams_framed(framing: Framing, mut input: &[u8]) {
    while let Ok(Parsed::Datagram { data, size, .. }) = uot::parse(framing, input) {
        assert!(input[..size].ends_with(data));
        for cut in (0..size).take(300).chain([size - 1]) {
            let needs = uot::parse(framing, &input[..cut]);
            assert!(matches!(needs, Ok(Parsed::Needs(more)) if more > 0 && cut + more <= size));
        }
        input = &input[size..];
    }
}
