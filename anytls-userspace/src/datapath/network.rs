//! The host's links, addresses and routes at one moment.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::Emitable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::AddressHeader;
use netlink_packet_route::link::{LinkFlags, LinkHeader};
use netlink_packet_route::route::{RouteHeader, RouteType};

use super::netlink::{Netlink, attribute, number, text};

const IFLA_IFNAME: u16 = 3;
const IFLA_MTU: u16 = 4;
const IFLA_MASTER: u16 = 10;
const IFLA_LINKINFO: u16 = 18;
const IFLA_INFO_KIND: u16 = 1;
const RTA_VIA: u16 = 18;
const ARPHRD_RAWIP: u16 = 519;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    /// No link header, as on tun and `WireGuard` devices.
    RawIp,
    Other,
}

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub framing: Framing,
    pub mtu: u32,
    pub is_up: bool,
    pub is_veth: bool,
    /// The bridge or bond that it is a port of.
    pub controller: Option<u32>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct HostAddress {
    pub own: IpAddr,
    pub link: u32,
    /// The subnet, or the peer of a point-to-point link.
    pub neighbours: IpNet,
}

/// A unicast route.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub destination: IpNet,
    pub link: Option<u32>,
    pub gateway: Option<IpAddr>,
    table: u8,
    /// Among them, whether the link has lost its carrier.
    flags: u32,
}

pub struct Network {
    pub links: Vec<Link>,
    pub addresses: Vec<HostAddress>,
    pub routes: Vec<Route>,
}

impl Network {
    pub fn read(netlink: &mut Netlink) -> io::Result<Self> {
        Ok(Self {
            links: links(netlink)?,
            addresses: netlink.dump(libc::RTM_GETADDR, &AddressHeader::default(), read_address)?,
            routes: netlink.dump(libc::RTM_GETROUTE, &RouteHeader::default(), read_route)?,
        })
    }

    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn link_at(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    /// The links with an address or a route, other than those that IPv6 gives every link.
    pub fn routed(&self) -> HashSet<u32> {
        let counts = |ip: IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast());
        let addresses = self.addresses.iter().filter(|it| counts(it.own));
        let routes = self
            .routes
            .iter()
            .filter(|it| counts(it.destination.addr()));
        (addresses
            .map(|it| it.link)
            .chain(routes.filter_map(|it| it.link)))
        .collect()
    }

    /// The links that lead to the internet.
    pub fn uplinks(&self) -> impl Iterator<Item = u32> {
        let is_default = |route: &&Route| route.destination.prefix_len() == 0;
        self.routes
            .iter()
            .filter(is_default)
            .filter_map(|route| route.link)
    }
}

pub fn links(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    netlink.dump(libc::RTM_GETLINK, &LinkHeader::default(), read_link)
}

fn read_link(message: &[u8]) -> Option<Link> {
    let header = LinkHeader::parse(message).ok()?;
    let get = |kind| attribute(message.get(header.buffer_len()..)?, kind);
    let kind = get(IFLA_LINKINFO).and_then(|info| text(attribute(info, IFLA_INFO_KIND)?));
    Some(Link {
        index: header.index,
        name: text(get(IFLA_IFNAME)?)?.to_owned(),
        framing: match header.link_layer_type.into() {
            libc::ARPHRD_ETHER => Framing::Ethernet,
            libc::ARPHRD_NONE
            | libc::ARPHRD_PPP
            | libc::ARPHRD_TUNNEL
            | libc::ARPHRD_TUNNEL6
            | libc::ARPHRD_SIT
            | ARPHRD_RAWIP => Framing::RawIp,
            _ => Framing::Other,
        },
        mtu: number(get(IFLA_MTU)?)?,
        is_up: header.flags.contains(LinkFlags::Up),
        is_veth: kind == Some("veth"),
        controller: get(IFLA_MASTER).and_then(number),
    })
}

fn read_address(message: &[u8]) -> Option<HostAddress> {
    let header = AddressHeader::parse(message).ok()?;
    let get = |kind| ip(attribute(message.get(header.buffer_len()..)?, kind)?);
    let address = get(libc::IFA_ADDRESS)?;
    Some(HostAddress {
        link: header.index,
        own: get(libc::IFA_LOCAL).unwrap_or(address),
        neighbours: IpNet::new(address, header.prefix_len).ok()?.trunc(),
    })
}

fn read_route(message: &[u8]) -> Option<Route> {
    let header = RouteHeader::parse(message).ok()?;
    let get = |kind| attribute(message.get(header.buffer_len()..)?, kind);
    let anywhere = match (header.kind, header.address_family) {
        (RouteType::Unicast, AddressFamily::Inet) => Ipv4Addr::UNSPECIFIED.into(),
        (RouteType::Unicast, AddressFamily::Inet6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let destination = get(libc::RTA_DST).and_then(ip).unwrap_or(anywhere);
    // A gateway of the other family comes after its family's number.
    let gateway = get(libc::RTA_GATEWAY).or_else(|| get(RTA_VIA)?.get(2..));
    Some(Route {
        destination: IpNet::new(destination, header.destination_prefix_length).ok()?,
        link: get(libc::RTA_OIF).and_then(number),
        gateway: gateway.and_then(ip),
        table: header.table,
        flags: header.flags.bits(),
    })
}

fn ip(value: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
    v4.or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from))
        .ok()
}
