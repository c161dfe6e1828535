//! mihomo's `.mrs`: a zstd frame around a short header and either a trie or address ranges.

use std::io::{self, BufReader, Read};
use std::net::Ipv6Addr;

use ruzstd::decoding::StreamingDecoder;

use super::binary::{self, Limited, MAX_UNPACKED_BYTES, array, big_endian, byte, damaged};
use super::tally::Tally;
use super::trie::Trie;
use crate::config::{End, NamePattern};
use crate::route::matcher::Matcher;
use crate::route::sets::{AddressSet, NameSet};

/// That of zstd.
pub const MAGIC: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];

pub fn read(input: &mut dyn Read) -> io::Result<(Matcher, Tally)> {
    let frame = StreamingDecoder::new_with_max_window_size(input, MAX_UNPACKED_BYTES);
    let frame = Frame(frame.map_err(|_| damaged())?);
    let mut input = BufReader::new(Limited::new(frame, MAX_UNPACKED_BYTES));
    let list = unpacked(&mut input)?;
    let decoder = &input.get_ref().inner.0.decoder;
    let checksum = decoder.get_checksum_from_data();
    if checksum.is_some() && checksum != decoder.get_calculated_checksum() {
        return Err(damaged());
    }
    Ok(list)
}

/// Reports a decoder's errors as damage, since their own words mean nothing to a user.
struct Frame<R>(R);

impl<R: Read> Read for Frame<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|_| damaged())
    }
}

pub(super) fn unpacked(input: &mut dyn Read) -> io::Result<(Matcher, Tally)> {
    let [b'M', b'R', b'S', version, behavior] = array(input)? else {
        return Err(damaged());
    };
    if version != 1 {
        let cause = format!("version {version} of the `mrs` format is not known");
        return Err(io::Error::other(cause));
    }
    let lines = u32::try_from(big_endian(input)?).map_err(|_| damaged())?;
    let reserved = big_endian(input)?;
    binary::bytes(input, reserved)?;
    let (matcher, mut tally) = match (behavior, byte(input)?) {
        (0, 1) => names(input)?,
        (1, 1) => ranges(input)?,
        _ => return Err(damaged()),
    };
    binary::expect_end(input)?;
    // One line of the source may have become two names, and many prefixes one range.
    if tally.entries > 0 {
        tally.entries = (lines as usize).saturating_sub(tally.skipped).max(1);
    }
    Ok((matcher, tally))
}

fn names(input: &mut dyn Read) -> io::Result<(Matcher, Tally)> {
    let (mut names, mut tally) = (NameSet::default(), Tally::default());
    Trie::read(input, big_endian)?.for_each(|name| {
        // Here `+.example.org` leaves out `example.org`, which has an entry of its own.
        let below = name.strip_prefix('+').filter(|it| it.starts_with('.'));
        let pattern = NamePattern::parse(below.unwrap_or(name));
        tally.count(None, name, pattern.and_then(|pattern| names.add(&pattern)));
        Ok(())
    })?;
    Ok((Matcher::Names(names.finish().into()), tally))
}

fn ranges(input: &mut dyn Read) -> io::Result<(Matcher, Tally)> {
    let mut addresses = AddressSet::default();
    for _ in 0..big_endian(input)? {
        let mut address = || array::<16>(input).map(|it| Ipv6Addr::from(it).to_canonical());
        (addresses.add_range(address()?, address()?)).map_err(io::Error::other)?;
    }
    let tally = Tally::of(addresses.len());
    let matcher = Matcher::Addresses(End::Destination, addresses.finish().into());
    Ok((matcher, tally))
}
