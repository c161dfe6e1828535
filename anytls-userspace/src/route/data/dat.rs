//! v2ray's `geosite.dat` and `geoip.dat`: a list of categories, each a code and then its entries.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::ops::Range;

use ipnet::IpNet;

use super::binary::damaged;
use super::protobuf::{self, Field};
use super::tally::Tally;
use crate::config::{GeoKind, NamePattern, closest};
use crate::route::sets::{AddressSet, NameSet};

const MAX_CATEGORIES: usize = 65_536;
const MAX_CODE_BYTES: u64 = 255;
/// The field of a category that holds one entry.
const ENTRY: u64 = 2;

/// Whether a file that starts like this is a `.dat` rather than an `.mmdb`, which has no names.
pub fn is_dat(start: &[u8], kind: GeoKind) -> bool {
    kind == GeoKind::Site || start.first() == Some(&0x0a)
}

/// A file that is read only where a category in use lies.
pub struct DatFile {
    file: BufReader<File>,
    /// Each code, in lower case, and where its entries are.
    index: HashMap<String, Range<u64>>,
}

impl DatFile {
    pub fn open(mut file: BufReader<File>) -> io::Result<Self> {
        let size = file.get_ref().metadata()?.len();
        let mut index = HashMap::new();
        while let Some((code, length)) = next_category(&mut file)? {
            let start = file.stream_position()?;
            let end = start.saturating_add(length);
            if end > size || index.len() == MAX_CATEGORIES {
                return Err(damaged());
            }
            file.seek_relative(length.cast_signed())?;
            index.entry(code).or_insert(start..end);
        }
        if index.is_empty() {
            return Err(damaged());
        }
        Ok(Self { file, index })
    }

    pub fn entries(&mut self, code: &str) -> io::Result<Option<impl Read + use<'_>>> {
        let Some(place) = self.index.get(code) else {
            return Ok(None);
        };
        self.file.seek(SeekFrom::Start(place.start))?;
        Ok(Some(self.file.by_ref().take(place.end - place.start)))
    }

    pub fn closest(&self, code: &str) -> Option<&str> {
        let mut codes: Vec<_> = self.index.keys().map(String::as_str).collect();
        codes.sort_unstable();
        closest(code, codes)
    }
}

/// Walks a file as it arrives, and returns all its codes. Each category's first entry is checked,
/// which tells a file of names from a file of addresses.
pub fn for_each_category(
    input: &mut dyn Read,
    kind: GeoKind,
    mut visit: impl FnMut(&str, &mut dyn Read) -> io::Result<()>,
) -> io::Result<Vec<String>> {
    let mut codes = Vec::new();
    while let Some((code, length)) = next_category(input)? {
        let mut entries = (&mut *input).take(length);
        let mut start = Vec::new();
        entries.by_ref().take(1024).read_to_end(&mut start)?;
        let mut first = &start[..];
        if let Some((ENTRY, Field::Bytes(length))) = protobuf::field(&mut first)?
            && let Ok(entry) = protobuf::take(&mut first, length)
        {
            match kind {
                GeoKind::Site => domain(entry, &[]).map(drop),
                GeoKind::Ip | GeoKind::Asn => prefix(entry).map(drop),
            }?;
        }
        visit(&code, &mut start.as_slice().chain(&mut entries))?;
        io::copy(&mut entries, &mut io::sink())?;
        if entries.limit() > 0 || codes.len() == MAX_CATEGORIES {
            return Err(damaged());
        }
        codes.push(code);
    }
    if codes.is_empty() {
        return Err(damaged());
    }
    Ok(codes)
}

/// The names among a category's entries that have all these attributes.
pub fn names(entries: &mut dyn Read, attributes: &[&str]) -> io::Result<(NameSet, Tally)> {
    let (mut names, mut tally) = (NameSet::default(), Tally::default());
    for_each_entry(entries, |entry| {
        if let Some((text, pattern)) = domain(entry, attributes)? {
            tally.count(None, text, names.add(&pattern));
        }
        Ok(())
    })?;
    Ok((names.finish(), tally))
}

/// The prefixes, and whether the category means every address outside them.
pub fn addresses(entries: &mut dyn Read) -> io::Result<(AddressSet, bool)> {
    let mut addresses = AddressSet::default();
    let add = |entry: &[u8]| addresses.add(prefix(entry)?).map_err(io::Error::other);
    let is_reversed = for_each_entry(entries, add)?;
    Ok((addresses.finish(), is_reversed))
}

