//! The programs' settings and counters, and what both sides must agree on.

/// Raised when the flow tables' keys or values change, so that an upgrade does not misread them.
pub const LAYOUT_VERSION: u32 = 1;

/// The most prefixes that are always direct.
pub const MAX_LOCAL_PREFIXES: usize = 16_384;
/// The most addresses and ports of nodes.
pub const MAX_NODE_ENDPOINTS: usize = 8192;

/// The most interfaces with addresses or routes that get programs.
pub const MAX_ROUTED_INTERFACES: usize = 256;

/// The `SO_PRIORITY` by which the programs know the daemon's own sockets. Unlike a mark, it has no
/// say in routing, and its low bits choose the usual queue.
pub const DAEMON_PRIORITY: u32 = 0xa715_0000;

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
    /// Never public, but a rule names it, so the rules decide.
    pub const RULED: u32 = 4;

    /// Whether the address is on one of the host's networks.
    #[inline]
    pub const fn is_own(locality: u32) -> bool {
        locality < PRIVATE
    }
}

/// The bits in the values of `anytls_routed`.
pub mod role {
    pub const LAN: u32 = 1;
    /// A default route leads through it.
    pub const UPLINK: u32 = 2;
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

/// The one value of `anytls_options`. [`Settings`] keeps its size, so that any release can read
/// the version in another's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Nonzero to proxy only the flows that the firewall forwards.
    pub obey_firewall: u32,
    /// Nonzero to apply the rules to the router's own flows.
    pub router: u32,
    /// Nonzero if the daemon answers the router's own DNS queries.
    pub router_dns: u32,
    /// Until this tick a daemon is expected back, and what it would get is dropped.
    pub restart_until: u32,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)+) => {
        /// The one value of `anytls_datapath`, of which each CPU has a copy.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[cfg_attr(feature = "user", derive(serde::Serialize, serde::Deserialize), serde(default))]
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
    /// First packets that were sent through the firewall.
    firewall_checks,
    /// Those of them that it forwarded unredirected.
    firewall_passes,
    /// The router's own flows that went to the daemon.
    router_flows,
    /// First packets that could not be checked against the firewall.
    dropped_unchecked,
    /// SYNs of a device that leaves too many handshakes unfinished.
    dropped_syn_flood,
}

map_types!(Settings, Options, Counters);
