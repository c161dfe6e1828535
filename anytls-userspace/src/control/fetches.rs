//! How the last fetch of each remote file went. The daemon writes this, and views read it.

use std::collections::HashMap;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::config::Download;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ListKind {
    Subscription,
    Geodata,
    RuleProvider,
    Dashboard,
}

#[derive(Default)]
pub struct Fetches {
    records: Mutex<HashMap<(ListKind, String), FetchRecord>>,
    dashboard: Mutex<Option<Download>>,
}

#[derive(Clone, Default)]
pub struct FetchRecord {
    pub is_running: bool,
    pub succeeded_at: Option<SystemTime>,
    pub error: Option<String>,
    /// Why the copy in use is only in memory.
    pub save_error: Option<String>,
}

impl ListKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Subscription => "subscription",
            Self::Geodata => "geodata",
            Self::RuleProvider => "rule provider",
            Self::Dashboard => "dashboard",
        }
    }
}

impl Fetches {
    /// The name of the one file of that kind.
    pub const DASHBOARD: &str = "dashboard";

    pub fn get(&self, kind: ListKind, name: &str) -> Option<FetchRecord> {
        self.records.lock().get(&(kind, name.into())).cloned()
    }

    pub fn edit<T>(&self, key: (ListKind, String), edit: impl FnOnce(&mut FetchRecord) -> T) -> T {
        edit(self.records.lock().entry(key).or_default())
    }

    pub fn retain(&self, is_in_use: impl Fn(&(ListKind, String)) -> bool) {
        self.records.lock().retain(|key, _| is_in_use(key));
    }

    pub fn dashboard(&self) -> Option<Download> {
        self.dashboard.lock().clone()
    }

    pub fn set_dashboard(&self, download: Option<Download>) {
        *self.dashboard.lock() = download;
    }
}
