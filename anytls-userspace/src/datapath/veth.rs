//! The veth pair between the host and the private namespace, and the routes on its inner side.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result, ensure};
use anytls_common::datapath::INNER_MAC;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkMessage,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric,
    RouteProtocol, RouteScope, RouteType,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::Problem;
use super::attach::{Hook, Method};
use super::namespace::{Namespace, try_sysctl};
use super::netlink::{CREATE, CREATE_OR_REPLACE, EXISTING, Netlink, tolerate};
use super::network::{self, Link};
use super::programs::Object;
use super::sockets::has_ipv6;

pub const HOST_END: &str = "anytls0";
const INNER_END: &str = "lan";
const LOOPBACK: u32 = 1;
/// Whatever a LAN interface takes in must fit. The routes set the size of what goes out.
const MTU: u32 = 65_535;
const IPV6_MIN_MTU: u32 = 1280;
const DELIVER_LOCALLY: u8 = 100;
/// A gateway that nobody has: with ARP off it makes one neighbour entry serve every client.
const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

pub struct Veth {
    pub host_end: Link,
    inner_index: u32,
    inner: Netlink,
    reply_mtu: Option<u32>,
}

impl Veth {
    /// Replaces any earlier pair. The new one carries nothing until `set_reply_mtu`.
    pub fn create(
        host: &mut Netlink,
        namespace: &Namespace,
        object: &Object,
        method: Method,
    ) -> Result<Self> {
        remove(host)?;
        host.change(libc::RTM_NEWLINK, CREATE, &pair(namespace))
            .map_err(|error| {
                Problem::refused(
                    "create a veth pair",
                    &error,
                    "install kmod-veth (CONFIG_VETH)",
                )
            })?;
        try_sysctl(&format!("ipv6/conf/{HOST_END}/disable_ipv6"), "1");
        let host_end = find(host, HOST_END)?.context("the new veth is gone")?;
        method.attach(
            host,
            &host_end,
            Hook::Ingress,
            object.program("anytls_reply")?,
        )?;
        set_up(host, host_end.index, LinkFlags::Noarp)?;

        let (inner, inner_index) = namespace.enter(|| {
            let mut inner = Netlink::open()?;
            let end = find(&mut inner, INNER_END)?.context("the new veth is gone")?;
            method.attach(
                &mut inner,
                &end,
                Hook::Egress,
                object.program("anytls_port")?,
            )?;
            set_up(&mut inner, LOOPBACK, LinkFlags::empty())?;
            set_up(&mut inner, end.index, LinkFlags::Noarp)?;
            for family in families() {
                deliver_locally(&mut inner, family).map_err(|error| {
                    let remedy = "use a kernel built with CONFIG_IP_MULTIPLE_TABLES and \
                                  CONFIG_IPV6_MULTIPLE_TABLES";
                    Problem::refused("add a routing rule", &error, remedy)
                })?;
            }
            Ok((inner, end.index))
        })?;
        Ok(Self {
            host_end,
            inner_index,
            inner,
            reply_mtu: None,
        })
    }

    /// Routes replies out of the namespace, in packets that fit `mtu`.
    pub fn set_reply_mtu(&mut self, mtu: u32) -> Result<()> {
        if self.reply_mtu == Some(mtu) {
            return Ok(());
        }
        for family in families() {
            let (gateway, mtu) = match family {
                AddressFamily::Inet => (RouteAddress::Inet(GATEWAY_V4), mtu),
                _ => (RouteAddress::Inet6(GATEWAY_V6), mtu.max(IPV6_MIN_MTU)),
            };
            let mut route = default_route(family, RouteHeader::RT_TABLE_MAIN, self.inner_index);
            route.header.flags = RouteFlags::Onlink;
            route.attributes.extend([
                RouteAttribute::Gateway(gateway),
                RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]),
            ]);
            let added = self
                .inner
                .change(libc::RTM_NEWROUTE, CREATE_OR_REPLACE, &route);
            added.context("cannot route replies to the LAN")?;
        }
        self.reply_mtu = Some(mtu);
        Ok(())
    }
}

/// Deletes the pair, and returns whether there was one.
pub fn remove(host: &mut Netlink) -> Result<bool> {
    let Some(link) = find(host, HOST_END)? else {
        return Ok(false);
    };
    ensure!(
        link.is_veth,
        "an interface that is not ours is named {HOST_END}: rename it"
    );
    let header = LinkHeader {
        index: link.index,
        ..LinkHeader::default()
    };
    // A dead daemon's namespace may be taking it along at this moment.
    tolerate(
        host.change(libc::RTM_DELLINK, EXISTING, &header),
        &[libc::ENODEV],
    )
    .with_context(|| format!("cannot delete {HOST_END}"))?;
    Ok(true)
}

fn find(netlink: &mut Netlink, name: &str) -> io::Result<Option<Link>> {
    Ok(network::links(netlink)?
        .into_iter()
        .find(|link| link.name == name))
}

fn families() -> impl Iterator<Item = AddressFamily> {
    std::iter::once(AddressFamily::Inet).chain(has_ipv6().then_some(AddressFamily::Inet6))
}

fn pair(namespace: &Namespace) -> LinkMessage {
    let end = |name: &str| {
        let mut link = LinkMessage::default();
        link.attributes = vec![
            LinkAttribute::IfName(name.into()),
            LinkAttribute::Mtu(MTU),
            LinkAttribute::NumTxQueues(1),
            LinkAttribute::NumRxQueues(1),
        ];
        link
    };
    let mut inner = end(INNER_END);
    inner.attributes.extend([
        LinkAttribute::Address(INNER_MAC.into()),
        LinkAttribute::NetNsFd(namespace.as_fd().as_raw_fd()),
    ]);
    let mut host = end(HOST_END);
    host.attributes.push(LinkAttribute::LinkInfo(vec![
        LinkInfo::Kind(InfoKind::Veth),
        LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(inner))),
    ]));
    host
}

fn set_up(netlink: &mut Netlink, index: u32, also: LinkFlags) -> Result<()> {
    let flags = LinkFlags::Up | also;
    let header = LinkHeader {
        index,
        flags,
        change_mask: flags,
        ..LinkHeader::default()
    };
    let changed = netlink.change(libc::RTM_SETLINK, EXISTING, &header);
    changed.context("cannot bring the veth up")
}

/// Whatever comes in through the veth is for this namespace, whatever its destination.
fn deliver_locally(inner: &mut Netlink, family: AddressFamily) -> io::Result<()> {
    let mut route = default_route(family, DELIVER_LOCALLY, LOOPBACK);
    route.header.kind = RouteType::Local;
    route.header.scope = RouteScope::Host;
    inner.change(libc::RTM_NEWROUTE, CREATE_OR_REPLACE, &route)?;

    let mut rule = RuleMessage::default();
    rule.header.family = family;
    rule.header.table = DELIVER_LOCALLY;
    rule.header.action = RuleAction::ToTable;
    rule.attributes = vec![
        RuleAttribute::Priority(1),
        RuleAttribute::Iifname(INNER_END.into()),
    ];
    tolerate(
        inner.change(libc::RTM_NEWRULE, CREATE, &rule),
        &[libc::EEXIST],
    )
}

fn default_route(family: AddressFamily, table: u8, link: u32) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = family;
    route.header.table = table;
    route.header.protocol = RouteProtocol::Static;
    route.header.kind = RouteType::Unicast;
    route.attributes.push(RouteAttribute::Oif(link));
    route
}
