//! `lan.firewall: obey`. A proxied flow's first packet is tagged and left to the kernel. If it
//! reaches an interface on its way out, the firewall has forwarded it: it gets back the source
//! that NAT took, and goes to the daemon.
//!
//! The tag is the packet's `tc_index`. Unlike a mark, no firewall rule can change it, and it
//! survives reassembly and fragmentation.

use anytls_common::flow::{FlowKey, Hop, TCP};
use anytls_common::rules::Verdict;
use aya_ebpf::bindings::{
    BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_FIB_LKUP_RET_FRAG_NEEDED,
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LKUP_RET_UNSUPP_LWT,
};
use aya_ebpf::btf_maps::{Array, PerCpuArray};
use aya_ebpf::helpers::{bpf_fib_lookup, bpf_get_smp_processor_id};
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;

use crate::packet::{Direction, Packet, Part};
use crate::skb::{self, DROP, NEXT, field, set_field};
use crate::state::{self, count};
use crate::{flows, to_daemon};

/// A tag is this plus an index into the checks.
const FIRST_TAG: u32 = 0xb400;
/// Each CPU takes turns through its own share, so a check lasts for 128 later ones. It needs to
/// only while the packet waits for its next hop's MAC address, or for its other fragments.
const SHARES: u32 = 8;
const SHARE: u32 = 128;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

const PENDING: u32 = 0;
const PASSED: u32 = 1;
const REDIRECTED: u32 = 2;

/// A first packet as it came in.
#[repr(C)]
struct Check {
    key: FlowKey,
    hop: Hop,
    fingerprint: u32,
    /// For the packet's later fragments.
    outcome: u32,
}

/// The kernel's `struct bpf_fib_lookup`.
#[repr(C)]
struct RouteQuery {
    family: u8,
    protocol: u8,
    ports: [u16; 2],
    length: u16,
    ifindex: u32,
    class: u32,
    source: [u32; 4],
    destination: [u32; 4],
    next_hop: [u32; 4],
}

#[repr(C)]
struct Scratch {
    turn: u32,
    /// Not on the stack, which has no room.
    query: RouteQuery,
}

#[btf_map(name = "anytls_checks")]
static CHECKS: Array<Check, { (SHARES * SHARE) as usize }> = Array::new();

#[btf_map(name = "anytls_scratch")]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

#[inline(always)]
pub fn is_obeyed() -> bool {
    state::options().is_some_and(|options| options.obey_firewall != 0)
}

#[inline(always)]
pub fn is_tag(value: u32) -> bool {
    value & !(SHARES * SHARE - 1) == FIRST_TAG
}

/// The program must then return `PASS`, upon which the kernel copies the class to the index.
#[inline(always)]
pub fn tag(ctx: &TcContext, tag: u32) {
    set_field!(ctx, tc_index, tag);
    set_field!(ctx, tc_classid, tag);
}

/// Tags a flow's first packet; `None` if nothing would catch it on its way out.
#[inline(always)]
pub fn begin(ctx: &TcContext, packet: &Packet, hop: &Hop) -> Option<()> {
    // SAFETY: the value is this CPU's own, and the helper takes no argument.
    let (scratch, cpu) = unsafe { (&mut *SCRATCH.get_ptr_mut(0)?, bpf_get_smp_processor_id()) };
    if !will_be_caught(ctx, &packet.key, &mut scratch.query) {
        return None;
    }
    scratch.turn = scratch.turn.wrapping_add(1);
    let index = cpu % SHARES * SHARE + scratch.turn % SHARE;
    let check = check(index)?;
    check.key = packet.key;
    check.hop = *hop;
    check.fingerprint = fingerprint(ctx, packet);
    check.outcome = PENDING;
    tag(ctx, FIRST_TAG + index);
    count!(firewall_checks);
    // A kernel without CONFIG_NET_SCHED has no such field, and reads it as zero.
    is_tag(field!(ctx, tc_index)).then_some(())
}

/// False while the route leads through an interface that is too new to have its programs.
#[inline(always)]
fn will_be_caught(ctx: &TcContext, key: &FlowKey, query: &mut RouteQuery) -> bool {
    query.protocol = (key.protocol & 0xff) as u8;
    query.ports = [key.client_port.to_be(), key.remote_port.to_be()];
    query.length = 0;
    query.ifindex = field!(ctx, ifindex);
    query.class = 0;
    query.source = key.client.words;
    query.destination = key.remote.words;
    query.family = AF_INET6;
    if key.remote.is_v4() {
        query.family = AF_INET;
        query.source[0] = key.client.words[3];
        query.destination[0] = key.remote.words[3];
    }
    // SAFETY: the context is valid, and the query has the layout and the 64 bytes of the kernel's.
    let found = unsafe { bpf_fib_lookup(skb::raw(ctx).cast(), (&raw mut *query).cast(), 64, 0) };
    match u32::try_from(found) {
        Ok(BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH | BPF_FIB_LKUP_RET_FRAG_NEEDED) => {
            state::roles(query.ifindex).is_some()
        }
        Ok(BPF_FIB_LKUP_RET_UNSUPP_LWT) | Err(_) => false,
        // There is no route, and the kernel will tell the client so.
        Ok(_) => true,
    }
}

