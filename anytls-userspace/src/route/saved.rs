//! Learned names in a file, because clients keep their DNS answers while the daemon restarts.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Router;
use super::learned::{Entry, Learned};
use crate::file;

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    time: SystemTime,
    /// Each with the seconds that it had left.
    names: Vec<(IpAddr, Option<String>, u64)>,
}

impl Router {
    pub fn save_names(&self, path: &Path) -> Result<()> {
        let now = Instant::now();
        let mut names = Vec::new();
        for (address, entry) in self.names.lock().learned.entries() {
            let name = entry.name.as_deref().map(String::from);
            names.push((address, name, (entry.expiry - now).as_secs()));
        }
        if names.is_empty() && !path.exists() {
            return Ok(());
        }
        let saved = Saved {
            version: VERSION,
            time: SystemTime::now(),
            names,
        };
        Ok(file::replace(path, &serde_json::to_vec(&saved)?)?)
    }

    pub fn restore_names(&self, path: &Path) -> Result<()> {
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let saved: Saved = serde_json::from_reader(BufReader::new(file.take(MAX_BYTES)))?;
        ensure!(saved.version == VERSION, "another version wrote it");
        let passed = saved.time.elapsed().unwrap_or_default();
        let mut names = self.names.lock();
        for (address, name, seconds) in saved.names {
            if let Some(left) = Duration::from_secs(seconds).checked_sub(passed) {
                let entry = Entry {
                    name: name.map(Arc::from),
                    expiry: Instant::now() + left.min(Learned::LONGEST),
                    device: None,
                };
                names.insert(address, entry);
            }
        }
        Ok(())
    }
}
