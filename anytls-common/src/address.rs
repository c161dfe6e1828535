//! Addresses of both families in one shape.

use core::net::{IpAddr, Ipv6Addr};

/// An IPv6 address, or an IPv4 address mapped into `::ffff:0:0/96`, in network byte order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Address {
    pub words: [u32; 4],
}

impl Address {
    const MAPPED: u32 = 0xffff_u32.to_be();

    /// Maps an IPv4 address that is in network byte order.
    #[inline]
    pub const fn mapped(v4: u32) -> Self {
        Self {
            words: [0, 0, Self::MAPPED, v4],
        }
    }

    /// Equality without the call to `memcmp` that `==` may become.
    #[inline]
    pub const fn is(&self, other: &Self) -> bool {
        let (a, b) = (&self.words, &other.words);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }

    #[inline]
    pub const fn is_v4(&self) -> bool {
        self.words[0] | self.words[1] == 0 && self.words[2] == Self::MAPPED
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let octets = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let (words, _) = octets.as_chunks();
        Self {
            words: core::array::from_fn(|i| u32::from_ne_bytes(words[i])),
        }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        let octets: [u8; 16] = core::array::from_fn(|i| address.words[i / 4].to_ne_bytes()[i % 4]);
        Ipv6Addr::from(octets).to_canonical()
    }
}

/// What a prefix trie matches on. The family comes first, so that `::/0` covers no IPv4 address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrieAddress {
    pub is_v4: u32,
    pub address: Address,
}

impl TrieAddress {
    /// The prefix length that matches one address.
    pub const BITS: u32 = 160;

    #[inline]
    pub const fn new(address: Address) -> Self {
        Self {
            is_v4: address.is_v4() as u32,
            address,
        }
    }

    /// The trie's prefix length and data for `network/length`.
    pub fn prefix(network: IpAddr, length: u8) -> (u32, Self) {
        let width = if network.is_ipv4() { 32 } else { 128 };
        let data = Self {
            is_v4: network.is_ipv4().into(),
            address: network.into(),
        };
        (Self::BITS - width + u32::from(length), data)
    }
}

/// An address and a port.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    pub address: Address,
    /// In host byte order.
    pub port: u32,
}

map_types!(Address, TrieAddress, Endpoint);
