//! The programs on the veth, which carry the daemon's packets to its clients.

use anytls_common::datapath::{
    HELD_FRAGMENT_ROUNDS, HELD_FRAGMENT_TAG, HELD_FRAGMENT_TYPE, SOURCE_PORT_MARK,
};
use anytls_common::flow::{Hop, TCP, UDP};
use aya_ebpf::bindings::{BPF_F_INGRESS, BPF_F_MARK_MANGLED_0};
use aya_ebpf::programs::TcContext;

use crate::packet::{Direction, Packet, Part};
use crate::skb::{self, DROP, ETHERNET, NEXT, field, set_field};
use crate::state::{count, now};
use crate::{devices, flows, fragments, to_router};

const PACKET_MULTICAST: u32 = 2;

/// Egress on the inner end: gives a UDP reply the source port in its mark, so that one socket
/// can answer for every remote address and port.
#[inline(always)]
pub fn set_source_port(ctx: &TcContext) -> i32 {
    let mark = field!(ctx, mark);
    if mark & SOURCE_PORT_MARK == 0 {
        return NEXT;
    }
    rewrite_port(ctx, (mark & 0xffff) as u16).map_or(DROP, |()| NEXT)
}

#[inline(always)]
fn rewrite_port(ctx: &TcContext, port: u16) -> Option<()> {
    let mut packet = Packet::default();
    packet.read_addresses(ctx, ETHERNET, Direction::ToClient)?;
    packet.read_transport(ctx, Direction::ToClient)?;
    if packet.key.protocol != UDP || packet.part == Part::LaterFragment {
        return Some(());
    }
    let (old, new) = (packet.key.remote_port.to_be(), port.to_be());
    let checksum = packet.transport as usize + 6;
    let flags = u64::from(BPF_F_MARK_MANGLED_0) | 2;
    ctx.l4_csum_replace(checksum, old.into(), new.into(), flags)
        .ok()?;
    skb::store(ctx, packet.transport, &new)
}

/// Ingress on the host end. Nothing passes on to the host's own stack.
#[inline(always)]
pub fn deliver(ctx: &TcContext) -> i32 {
    // The namespace's own chatter, such as multicast listener reports.
    if field!(ctx, pkt_type) == PACKET_MULTICAST {
        return DROP;
    }
    let outcome = match skb::load::<[u8; 6]>(ctx, 0) {
        Some([HELD_FRAGMENT_TAG, .., round]) => release_fragment(ctx, round),
        _ => reply(ctx),
    };
    outcome.unwrap_or_else(|| {
        count!(dropped_rewrite_failed);
        DROP
    })
}

#[inline(always)]
fn reply(ctx: &TcContext) -> Option<i32> {
    let mut packet = Packet::default();
    packet.read_addresses(ctx, ETHERNET, Direction::ToClient)?;
    packet.read_transport(ctx, Direction::ToClient)?;
    let Some(hop) = way_back(&packet) else {
        count!(dropped_unknown_client);
        return Some(DROP);
    };
    count!(reply_packets, skb::segments(ctx));
    if let Some(traffic) = devices::traffic(&packet.key.client) {
        traffic.proxied_down += u64::from(field!(ctx, len));
    }
    // The kernel strips this header again for a device that takes none.
    skb::store(ctx, 0, &skb::swapped(&hop.macs))?;
    if hop.ifindex & Hop::ROUTER != 0 {
        // As if from outside, so that connection tracking, NAT and the firewall know it for a reply.
        set_field!(ctx, tc_index, to_router::FROM_DAEMON);
        return Some(skb::redirect(hop.ifindex & !Hop::ROUTER, BPF_F_INGRESS));
    }
    Some(skb::redirect(hop.ifindex, 0))
}

#[inline(always)]
fn way_back(packet: &Packet) -> Option<Hop> {
    if let Some(mut entry) = flows::find(&packet.key)
        && entry.flow.proxied != 0
    {
        let hop = entry.flow.hop;
        if packet.key.protocol == TCP {
            flows::track_tcp(packet, &mut entry, Direction::ToClient, now());
        } else {
            entry.flow.seen = now();
        }
        return Some(hop);
    }
    // Later fragments, and datagrams from hosts that the client never wrote to.
    devices::hop(&packet.key.client).copied()
}

/// Lets a held fragment arrive on its LAN interface again, once its first one has.
#[inline(always)]
fn release_fragment(ctx: &TcContext, round: u8) -> Option<i32> {
    let mut packet = Packet::default();
    packet.read_addresses(ctx, ETHERNET, Direction::FromClient)?;
    packet.read_transport(ctx, Direction::FromClient)?;
    if let Some(datagram) = fragments::find(&packet) {
        skb::store(ctx, 0, &datagram.hop.macs)?;
        return Some(skb::redirect(datagram.hop.ifindex, BPF_F_INGRESS));
    }
    if round >= HELD_FRAGMENT_ROUNDS {
        count!(dropped_orphan_fragment);
        return Some(DROP);
    }
    skb::store(ctx, 12, &HELD_FRAGMENT_TYPE.to_be())?;
    Some(skb::redirect(field!(ctx, ifindex), 0))
}
