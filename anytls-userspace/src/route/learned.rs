//! The names that DNS answers have given to addresses.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anytls_common::rules::MAX_NAMED_ADDRESSES;
use tokio::time::Instant;

use super::facts::Fact;

/// Clients and the caches in front of them keep answers past their TTL.
pub const MARGIN: Duration = Duration::from_hours(2);
const MAX_TTL: Duration = Duration::from_hours(24);
const MAX_NAMES_PER_ADDRESS: usize = 256;
/// About 25,000 names of the usual length.
const MAX_BYTES: usize = 2 << 20;
const BYTES_PER_NAME: usize = 56;

#[derive(Default)]
pub struct Learned {
    addresses: HashMap<IpAddr, AddressNames>,
    bytes: usize,
}

/// The most recently asked for is last. `None` stands for all that found no room.
#[derive(Default)]
pub struct AddressNames(Vec<(Option<Arc<str>>, Instant)>);

impl Learned {
    pub const LONGEST: Duration = MAX_TTL.saturating_add(MARGIN);

    pub fn get(&self, address: IpAddr) -> Option<&AddressNames> {
        self.addresses.get(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &AddressNames)> {
        (self.addresses.iter()).map(|(address, names)| (*address, names))
    }

    /// One of the name's addresses, IPv4 for choice. It looks through them all.
    pub fn address_of(&self, name: &str) -> Option<IpAddr> {
        let matching = self.iter().filter(|(_, names)| names.contains(name));
        matching.map(|(address, _)| address).min()
    }

    /// When an answer with this TTL is forgotten.
    pub fn expiry(ttl: Duration) -> Instant {
        Instant::now() + ttl.min(MAX_TTL) + MARGIN
    }

    /// Returns what is new about the address, if anything: that name, or an unknown one.
    pub fn insert<'a>(
        &mut self,
        address: IpAddr,
        name: Option<&'a Arc<str>>,
        expiry: Instant,
    ) -> Option<Fact<&'a str>> {
        let names = &mut self.addresses.entry(address).or_default().0;
        let position = |name| names.iter().position(|(known, _)| known.as_ref() == name);
        let has_room = names.len() < MAX_NAMES_PER_ADDRESS;
        let name = name.filter(|_| has_room || position(name).is_some());
        if let Some(index) = position(name) {
            let (name, earlier) = names.remove(index);
            names.push((name, expiry.max(earlier)));
            return None;
        }
        names.reserve_exact(1);
        names.push((name.cloned(), expiry));
        self.bytes += cost(name);
        Some(fact(name))
    }

    /// At a limit, forgets the addresses that would expire first, and returns them. They are
    /// enough to make the search rare, and few enough not to hold up the answer that waits.
    pub fn make_room(&mut self) -> Vec<IpAddr> {
        if self.addresses.len() < MAX_NAMED_ADDRESSES && self.bytes < MAX_BYTES {
            return Vec::new();
        }
        let last_expiry = |names: &AddressNames| names.0.iter().map(|(_, expiry)| *expiry).max();
        let mut order: Vec<_> = (self.iter())
            .map(|(address, names)| (last_expiry(names), address))
            .collect();
        let last = order.len() / 128;
        order.select_nth_unstable(last);
        order.truncate(last + 1);
        for (_, address) in &order {
            let names = self.addresses.remove(address).unwrap_or_default().0;
            self.bytes -= (names.iter().map(|(name, _)| cost(name.as_ref()))).sum::<usize>();
        }
        order.into_iter().map(|(_, address)| address).collect()
    }

    /// Returns the addresses that lost a name.
    pub fn expire(&mut self) -> Vec<IpAddr> {
        let now = Instant::now();
        let mut changed = Vec::new();
        self.addresses.retain(|address, AddressNames(names)| {
            let expired = names.extract_if(.., |(_, expiry)| *expiry <= now);
            let freed: usize = expired.map(|(name, _)| cost(name.as_ref())).sum();
            if freed > 0 {
                self.bytes -= freed;
                changed.push(*address);
            }
            !names.is_empty()
        });
        self.addresses.shrink_to(2 * self.addresses.len());
        changed
    }
}

impl AddressNames {
    pub fn latest(&self) -> Option<&Arc<str>> {
        self.0.iter().rev().find_map(|(name, _)| name.as_ref())
    }

    pub fn contains(&self, name: &str) -> bool {
        (self.0.iter()).any(|(known, _)| known.as_deref() == Some(name))
    }

    pub fn facts(&self) -> impl Iterator<Item = Fact<&str>> {
        self.0.iter().map(|(name, _)| fact(name.as_ref()))
    }

    pub fn with_expiry(&self) -> &[(Option<Arc<str>>, Instant)] {
        &self.0
    }
}

fn fact(name: Option<&Arc<str>>) -> Fact<&str> {
    name.map_or(Fact::Unknown, |name| Fact::Is(name))
}

fn cost(name: Option<&Arc<str>>) -> usize {
    BYTES_PER_NAME + name.map_or(0, |name| name.len())
}
