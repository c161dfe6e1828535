//! Control messages, as the kernel lays them out: a length, a level, a type, then the data.

use libc::c_int;

const WORD: usize = size_of::<usize>();
const HEADER: usize = WORD + 2 * size_of::<c_int>();
/// Enough for an IPv6 address and two numbers.
pub const CAPACITY: usize = 96;

#[repr(C, align(8))]
#[derive(Clone)]
pub struct Control {
    pub bytes: [u8; CAPACITY],
    pub length: usize,
}

impl Control {
    pub const EMPTY: Self = Self {
        bytes: [0; CAPACITY],
        length: 0,
    };

    pub fn push(&mut self, level: c_int, kind: c_int, data: &[u8]) {
        let length = HEADER + data.len();
        let mut at = self.length;
        for part in [
            &length.to_ne_bytes()[..],
            &level.to_ne_bytes(),
            &kind.to_ne_bytes(),
            data,
        ] {
            self.bytes[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        self.length = at.next_multiple_of(WORD);
    }

    /// Each message's level, type and data.
    pub fn messages(&self) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
        let mut rest = self.bytes.get(..self.length).unwrap_or_default();
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let (level, after) = after.split_first_chunk()?;
            let kind = after.first_chunk()?;
            let length = usize::from_ne_bytes(*length);
            let data = rest.get(HEADER..length)?;
            rest = rest
                .get(length.next_multiple_of(WORD)..)
                .unwrap_or_default();
            Some((
                c_int::from_ne_bytes(*level),
                c_int::from_ne_bytes(*kind),
                data,
            ))
        })
    }
}
