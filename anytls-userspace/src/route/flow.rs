//! What the rules are asked about.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};

use crate::config::Network;

#[derive(Clone, Copy, Debug)]
pub struct Flow<'a> {
    pub network: Network,
    pub source: SocketAddr,
    pub mac: Option<[u8; 6]>,
    /// The LAN interface that it came in on.
    pub interface: Option<&'a str>,
    /// The destination's address, unless the client gave only a name.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The destination's name, in any case.
    pub name: Option<&'a str>,
}

impl<'a> Flow<'a> {
    pub fn new(network: Network, source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            network,
            source,
            mac: None,
            interface: None,
            address: Some(destination.ip()),
            port: destination.port(),
            name: None,
        }
    }

    pub fn to_name(network: Network, source: SocketAddr, name: &'a str, port: u16) -> Self {
        Self {
            network,
            source,
            mac: None,
            interface: None,
            address: None,
            port,
            name: Some(name),
        }
    }
}

/// The LAN device that asks for a name.
#[derive(Clone, Copy, Debug)]
pub struct Client<'a> {
    pub address: IpAddr,
    pub mac: Option<[u8; 6]>,
    pub interface: Option<&'a str>,
}

/// What is known of a flow. By default, nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Facts<'a> {
    pub name: Fact<&'a str>,
    pub destination: Fact<IpAddr>,
    /// The destination is unknown for want of a DNS lookup, which `no-resolve` declines.
    pub is_unresolved: bool,
    pub destination_port: Fact<u16>,
    pub network: Fact<Network>,
    pub source: Fact<IpAddr>,
    pub source_port: Fact<u16>,
    pub mac: Fact<[u8; 6]>,
    pub interface: Fact<&'a str>,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Fact<T> {
    Is(T),
    /// The flow has none, so nothing matches it.
    Absent,
    #[default]
    Unknown,
}

impl<T> From<Option<T>> for Fact<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Absent, Self::Is)
    }
}

impl<'a> Facts<'a> {
    /// `name` stands in for the flow's own, which may need [`normal_name`].
    pub fn of(flow: &Flow<'a>, name: Fact<&'a str>) -> Self {
        Self {
            name,
            destination: flow.address.map(|address| address.to_canonical()).into(),
            is_unresolved: false,
            destination_port: Fact::Is(flow.port),
            network: Fact::Is(flow.network),
            source: Fact::Is(flow.source.ip().to_canonical()),
            source_port: Fact::Is(flow.source.port()),
            mac: flow.mac.into(),
            interface: flow.interface.into(),
        }
    }

    pub fn of_client(client: &Client<'a>) -> Self {
        Self {
            source: Fact::Is(client.address.to_canonical()),
            mac: client.mac.into(),
            interface: client.interface.into(),
            ..Self::default()
        }
    }
}

/// In lower case, with no dot at its end.
pub(super) fn normal_name(name: &str) -> Cow<'_, str> {
    let name = name.strip_suffix('.').unwrap_or(name);
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        return name.to_ascii_lowercase().into();
    }
    name.into()
}
