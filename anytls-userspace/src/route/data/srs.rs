//! sing-box's `.srs`: a version, and then its rules under zlib.

use std::io::{self, BufReader, Read};
use std::net::IpAddr;

use flate2::read::ZlibDecoder;

use super::binary::{self, Limited, MAX_UNPACKED_BYTES, array, big_endian, byte, damaged};
use super::sing_box::{self, Builder, Field, MAX_DEPTH, Rule};
use super::tally::Tally;
use super::trie::Trie;
use crate::config::End;
use crate::route::matcher::Matcher;

const MAX_TEXT_BYTES: u64 = 4096;
const END_OF_RULE: u8 = 0xff;

/// The version tells it from a text list whose first name starts with those letters.
pub fn is_srs(start: &[u8]) -> bool {
    matches!(start, [b'S', b'R', b'S', 1..=9, ..])
}

/// Later versions have only added fields, so a file is refused for a field, not for its version.
pub fn read(input: &mut dyn Read) -> io::Result<(Matcher, Tally)> {
    if !is_srs(&array::<4>(input)?) {
        return Err(damaged());
    }
    let input = Limited::new(ZlibDecoder::new(input), MAX_UNPACKED_BYTES);
    unpacked(&mut BufReader::new(input))
}

pub(super) fn unpacked(input: &mut dyn Read) -> io::Result<(Matcher, Tally)> {
    let mut builder = Builder::default();
    let matcher = sing_box::any(rules(input, &mut builder, 0)?);
    binary::expect_end(input)?;
    Ok((matcher, builder.tally))
}

fn rules(input: &mut dyn Read, builder: &mut Builder, depth: usize) -> io::Result<Vec<Matcher>> {
    let mut matchers = Vec::new();
    for _ in 0..length(input)? {
        let matcher = match byte(input)? {
            0 => {
                let rule = fields(input, builder)?;
                builder.finish(rule, byte(input)? != 0)
            }
            1 if depth == MAX_DEPTH => {
                let cause = format!("rules are nested more than {MAX_DEPTH} deep");
                return Err(io::Error::other(cause));
            }
            1 => {
                let needs_all = byte(input)? == 0;
                let parts = rules(input, builder, depth + 1)?;
                builder.join(parts, needs_all, byte(input)? != 0)
            }
            _ => return Err(damaged()),
        };
        matchers.push(matcher.map_err(io::Error::other)?);
    }
    Ok(matchers)
}

fn fields(input: &mut dyn Read, builder: &mut Builder) -> io::Result<Rule> {
    let mut rule = Rule::default();
    loop {
        let kind = byte(input)?;
        let mut add = |field, text: &str| {
            let added = builder.add(&mut rule, field, text);
            added.map_err(io::Error::other)
        };
        let (from, to) = (Field::Port(End::Source), Field::Port(End::Destination));
        match kind {
            END_OF_RULE => return Ok(rule),
            1 => texts(input, |text| add(Field::Network, text))?,
            // A line break in front marks a suffix: LF with the name itself, CR without.
            2 => trie(input)?.for_each(|name| match name.strip_prefix(['\n', '\r']) {
                Some(suffix) => add(Field::Suffix, suffix),
                None => add(Field::Domain, name),
            })?,
            3 => texts(input, |text| add(Field::Keyword, text))?,
            4 => texts(input, |text| add(Field::Regex, text))?,
            5 => ranges(input, builder, &mut rule, End::Source)?,
            6 => ranges(input, builder, &mut rule, End::Destination)?,
            7 => numbers(input, |port| add(from, &port.to_string()))?,
            8 => texts(input, |text| add(from, text))?,
            9 => numbers(input, |port| add(to, &port.to_string()))?,
            10 => texts(input, |text| add(to, text))?,
            _ => builder.add_unsupported(&mut rule, skip(input, kind)?),
        }
    }
}

/// Passes over a field that we have no use for, and returns its name.
fn skip(input: &mut dyn Read, kind: u8) -> io::Result<&'static str> {
    let prefixes = |input: &mut dyn Read| {
        (0..length(input)?).try_for_each(|_| address(input).and_then(|_| byte(input)).map(drop))
    };
    match kind {
        0 => numbers(input, |_| Ok(())).map(|()| "query_type"),
        11 | 12 | 17 => texts(input, |_| Ok(())).map(|()| "process"),
        13 | 23 => texts(input, |_| Ok(())).map(|()| "package_name"),
        14 | 15 => texts(input, |_| Ok(())).map(|()| "wifi"),
        16 => trie(input).map(|_| "adguard"),
        18 => short_bytes(input).map(|_| "network_type"),
        19 => Ok("network_is_expensive"),
        20 => Ok("network_is_constrained"),
        21 => (0..length(input)?)
            .try_for_each(|_| byte(input).and_then(|_| prefixes(input)))
            .map(|()| "network_interface_address"),
        22 => prefixes(input).map(|()| "default_interface_address"),
        _ => Err(io::Error::other(format!(
            "a rule has the unknown field {kind}, perhaps from a later sing-box"
        ))),
    }
}

fn ranges(
    input: &mut dyn Read,
    builder: &mut Builder,
    rule: &mut Rule,
    end: End,
) -> io::Result<()> {
    if byte(input)? != 1 {
        return Err(damaged());
    }
    rule.addresses(end);
    (0..big_endian(input)?).try_for_each(|_| {
        let added = builder.add_range(rule, end, address(input)?, address(input)?);
        added.map_err(io::Error::other)
    })
}

fn trie(input: &mut dyn Read) -> io::Result<Trie> {
    let _version = byte(input)?;
    Trie::read(input, length)
}

fn texts(input: &mut dyn Read, mut visit: impl FnMut(&str) -> io::Result<()>) -> io::Result<()> {
    (0..length(input)?).try_for_each(|_| visit(&String::from_utf8_lossy(&short_bytes(input)?)))
}

fn numbers(input: &mut dyn Read, mut visit: impl FnMut(u16) -> io::Result<()>) -> io::Result<()> {
    (0..length(input)?).try_for_each(|_| visit(u16::from_be_bytes(array(input)?)))
}

fn address(input: &mut dyn Read) -> io::Result<IpAddr> {
    match length(input)? {
        4 => array::<4>(input).map(IpAddr::from),
        16 => array::<16>(input).map(IpAddr::from),
        _ => Err(damaged()),
    }
}

fn short_bytes(input: &mut dyn Read) -> io::Result<Vec<u8>> {
    match length(input)? {
        length @ ..=MAX_TEXT_BYTES => binary::bytes(input, length),
        _ => Err(damaged()),
    }
}

fn length(input: &mut dyn Read) -> io::Result<u64> {
    binary::varint(input)?.ok_or_else(damaged)
}
