//! What is known of a flow: what the rules are asked about, and what the list of flows shows.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::config::Network;
use crate::net::Address;

#[derive(Clone, Debug)]
pub struct Metadata {
    pub inbound_kind: InboundKind,
    pub network: Network,
    pub source: SocketAddr,
    /// The source's. Like `interface`, it is looked up only if a rule asks for it.
    pub mac: Option<[u8; 6]>,
    /// The LAN interface that the flow came in on.
    pub interface: Option<Arc<str>>,
    /// The destination's, unless the client gave only a name. For UDP, the first datagram's.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The destination's, in any case: given by the client, sniffed, or known from a DNS answer.
    pub name: Option<Arc<str>>,
}

/// How a flow came in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InboundKind {
    Lan,
    Http,
    Socks,
}

impl Metadata {
    pub fn new(
        inbound_kind: InboundKind,
        network: Network,
        source: SocketAddr,
        destination: &Address,
    ) -> Self {
        let (address, name, port) = match destination {
            Address::Ip(address) => (Some(address.ip()), None, address.port()),
            Address::Name(name, port) => (None, Some(name.as_str().into()), *port),
        };
        Self {
            inbound_kind,
            network,
            source,
            mac: None,
            interface: None,
            address,
            port,
            name,
        }
    }
}
