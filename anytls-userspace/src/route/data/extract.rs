//! The categories in use, cut from a download of geodata. Flash holds only this.
//!
//! The file is one line of JSON, and then each category's entries as in a `.dat`, under zlib.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;

use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use serde::{Deserialize, Serialize};

use super::binary::{Limited, MAX_UNPACKED_BYTES, damaged};
use super::{dat, mmdb};
use crate::config::{GeoKind, closest};

const VERSION: u32 = 1;
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// All the categories of today's largest files take about half.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Header {
    version: u32,
    /// A digest of the URL.
    source: String,
    /// Where each category lies, counting from the end of the header.
    categories: BTreeMap<String, Range<u64>>,
    /// The codes that the source lacks, each with the one that it may be a misspelling of.
    absent: BTreeMap<String, Option<String>>,
}

pub trait Stored: BufRead + Seek {}

impl<T: BufRead + Seek> Stored for T {}

pub struct Extract {
    input: Box<dyn Stored>,
    header: Header,
    start: u64,
}

impl Extract {
    pub fn open(mut input: Box<dyn Stored>) -> io::Result<Self> {
        let mut line = Vec::new();
        ((&mut input).take(MAX_HEADER_BYTES)).read_until(b'\n', &mut line)?;
        let header: Header = serde_json::from_slice(&line)?;
        if header.version != VERSION {
            return Err(damaged());
        }
        Ok(Self {
            input,
            header,
            start: line.len() as u64,
        })
    }

    pub fn source(&self) -> &str {
        &self.header.source
    }

    pub fn entries(&mut self, code: &str) -> io::Result<Option<impl Read + use<'_>>> {
        let Some(place) = self.header.categories.get(code) else {
            return Ok(None);
        };
        (self.input).seek(SeekFrom::Start(self.start.saturating_add(place.start)))?;
        let packed = (&mut self.input).take(place.end.saturating_sub(place.start));
        let entries = Limited::new(ZlibDecoder::new(packed), MAX_UNPACKED_BYTES);
        Ok(Some(BufReader::new(entries)))
    }

    /// Whether the source was found to lack `code`.
    pub fn lacks(&self, code: &str) -> bool {
        self.header.absent.contains_key(code)
    }

    pub fn closest(&self, code: &str) -> Option<&str> {
        self.header.absent.get(code)?.as_deref()
    }
}

/// Makes the file from a `.dat` or an `.mmdb` as it arrives. `source` is a digest of its URL.
pub fn build(
    input: &mut dyn BufRead,
    kind: GeoKind,
    codes: &[&str],
    source: String,
) -> io::Result<Vec<u8>> {
    let mut header = Header {
        version: VERSION,
        source,
        ..Header::default()
    };
    let mut body = Vec::new();
    let mut keep = |code: &str, entries: &mut dyn Read| {
        let start = body.len() as u64;
        let mut encoder = ZlibEncoder::new(&mut body, Compression::fast());
        io::copy(&mut Limited::new(entries, MAX_UNPACKED_BYTES), &mut encoder)?;
        encoder.finish()?;
        if body.len() > MAX_BYTES {
            let cause = format!("the categories in use exceed {} MiB", MAX_BYTES >> 20);
            return Err(io::Error::other(cause));
        }
        let place = start..body.len() as u64;
        header.categories.entry(code.into()).or_insert(place);
        Ok(())
    };
    let mut known = Vec::new();
    if dat::is_dat(input.fill_buf()?, kind) {
        known = dat::for_each_category(input, kind, |code, entries| {
            if codes.contains(&code) {
                keep(code, entries)?;
            }
            Ok(())
        })?;
    } else {
        let mut entries = vec![Vec::new(); codes.len()];
        let mut total = 0;
        mmdb::select(input, kind, codes, |index, prefix| {
            total += dat::write_prefix(prefix, &mut entries[index]) as u64;
            if total > MAX_UNPACKED_BYTES {
                return Err(io::Error::other("the categories in use are too large"));
            }
            Ok(())
        })?;
        for (code, entries) in codes.iter().zip(entries) {
            if !entries.is_empty() {
                keep(code, &mut &entries[..])?;
            }
        }
    }
    for code in codes {
        if !header.categories.contains_key(*code) {
            let meant = closest(code, known.iter().map(String::as_str));
            header.absent.insert((*code).into(), meant.map(Into::into));
        }
    }
    let mut file = serde_json::to_vec(&header)?;
    file.push(b'\n');
    file.write_all(&body)?;
    Ok(file)
}
