//! Turns a packet into the TCP reset or ICMP error that refuses it.

use anytls_common::flow::{TCP, UDP};
use anytls_common::rules::Verdict;
use aya_ebpf::bindings::BPF_F_PSEUDO_HDR;
use aya_ebpf::helpers::bpf_skb_change_tail;
use aya_ebpf::programs::TcContext;

use crate::packet::{ACK, ICMP, ICMPV6, Packet, Part, RST};
use crate::skb::{self, ETHERNET, IPV6, field};

/// How much of a datagram an ICMP error quotes: its IP and UDP headers, with room for options.
const QUOTED_WORDS: usize = 17;
const QUOTED_BYTES: u32 = 68;
const HOP_LIMIT: u32 = 64;
const ECHO_REQUEST: u8 = 8;
const ECHO_REQUEST_V6: u8 = 128;

/// `LINK` is the length of the interface's link header, and `flags` are those of the redirect.
#[inline(always)]
pub fn answer<const LINK: u32>(ctx: &TcContext, packet: &Packet, flags: u32) -> Option<i32> {
    let is_v6 = skb::frame_type(ctx) == IPV6;
    let transport = LINK + if is_v6 { 40 } else { 20 };
    let (protocol, length) = if packet.key.protocol == TCP {
        (TCP, write_reset(ctx, packet, transport)?)
    } else {
        let length = write_unreachable::<LINK>(ctx, packet, transport, is_v6)?;
        (if is_v6 { ICMPV6 } else { ICMP }, length)
    };
    let (from, to) = (&packet.key.remote.words, &packet.key.client.words);
    if is_v6 {
        let lengths = length << 16 | protocol << 8 | HOP_LIMIT;
        skb::store(ctx, LINK, &[0x6000_0000_u32.to_be(), lengths.to_be()])?;
        skb::store(ctx, LINK + 8, from)?;
        skb::store(ctx, LINK + 24, to)?;
    } else {
        let mut header = [
            (0x4500_0000 | (20 + length)).to_be(),
            0x4000_u32.to_be(),
            (HOP_LIMIT << 24 | protocol << 16).to_be(),
            from[3],
            to[3],
        ];
        header[2] |= checksum_word(sum(&header));
        skb::store(ctx, LINK, &header)?;
    }
    if LINK == ETHERNET {
        skb::store(ctx, 0, &skb::swapped(&skb::load(ctx, 0)?))?;
    }
    Some(skb::redirect(field!(ctx, ifindex), flags))
}

/// For a packet to a fake address that no daemon will take. It must not leave through the WAN.
#[inline(always)]
pub fn of_fake(ctx: &TcContext, packet: &Packet) -> Verdict {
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

/// Returns the length of what it wrote at `offset`.
#[inline(always)]
fn write_reset(ctx: &TcContext, packet: &Packet, offset: u32) -> Option<u32> {
    let (sequence, acknowledged, flags) = if packet.tcp_flags & ACK == 0 {
        let next = u32::from_be(packet.sequence).wrapping_add(1);
        (0, next.to_be(), RST | ACK)
    } else {
        (skb::load(ctx, packet.transport + 8)?, 0, RST)
    };
    let ports = u32::from(packet.key.remote_port) << 16 | u32::from(packet.key.client_port);
    let header = [
        ports.to_be(),
        sequence,
        acknowledged,
        (5 << 28 | flags << 16).to_be(),
        0xffff_0000_u32.to_be(),
    ];
    resize(ctx, offset + 20)?;
    skb::store(ctx, offset, &header)?;
    let pseudo = pseudo_header(packet, TCP, 20);
    add_to_checksum(ctx, offset + 16, pseudo, fold(sum(&header)))?;
    Some(20)
}

/// Writes "port unreachable" at `offset`, and returns its length.
#[inline(always)]
fn write_unreachable<const LINK: u32>(
    ctx: &TcContext,
    packet: &Packet,
    offset: u32,
    is_v6: bool,
) -> Option<u32> {
    let length = 8 + (field!(ctx, len) - LINK).min(QUOTED_BYTES);
    // Growing pads with zeros, which change no checksum and are cut off again below.
    resize(ctx, offset + 8 + QUOTED_BYTES)?;
    let quoted: [u32; QUOTED_WORDS] = skb::load(ctx, LINK)?;
    skb::store(ctx, offset + 8, &quoted)?;
    let (kind, pseudo) = if is_v6 {
        (0x0104_0000_u32, pseudo_header(packet, ICMPV6, length))
    } else {
        (0x0303_0000, 0)
    };
    let total = sum(&quoted) + u64::from(kind.to_be()) + u64::from(pseudo);
    skb::store(ctx, offset, &[kind.to_be() | checksum_word(total), 0])?;
    resize(ctx, offset + length)?;
    if is_v6 {
        // A datagram from a virtual device may still owe its UDP checksum, which would be written
        // over these unused bytes. This makes that write come out as zero.
        add_to_checksum(ctx, offset + 6, pseudo, !pseudo)?;
    }
    Some(length)
}

/// The helper leaves out the `rest` when a device is going to finish the checksum.
#[inline(always)]
fn add_to_checksum(ctx: &TcContext, offset: u32, pseudo: u16, rest: u16) -> Option<()> {
    let (offset, flag) = (offset as usize, BPF_F_PSEUDO_HDR.into());
    ctx.l4_csum_replace(offset, 0, pseudo.into(), flag).ok()?;
    ctx.l4_csum_replace(offset, 0, rest.into(), 0).ok()
}

/// The prefix of a mapped address sums to zero, so this serves both families.
#[inline(always)]
fn pseudo_header(packet: &Packet, protocol: u32, length: u32) -> u16 {
    let addresses = sum(&packet.key.client.words) + sum(&packet.key.remote.words);
    fold(addresses + u64::from((protocol + length).to_be()))
}

#[inline(always)]
fn resize(ctx: &TcContext, length: u32) -> Option<()> {
    // SAFETY: the context is valid, and no pointer into the packet is held.
    (unsafe { bpf_skb_change_tail(skb::raw(ctx), length, 0) } == 0).then_some(())
}

#[inline(always)]
fn sum<const N: usize>(words: &[u32; N]) -> u64 {
    words.iter().map(|word| u64::from(*word)).sum()
}

#[inline(always)]
fn fold(mut sum: u64) -> u16 {
    for _ in 0..4 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (sum & 0xffff) as u16
}

/// A word whose last two bytes are the checksum for `sum`.
#[inline(always)]
fn checksum_word(sum: u64) -> u32 {
    u32::from(u16::from_be(!fold(sum))).to_be()
}
