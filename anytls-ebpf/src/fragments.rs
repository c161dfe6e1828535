//! Later fragments carry no ports, so they follow the verdict that their first one got.

use anytls_common::address::Address;
use anytls_common::flow::Hop;
use aya_ebpf::btf_maps::LruHashMap;
use aya_ebpf::macros::btf_map;

use crate::packet::Packet;
use crate::state::now;

/// Short, because IPv4's 16-bit identifiers soon come round again.
const LIFETIME_TICKS: u32 = 3;

#[repr(C)]
struct DatagramKey {
    client: Address,
    remote: Address,
    id: u32,
}

#[repr(C)]
pub struct Datagram {
    pub hop: Hop,
    /// A verdict's code, or the tag of a firewall check.
    pub verdict: u32,
    seen: u32,
}

#[btf_map(name = "anytls_frags")]
static DATAGRAMS: LruHashMap<DatagramKey, Datagram, 1024> = LruHashMap::new();

#[inline(always)]
pub fn remember(first: &Packet, hop: &Hop, verdict: u32) {
    let datagram = Datagram {
        hop: *hop,
        verdict,
        seen: now(),
    };
    let _ = DATAGRAMS.insert(key(first), datagram, 0);
}

#[inline(always)]
pub fn find(later: &Packet) -> Option<&'static Datagram> {
    // SAFETY: map values outlive the program's run.
    let datagram = unsafe { DATAGRAMS.get(key(later)) }?;
    (now().saturating_sub(datagram.seen) <= LIFETIME_TICKS).then_some(datagram)
}

#[inline(always)]
fn key(packet: &Packet) -> DatagramKey {
    DatagramKey {
        client: packet.key.client,
        remote: packet.key.remote,
        id: packet.fragment_id,
    }
}
