//! The one edit that the object's BTF needs.

use anyhow::{Context, Result};

/// The magic number, version 1, no flags, and the header's length.
const HEADER: [u8; 8] = [0x9f, 0xeb, 1, 0, 24, 0, 0, 0];
/// An integer type after its name: the kind, a size of one byte, and eight unsigned bits.
const U8: [u8; 12] = [0, 0, 0, 1, 1, 0, 0, 0, 8, 0, 0, 0];
const ENCODING_CHAR: u8 = 2;

/// Gives `u8` the encoding of C's `char`, for which Rust has no type. Only then does bpftool
/// print a byte array as a string.
pub fn mark_bytes_as_text(object: &mut [u8]) -> Result<()> {
    let header = find(object, &HEADER).context("the eBPF object has no BTF")?;
    let btf = &mut object[header..];
    let byte = find(btf, &U8).context("the eBPF object's BTF has no u8")?;
    btf[byte + U8.len() - 1] = ENCODING_CHAR;
    Ok(())
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes
        .windows(wanted.len())
        .position(|window| window == wanted)
}
