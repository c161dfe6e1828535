//! Groups, nodes and providers at one moment, as `nodes --json` prints them.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// In the file's order. `GLOBAL` is among them only if the file defines it.
    pub groups: Vec<GroupInfo>,
    /// The file's own, then each provider's. No two share a name, nor one with a group.
    pub nodes: Vec<NodeInfo>,
    pub providers: Vec<ProviderInfo>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupInfo {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: GroupKind,
    /// Nodes, groups and built-in targets.
    pub members: Vec<String>,
    /// The member that takes new flows. A `load-balance` group has none.
    pub now: Option<String>,
    /// The member that the user has chosen.
    pub selected: Option<String>,
    pub alive: bool,
    /// That of the node to which `now` leads.
    pub latency_ms: Option<u32>,
    pub udp: bool,
    /// For dashboards.
    pub hidden: bool,
    pub icon: Option<String>,
    /// What its checks ask for, if more than a heartbeat.
    pub url: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GroupKind {
    Select,
    UrlTest,
    Fallback,
    LoadBalance,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: String,
    pub provider: Option<String>,
    pub udp: bool,
    /// `None` until a check or a flow has tried it.
    pub alive: Option<bool>,
    pub latency_ms: Option<u32>,
    /// The last few checks, oldest first.
    pub history: Vec<Check>,
    pub sessions: usize,
    pub idle_sessions: usize,
    pub active_streams: usize,
    pub last_error: Option<String>,
    pub last_error_age_seconds: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Check {
    /// In seconds since 1970.
    pub time: u64,
    /// `None` if it failed.
    pub latency_ms: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProviderInfo {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ProviderKind,
    pub nodes: Vec<String>,
    pub skipped: Vec<Skipped>,
    /// When the list was last read or downloaded, in seconds since 1970.
    pub updated: Option<u64>,
    pub quota: Option<Quota>,
    /// Why the last update failed, if it did.
    pub last_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProviderKind {
    Http,
    File,
    Inline,
}

/// Entries of a list that cannot be used, for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    pub reason: String,
    pub count: usize,
}

/// A provider's `subscription-userinfo` header. Amounts are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub upload: u64,
    pub download: u64,
    pub total: u64,
    /// In seconds since 1970.
    pub expire: Option<u64>,
}
