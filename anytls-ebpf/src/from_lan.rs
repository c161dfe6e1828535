//! TC ingress on a LAN interface: finds each packet's verdict and carries it out.

use anytls_common::datapath::locality;
use anytls_common::flow::{Hop, TCP, UDP};
use anytls_common::rules::Verdict;
use aya_ebpf::programs::TcContext;

use crate::destinations::{is_fake, is_local, locality_of};
use crate::packet::{DESTINATION_OPTIONS, DNS_PORT, Direction, ICMP, ICMPV6, Packet, Part};
use crate::skb::{self, DROP, NEXT, PASS, field};
use crate::state::{self, count};
use crate::{devices, firewall, flows, fragments, reject, rules, to_daemon, to_router};

const PACKET_HOST: u32 = 0;

#[derive(Clone, Copy)]
enum Action {
    Follow(Verdict),
    /// A fragment that overtook its first one.
    Hold,
    /// Tagged, to go through the firewall first.
    Check,
    /// Counted already.
    Discard,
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
        action = Action::Follow(reject::of_fake(ctx, &packet));
    } else if !alive && settings.block == 0 && !state::is_restarting() {
        return NEXT;
    }
    if matches!(action, Action::Check | Action::Follow(Verdict::Reject)) {
        flows::report_refusals::<LINK>(ctx);
    }
    let outcome = match action {
        Action::Follow(Verdict::Proxy) | Action::Hold if !alive => {
            count!(dropped_daemon_gone, skb::segments(ctx));
            Some(DROP)
        }
        Action::Follow(Verdict::Proxy) => to_daemon::from_ingress::<LINK>(ctx, &packet, settings),
        Action::Hold => to_daemon::hold::<LINK>(ctx, settings),
        Action::Check => Some(PASS),
        Action::Discard => Some(DROP),
        Action::Follow(Verdict::Reject) => {
            count!(rejected_packets);
            reject::answer::<LINK>(ctx, &packet, 0)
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
        return later_fragment(ctx, packet);
    }
    let known = match packet.key.protocol {
        TCP => flows::known_tcp(packet, || hop::<LINK>(ctx)),
        UDP => flows::known_udp(packet, || hop::<LINK>(ctx)),
        ICMP | ICMPV6 => Some(icmp(ctx, packet)),
        _ => Some(Verdict::Direct),
    };
    let action = match known {
        Some(verdict) => Action::Follow(verdict),
        None => new_flow::<LINK>(ctx, packet),
    };
    if packet.part == Part::FirstFragment {
        let code = match action {
            Action::Follow(verdict) => verdict as u32,
            Action::Check => field!(ctx, tc_index),
            _ => Verdict::Drop as u32,
        };
        fragments::remember(packet, &hop::<LINK>(ctx), code);
    }
    action
}

#[inline(always)]
fn new_flow<const LINK: u32>(ctx: &TcContext, packet: &Packet) -> Action {
    let key = &packet.key;
    if let Some(locality) = locality_of(&key.remote)
        && !(locality == locality::DIRECT_BUT_FOR_DNS
            && key.remote_port == DNS_PORT
            && (state::daemon_is_alive() || state::is_restarting()))
    {
        // On a side router, the outside comes in through the LAN.
        to_router::note_visitor(ctx, packet);
        return Action::Follow(Verdict::Direct);
    }
    let hop = hop::<LINK>(ctx);
    devices::remember(&key.client, &hop);
    devices::start_counting(&key.client);
    match rules::verdict(key, &hop) {
        Verdict::Direct => {
            count!(direct_flows);
            if key.protocol == UDP {
                flows::open_direct(key);
            }
            Action::Follow(Verdict::Direct)
        }
        Verdict::Proxy if state::daemon_is_alive() => {
            // A query to the router itself would not be forwarded.
            if firewall::is_obeyed() && !is_local(&key.remote) {
                if firewall::begin(ctx, packet, &hop).is_some() {
                    return Action::Check;
                }
                count!(dropped_unchecked);
                return Action::Discard;
            }
            match flows::open_proxied(key, &hop, packet.sequence) {
                Verdict::Drop => Action::Discard,
                verdict => Action::Follow(verdict),
            }
        }
        verdict => Action::Follow(verdict),
    }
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
fn later_fragment(ctx: &TcContext, packet: &Packet) -> Action {
    if !matches!(packet.key.protocol, TCP | UDP | DESTINATION_OPTIONS) {
        return Action::Follow(Verdict::Direct);
    }
    let Some(code) = fragments::find(packet).map(|datagram| datagram.verdict) else {
        return unless_local(packet, Action::Hold);
    };
    if firewall::is_tag(code) {
        firewall::tag(ctx, code);
        return Action::Check;
    }
    match Verdict::from_code(code) {
        // The first fragment was answered for all.
        Verdict::Reject => Action::Follow(Verdict::Drop),
        verdict => Action::Follow(verdict),
    }
}

#[inline(always)]
fn unless_local(packet: &Packet, action: Action) -> Action {
    if is_local(&packet.key.remote) {
        return Action::Follow(Verdict::Direct);
    }
    action
}

#[inline(always)]
fn hop<const LINK: u32>(ctx: &TcContext) -> Hop {
    Hop {
        ifindex: field!(ctx, ifindex),
        macs: skb::macs::<LINK>(ctx),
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
