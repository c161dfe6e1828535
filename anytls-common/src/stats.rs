//! The counters that the daemon publishes for bpftool.

/// The most entries that `anytls_sessions` holds.
pub const MAX_SESSION_ENTRIES: u32 = 16_384;
/// The most entries that `anytls_nodes` holds.
pub const MAX_NODE_ENTRIES: usize = 4096;

/// The one value of `anytls_stats`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "user", derive(serde::Serialize, serde::Deserialize))]
pub struct Stats {
    /// Nodes with a live pool, retired ones that still drain included.
    pub dialers: u64,
    /// Established sessions, idle ones included.
    pub sessions: u64,
    pub idle_sessions: u64,
    pub active_streams: u64,
    pub dials: u64,
    pub dial_failures: u64,
    pub streams: u64,
    pub stream_failures: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub dials_in_flight: u64,
    pub dead_sessions: u64,
    pub stream_retries: u64,
    pub buffered_bytes: u64,
    pub udp_flows: u64,
    pub udp_dropped: u64,
    pub flows_shed: u64,
    pub tasks: u64,
    pub pid: u64,
    /// Seconds since the Unix epoch at the last update.
    pub updated_at: u64,
}

/// A value of `anytls_sessions`, whose key is the session's `u64` id.
///
/// Text is NUL-padded UTF-8, which bpftool prints as a string.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionEntry {
    pub node: [u8; 64],
    /// `active`, `idle` or `closing`.
    pub state: [u8; 8],
    pub streams: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub idle_ms: u64,
    /// The socket cookie, which `ss -e` prints in hexadecimal as `sk:`.
    pub cookie: u64,
    pub local_address: [u8; 46],
    pub local_port: u16,
    pub remote_address: [u8; 46],
    pub remote_port: u16,
}

/// A value of `anytls_nodes`, whose key is the node's `u32` position in `status`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeEntry {
    pub name: [u8; 64],
    /// `up`, `failing`, `down`, `untried` or `retired`.
    pub state: [u8; 8],
    pub sessions: u64,
    pub idle_sessions: u64,
    pub active_streams: u64,
    pub dials_in_flight: u64,
    pub waiting_flows: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
    /// Zero until a heartbeat has been answered.
    pub round_trip_us: u64,
    pub last_error: [u8; 128],
}

map_types!(Stats, SessionEntry, NodeEntry);
