//! What the rules know of a flow, which before it exists may be only a part of its metadata.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::num::NonZeroU64;

use crate::config::Network;
use crate::flow::Metadata;

/// The LAN device that asks for a name.
#[derive(Clone, Copy, Debug)]
pub struct Asker<'a> {
    pub address: IpAddr,
    pub mac: Option<[u8; 6]>,
    pub interface: Option<&'a str>,
}

/// Tells devices apart when a table is shared out among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct DeviceId(NonZeroU64);

impl DeviceId {
    /// By MAC address if it can, since a device may have any number of IPv6 addresses. All that ask
    /// through a forwarder on the router are one.
    pub fn of(asker: Option<&Asker<'_>>) -> Self {
        let mut hasher = DefaultHasher::new();
        asker.map(|it| it.mac.ok_or(it.address)).hash(&mut hasher);
        Self(NonZeroU64::MIN | hasher.finish())
    }
}

/// What is known of a flow. By default, nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Facts<'a> {
    pub name: Fact<&'a str>,
    pub destination: Fact<IpAddr>,
    /// The destination is unknown for want of a DNS lookup, which `no-resolve` declines.
    pub is_unresolved: bool,
    /// As in mihomo, `is_unresolved` ends after the first rule that needs the lookup.
    pub resolves_in_order: bool,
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
    pub fn of(flow: &'a Metadata, name: Fact<&'a str>) -> Self {
        Self {
            name,
            destination: flow.address.map(|address| address.to_canonical()).into(),
            is_unresolved: false,
            resolves_in_order: false,
            destination_port: Fact::Is(flow.port),
            network: Fact::Is(flow.network),
            source: Fact::Is(flow.source.ip().to_canonical()),
            source_port: Fact::Is(flow.source.port()),
            mac: flow.mac.into(),
            interface: flow.interface.as_deref().into(),
        }
    }

    /// For a destination that is known by name. Its address, if any, is from our own lookup, which
    /// may be a lie and must not match the `no-resolve` rules that the name has already passed.
    pub fn by_name(self) -> Self {
        Self {
            is_unresolved: true,
            resolves_in_order: true,
            ..self
        }
    }

    pub fn of_asker(asker: &Asker<'a>) -> Self {
        Self {
            source: Fact::Is(asker.address.to_canonical()),
            mac: asker.mac.into(),
            interface: asker.interface.into(),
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
