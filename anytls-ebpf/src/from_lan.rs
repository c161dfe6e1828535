//! TC ingress on a LAN interface: finds each packet's verdict and carries it out.

use anytls_common::datapath::{
    HELD_FRAGMENT_TAG, HELD_FRAGMENT_TYPE, INNER_MAC, Settings, locality,
};
use anytls_common::flow::{Flow, Hop, TCP, UDP};
use anytls_common::rules::Verdict;
use aya_ebpf::helpers::{bpf_redirect_peer, bpf_skb_change_head};
use aya_ebpf::programs::TcContext;
use aya_log_ebpf::warn;

use crate::destinations::{is_fake, is_local, is_node, locality_of};
use crate::packet::{DESTINATION_OPTIONS, Direction, ICMP, ICMPV6, Packet, Part, RST};
use crate::skb::{self, DROP, ETHERNET, NEXT, RAW_IP, field};
use crate::state::{self, count, now};
use crate::{devices, flows, fragments, reject, rules};

const PACKET_HOST: u32 = 0;
const DNS_PORT: u16 = 53;
const ECHO_REQUEST: u8 = 8;
const ECHO_REQUEST_V6: u8 = 128;

#[derive(Clone, Copy)]
enum Action {
    Follow(Verdict),
    /// A fragment that overtook its first one.
    Hold,
    Malformed,
}

/// `LINK` is the length of the interface's link header.
#[inline(always)]
pub fn handle<const LINK: u32>(ctx: &TcContext) -> i32 {
    // Broadcasts, multicasts and frames that a promiscuous bridge overhears are not for routing.
    if field!(ctx, pkt_type) != PACKET_HOST || skb::is_tagged(ctx) {
        return NEXT;
    }
    let mut packet = Packet::default();
    if packet
        .read_addresses(ctx, LINK, Direction::FromClient)
        .is_none()
    {
        return NEXT;
    }
    let mut action = classify::<LINK>(ctx, &mut packet);
    let is_direct = matches!(action, Action::Follow(Verdict::Direct));
    if is_direct && !is_fake(&packet.key.remote) {
        return pass(ctx, &packet);
    }
    let Some(settings) = state::settings() else {
        return NEXT;
    };
    let alive = state::daemon_is_alive();
    if is_direct || (!alive && is_fake(&packet.key.remote)) {
        action = Action::Follow(refusal(ctx, &packet));
    } else if !alive && settings.block == 0 {
        return NEXT;
    }
    let outcome = match action {
        Action::Follow(Verdict::Proxy) | Action::Hold if !alive => {
            count!(dropped_daemon_gone, skb::segments(ctx));
            Some(DROP)
        }
        Action::Follow(Verdict::Proxy) => divert::<LINK>(ctx, &packet, settings),
        Action::Hold => hold::<LINK>(ctx, settings),
        Action::Follow(Verdict::Reject) => {
            count!(rejected_packets);
            reject::answer::<LINK>(ctx, &packet)
        }
        Action::Follow(_) => {
            count!(dropped_by_rule, skb::segments(ctx));
            Some(DROP)
        }
        Action::Malformed => {
            count!(dropped_malformed);
            Some(DROP)
        }
    };
    outcome.unwrap_or_else(|| {
        count!(dropped_rewrite_failed);
        DROP
    })
}

#[inline(always)]
fn classify<const LINK: u32>(ctx: &TcContext, packet: &mut Packet) -> Action {
    if packet.read_transport(ctx, Direction::FromClient).is_none() {
        return unless_local(packet, Action::Malformed);
    }
    if packet.part == Part::LaterFragment {
        return later_fragment(packet);
    }
    let known = match packet.key.protocol {
        TCP => known_tcp::<LINK>(ctx, packet),
        UDP => known_udp::<LINK>(ctx, packet),
        ICMP | ICMPV6 => Some(icmp(ctx, packet)),
        _ => Some(Verdict::Direct),
    };
    let verdict = match known {
        Some(verdict) => verdict,
        None => new_flow::<LINK>(ctx, packet),
    };
    if packet.part == Part::FirstFragment {
        fragments::remember(packet, &hop::<LINK>(ctx), verdict);
    }
    Action::Follow(verdict)
}

