//! Where each LAN address is, and how much it sends and receives.

use anytls_common::address::Address;
use anytls_common::flow::{Hop, MAX_DEVICES, Traffic};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::{LruHashMap, LruPerCpuHashMap};
use aya_ebpf::macros::btf_map;

#[btf_map(name = "anytls_clients")]
static CLIENTS: LruHashMap<Address, Hop, MAX_DEVICES> = LruHashMap::new();

#[btf_map(name = "anytls_traffic")]
static TRAFFIC: LruPerCpuHashMap<Address, Traffic, MAX_DEVICES> = LruPerCpuHashMap::new();

/// Notes a device that talks to the outside.
#[inline(always)]
pub fn remember(client: &Address, hop: &Hop) {
    if let Some(known) = CLIENTS.get_ptr_mut(client) {
        // SAFETY: map values outlive the program's run; a racing write stores the same hop.
        unsafe { *known = *hop };
    } else {
        let _ = CLIENTS.insert(client, hop, 0);
    }
}

#[inline(always)]
pub fn hop(client: &Address) -> Option<&'static Hop> {
    // SAFETY: map values outlive the program's run.
    unsafe { CLIENTS.get(client) }
}

#[inline(always)]
pub fn start_counting(client: &Address) {
    if traffic(client).is_none() {
        let _ = TRAFFIC.insert(client, Traffic::default(), BPF_NOEXIST.into());
    }
}

#[inline(always)]
pub fn traffic(client: &Address) -> Option<&'static mut Traffic> {
    // SAFETY: the value is this CPU's own, and outlives the program's run.
    TRAFFIC
        .get_ptr_mut(client)
        .map(|value| unsafe { &mut *value })
}
