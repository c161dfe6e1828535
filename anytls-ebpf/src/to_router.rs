//! `lan.router`: notes the UDP flows that the outside opens to the router's own programs, so that
//! their replies stay direct. TCP shows by itself who opened a flow.

use anytls_common::datapath::DAEMON_PRIORITY;
use anytls_common::flow::{FlowKey, UDP};
use aya_ebpf::helpers::{bpf_sk_lookup_udp, bpf_sk_release};
use aya_ebpf::programs::TcContext;

use crate::destinations::is_local;
use crate::flows;
use crate::packet::{DNS_PORT, Direction, Packet, Part};
use crate::skb::{self, field};
use crate::state::{self, count};

/// The `tc_index` of the daemon's replies to the router, which only seem to come from outside.
pub const FROM_DAEMON: u32 = 0xb3ff;
const CURRENT_NAMESPACE: u64 = u64::MAX;

/// TC ingress on an interface that is no LAN. `LINK` is the length of its link header.
#[inline(always)]
pub fn observe<const LINK: u32>(ctx: &TcContext) -> Option<()> {
    state::options().filter(|options| options.router != 0 && !skb::is_tagged(ctx))?;
    let mut packet = Packet::default();
    packet.read_addresses(ctx, LINK, Direction::FromClient)?;
    packet.read_transport(ctx, Direction::FromClient)?;
    note_visitor(ctx, &packet)
}

/// The packet's sender is its key's `client`.
#[inline(always)]
pub fn note_visitor(ctx: &TcContext, packet: &Packet) -> Option<()> {
    let key = &packet.key;
    // A resolver's late answer must not open a way around the daemon for the next query.
    if key.protocol != UDP
        || state::options()?.router == 0
        || packet.part == Part::LaterFragment
        || key.client_port == DNS_PORT
        || field!(ctx, tc_index) == FROM_DAEMON
        || !has_listener(ctx, key)
        || is_local(&key.client)
    {
        return None;
    }
    let reply = FlowKey {
        client: key.remote,
        remote: key.client,
        client_port: key.remote_port,
        remote_port: key.client_port,
        protocol: UDP,
    };
    if flows::refresh_udp(&reply, state::now()).is_none() {
        count!(inbound_flows);
        flows::open_direct(&reply);
    }
    Some(())
}

/// Most datagrams to the router's address are for the LAN behind its NAT, or for the daemon.
#[inline(always)]
fn has_listener(ctx: &TcContext, key: &FlowKey) -> bool {
    let ports = (u32::from(key.client_port) << 16 | u32::from(key.remote_port)).to_be();
    let ([s0, s1, s2, s3], [d0, d1, d2, d3]) = (key.client.words, key.remote.words);
    let mut tuple = [s0, s1, s2, s3, d0, d1, d2, d3, ports];
    let mut size = 36;
    if key.remote.is_v4() {
        (tuple[0], tuple[1], tuple[2], size) = (s3, d3, ports, 12);
    }
    // SAFETY: the tuple has the kernel's layout, and the reference that a hit takes is released.
    unsafe {
        let tuple = tuple.as_mut_ptr().cast();
        let socket = bpf_sk_lookup_udp(skb::raw(ctx).cast(), tuple, size, CURRENT_NAMESPACE, 0);
        if socket.is_null() {
            return false;
        }
        let priority = (&raw const (*socket).priority).read_volatile();
        bpf_sk_release(socket.cast());
        priority != DAEMON_PRIORITY
    }
}
