//! The addresses that a name may get. They follow from the name alone, so that it gets the same
//! one after a reboot. Clients hold them across upgrades: the arithmetic must never change.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use ring::digest::{SHA256, digest};

/// A range is at most three quarters full, so all of these are taken for one name in 10^8.
const CANDIDATES: u128 = 64;
/// mihomo keeps a range's first addresses for itself, and people set them as their DNS server.
const RESERVED: u128 = 4;

/// Best first.
pub fn candidates(name: &str, range: IpNet) -> impl Iterator<Item = IpAddr> + Clone + use<> {
    let hash = digest(&SHA256, name.as_bytes());
    let (halves, _) = hash.as_ref().as_chunks();
    // An odd step visits every address of a small range.
    let (first, step) = (
        u128::from_be_bytes(halves[0]),
        u128::from_be_bytes(halves[1]) | 1,
    );
    let hosts = (0..CANDIDATES).map(move |n| first.wrapping_add(step.wrapping_mul(n)));
    let hosts = hosts.map(move |host| host & last_host(range));
    (hosts.filter(|host| *host >= RESERVED)).filter_map(move |host| match range.network() {
        // Some systems take these for a network's or a broadcast address.
        IpAddr::V4(network) => Some(network.to_bits() | u32::try_from(host).ok()?)
            .filter(|bits| !matches!(bits & 0xff, 0 | 0xff))
            .map(|bits| Ipv4Addr::from(bits).into()),
        IpAddr::V6(network) => Some(Ipv6Addr::from(network.to_bits() | host).into()),
    })
}

/// How many names the range can take.
pub fn capacity(range: IpNet) -> usize {
    let usable = last_host(range).saturating_sub(RESERVED);
    usize::try_from(usable - usable / 4).unwrap_or(usize::MAX)
}

fn last_host(range: IpNet) -> u128 {
    match range.hostmask() {
        IpAddr::V4(mask) => mask.to_bits().into(),
        IpAddr::V6(mask) => mask.to_bits(),
    }
}
