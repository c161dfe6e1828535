//! A large write, which is sealed where it lies.

pub struct Plaintext<'a, const N: usize> {
    /// The bytes, and one more after them. Sealing overwrites them.
    pub buffer: &'a mut [u8],
    /// Bytes for which the buffer has no gap, each with its place. Over 32 KiB precede each of
    /// them since the last, and at least one byte follows.
    pub insertions: &'a [(usize, [u8; N])],
}

impl<const N: usize> Plaintext<'_, N> {
    /// A copy, with the insertions in their places.
    pub fn to_vec(&self) -> Vec<u8> {
        let (mut bytes, mut start): (Vec<u8>, usize) = (Vec::new(), 0);
        for (at, inserted) in self.insertions {
            bytes.extend_from_slice(&self.buffer[start..*at]);
            bytes.extend_from_slice(inserted);
            start = *at;
        }
        bytes.extend_from_slice(&self.buffer[start..self.buffer.len() - 1]);
        bytes
    }
}
