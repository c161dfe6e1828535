//! The addresses that are not on the public internet, and what each kind is for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// Loopback, or no address at all.
    Host,
    Private,
    /// Shared between an ISP's customers.
    CarrierNat,
    LinkLocal,
    Multicast,
    Reserved,
    /// Stands for IPv4 addresses, to a translator nearby.
    Nat64,
}

/// The first match counts.
const TABLE: [(IpNet, Class); 17] = [
    (v4([0, 0, 0, 0], 32), Class::Host),
    (v4([0, 0, 0, 0], 8), Class::Reserved),
    (v4([10, 0, 0, 0], 8), Class::Private),
    (v4([100, 64, 0, 0], 10), Class::CarrierNat),
    (v4([127, 0, 0, 0], 8), Class::Host),
    (v4([169, 254, 0, 0], 16), Class::LinkLocal),
    (v4([172, 16, 0, 0], 12), Class::Private),
    (v4([192, 168, 0, 0], 16), Class::Private),
    (v4([224, 0, 0, 0], 4), Class::Multicast),
    (v4([240, 0, 0, 0], 4), Class::Reserved),
    (v6(0, 127), Class::Host),
    (nat64(0, 96), Class::Nat64),
    (nat64(1, 48), Class::Nat64),
    (v6(0xfc00, 7), Class::Private),
    (v6(0xfe80, 10), Class::LinkLocal),
    (v6(0xfec0, 10), Class::Reserved),
    (v6(0xff00, 8), Class::Multicast),
];

/// The destinations that mean nothing on the internet, and that are direct unless a rule names them.
pub fn never_public() -> impl Iterator<Item = IpNet> {
    TABLE.into_iter().map(|(prefix, _)| prefix)
}

pub fn is_never_public(address: IpAddr) -> bool {
    class_of(address).is_some()
}

/// Loopback, `0.0.0.0` or `::`.
pub fn is_this_host(address: IpAddr) -> bool {
    class_of(address) == Some(Class::Host)
}

/// Whether a host with this address would be this one, or near it.
pub fn is_private(address: IpAddr) -> bool {
    class_of(address)
        .is_some_and(|class| !matches!(class, Class::Multicast | Class::Reserved | Class::Nat64))
}

/// Whether the prefix is not public, and yet could be a network that some node reaches.
pub fn may_be_behind_node(prefix: IpNet) -> bool {
    TABLE.iter().any(|(range, class)| {
        range.contains(&prefix)
            && matches!(class, Class::Private | Class::CarrierNat | Class::Nat64)
    })
}

/// What `GEOIP,lan` stands for, as in mihomo.
pub fn lan() -> impl Iterator<Item = IpNet> {
    TABLE
        .into_iter()
        .filter(|(_, class)| !matches!(class, Class::CarrierNat | Class::Reserved | Class::Nat64))
        .map(|(prefix, _)| prefix)
}

fn class_of(address: IpAddr) -> Option<Class> {
    let found = TABLE.iter().find(|(prefix, _)| prefix.contains(&address));
    found.map(|(_, class)| *class)
}

const fn v4([a, b, c, d]: [u8; 4], length: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length))
}

const fn v6(first: u16, length: u8) -> IpNet {
    let address = Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0);
    IpNet::V6(Ipv6Net::new_assert(address, length))
}

const fn nat64(third: u16, length: u8) -> IpNet {
    let address = Ipv6Addr::new(0x64, 0xff9b, third, 0, 0, 0, 0, 0);
    IpNet::V6(Ipv6Net::new_assert(address, length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_question_takes_its_own_classes() {
        // Never public, private, and in `GEOIP,lan`.
        for (address, expected) in [
            ("0.0.0.0", [true, true, true]),
            ("0.0.0.1", [true, false, false]),
            ("172.31.0.1", [true, true, true]),
            ("172.32.0.1", [false, false, false]),
            ("100.64.0.1", [true, true, false]),
            ("224.0.0.251", [true, false, true]),
            ("255.255.255.255", [true, false, false]),
            ("::1", [true, true, true]),
            ("fd00::1", [true, true, true]),
            ("fec0::1", [true, false, false]),
            ("64:ff9b::1", [true, false, false]),
            ("2001:db8::1", [false, false, false]),
        ] {
            let ip: IpAddr = address.parse().unwrap();
            let in_lan = lan().any(|prefix| prefix.contains(&ip));
            let found = [is_never_public(ip), is_private(ip), in_lan];
            assert_eq!(found, expected, "{address}");
        }
    }
}
