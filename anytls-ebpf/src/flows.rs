//! The flow tables, which make a verdict last.
//!
//! A flow starts in a small table that evicts, so scans and floods displace only each other. The
//! client's next packet moves it to a table that never evicts. Direct TCP flows are in neither.

use anytls_common::flow::{Flow, FlowKey, MAX_BRIEF_FLOWS, MAX_FLOWS, TCP, UDP_IDLE_TICKS};
use aya_ebpf::btf_maps::{HashMap, LruHashMap};
use aya_ebpf::macros::btf_map;

use crate::packet::{Direction, FIN, Packet, RST};
use crate::published::ON_DEMAND;

const E2BIG: i32 = 7;
/// A reset after this much silence, such as keepalive's last word, may not reach its device. The
/// flow is kept, or what the device sends on waking would leave through the WAN.
const ASLEEP_TICKS: u32 = 20;

#[btf_map(name = "anytls_tcp")]
static TCP_FLOWS: HashMap<FlowKey, Flow, MAX_FLOWS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "anytls_udp")]
static UDP_FLOWS: HashMap<FlowKey, Flow, MAX_FLOWS, ON_DEMAND> = HashMap::new();

#[btf_map(name = "anytls_brief")]
static BRIEF_FLOWS: LruHashMap<FlowKey, Flow, MAX_BRIEF_FLOWS> = LruHashMap::new();

pub struct Entry {
    pub flow: &'static mut Flow,
    pub lasting: bool,
}

#[inline(always)]
pub fn find(key: &FlowKey) -> Option<Entry> {
    let found = if key.protocol == TCP {
        TCP_FLOWS.get_ptr_mut(key)
    } else {
        UDP_FLOWS.get_ptr_mut(key)
    };
    let (flow, lasting) = match found {
        Some(flow) => (flow, true),
        None => (BRIEF_FLOWS.get_ptr_mut(key)?, false),
    };
    // SAFETY: map values outlive the program's run, and every field tolerates a racing write.
    let flow = unsafe { &mut *flow };
    Some(Entry { flow, lasting })
}

/// Finds a UDP flow that has not ended, and keeps it alive.
#[inline(always)]
pub fn refresh_udp(key: &FlowKey, now: u32) -> Option<Entry> {
    let entry = find(key)?;
    if entry.flow.idle(now) > UDP_IDLE_TICKS {
        let _ = UDP_FLOWS.remove(key);
        return None;
    }
    entry.flow.seen = now;
    Some(entry)
}

#[inline(always)]
pub fn open(key: &FlowKey, flow: &Flow) {
    let _ = BRIEF_FLOWS.insert(key, flow, 0);
}

/// Moves a flow out of the reach of eviction; false if there is no room. If the kernel is only
/// short of memory for the moment, the flow's next packet tries again.
#[inline(always)]
pub fn make_lasting(key: &FlowKey, flow: &Flow) -> bool {
    let stored = if key.protocol == TCP {
        TCP_FLOWS.insert(key, flow, 0)
    } else {
        UDP_FLOWS.insert(key, flow, 0)
    };
    if stored.is_ok() {
        let _ = BRIEF_FLOWS.remove(key);
    }
    stored != Err(-E2BIG)
}

#[inline(always)]
pub fn forget_tcp(key: &FlowKey) {
    let _ = TCP_FLOWS.remove(key);
    let _ = BRIEF_FLOWS.remove(key);
}

/// Follows a connection to its end, then leaves it in the brief table for its last packets.
#[inline(always)]
pub fn track_tcp(packet: &Packet, entry: &mut Entry, way: Direction, now: u32) {
    let flow = &mut *entry.flow;
    let may_be_asleep = way == Direction::ToClient && flow.idle(now) >= ASLEEP_TICKS;
    flow.seen = now;
    if packet.tcp_flags & (FIN | RST) == 0 || (may_be_asleep && packet.tcp_flags & RST != 0) {
        return;
    }
    match way {
        Direction::FromClient => flow.client_finished = 1,
        Direction::ToClient => flow.remote_finished = 1,
    }
    if packet.tcp_flags & RST != 0 || flow.client_finished & flow.remote_finished != 0 {
        flow.closed = 1;
        if entry.lasting {
            open(&packet.key, flow);
            let _ = TCP_FLOWS.remove(packet.key);
        }
    }
}
