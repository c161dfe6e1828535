//! Reads fields from bytes that may stop anywhere.

use super::name::Miss;

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Miss> {
        self.0.split_off(..count).ok_or(Miss::Incomplete)
    }

    /// A big-endian number of `size` bytes.
    pub fn number(&mut self, size: usize) -> Result<usize, Miss> {
        Ok(extend(0, self.take(size)?))
    }

    /// Bytes behind a length of `size` bytes.
    pub fn vector(&mut self, size: usize) -> Result<&'a [u8], Miss> {
        let length = self.number(size)?;
        self.take(length)
    }

    /// QUIC's variable-length integer.
    pub fn varint(&mut self) -> Result<usize, Miss> {
        let first = self.number(1)?;
        Ok(extend(first & 0x3f, self.take((1 << (first >> 6)) - 1)?))
    }
}

fn extend(high: usize, bytes: &[u8]) -> usize {
    let push = |number: usize, byte: &u8| number.saturating_mul(256) | usize::from(*byte);
    bytes.iter().fold(high, push)
}
