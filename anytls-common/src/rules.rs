//! The rule set as the kernel holds it: a decision diagram, in an array of [`Node`]s.
//!
//! A *link* is a [`Verdict`]'s code or the index of a node. The first element is a header, which
//! has the link for addresses that no DNS answer has named. Named ones have [`Links`] of their own.

use crate::flow::{FlowKey, Hop};

/// The most nodes in one rule set, besides those that names add.
pub const MAX_NODES: usize = 1 << 20;
/// The most addresses whose names are remembered.
pub const MAX_NAMED_ADDRESSES: usize = 16_384;
/// The most fake addresses in the ranges in force. As many again may be left from earlier ones.
pub const MAX_FAKE_ADDRESSES: usize = 14_000;
/// Room for those that are left and for the ranges, twice over for the moment when they change.
pub const MAX_FAKE_PREFIXES: usize = 2 * (MAX_FAKE_ADDRESSES + 2);
/// The most LAN interfaces, twice over for the moment when they change.
pub const MAX_INTERFACE_TAGS: usize = 128;
/// Each field is searched by halves, so a walk through the largest rule set is far shorter.
pub const MAX_WALK: u32 = 96;
/// Smaller links are verdicts.
pub const FIRST_NODE: u32 = 4;
/// Lets rule sets of different sizes take the same place.
pub const BPF_F_INNER_MAP: u32 = 1 << 12;

/// What becomes of a flow.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The kernel forwards it.
    Direct,
    /// The daemon gets it.
    Proxy,
    /// The client gets a TCP reset or an ICMP error.
    Reject,
    /// The client gets no answer.
    Drop,
}

impl Verdict {
    /// The inverse of `as u32`. The daemon decides whatever the kernel does not know.
    #[inline]
    pub const fn from_code(code: u32) -> Self {
        match code {
            0 => Self::Direct,
            2 => Self::Reject,
            3 => Self::Drop,
            _ => Self::Proxy,
        }
    }
}

/// One comparison.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// A [`Field`].
    pub field: u32,
    pub threshold: u32,
    /// The links for values below the threshold, and for the rest.
    pub next: [u32; 2],
}

impl Node {
    /// `slot` says which of a named address's links belongs to this rule set.
    pub const fn header(unnamed: u32, slot: u32) -> Self {
        Self {
            field: 0,
            threshold: 0,
            next: [unnamed, slot],
        }
    }

    /// Where the walk starts, if `self` is the header.
    #[inline]
    pub const fn start(&self, named: Option<&Links>) -> u32 {
        match named {
            Some(links) => links.slots[(self.next[1] & 1) as usize],
            None => self.next[0],
        }
    }
}

/// A named address's first link in the current rule set and in the one being prepared, so that one
/// write switches the rules and every address together.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Links {
    pub slots: [u32; 2],
}

/// The numbers that describe a flow, in the order in which a walk meets them. The destination is
/// early, so that its large table is stored once. An IPv4 address has only its fourth word.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Field {
    IsV4,
    Destination0,
    Destination1,
    Destination2,
    Destination3,
    Protocol,
    DestinationPort,
    Interface,
    MacHigh,
    MacLow,
    Source0,
    Source1,
    Source2,
    Source3,
    SourcePort,
}

/// A value for each [`Field`], padded to a power of two.
#[repr(C)]
pub struct Fields {
    values: [u32; 16],
}

impl Fields {
    #[inline]
    pub fn describe(&mut self, flow: &FlowKey, from: &Hop, interface_tag: u32) {
        let [_, _, _, high, middle, low] = from.macs;
        let pair = |bytes: u16| u32::from(u16::from_be(bytes));
        let mut set = |field: Field, value: u32| self.values[field as usize] = value;
        set(Field::IsV4, flow.remote.is_v4().into());
        set(Field::Destination0, u32::from_be(flow.remote.words[0]));
        set(Field::Destination1, u32::from_be(flow.remote.words[1]));
        set(Field::Destination2, u32::from_be(flow.remote.words[2]));
        set(Field::Destination3, u32::from_be(flow.remote.words[3]));
        set(Field::Protocol, flow.protocol);
        set(Field::DestinationPort, flow.remote_port.into());
        set(Field::Interface, interface_tag);
        set(Field::MacHigh, pair(high));
        set(Field::MacLow, pair(middle) << 16 | pair(low));
        set(Field::Source0, u32::from_be(flow.client.words[0]));
        set(Field::Source1, u32::from_be(flow.client.words[1]));
        set(Field::Source2, u32::from_be(flow.client.words[2]));
        set(Field::Source3, u32::from_be(flow.client.words[3]));
        set(Field::SourcePort, flow.client_port.into());
    }

    /// The link that this flow takes out of `node`.
    #[inline]
    pub fn follow(&self, node: &Node) -> u32 {
        let value = self.values[(node.field & 15) as usize];
        node.next[usize::from(value >= node.threshold)]
    }
}

/// Stands for an interface's name (by FNV-1a), which unlike its index survives its re-creation.
pub fn interface_tag(name: &str) -> u32 {
    let mix = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    name.bytes().fold(0x811c_9dc5, mix)
}

map_types!(Node, Links);
