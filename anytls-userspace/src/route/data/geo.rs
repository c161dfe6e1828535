//! v2ray's `geosite.dat` and `geoip.dat`: a list of categories, each a code and then its entries.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::net::IpAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::protobuf::{self, Field, damaged};
use crate::config::{Error, NamePattern, closest, quote};
use crate::route::sets::{AddressSet, NameSet};

const MAX_CATEGORIES: usize = 65_536;
const MAX_CODE_BYTES: u64 = 255;

pub struct GeoFile {
    path: PathBuf,
    file: BufReader<File>,
    /// Each code, in lower case, and where its entries are.
    index: Vec<(String, Range<u64>)>,
}

impl GeoFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let mut file = BufReader::new(File::open(path).map_err(|error| explain(path, &error))?);
        let index = index(&mut file).map_err(|error| explain(path, &error))?;
        let path = path.to_owned();
        Ok(Self { path, file, index })
    }

    /// `selector` is a category and the attributes that an entry must have, as in `google@cn`.
    pub fn names(&mut self, selector: &str) -> Result<NameSet, Error> {
        let mut parts = selector.split('@').map(str::trim);
        let code = parts.next().unwrap_or_default();
        let attributes: Vec<_> = parts.collect();
        let mut names = NameSet::default();
        let decode = |entry: &[u8]| domain(entry, &attributes);
        self.read(code, decode, |pattern| {
            pattern.map_or(Ok(()), |pattern| names.add(&pattern))
        })?;
        if names.len() == 0 && !attributes.is_empty() {
            let error = Error::new(format!("no entry of {} has that attribute", quote(code)));
            return Err(error.fix("check what follows the `@`"));
        }
        Ok(names.finish())
    }

    /// The prefixes, and whether the category means every address outside them.
    pub fn addresses(&mut self, code: &str) -> Result<(AddressSet, bool), Error> {
        let mut addresses = AddressSet::default();
        let is_reversed = self.read(code, prefix, |prefix| addresses.add(prefix))?;
        Ok((addresses.finish(), is_reversed))
    }

    /// Hands over a category's entries one at a time, and returns its `reverse_match` flag.
    fn read<T>(
        &mut self,
        code: &str,
        decode: impl Fn(&[u8]) -> io::Result<T>,
        mut add: impl FnMut(T) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let place = self.find(code)?;
        let failed = |error| explain(&self.path, &error);
        (self.file.seek(SeekFrom::Start(place.start))).map_err(failed)?;
        let mut input = self.file.by_ref().take(place.end - place.start);
        let mut entry = Vec::new();
        let mut is_reversed = false;
        while let Some(field) = protobuf::field(&mut input).map_err(failed)? {
            match field {
                (number, Field::Bytes(length)) => {
                    protobuf::read_small(&mut input, length, &mut entry).map_err(failed)?;
                    if number == 2 {
                        add(decode(&entry).map_err(failed)?)?;
                    }
                }
                (number, Field::Number(value)) => is_reversed |= number == 3 && value != 0,
            }
        }
        Ok(is_reversed)
    }

    fn find(&self, code: &str) -> Result<Range<u64>, Error> {
        if let Some((_, place)) = self.index.iter().find(|(known, _)| known == code) {
            return Ok(place.clone());
        }
        let path = self.path.display();
        let error = Error::new(format!("{path} has no category {}", quote(code)));
        let codes = self.index.iter().map(|(known, _)| known.as_str());
        Err(match closest(code, codes) {
            Some(code) => error.fix(format!("did you mean {}?", quote(code))),
            None => error.fix("check its spelling, or install a fuller file"),
        })
    }
}

fn index(file: &mut BufReader<File>) -> io::Result<Vec<(String, Range<u64>)>> {
    let size = file.get_ref().metadata()?.len();
    let mut index = Vec::new();
    let mut code = Vec::new();
    while let Some(category) = protobuf::field(file)? {
        let (1, Field::Bytes(length)) = category else {
            return Err(damaged());
        };
        let end = file.stream_position()?.saturating_add(length);
        let Some((1, Field::Bytes(length @ ..=MAX_CODE_BYTES))) = protobuf::field(file)? else {
            return Err(damaged());
        };
        protobuf::read_small(file, length, &mut code)?;
        let start = file.stream_position()?;
        if start > end || end > size || index.len() == MAX_CATEGORIES {
            return Err(damaged());
        }
        file.seek_relative((end - start).cast_signed())?;
        index.push((String::from_utf8_lossy(&code).to_lowercase(), start..end));
    }
    if index.is_empty() {
        return Err(damaged());
    }
    Ok(index)
}

/// `None` if it lacks one of the `wanted` attributes.
fn domain(mut entry: &[u8], wanted: &[&str]) -> io::Result<Option<NamePattern>> {
    let (mut kind, mut value) = (0, "");
    let mut missing = wanted.to_vec();
    while let Some(field) = protobuf::field(&mut entry)? {
        match field {
            (1, Field::Number(number)) => kind = number,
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
    Ok(missing.is_empty().then_some(pattern))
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

fn explain(path: &Path, error: &io::Error) -> Error {
    let path = path.display();
    match error.kind() {
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => {
            let error = Error::new(format!("{path} is damaged, or is another kind of file"));
            error.fix("download it again, in v2ray's `.dat` format")
        }
        ErrorKind::NotFound => Error::new(format!("{path} does not exist"))
            .fix("install v2ray-geosite and v2ray-geoip, or give the files' paths in `geodata`"),
        _ => Error::new(format!("cannot read {path}: {error}")),
    }
}