/// Only a SYN starts a flow, so connections opened from outside or before we started stay direct.
#[inline(always)]
fn known_tcp<const LINK: u32>(ctx: &TcContext, packet: &Packet) -> Option<Verdict> {
    let Some(mut entry) = flows::find(&packet.key) else {
        return (!packet.opens_connection()).then_some(Verdict::Direct);
    };
    if packet.opens_connection() {
        if entry.flow.initial_sequence == packet.sequence && entry.flow.closed == 0 {
            return Some(Verdict::Proxy);
        }
        flows::forget_tcp(&packet.key);
        return None;
    }
    entry.flow.hop = hop::<LINK>(ctx);
    flows::track_tcp(packet, &mut entry, Direction::FromClient, now());
    if entry.lasting || entry.flow.closed != 0 || flows::make_lasting(&packet.key, entry.flow) {
        return Some(Verdict::Proxy);
    }
    if let Some(counters) = state::counters() {
        counters.refused_flows += 1;
        if counters.refused_flows % 4096 == 1 {
            warn!(
                ctx,
                "the kernel's table of TCP flows is full: refusing new connections"
            );
        }
    }
    Some(Verdict::Reject)
}

#[inline(always)]
fn known_udp<const LINK: u32>(ctx: &TcContext, packet: &Packet) -> Option<Verdict> {
    let entry = flows::refresh_udp(&packet.key, now())?;
    let mut verdict = Verdict::Direct;
    if entry.flow.proxied != 0 {
        verdict = Verdict::Proxy;
        entry.flow.hop = hop::<LINK>(ctx);
        devices::remember(&packet.key.client, &entry.flow.hop);
    }
    if !entry.lasting && !flows::make_lasting(&packet.key, entry.flow) {
        count!(untracked_packets);
    }
    Some(verdict)
}

#[inline(always)]
fn new_flow<const LINK: u32>(ctx: &TcContext, packet: &Packet) -> Verdict {
    let key = &packet.key;
    if let Some(locality) = locality_of(&key.remote)
        && !(locality == locality::DIRECT_BUT_FOR_DNS
            && key.remote_port == DNS_PORT
            && state::daemon_is_alive())
    {
        return Verdict::Direct;
    }
    let mut flow = Flow {
        hop: hop::<LINK>(ctx),
        seen: now(),
        initial_sequence: packet.sequence,
        ..Flow::default()
    };
    devices::remember(&key.client, &flow.hop);
    devices::start_counting(&key.client);
    let verdict = if is_fake(&key.remote) {
        Verdict::Proxy
    } else if is_node(key) {
        Verdict::Direct
    } else {
        rules::verdict(key, &flow.hop)
    };
    match verdict {
        Verdict::Direct => {
            count!(direct_flows);
            if key.protocol == UDP {
                flows::open(key, &flow);
            }
        }
        Verdict::Proxy if state::daemon_is_alive() => {
            count!(proxied_flows);
            flow.proxied = 1;
            flows::open(key, &flow);
        }
        _ => {}
    }
    verdict
}

/// An error about a proxied flow belongs to the daemon's socket, and must not leak.
#[inline(always)]
fn icmp(ctx: &TcContext, packet: &Packet) -> Verdict {
    let mut quoted = Packet::default();
    if quoted.read_quoted(ctx, packet.transport).is_none() {
        return Verdict::Direct;
    }
    match flows::find(&quoted.key) {
        Some(entry) if entry.flow.proxied != 0 => Verdict::Proxy,
        // The kernel forwarded no such datagram, so it came through the tunnel from a third host.
        None if quoted.key.protocol == UDP && !is_local(&packet.key.remote) => Verdict::Proxy,
        _ => Verdict::Direct,
    }
}

