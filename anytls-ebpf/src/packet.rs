//! Reads IP and transport headers.

use anytls_common::address::Address;
use anytls_common::flow::{FlowKey, TCP, UDP};
use aya_ebpf::programs::TcContext;

use crate::skb::{self, IPV4, IPV6};

pub const ICMP: u32 = 1;
pub const ICMPV6: u32 = 58;
pub const DESTINATION_OPTIONS: u32 = 60;
const HOP_BY_HOP: u32 = 0;
const ROUTING: u32 = 43;
const FRAGMENT: u32 = 44;
/// A well-formed packet has at most five of the kinds that we walk.
const MAX_EXTENSION_HEADERS: u32 = 6;

pub const DNS_PORT: u16 = 53;

pub const FIN: u32 = 0x01;
pub const SYN: u32 = 0x02;
pub const RST: u32 = 0x04;
pub const ACK: u32 = 0x10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    FromClient,
    ToClient,
}

#[repr(u32)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Part {
    #[default]
    Whole,
    FirstFragment,
    /// It has no transport header, so its ports stay zero.
    LaterFragment,
}

/// Filled in place, as the stack has no room for copies.
#[repr(C)]
#[derive(Default)]
pub struct Packet {
    pub key: FlowKey,
    pub part: Part,
    /// Unique to a datagram between two hosts.
    pub fragment_id: u32,
    /// The offset of the transport header.
    pub transport: u32,
    pub tcp_flags: u32,
    /// In network byte order.
    pub sequence: u32,
}

impl Packet {
    /// Reads the IP header at `offset`; `None` if there is none.
    #[inline(always)]
    pub fn read_addresses(&mut self, ctx: &TcContext, offset: u32, way: Direction) -> Option<()> {
        match skb::frame_type(ctx) {
            IPV4 => self.read_ipv4(ctx, offset, way),
            IPV6 => self.read_ipv6(ctx, offset, way),
            _ => None,
        }
    }

    /// Reads on to the ports and TCP flags; `None` if the headers are malformed.
    #[inline(always)]
    pub fn read_transport(&mut self, ctx: &TcContext, way: Direction) -> Option<()> {
        if skb::frame_type(ctx) == IPV6 {
            self.skip_extensions(ctx)?;
        }
        if self.part == Part::LaterFragment {
            return Some(());
        }
        if self.key.protocol == TCP {
            let header: [u32; 4] = skb::load(ctx, self.transport)?;
            self.set_ports(header[0], way);
            self.sequence = header[1];
            self.tcp_flags = (u32::from_be(header[3]) >> 16) & 0xff;
        } else if self.key.protocol == UDP {
            self.set_ports(skb::load(ctx, self.transport)?, way);
        }
        Some(())
    }

    /// Reads into `self` the packet that the ICMP message at `offset` quotes, if it is an error.
    #[inline(always)]
    pub fn read_quoted(&mut self, ctx: &TcContext, offset: u32) -> Option<()> {
        let kind: u8 = skb::load(ctx, offset)?;
        let is_v6 = skb::frame_type(ctx) == IPV6;
        let is_error = if is_v6 {
            kind < 128
        } else {
            matches!(kind, 3 | 11 | 12)
        };
        if !is_error {
            return None;
        }
        self.read_addresses(ctx, offset + 8, Direction::ToClient)?;
        if is_v6 {
            self.skip_extensions(ctx)?;
        }
        self.set_ports(skb::load(ctx, self.transport)?, Direction::ToClient);
        Some(())
    }

    #[inline(always)]
    pub fn opens_connection(&self) -> bool {
        self.tcp_flags & (SYN | ACK | RST) == SYN
    }

    #[inline(always)]
    fn read_ipv4(&mut self, ctx: &TcContext, offset: u32, way: Direction) -> Option<()> {
        let header: [u32; 5] = skb::load(ctx, offset)?;
        self.set_addresses(Address::mapped(header[3]), Address::mapped(header[4]), way);
        self.key.protocol = (u32::from_be(header[2]) >> 16) & 0xff;
        self.transport = offset + ((u32::from_be(header[0]) >> 24) & 0xf) * 4;
        let fragment = u32::from_be(header[1]);
        self.fragment_id = (fragment & 0xffff_0000) | self.key.protocol;
        self.set_part(fragment & 0x1fff, fragment & 0x2000);
        Some(())
    }

    #[inline(always)]
    fn read_ipv6(&mut self, ctx: &TcContext, offset: u32, way: Direction) -> Option<()> {
        let header: [u32; 10] = skb::load(ctx, offset)?;
        let [_, lengths, s0, s1, s2, s3, d0, d1, d2, d3] = header;
        let source = Address {
            words: [s0, s1, s2, s3],
        };
        let destination = Address {
            words: [d0, d1, d2, d3],
        };
        // Mapped addresses have no place on the wire, and would pass for IPv4 flows.
        if source.is_v4() || destination.is_v4() {
            return None;
        }
        self.set_addresses(source, destination, way);
        self.key.protocol = (u32::from_be(lengths) >> 8) & 0xff;
        self.transport = offset + 40;
        Some(())
    }

    #[inline(always)]
    fn skip_extensions(&mut self, ctx: &TcContext) -> Option<()> {
        for _ in 0..MAX_EXTENSION_HEADERS {
            let kind = self.key.protocol;
            if !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS) {
                return Some(());
            }
            let header: [u32; 2] = skb::load(ctx, self.transport)?;
            let first = u32::from_be(header[0]);
            self.key.protocol = first >> 24;
            self.transport += 8;
            if kind == FRAGMENT {
                self.fragment_id = header[1];
                self.set_part(first & 0xfff8, first & 1);
                if self.part == Part::LaterFragment {
                    return Some(());
                }
            } else {
                self.transport += ((first >> 16) & 0xff) * 8;
            }
        }
        None
    }

    #[inline(always)]
    fn set_part(&mut self, offset: u32, more: u32) {
        if offset != 0 {
            self.part = Part::LaterFragment;
        } else if more != 0 {
            self.part = Part::FirstFragment;
        }
    }

    #[inline(always)]
    fn set_addresses(&mut self, source: Address, destination: Address, way: Direction) {
        (self.key.client, self.key.remote) = match way {
            Direction::FromClient => (source, destination),
            Direction::ToClient => (destination, source),
        };
    }

    #[inline(always)]
    fn set_ports(&mut self, ports: u32, way: Direction) {
        let ports = u32::from_be(ports);
        let (source, destination) = ((ports >> 16) as u16, (ports & 0xffff) as u16);
        (self.key.client_port, self.key.remote_port) = match way {
            Direction::FromClient => (source, destination),
            Direction::ToClient => (destination, source),
        };
    }
}
