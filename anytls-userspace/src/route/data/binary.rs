//! What the readers of binary formats share. No length in a file is trusted with an allocation.

use std::io::{self, ErrorKind, Read};

use crate::config::Error;
use crate::memory::download;

/// The most that a compressed list may unpack to.
pub const MAX_UNPACKED_BYTES: u64 = 32 << 20;

pub fn damaged() -> io::Error {
    ErrorKind::InvalidData.into()
}

/// Words a reader's error, for the file or download that `subject` names.
pub fn explain(subject: &str, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData | ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => {
            Error::new(format!("{subject} is damaged, or is another kind of file"))
        }
        _ => Error::new(format!("cannot read {subject}: {error}")),
    }
}

pub fn array<const N: usize>(input: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

pub fn byte(input: &mut dyn Read) -> io::Result<u8> {
    array(input).map(u8::from_be_bytes)
}

pub fn big_endian(input: &mut dyn Read) -> io::Result<u64> {
    array(input).map(u64::from_be_bytes)
}

pub fn bytes(input: &mut dyn Read, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take(length).read_to_end(&mut bytes)? as u64 != length {
        return Err(damaged());
    }
    Ok(bytes)
}

/// `None` at the end of the input.
pub fn varint(input: &mut dyn Read) -> io::Result<Option<u64>> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let mut byte = [0];
        if input.read(&mut byte)? == 0 {
            return if shift == 0 { Ok(None) } else { Err(damaged()) };
        }
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(Some(value));
        }
    }
    Err(damaged())
}

/// Reading to the end also makes a decompressor verify its checksum.
pub fn expect_end(input: &mut dyn Read) -> io::Result<()> {
    match input.read(&mut [0])? {
        0 => Ok(()),
        _ => Err(damaged()),
    }
}

/// Fails past its limit, where [`Read::take`] would feign an end.
pub struct Limited<R> {
    pub inner: R,
    limit: u64,
    count: u64,
}

impl<R> Limited<R> {
    pub fn new(inner: R, limit: u64) -> Self {
        Self {
            inner,
            limit,
            count: 0,
        }
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        download::progress(count)?;
        self.count += count as u64;
        if self.count > self.limit {
            let cause = format!("it holds more than {} MiB", self.limit >> 20);
            return Err(io::Error::other(cause));
        }
        Ok(count)
    }
}
