//! What the dashboard's folder holds.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub enum Dashboard {
    /// The folder is empty, or is not there.
    Missing,
    /// The user's own files, which are never replaced.
    Own,
    Downloaded(Receipt),
}

/// Lies beside the files of a download, and marks the folder as ours to replace.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub version: u32,
    /// A digest of the URL.
    pub source: String,
    pub bytes: u64,
}

impl Receipt {
    /// Hidden files are not served.
    pub const FILE: &str = ".anytls-gateway.json";
    pub const VERSION: u32 = 1;
}

impl Dashboard {
    pub fn inspect(folder: &Path) -> Self {
        let receipt = fs::read(folder.join(Receipt::FILE)).unwrap_or_default();
        match serde_json::from_slice(&receipt) {
            Ok(receipt) => Self::Downloaded(receipt),
            Err(_) if fs::read_dir(folder).is_ok_and(|mut it| it.next().is_some()) => Self::Own,
            Err(_) => Self::Missing,
        }
    }
}
