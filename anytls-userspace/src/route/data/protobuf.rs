//! Just enough protobuf to walk a file without holding it.

use std::io::{self, Read};

use super::binary::{damaged, varint};

pub enum Field {
    Number(u64),
    /// That many bytes follow, for the caller to read or skip.
    Bytes(u64),
}

/// The next field and its number, or `None` at the end of the input.
pub fn field(input: &mut dyn Read) -> io::Result<Option<(u64, Field)>> {
    let Some(tag) = varint(input)? else {
        return Ok(None);
    };
    let make = match tag & 7 {
        0 => Field::Number,
        2 => Field::Bytes,
        _ => return Err(damaged()),
    };
    Ok(Some((tag >> 3, make(varint(input)?.ok_or_else(damaged)?))))
}

/// Replaces `buffer` with the next `length` bytes.
pub fn read_small(input: &mut dyn Read, length: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
    let length = u16::try_from(length).map_err(|_| damaged())?;
    buffer.resize(length.into(), 0);
    input.read_exact(buffer)
}

/// Splits `length` bytes off a message in memory.
pub fn take<'a>(message: &mut &'a [u8], length: u64) -> io::Result<&'a [u8]> {
    let length = usize::try_from(length).map_err(|_| damaged())?;
    message.split_off(..length).ok_or_else(damaged)
}
