//! Reads files of a bounded size.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::document::narrow;
use super::error::Error;
use crate::text::{self, Decoded};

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

/// Like [`read_file`], for text in which a wrong character could be part of a password.
pub fn read_text(path: &Path, limit: usize) -> Result<String, Error> {
    let bytes = read_file(path, limit)?;
    let Decoded { text, is_damaged } = text::decode(&bytes);
    if is_damaged {
        let mut lines = text.lines();
        let index = lines.position(|line| line.contains(char::REPLACEMENT_CHARACTER));
        let error = Error::new("the text is not UTF-8").fix("save the file as UTF-8");
        return Err(error.at(index.map(|index| narrow(index + 1)), String::new()));
    }
    Ok(text.into_owned())
}
