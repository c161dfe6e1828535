//! The programs' settings and counters, and what both sides must agree on.

/// Raised when the flow tables' keys or values change, so that an upgrade does not misread them.
pub const LAYOUT_VERSION: u32 = 1;

/// The most prefixes that are always direct.
pub const MAX_LOCAL_PREFIXES: usize = 16_384;
/// The most addresses and ports of nodes.
pub const MAX_NODE_ENDPOINTS: usize = 8192;

/// Slots of the socket map.
pub mod slot {
    pub const TCP: u32 = 0;
    pub const UDP: u32 = 1;
    /// Added to either for its IPv6 listener.
    pub const IPV6: u32 = 2;
    /// The kernel empties this slot when the daemon dies, however it dies.
    pub const ALIVE: u32 = 4;
    pub const COUNT: usize = 5;
}

/// The MAC address of the veth's end in the private namespace.
pub const INNER_MAC: [u8; 6] = [0x02, 0x61, 0x6e, 0x79, 0x74, 0x6c];

/// The frame type (IEEE's "local experimental") of a fragment that waits for its first one.
/// The daemon sends such frames back after a pause, counting the rounds in their sixth byte.
pub const HELD_FRAGMENT_TYPE: u16 = 0x88b5;
/// The first byte of such a frame, by which it is known on its way back under its true type.
pub const HELD_FRAGMENT_TAG: u8 = 0x06;
pub const HELD_FRAGMENT_ROUNDS: u8 = 100;

/// Set in the mark of a UDP reply, whose low 16 bits are then the source port that it must bear.
pub const SOURCE_PORT_MARK: u32 = 1 << 16;

/// The values of `anytls_local`.
pub mod locality {
    pub const DIRECT: u32 = 1;
    /// An address of the host on which the daemon, while it runs, takes the DNS queries.
    pub const DIRECT_BUT_FOR_DNS: u32 = 2;
    /// Never public, but on none of the host's networks: direct unless the address is fake.
    pub const PRIVATE: u32 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub version: u32,
    /// The interface index of the veth's host end.
    pub veth: u32,
    /// Nonzero to drop proxied traffic while the daemon is gone.
    pub block: u32,
    /// Nonzero to avoid `bpf_redirect_peer`.
    pub plain_redirect: u32,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// The one value of `anytls_datapath`, of which each CPU has a copy.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[cfg_attr(feature = "user", derive(serde::Serialize, serde::Deserialize))]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)+
        }

        impl core::ops::AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)+
            }
        }
    };
}

counters! {
    /// Flows that a rule sent direct.
    direct_flows,
    proxied_flows,
    /// UDP flows that were opened from outside.
    inbound_flows,
    /// IP packets from the LAN that were left to the kernel.
    direct_packets,
    proxied_packets,
    /// Packets from the daemon to the LAN.
    reply_packets,
    /// Packets answered with a reset or an ICMP error.
    rejected_packets,
    /// Fragments that overtook their first one and waited for it.
    held_fragments,
    /// Packets of UDP flows that found the lasting table full.
    untracked_packets,
    /// TCP connections reset because the lasting table was full.
    refused_flows,
    dropped_by_rule,
    /// Dropped by `on-failure: block`.
    dropped_daemon_gone,
    /// Replies to a client whose interface is not known.
    dropped_unknown_client,
    /// Fragments whose first one never came.
    dropped_orphan_fragment,
    /// Packets whose headers are cut short or never end.
    dropped_malformed,
    /// Packets that the kernel could not rewrite, for want of memory.
    dropped_rewrite_failed,
}

map_types!(Settings, Counters);