#[inline(always)]
fn later_fragment(packet: &Packet) -> Action {
    if !matches!(packet.key.protocol, TCP | UDP | DESTINATION_OPTIONS) {
        return Action::Follow(Verdict::Direct);
    }
    match fragments::find(packet).map(|datagram| Verdict::from_code(datagram.verdict)) {
        // The first fragment was answered for all.
        Some(Verdict::Reject) => Action::Follow(Verdict::Drop),
        Some(verdict) => Action::Follow(verdict),
        None => unless_local(packet, Action::Hold),
    }
}

#[inline(always)]
fn unless_local(packet: &Packet, action: Action) -> Action {
    if is_local(&packet.key.remote) {
        return Action::Follow(Verdict::Direct);
    }
    action
}

/// For a packet to a fake address that no daemon will take. It must not leave through the WAN.
#[inline(always)]
fn refusal(ctx: &TcContext, packet: &Packet) -> Verdict {
    let deserves_answer = match packet.key.protocol {
        _ if packet.part == Part::LaterFragment => false,
        TCP => packet.tcp_flags & RST == 0,
        UDP => true,
        ICMP => skb::load(ctx, packet.transport) == Some(ECHO_REQUEST),
        ICMPV6 => skb::load(ctx, packet.transport) == Some(ECHO_REQUEST_V6),
        _ => false,
    };
    if deserves_answer {
        Verdict::Reject
    } else {
        Verdict::Drop
    }
}

#[inline(always)]
fn hop<const LINK: u32>(ctx: &TcContext) -> Hop {
    let macs = if LINK == ETHERNET {
        skb::load(ctx, 0)
    } else {
        None
    };
    Hop {
        ifindex: field!(ctx, ifindex),
        macs: macs.unwrap_or_default(),
    }
}

#[inline(always)]
fn pass(ctx: &TcContext, packet: &Packet) -> i32 {
    count!(direct_packets, skb::segments(ctx));
    if let Some(traffic) = devices::traffic(&packet.key.client) {
        traffic.direct_up += u64::from(field!(ctx, len));
    }
    NEXT
}

/// Sends the packet into the daemon's namespace.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the result is a TC action")]
fn divert<const LINK: u32>(ctx: &TcContext, packet: &Packet, settings: &Settings) -> Option<i32> {
    count!(proxied_packets, skb::segments(ctx));
    if let Some(traffic) = devices::traffic(&packet.key.client) {
        traffic.proxied_up += u64::from(field!(ctx, len));
    }
    if LINK == ETHERNET && settings.plain_redirect == 0 {
        // SAFETY: the helper takes no pointer.
        return Some(unsafe { bpf_redirect_peer(settings.veth, 0) } as i32);
    }
    let to = [0, 2, 4].map(|at| u16::from_ne_bytes([INNER_MAC[at], INNER_MAC[at + 1]]));
    send_over_veth::<LINK>(ctx, to, skb::frame_type(ctx), settings)
}

/// Parks a fragment with the daemon, which sends it back until its first one has been seen.
#[inline(always)]
fn hold<const LINK: u32>(ctx: &TcContext, settings: &Settings) -> Option<i32> {
    count!(held_fragments);
    let to = [u16::from_ne_bytes([HELD_FRAGMENT_TAG, 0]), 0, 0];
    send_over_veth::<LINK>(ctx, to, HELD_FRAGMENT_TYPE.to_be(), settings)
}

#[inline(always)]
fn send_over_veth<const LINK: u32>(
    ctx: &TcContext,
    to: [u16; 3],
    frame_type: u16,
    settings: &Settings,
) -> Option<i32> {
    // SAFETY: the context is valid, and no pointer into the packet is held.
    if LINK == RAW_IP && unsafe { bpf_skb_change_head(skb::raw(ctx), ETHERNET, 0) } != 0 {
        return None;
    }
    skb::store(ctx, 0, &[to[0], to[1], to[2], 0, 0, 0, frame_type])?;
    Some(skb::redirect(settings.veth, 0))
}