/// Takes a tagged packet that is about to leave. Only one that the firewall has redirected may.
#[inline(always)]
pub fn finish<const LINK: u32>(ctx: &TcContext, tag: u32) -> i32 {
    set_field!(ctx, tc_index, 0);
    admit::<LINK>(ctx, tag).unwrap_or_else(|| {
        count!(dropped_unchecked);
        DROP
    })
}

#[inline(always)]
fn admit<const LINK: u32>(ctx: &TcContext, tag: u32) -> Option<i32> {
    let check = check(tag - FIRST_TAG)?;
    let mut packet = Packet::default();
    packet.read_addresses(ctx, LINK, Direction::FromClient)?;
    packet.read_transport(ctx, Direction::FromClient)?;
    let is_same_host = packet.key.remote.is(&check.key.remote);
    if packet.part == Part::LaterFragment {
        if check.outcome == REDIRECTED {
            return Some(NEXT);
        }
        (check.outcome == PASSED && is_same_host).then_some(())?;
    } else {
        // A later check may have taken this one's place.
        let is_same_packet = packet.key.protocol == check.key.protocol
            && fingerprint(ctx, &packet) == check.fingerprint;
        is_same_packet.then_some(())?;
        if !is_same_host || packet.key.remote_port != check.key.remote_port {
            check.outcome = REDIRECTED;
            return Some(NEXT);
        }
        count!(firewall_passes);
        if flows::open_proxied(&check.key, &check.hop, packet.sequence) != Verdict::Proxy {
            return Some(DROP);
        }
        check.outcome = PASSED;
    }
    restore_source::<LINK>(ctx, &packet, &check.key)?;
    packet.key.client = check.key.client;
    to_daemon::from_egress::<LINK>(ctx, &packet, state::settings()?)
}

/// Something of a packet that NAT keeps.
#[inline(always)]
fn fingerprint(ctx: &TcContext, packet: &Packet) -> u32 {
    if packet.key.protocol == TCP {
        return packet.sequence;
    }
    let payload: u32 = skb::load(ctx, packet.transport + 8).unwrap_or(0);
    // IPv6 fragments get a new identifier on their way.
    if packet.key.remote.is_v4() {
        payload ^ packet.fragment_id
    } else {
        payload
    }
}

#[inline(always)]
fn restore_source<const LINK: u32>(ctx: &TcContext, packet: &Packet, was: &FlowKey) -> Option<()> {
    let has_ports = packet.part != Part::LaterFragment;
    let (checksum, flags) = if packet.key.protocol == TCP {
        (packet.transport as usize + 16, 0)
    } else {
        (
            packet.transport as usize + 6,
            u64::from(BPF_F_MARK_MANGLED_0),
        )
    };
    let is_v4 = packet.key.client.is_v4();
    // Where the address would start if it had four words.
    let start = if is_v4 { LINK } else { LINK + 8 };
    for word in 0..4_u32 {
        let (old, new) = (
            packet.key.client.words[word as usize],
            was.client.words[word as usize],
        );
        if old == new {
            continue;
        }
        skb::store(ctx, start + 4 * word, &new)?;
        let (old, new) = (old.into(), new.into());
        if is_v4 {
            ctx.l3_csum_replace(LINK as usize + 10, old, new, 4).ok()?;
        }
        if has_ports {
            let flags = flags | u64::from(BPF_F_PSEUDO_HDR) | 4;
            ctx.l4_csum_replace(checksum, old, new, flags).ok()?;
        }
    }
    let (old, new) = (packet.key.client_port.to_be(), was.client_port.to_be());
    if has_ports && old != new {
        skb::store(ctx, packet.transport, &new)?;
        ctx.l4_csum_replace(checksum, old.into(), new.into(), flags | 2)
            .ok()?;
    }
    Some(())
}

#[inline(always)]
fn check(index: u32) -> Option<&'static mut Check> {
    // SAFETY: map values outlive the program's run, and the fingerprint exposes a racing write.
    CHECKS.get_ptr_mut(index).map(|it| unsafe { &mut *it })
}
