//! What every program needs: the settings, the counters, the clock and the daemon's sockets.

use anytls_common::datapath::{Counters, MAX_ROUTED_INTERFACES, Options, Settings, slot};
use anytls_common::flow::ticks;
use aya_ebpf::btf_maps::{Array, HashMap, PerCpuArray, SockMap};
use aya_ebpf::helpers::{bpf_ktime_get_coarse_ns, bpf_map_lookup_elem, bpf_sk_release};
use aya_ebpf::macros::btf_map;

use crate::published::ON_DEMAND;

#[btf_map(name = "anytls_settings")]
static SETTINGS: Array<Settings, 1> = Array::new();

#[btf_map(name = "anytls_options")]
static OPTIONS: Array<Options, 1> = Array::new();

/// The interfaces that have `anytls_leave`, and their roles.
#[btf_map(name = "anytls_routed")]
static ROUTED: HashMap<u32, u32, MAX_ROUTED_INTERFACES, ON_DEMAND> = HashMap::new();

#[btf_map(name = "anytls_datapath")]
static COUNTERS: PerCpuArray<Counters, 1> = PerCpuArray::new();

#[btf_map(name = "anytls_sockets")]
pub static SOCKETS: SockMap<{ slot::COUNT }> = SockMap::new();

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.get(0)
}

#[inline(always)]
pub fn options() -> Option<&'static Options> {
    OPTIONS.get(0)
}

#[inline(always)]
pub fn roles(ifindex: u32) -> Option<u32> {
    // SAFETY: map values outlive the program's run.
    unsafe { ROUTED.get(ifindex) }.copied()
}

#[inline(always)]
pub fn is_restarting() -> bool {
    options().is_some_and(|options| now() < options.restart_until)
}

#[inline(always)]
pub fn counters() -> Option<&'static mut Counters> {
    // SAFETY: the value is this CPU's own, and programs do not interrupt each other.
    COUNTERS.get_ptr_mut(0).map(|value| unsafe { &mut *value })
}

/// Adds one, or the given amount, to a counter.
macro_rules! count {
    ($name:ident) => {
        $crate::state::count!($name, 1)
    };
    ($name:ident, $amount:expr) => {
        if let Some(counters) = $crate::state::counters() {
            counters.$name += $amount;
        }
    };
}
pub(crate) use count;

#[inline(always)]
pub fn now() -> u32 {
    // SAFETY: the helper takes no argument.
    ticks(unsafe { bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn daemon_is_alive() -> bool {
    let key = slot::ALIVE;
    // SAFETY: the map's keys are `u32`, and the reference that a hit takes is released.
    unsafe {
        let map = (&raw const SOCKETS).cast_mut().cast();
        let socket = bpf_map_lookup_elem(map, (&raw const key).cast());
        if socket.is_null() {
            return false;
        }
        bpf_sk_release(socket);
    }
    true
}
