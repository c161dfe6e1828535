//! TC egress on each interface that has an address or a route, under `lan.firewall: obey` or
//! `lan.router`. On a LAN interface it takes the place of `anytls_out`.

use anytls_common::datapath::role;
use aya_ebpf::programs::TcContext;

use crate::packet::{Direction, ICMP, ICMPV6, Packet, Part};
use crate::skb::{self, DROP, NEXT, field};
use crate::{firewall, from_router, state, to_lan};

const REDIRECT: u8 = 5;
const REDIRECT_V6: u8 = 137;

/// `LINK` is the length of the interface's link header.
#[inline(always)]
pub fn handle<const LINK: u32>(ctx: &TcContext) -> i32 {
    let tag = field!(ctx, tc_index);
    if firewall::is_tag(tag) {
        return firewall::finish::<LINK>(ctx, tag);
    }
    let roles = state::roles(field!(ctx, ifindex)).unwrap_or(0);
    let is_lan = roles & role::LAN != 0;
    if field!(ctx, ingress_ifindex) == 0 && !skb::is_tagged(ctx) {
        if is_lan && firewall::is_obeyed() && is_redirect::<LINK>(ctx) == Some(true) {
            return DROP;
        }
        if let Some(action) = from_router::handle::<LINK>(ctx, roles) {
            return action;
        }
    }
    if is_lan {
        to_lan::observe::<LINK>(ctx);
    }
    NEXT
}

/// On a side router, a check makes the kernel advise the client to use the main router instead.
#[inline(always)]
fn is_redirect<const LINK: u32>(ctx: &TcContext) -> Option<bool> {
    let mut packet = Packet::default();
    packet.read_addresses(ctx, LINK, Direction::ToClient)?;
    let redirect = match packet.key.protocol {
        ICMP if packet.part == Part::Whole => REDIRECT,
        ICMPV6 => REDIRECT_V6,
        _ => return None,
    };
    Some(skb::load::<u8>(ctx, packet.transport)? == redirect)
}