/// Appends an entry, and returns its size.
pub fn write_prefix(prefix: IpNet, entries: &mut Vec<u8>) -> usize {
    let before = entries.len();
    let mut write = |size: u8, octets: &[u8]| {
        entries.extend([0x12, size + 5, 0x0a, size]);
        entries.extend(octets);
    };
    match prefix.network() {
        IpAddr::V4(address) => write(4, &address.octets()),
        IpAddr::V6(address) => write(16, &address.octets()),
    }
    // Always a varint of two bytes, which 128 needs.
    entries.extend([0x10, prefix.prefix_len() | 0x80, prefix.prefix_len() >> 7]);
    entries.len() - before
}

/// A category's code in lower case, and the size of the entries that follow.
fn next_category(input: &mut dyn Read) -> io::Result<Option<(String, u64)>> {
    let mut category = match protobuf::field(input)? {
        Some((1, Field::Bytes(length))) => input.take(length),
        Some(_) => return Err(damaged()),
        None => return Ok(None),
    };
    let Some((1, Field::Bytes(length @ ..=MAX_CODE_BYTES))) = protobuf::field(&mut category)?
    else {
        return Err(damaged());
    };
    let mut code = Vec::new();
    protobuf::read_small(&mut category, length, &mut code)?;
    let code = String::from_utf8_lossy(&code).to_lowercase();
    Ok(Some((code, category.limit())))
}

/// Returns the category's `reverse_match` flag.
fn for_each_entry(
    input: &mut dyn Read,
    mut visit: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<bool> {
    let mut entry = Vec::new();
    let mut is_reversed = false;
    while let Some(field) = protobuf::field(input)? {
        match field {
            (number, Field::Bytes(length)) => {
                protobuf::read_small(input, length, &mut entry)?;
                if number == ENTRY {
                    visit(&entry)?;
                }
            }
            (number, Field::Number(value)) => is_reversed |= number == 3 && value != 0,
        }
    }
    Ok(is_reversed)
}

/// `None` if it lacks one of the `wanted` attributes.
fn domain<'a>(mut entry: &'a [u8], wanted: &[&str]) -> io::Result<Option<(&'a str, NamePattern)>> {
    let (mut kind, mut value) = (0, "");
    let mut missing = wanted.to_vec();
    while let Some(field) = protobuf::field(&mut entry)? {
        match field {
            (1, Field::Number(number)) => kind = number,
            (1, Field::Bytes(_)) => return Err(damaged()),
            (2, Field::Bytes(length)) => {
                let bytes = protobuf::take(&mut entry, length)?;
                value = str::from_utf8(bytes).map_err(|_| damaged())?;
            }
            (3, Field::Bytes(length)) => {
                let mut attribute = protobuf::take(&mut entry, length)?;
                if let Some((1, Field::Bytes(length))) = protobuf::field(&mut attribute)? {
                    let key = protobuf::take(&mut attribute, length)?;
                    missing.retain(|wanted| !wanted.as_bytes().eq_ignore_ascii_case(key));
                }
            }
            (_, Field::Bytes(length)) => _ = protobuf::take(&mut entry, length)?,
            (_, Field::Number(_)) => {}
        }
    }
    let lowered = || value.to_ascii_lowercase().into();
    let pattern = match kind {
        _ if value.is_empty() => return Err(damaged()),
        0 => NamePattern::Keyword(lowered()),
        1 => NamePattern::Regex(value.into()),
        2 => NamePattern::Suffix(lowered()),
        3 => NamePattern::Exact(lowered()),
        _ => return Err(damaged()),
    };
    Ok(missing.is_empty().then_some((value, pattern)))
}

fn prefix(mut entry: &[u8]) -> io::Result<IpNet> {
    let (mut octets, mut bits) = (&[][..], 0);
    while let Some(field) = protobuf::field(&mut entry)? {
        match field {
            (1, Field::Bytes(length)) => octets = protobuf::take(&mut entry, length)?,
            (2, Field::Number(number)) => bits = u8::try_from(number).map_err(|_| damaged())?,
            (_, Field::Bytes(length)) => _ = protobuf::take(&mut entry, length)?,
            (_, Field::Number(_)) => {}
        }
    }
    let address = (<[u8; 4]>::try_from(octets).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
        .map_err(|_| damaged())?;
    IpNet::new(address, bits).map_err(|_| damaged())
}
