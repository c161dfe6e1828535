//! `lan.router`: applies the rules to what the router's own programs send.

use anytls_common::datapath::{DAEMON_PRIORITY, Options, role};
use anytls_common::flow::{FlowKey, Hop, TCP, UDP};
use anytls_common::rules::Verdict;
use aya_ebpf::bindings::{BPF_F_INGRESS, bpf_sock};
use aya_ebpf::helpers::bpf_sk_fullsock;
use aya_ebpf::programs::TcContext;

use crate::destinations::{is_fake, is_local};
use crate::packet::{DNS_PORT, Direction, ICMP, ICMPV6, Packet, Part};
use crate::skb::{self, DROP, field, set_field};
use crate::state::{self, count};
use crate::{devices, flows, fragments, reject, rules, to_daemon};

/// `None` for a packet that leaves as it is. `LINK` is the length of the link header.
#[inline(always)]
pub fn handle<const LINK: u32>(ctx: &TcContext, roles: u32) -> Option<i32> {
    let options = state::options().filter(|options| options.router != 0)?;
    if sender(ctx).is_some_and(|socket| socket.priority == DAEMON_PRIORITY) {
        // A VLAN maps priorities to its own.
        if field!(ctx, priority) == DAEMON_PRIORITY {
            set_field!(ctx, priority, 0);
        }
        return None;
    }
    let mut packet = Packet::default();
    packet.read_addresses(ctx, LINK, Direction::FromClient)?;
    packet.read_transport(ctx, Direction::FromClient)?;
    let mut verdict = classify::<LINK>(ctx, &packet, options, roles);
    if verdict == Verdict::Direct || !state::daemon_is_alive() {
        if is_fake(&packet.key.remote) {
            verdict = reject::of_fake(ctx, &packet);
        } else if verdict == Verdict::Direct || !state::is_restarting() {
            return None;
        } else if verdict == Verdict::Proxy {
            count!(dropped_daemon_gone, skb::segments(ctx));
            return Some(DROP);
        }
    }
    let outcome = match verdict {
        Verdict::Proxy => to_daemon::from_egress::<LINK>(ctx, &packet, state::settings()?),
        Verdict::Reject if packet.part != Part::LaterFragment => {
            count!(rejected_packets);
            reject::answer::<LINK>(ctx, &packet, BPF_F_INGRESS)
        }
        _ => {
            count!(dropped_by_rule, skb::segments(ctx));
            Some(DROP)
        }
    };
    outcome.or_else(|| {
        count!(dropped_rewrite_failed);
        Some(DROP)
    })
}

#[inline(always)]
fn classify<const LINK: u32>(
    ctx: &TcContext,
    packet: &Packet,
    options: &Options,
    roles: u32,
) -> Verdict {
    // The kernel sends its own fragments in order.
    if packet.part == Part::LaterFragment {
        return fragments::find(packet)
            .map_or(Verdict::Direct, |it| Verdict::from_code(it.verdict));
    }
    let known = match packet.key.protocol {
        TCP => flows::known_tcp(packet, || hop::<LINK>(ctx)),
        UDP => flows::known_udp(packet, || hop::<LINK>(ctx)),
        ICMP | ICMPV6 => Some(icmp(ctx, packet).unwrap_or(Verdict::Direct)),
        _ => Some(Verdict::Direct),
    };
    let verdict = match known {
        Some(verdict) => verdict,
        None => new_flow::<LINK>(ctx, packet, options, roles),
    };
    if packet.part == Part::FirstFragment && verdict != Verdict::Direct {
        fragments::remember(packet, &Hop::default(), verdict as u32);
    }
    verdict
}

#[inline(always)]
fn new_flow<const LINK: u32>(
    ctx: &TcContext,
    packet: &Packet,
    options: &Options,
    roles: u32,
) -> Verdict {
    let key = &packet.key;
    if !is_from_a_program(ctx, key) {
        return Verdict::Direct;
    }
    let verdict = if key.remote_port == DNS_PORT && !is_fake(&key.remote) {
        // The WAN's resolver is often a modem. A private one elsewhere serves a zone of its own.
        if options.router_dns == 0 || (roles & role::UPLINK == 0 && is_local(&key.remote)) {
            return Verdict::Direct;
        }
        Verdict::Proxy
    } else if is_local(&key.remote) || (is_essential(key) && !is_fake(&key.remote)) {
        return Verdict::Direct;
    } else {
        rules::verdict(key, &Hop::default())
    };
    match verdict {
        Verdict::Direct if key.protocol == UDP => flows::open_direct(key),
        Verdict::Proxy if state::daemon_is_alive() => {
            count!(router_flows);
            let hop = hop::<LINK>(ctx);
            devices::remember(&key.client, &hop);
            return flows::open_proxied(key, &hop, packet.sequence);
        }
        _ => {}
    }
    verdict
}

/// A tunnel in the kernel, such as `WireGuard`, sends with no socket or with the inner packet's.
/// A reply through a port redirect has another port than its socket.
#[inline(always)]
fn is_from_a_program(ctx: &TcContext, key: &FlowKey) -> bool {
    sender(ctx).is_some_and(|socket| {
        socket.protocol == key.protocol
            && (key.protocol == TCP
                || key.remote_port == DNS_PORT
                || socket.src_port == u32::from(key.client_port))
    })
}

/// DHCP and NTP: no node can be reached without an address and the time.
#[inline(always)]
fn is_essential(key: &FlowKey) -> bool {
    key.protocol == UDP && matches!(key.remote_port, 67 | 68 | 123 | 546 | 547)
}

/// An error about a proxied flow belongs to the daemon's socket.
#[inline(always)]
fn icmp(ctx: &TcContext, packet: &Packet) -> Option<Verdict> {
    let mut quoted = Packet::default();
    quoted.read_quoted(ctx, packet.transport)?;
    (flows::find(&quoted.key)?.flow.proxied != 0).then_some(Verdict::Proxy)
}

#[inline(always)]
fn sender(ctx: &TcContext) -> Option<&bpf_sock> {
    // SAFETY: the context is valid, and the packet holds its socket for the program's run.
    unsafe {
        let socket = (&raw const (*skb::raw(ctx)).__bindgen_anon_2.sk).read_volatile();
        if socket.is_null() {
            return None;
        }
        bpf_sk_fullsock(socket).as_ref()
    }
}

#[inline(always)]
fn hop<const LINK: u32>(ctx: &TcContext) -> Hop {
    Hop {
        ifindex: field!(ctx, ifindex) | Hop::ROUTER,
        macs: skb::macs::<LINK>(ctx),
    }
}
