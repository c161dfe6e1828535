//! The flow tables, which make a verdict last.
//!
//! A UDP flow starts in a small table that evicts, so scans and floods displace only each other.
//! The client's next packet moves it to a table that never evicts. A proxied TCP flow starts in
//! such a table, since a packet that finds no entry is forwarded. Direct TCP flows are in none.

use anytls_common::flow::{Flow, FlowKey, Hop, MAX_BRIEF_FLOWS, MAX_FLOWS, TCP, UDP_IDLE_TICKS};
use anytls_common::rules::Verdict;
use aya_ebpf::btf_maps::{HashMap, LruHashMap, PerCpuArray};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;
use aya_log_ebpf::warn;

use crate::packet::{Direction, FIN, Packet, RST};
use crate::published::ON_DEMAND;
use crate::state::{self, count, now};
use crate::{devices, handshakes};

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

/// The count of refused flows up to which the log says no more.
#[btf_map(name = "anytls_reported")]
static REPORTED: PerCpuArray<u64, 1> = PerCpuArray::new();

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

/// Only a SYN starts a flow, so connections opened from outside or before we started stay direct.
#[inline(always)]
pub fn known_tcp(packet: &Packet, hop: impl Fn() -> Hop) -> Option<Verdict> {
    let Some(mut entry) = find(&packet.key) else {
        return (!packet.opens_connection()).then_some(Verdict::Direct);
    };
    if packet.opens_connection() {
        if entry.flow.initial_sequence == packet.sequence && entry.flow.closed == 0 {
            return Some(Verdict::Proxy);
        }
        forget_tcp(&packet.key);
        return None;
    }
    entry.flow.hop = hop();
    track_tcp(packet, &mut entry, Direction::FromClient, now());
    if entry.lasting || entry.flow.closed != 0 || make_lasting(&packet.key, entry.flow) {
        return Some(Verdict::Proxy);
    }
    Some(refuse())
}

#[inline(always)]
pub fn known_udp(packet: &Packet, hop: impl Fn() -> Hop) -> Option<Verdict> {
    let entry = refresh_udp(&packet.key, now())?;
    let mut verdict = Verdict::Direct;
    if entry.flow.proxied != 0 {
        verdict = Verdict::Proxy;
        entry.flow.hop = hop();
        devices::remember(&packet.key.client, &entry.flow.hop);
    }
    if !entry.lasting && !make_lasting(&packet.key, entry.flow) {
        count!(untracked_packets);
    }
    Some(verdict)
}

#[inline(always)]
pub fn open_direct(key: &FlowKey) {
    let flow = Flow {
        seen: now(),
        ..Flow::default()
    };
    open(key, &flow);
}

/// Returns what becomes of the flow's first packet.
#[inline(always)]
pub fn open_proxied(key: &FlowKey, hop: &Hop, sequence: u32) -> Verdict {
    let mut flow = Flow {
        hop: *hop,
        seen: now(),
        initial_sequence: sequence,
        proxied: 1,
        ..Flow::default()
    };
    if key.protocol == TCP {
        if handshakes::begin(&key.client, hop, flow.seen).is_none() {
            count!(dropped_syn_flood);
            return Verdict::Drop;
        }
        flow.proxied = Flow::OPENING;
        match TCP_FLOWS.insert(key, flow, 0) {
            Ok(()) => {}
            Err(error) if error == -E2BIG => {
                handshakes::end(&key.client, hop);
                return refuse();
            }
            // The kernel is short of memory for the moment.
            Err(_) => open(key, &flow),
        }
    } else {
        open(key, &flow);
    }
    count!(proxied_flows);
    Verdict::Proxy
}

#[inline(always)]
fn refuse() -> Verdict {
    count!(refused_flows);
    Verdict::Reject
}

/// Logs the first refusal, and one in 4,096 after it. Each `LINK` may call this in one place only,
/// or the message becomes a function of its own.
#[inline(always)]
pub fn report_refusals<const LINK: u32>(ctx: &TcContext) -> Option<()> {
    // SAFETY: the value is this CPU's own.
    let reported = unsafe { &mut *REPORTED.get_ptr_mut(0)? };
    let refused = state::counters()?.refused_flows;
    if refused > *reported {
        *reported = refused + 4095;
        warn!(
            ctx,
            "the kernel's table of TCP flows is full: refusing new connections"
        );
    }
    Some(())
}

#[inline(always)]
fn open(key: &FlowKey, flow: &Flow) {
    let _ = BRIEF_FLOWS.insert(key, flow, 0);
}

/// Moves a flow out of the reach of eviction; false if there is no room. If the kernel is only
/// short of memory for the moment, the flow's next packet tries again.
#[inline(always)]
fn make_lasting(key: &FlowKey, flow: &Flow) -> bool {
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
fn forget_tcp(key: &FlowKey) {
    let _ = TCP_FLOWS.remove(key);
    let _ = BRIEF_FLOWS.remove(key);
}

/// Follows a connection to its end, then leaves it in the brief table for its last packets.
#[inline(always)]
pub fn track_tcp(packet: &Packet, entry: &mut Entry, way: Direction, now: u32) {
    let flow = &mut *entry.flow;
    if flow.proxied == Flow::OPENING {
        if way == Direction::ToClient && packet.tcp_flags & RST == 0 {
            return;
        }
        flow.proxied = 1;
        handshakes::end(&packet.key.client, &flow.hop);
    }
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
