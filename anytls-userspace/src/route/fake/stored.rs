//! The file of fake addresses: a header, then `ADDRESS SECONDS-LEFT NAME` on each line. New
//! addresses are appended, so a kill loses none that were written, and can cut only the last line.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::Instant;

use super::table::{FakeTable, Stored};
use crate::sniff::is_host_name;

pub const HEADER: &str = "anytls-gateway fake addresses, version 1\n";
/// Above what a full table and the addresses of earlier ranges come to.
const MAX_BYTES: u64 = 8 << 20;

pub fn lines(table: &FakeTable, addresses: impl Iterator<Item = IpAddr>) -> String {
    let (mut text, now) = (String::new(), Instant::now());
    for address in addresses {
        if let Some((name, expiry)) = table.get(address) {
            let _ = writeln!(text, "{address} {} {name}", (expiry - now).as_secs());
        }
    }
    text
}

pub fn read(path: &Path) -> Result<Vec<Stored>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        file => file?.take(MAX_BYTES).read_to_end(&mut bytes)?,
    };
    let text = String::from_utf8_lossy(&bytes);
    let body = text.strip_prefix(HEADER);
    let lines = body.context("it is damaged, or another version wrote it")?;
    Ok(lines.split_inclusive('\n').filter_map(entry).collect())
}

fn entry(line: &str) -> Option<Stored> {
    let (address, rest) = line.strip_suffix('\n')?.split_once(' ')?;
    let (seconds, name) = rest.split_once(' ')?;
    let left = Duration::from_secs(seconds.parse().ok()?);
    is_host_name(name).then_some((address.parse().ok()?, name.into(), left))
}
