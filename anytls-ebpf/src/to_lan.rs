//! TC egress on a LAN interface: counts bytes, and notes UDP flows that are opened from outside.

use anytls_common::flow::{TCP, UDP};
use aya_ebpf::programs::TcContext;

use crate::packet::{Direction, Packet, Part};
use crate::skb::{self, field};
use crate::state::{self, count, now};
use crate::{devices, flows};

/// `LINK` is the length of the interface's link header.
#[inline(always)]
pub fn observe<const LINK: u32>(ctx: &TcContext) -> Option<()> {
    let came_from = field!(ctx, ingress_ifindex);
    if came_from == state::settings()?.veth || skb::is_tagged(ctx) {
        return None;
    }
    let mut packet = Packet::default();
    packet.read_addresses(ctx, LINK, Direction::ToClient)?;
    if let Some(traffic) = devices::traffic(&packet.key.client) {
        traffic.direct_down += u64::from(field!(ctx, len));
    }
    // Answers to what the router itself sent are direct anyway, and TCP shows who opened it.
    if came_from == 0 || packet.key.protocol == TCP {
        return None;
    }
    packet.read_transport(ctx, Direction::ToClient)?;
    if packet.key.protocol != UDP || packet.part == Part::LaterFragment {
        return None;
    }
    if flows::refresh_udp(&packet.key, now()).is_none() {
        count!(inbound_flows);
        flows::open_direct(&packet.key);
    }
    Some(())
}
