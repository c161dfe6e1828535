//! Sends packets into the daemon's namespace. `LINK` is the length of their link header.

use anytls_common::datapath::{HELD_FRAGMENT_TAG, HELD_FRAGMENT_TYPE, INNER_MAC, Settings};
use aya_ebpf::helpers::{bpf_redirect_peer, bpf_skb_change_head};
use aya_ebpf::programs::TcContext;

use crate::devices;
use crate::packet::Packet;
use crate::skb::{self, ETHERNET, RAW_IP, field};
use crate::state::count;

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the result is a TC action")]
pub fn from_ingress<const LINK: u32>(
    ctx: &TcContext,
    packet: &Packet,
    settings: &Settings,
) -> Option<i32> {
    account(ctx, packet);
    if LINK == ETHERNET && settings.plain_redirect == 0 {
        // SAFETY: the helper takes no pointer.
        return Some(unsafe { bpf_redirect_peer(settings.veth, 0) } as i32);
    }
    send_over_veth::<LINK>(ctx, inner_mac(), skb::frame_type(ctx), settings)
}

#[inline(always)]
pub fn from_egress<const LINK: u32>(
    ctx: &TcContext,
    packet: &Packet,
    settings: &Settings,
) -> Option<i32> {
    account(ctx, packet);
    send_over_veth::<LINK>(ctx, inner_mac(), skb::frame_type(ctx), settings)
}

#[inline(always)]
fn account(ctx: &TcContext, packet: &Packet) {
    count!(proxied_packets, skb::segments(ctx));
    if let Some(traffic) = devices::traffic(&packet.key.client) {
        traffic.proxied_up += u64::from(field!(ctx, len));
    }
}

#[inline(always)]
fn inner_mac() -> [u16; 3] {
    [0, 2, 4].map(|at| u16::from_ne_bytes([INNER_MAC[at], INNER_MAC[at + 1]]))
}

/// Parks a fragment with the daemon, which sends it back until its first one has been seen.
#[inline(always)]
pub fn hold<const LINK: u32>(ctx: &TcContext, settings: &Settings) -> Option<i32> {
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
