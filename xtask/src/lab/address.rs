//! The lab's addresses, all from the ranges kept for documentation.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The router's interface towards the LAN.
pub const LAN_INTERFACE: &str = "lan0";
/// The router's interface towards the internet.
pub const WAN_INTERFACE: &str = "wan0";

/// The LAN device: 192.0.2.2 and `2001:db8:1::2`.
pub const CLIENT: Dual = on_lan(2);
/// The router as the LAN sees it: 192.0.2.1 and `2001:db8:1::1`.
pub const ROUTER: Dual = on_lan(1);
/// The router as the internet sees it: 198.51.100.2 and `2001:db8:2::2`.
pub const WAN: Dual = Dual::new([198, 51, 100], 2, 2);
/// The router's next hop: 198.51.100.1 and `2001:db8:2::1`.
pub const ISP: Dual = Dual::new([198, 51, 100], 2, 1);
/// The usual origin: 203.0.113.10 and `2001:db8:f::a`.
pub const ORIGIN: Dual = far(10);
/// 203.0.113.11 and `2001:db8:f::b`.
pub const ORIGIN_B: Dual = far(11);
/// 203.0.113.12 and `2001:db8:f::c`.
pub const ORIGIN_C: Dual = far(12);
/// Where [`Service::ThirdParty`](super::Service::ThirdParty) answers from.
pub const STRANGER: Dual = far(66);
/// What every host's `/etc/resolv.conf` names. Nothing listens there until a test does.
pub const RESOLVER: Dual = far(53);

/// One host's address in each family. Iterating yields IPv4, then IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dual {
    pub v4: IpAddr,
    pub v6: IpAddr,
}

/// An address on the LAN's segment.
pub const fn on_lan(host: u8) -> Dual {
    Dual::new([192, 0, 2], 1, host)
}

/// An address on the internet, which answers to all of them. Servers take 101 and up.
pub const fn far(host: u8) -> Dual {
    Dual::new([203, 0, 113], 0xf, host)
}

impl Dual {
    const fn new([a, b, c]: [u8; 3], subnet: u16, host: u8) -> Self {
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, subnet, 0, 0, 0, 0, host as u16);
        Self {
            v4: IpAddr::V4(Ipv4Addr::new(a, b, c, host)),
            v6: IpAddr::V6(v6),
        }
    }

    /// The address in the same family as `other`.
    pub fn like(self, other: IpAddr) -> IpAddr {
        if other.is_ipv4() { self.v4 } else { self.v6 }
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.like(address) == address
    }
}

impl IntoIterator for Dual {
    type Item = IpAddr;
    type IntoIter = std::array::IntoIter<IpAddr, 2>;

    fn into_iter(self) -> Self::IntoIter {
        [self.v4, self.v6].into_iter()
    }
}
