//! The destinations that are direct whatever the rules say.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use anytls_common::address::{Endpoint, TrieAddress};
use anytls_common::datapath::{MAX_LOCAL_PREFIXES, MAX_NODE_ENDPOINTS, locality};
use aya::maps::lpm_trie::Key;
use aya::maps::{LpmTrie, MapData};
use ipnet::IpNet;
use tracing::warn;

use super::network::{Framing, Link, Network, Route};
use super::programs::Object;
use super::published::Mirror;
use super::settings::LanSettings;
use crate::net::class::never_public;

/// Anything wider is a default route in disguise, such as a VPN's two halves.
const SHORTEST_PREFIX: u8 = 8;

pub fn trie_key(prefix: IpNet) -> Key<TrieAddress> {
    let (length, data) = TrieAddress::prefix(prefix.network(), prefix.prefix_len());
    Key::new(length, data)
}

pub struct LocalPrefixes {
    map: LpmTrie<MapData, TrieAddress, u32>,
    stored: HashMap<IpNet, u32>,
    overflowed: bool,
}

impl LocalPrefixes {
    pub fn new(object: &mut Object) -> Result<Self> {
        let map = object.take_map("anytls_local")?;
        Ok(Self {
            map,
            stored: HashMap::new(),
            overflowed: false,
        })
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let covering = self
            .stored
            .iter()
            .filter(|(prefix, _)| prefix.contains(&address));
        let longest = covering.max_by_key(|(prefix, _)| prefix.prefix_len());
        longest.is_some_and(|(_, value)| *value != locality::RULED)
    }

    pub fn update(&mut self, network: &Network, settings: &LanSettings) -> Result<()> {
        // Half the map, since new prefixes go in before old ones come out.
        let limit = MAX_LOCAL_PREFIXES / 2;
        let mut all = prefixes(network, &settings.links(network), &settings.ruled).into_iter();
        // Where a network of the host's is a whole private range, the later entry counts.
        let wanted: HashMap<IpNet, u32> = all.by_ref().take(limit).collect();
        if all.next().is_some() && !std::mem::replace(&mut self.overflowed, true) {
            warn!("more than {limit} local addresses and routes: the rest follow the rules");
        }
        // A link-local address means nothing in the daemon's namespace.
        let is_routable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let own = network.addresses.iter().map(|address| address.own);
        let own = own.filter(|ip| settings.takes_own_dns && is_routable(ip));
        let for_dns: HashSet<IpNet> = own.map(IpNet::from).collect();
        for (&prefix, &value) in &wanted {
            let value = if for_dns.contains(&prefix) {
                locality::DIRECT_BUT_FOR_DNS
            } else {
                value
            };
            if self.stored.get(&prefix) != Some(&value) {
                let inserted = self.map.insert(&trie_key(prefix), value, 0);
                inserted.with_context(|| format!("cannot mark {prefix} as local"))?;
                self.stored.insert(prefix, value);
            }
        }
        let map = &mut self.map;
        self.stored.retain(|prefix, _| {
            wanted.contains_key(prefix) || map.remove(&trie_key(*prefix)).is_err()
        });
        Ok(())
    }
}

/// The most important first.
fn prefixes(network: &Network, lan: &[&Link], ruled: &[IpNet]) -> Vec<(IpNet, u32)> {
    let uplinks: HashSet<u32> = network.uplinks().collect();
    let is_local = move |route: &&Route| {
        let Some(link) = route.link.and_then(|index| network.link_at(index)) else {
            return false;
        };
        let is_on_link = route.gateway.is_none() && link.framing == Framing::Ethernet;
        let is_lan = lan.iter().any(|lan| lan.index == link.index);
        is_on_link || (is_lan && !uplinks.contains(&link.index))
    };
    let own = network
        .addresses
        .iter()
        .flat_map(|address| [address.own.into(), address.neighbours]);
    let routed = network
        .routes
        .iter()
        .filter(is_local)
        .map(|route| route.destination);
    let learned: Vec<IpNet> = own
        .chain(routed)
        .filter(|prefix| prefix.prefix_len() >= SHORTEST_PREFIX)
        .collect();
    let ruled = ruled
        .iter()
        .filter(|it| !learned.iter().any(|own| own.contains(*it)));
    let private = never_public().map(|prefix| (prefix, locality::PRIVATE));
    private
        .chain(learned.iter().map(|prefix| (*prefix, locality::DIRECT)))
        .chain(ruled.map(|prefix| (*prefix, locality::RULED)))
        .collect()
}

/// The nodes' addresses and ports: a device with a client of its own is not tunnelled twice.
pub struct NodeEndpoints(Mirror<Endpoint, u32>);

impl NodeEndpoints {
    pub fn new(object: &mut Object) -> Result<Self> {
        Mirror::new(object, "anytls_servers", MAX_NODE_ENDPOINTS).map(Self)
    }

    pub fn contains(&self, endpoint: SocketAddr) -> bool {
        let (address, port) = (endpoint.ip().into(), endpoint.port().into());
        self.0.contains(&Endpoint { address, port })
    }

    pub fn replace(&mut self, endpoints: &[SocketAddr]) -> Result<()> {
        self.0.replace(endpoints.iter().map(|endpoint| {
            let (address, port) = (endpoint.ip().into(), endpoint.port().into());
            (Endpoint { address, port }, 1)
        }))
    }
}
