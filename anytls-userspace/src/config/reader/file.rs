//! Files as text, however an editor saved them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::document::narrow;
use super::error::Error;

/// Reads at most `limit` bytes. The error does not name the file.
pub fn read_file(path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| {
            let error = Error::new(format!("cannot read the file: {cause}"));
            match cause.kind() {
                ErrorKind::NotFound => error.fix("check the path"),
                ErrorKind::PermissionDenied => error.fix("run as a user who may read it"),
                _ => error,
            }
        })?;
    if bytes.len() > limit {
        return Err(too_large(limit));
    }
    Ok(bytes)
}

pub(super) fn too_large(limit: usize) -> Error {
    Error::new(format!("the file is larger than {} MiB", limit >> 20))
}

/// Accepts UTF-8, and UTF-16 with a byte-order mark. Other encodings are refused rather than
/// guessed, since a wrong guess would silently change a password.
pub fn decode(bytes: Vec<u8>) -> Result<String, Error> {
    let invalid = || Error::new("the text is not UTF-8").fix("save the file as UTF-8");
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                let line = valid.split(|byte| *byte == b'\n').count();
                invalid().at(Some(narrow(line)), String::new())
            });
        }
    };
    let units = bytes[2..].as_chunks().0.iter().copied().map(unit);
    let text: Result<String, _> = char::decode_utf16(units).collect();
    text.map_err(|_| invalid())
}
