//! The kernel's view of a host, through the tools that a user would reach for.

use std::net::SocketAddr;

use serde_json::Value;

use super::{Host, Process};

impl Host {
    /// The entries of a map pinned under `/sys/fs/bpf/anytls`, as bpftool shows them: each has a
    /// `key`, and a `value` with named fields (`values`, for a per-CPU map).
    #[track_caller]
    pub fn bpf_map(&self, name: &str) -> Vec<Value> {
        let dump = self.sh(&format!(
            "exec bpftool --json map dump pinned /sys/fs/bpf/anytls/{name}"
        ));
        let entries: Vec<Value> = serde_json::from_str(&dump).expect("JSON from bpftool");
        // An entry that is deleted during the dump is printed as an error, with no such field.
        let named = entries.iter().filter_map(|entry| entry.get("formatted"));
        named.cloned().collect()
    }

    /// A field of `anytls_stats`.
    #[track_caller]
    pub fn bpf_stat(&self, field: &str) -> u64 {
        let entries = self.bpf_map("anytls_stats");
        let value = entries.first().and_then(|it| it["value"][field].as_u64());
        value.unwrap_or_else(|| panic!("no {field} in {entries:?}"))
    }

    /// The lines of `ss -Hn ARGUMENTS`.
    #[track_caller]
    pub fn ss(&self, arguments: &str) -> Vec<String> {
        let listing = self.sh(&format!("exec ss -Hn {arguments}"));
        listing.lines().map(str::to_owned).collect()
    }

    /// Like [`Self::ss`], in every namespace where `process` has a thread or holds a descriptor.
    pub fn ss_around(&self, process: &Process, arguments: &str) -> Vec<String> {
        let pid = process.pid();
        let listing = self.sh(&format!(
            "find /proc/{pid}/task/*/ns/net /proc/{pid}/fd -lname 'net:*' -printf '%l %p\\n' |
             sort -u -k1,1 | while read -r id ns; do nsenter --net=$ns ss -Hn {arguments}; done"
        ));
        listing.lines().map(str::to_owned).collect()
    }

    /// The local ports of the established TCP connections to `peer`.
    #[track_caller]
    pub fn connections_to(&self, peer: SocketAddr) -> Vec<u16> {
        let port = |line: &String| {
            let local = line.split_whitespace().nth(2)?;
            local.rsplit(':').next()?.parse::<u16>().ok()
        };
        let lines = self.ss(&format!("-t state established dst '{peer}'"));
        let ports = lines.iter().map(|line| port(line).expect("a line of ss"));
        ports.collect()
    }
}
