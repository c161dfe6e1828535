//! Maps that only the daemon writes. They are declared here to get the BTF that names their fields.

use anytls_common::stats::{MAX_NODE_ENTRIES, MAX_SESSION_ENTRIES, NodeEntry, SessionEntry, Stats};
use aya_ebpf::bindings::BPF_F_NO_PREALLOC;
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::macros::btf_map;

/// The map flag that makes entries cost memory only while they exist.
pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map(name = "anytls_stats")]
static STATS: Array<Stats, 1> = Array::new();

#[btf_map(name = "anytls_sessions")]
static SESSIONS: HashMap<u64, SessionEntry, { MAX_SESSION_ENTRIES as usize }, ON_DEMAND> =
    HashMap::new();

#[btf_map(name = "anytls_nodes")]
static NODES: HashMap<u32, NodeEntry, MAX_NODE_ENTRIES, ON_DEMAND> = HashMap::new();
