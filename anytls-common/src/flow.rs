//! What the programs remember about flows and the devices that open them.

use crate::address::Address;

/// The most flows in each of the two tables, TCP and UDP, that never evict.
pub const MAX_FLOWS: usize = 32_768;
/// The most flows that are opening, have closed, or have sent a single datagram.
pub const MAX_BRIEF_FLOWS: usize = 4096;
/// The most LAN addresses whose way back and traffic are remembered.
pub const MAX_DEVICES: usize = 2048;
/// Idle ticks after which a UDP flow has ended: longer than conntrack's 180 seconds.
pub const UDP_IDLE_TICKS: u32 = 280;

pub const TCP: u32 = 6;
pub const UDP: u32 = 17;

/// The monotonic clock in units of 2^30 ns, about a second, which need no division.
#[inline]
pub const fn ticks(nanoseconds: u64) -> u32 {
    ((nanoseconds >> 30) & 0xffff_ffff) as u32
}

/// A flow as its LAN end sees it, whichever way a packet travels. Ports are in host byte order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowKey {
    pub client: Address,
    pub remote: Address,
    pub client_port: u16,
    pub remote_port: u16,
    pub protocol: u32,
}

/// The way back to a client. Both MAC addresses are zero on devices that have none.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hop {
    pub ifindex: u32,
    /// The router's MAC address, then the client's, as in a frame that the client sent.
    pub macs: [u16; 6],
}

impl Hop {
    /// Set in `ifindex` if the client is the router itself, and sent through that interface.
    pub const ROUTER: u32 = 1 << 31;

    pub fn client_mac(&self) -> Option<[u8; 6]> {
        let mac: [u8; 6] = core::array::from_fn(|i| self.macs[3 + i / 2].to_ne_bytes()[i % 2]);
        (mac != [0; 6]).then_some(mac)
    }
}

/// A flow's state. Its flags have a byte each, as the two directions run on different CPUs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow {
    pub hop: Hop,
    /// The tick of the last packet in either direction.
    pub seen: u32,
    /// The SYN's sequence number, which tells a retransmission from a new connection.
    pub initial_sequence: u32,
    /// Zero for a direct flow, [`Flow::OPENING`], or else one.
    pub proxied: u8,
    pub client_finished: u8,
    pub remote_finished: u8,
    pub closed: u8,
}

impl Flow {
    /// A proxied connection whose client has sent only its SYN.
    pub const OPENING: u8 = 2;

    /// Ticks since the last packet, which another CPU may have seen after `now`.
    #[inline]
    pub const fn idle(&self, now: u32) -> u32 {
        now.saturating_sub(self.seen)
    }
}

/// Bytes that one LAN address has sent (up) and received (down), link headers included.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "user", derive(serde::Serialize, serde::Deserialize))]
pub struct Traffic {
    pub direct_up: u64,
    pub direct_down: u64,
    pub proxied_up: u64,
    pub proxied_down: u64,
}

impl core::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            direct_up: self.direct_up + other.direct_up,
            direct_down: self.direct_down + other.direct_down,
            proxied_up: self.proxied_up + other.proxied_up,
            proxied_down: self.proxied_down + other.proxied_down,
        }
    }
}

map_types!(FlowKey, Hop, Flow, Traffic);
