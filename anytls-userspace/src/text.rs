//! Text from outside: decodes it, and keeps it from acting on a terminal or forging a log line.

use std::borrow::Cow;
use std::fmt::{self, Write};

pub struct Decoded<'a> {
    pub text: Cow<'a, str>,
    /// Some bytes were not valid, and U+FFFD stands in their place.
    pub is_damaged: bool,
}

/// A file or a download as text: UTF-8, or what its byte-order mark says, without that mark.
pub fn decode(bytes: &[u8]) -> Decoded<'_> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    Decoded { text, is_damaged }
}

/// Displays text with its control and direction-changing characters escaped.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.0.chars() {
            if is_active(c) {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same JSON, with the characters escaped that JSON allows but a terminal would obey.
pub fn inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for c in json.chars() {
        if c > '~' && is_active(c) {
            let _ = write!(inert, "\\u{:04x}", u32::from(c));
        } else {
            inert.push(c);
        }
    }
    inert
}

/// The longest reason from a server that we repeat.
const MAX_REASON: usize = 200;

/// A server's own words, cut to a length that fits a log line.
pub fn reason(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_REASON)]);
    Printable(text.trim()).to_string()
}

/// Text as a NUL-terminated field of a BPF map, cut at a character's boundary.
pub fn c_field<const N: usize>(text: &str) -> [u8; N] {
    let text = Printable(text).to_string();
    let kept = text.floor_char_boundary(N - 1);
    let mut field = [0; N];
    field[..kept].copy_from_slice(&text.as_bytes()[..kept]);
    field
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_chooses_the_encoding_and_goes() {
        let marked = "\u{feff}東 a";
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect();
        let files: [Vec<u8>; 3] = [
            marked.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for bytes in files {
            let Decoded { text, is_damaged } = decode(&bytes);
            assert_eq!((&*text, is_damaged), ("東 a", false));
        }
        let Decoded { text, is_damaged } = decode(b"caf\xe9");
        assert_eq!((&*text, is_damaged), ("caf\u{fffd}", true));
    }

    #[test]
    fn escapes_what_a_terminal_would_obey() {
        let shown = Printable("東京 \x1b[2J\nERROR\u{202e}").to_string();
        assert_eq!(shown, "東京 \\u{1b}[2J\\nERROR\\u{202e}");
    }

    #[test]
    fn a_field_ends_in_nul_and_on_a_whole_character() {
        assert_eq!(&c_field::<6>("東京"), b"\xe6\x9d\xb1\0\0\0");
    }
}
