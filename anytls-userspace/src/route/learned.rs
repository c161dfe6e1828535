//! The names that DNS answers have given to addresses.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anytls_common::rules::MAX_NAMED_ADDRESSES;
use tokio::time::Instant;

use super::facts::{DeviceId, Fact};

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

/// The most recently asked for is last.
#[derive(Default)]
pub struct AddressNames(Vec<Entry>);

pub(super) struct Entry {
    /// `None` stands for all that found no room.
    pub name: Option<Arc<str>>,
    pub expiry: Instant,
    /// The one device that has asked for it; `None` if several have, or any in an earlier run.
    pub device: Option<DeviceId>,
}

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

    /// Returns whether the address has gained a name, which is then its last.
    pub(super) fn insert(&mut self, address: IpAddr, mut entry: Entry) -> bool {
        let names = &mut self.addresses.entry(address).or_default().0;
        let position = |name: &Option<Arc<str>>| names.iter().position(|it| it.name == *name);
        if names.len() >= MAX_NAMES_PER_ADDRESS && position(&entry.name).is_none() {
            entry.name = None;
        }
        let earlier = position(&entry.name).map(|index| names.remove(index));
        if let Some(earlier) = &earlier {
            entry.expiry = entry.expiry.max(earlier.expiry);
            entry.device = entry.device.filter(|_| entry.device == earlier.device);
        } else {
            names.reserve_exact(1);
            self.bytes += entry.cost();
        }
        names.push(entry);
        earlier.is_none()
    }

    /// At a limit, the device that holds most loses the names that would expire first: enough to
    /// make the search rare, and few enough not to hold up the answer that waits. Returns the
    /// addresses that lost a name.
    pub fn make_room(&mut self) -> Vec<IpAddr> {
        let mut changed = Vec::new();
        while self.addresses.len() >= MAX_NAMED_ADDRESSES || self.bytes >= MAX_BYTES {
            let mut held = HashMap::<_, usize>::new();
            for (_, entry) in self.entries() {
                *held.entry(entry.device).or_default() += entry.cost();
            }
            let Some((device, _)) = held.into_iter().max_by_key(|(_, bytes)| *bytes) else {
                break;
            };
            let own = self.entries().filter(|(_, entry)| entry.device == device);
            let mut order: Vec<_> = own.map(|(address, it)| (it.expiry, address)).collect();
            let last = order.len() / 128;
            order.select_nth_unstable(last);
            for &(expiry, address) in &order[..=last] {
                let Some(names) = self.addresses.get_mut(&address) else {
                    continue;
                };
                self.bytes -= names.remove(|it| it.device == device && it.expiry <= expiry);
                if names.0.is_empty() {
                    self.addresses.remove(&address);
                }
                changed.push(address);
            }
        }
        changed
    }

    /// Returns the addresses that lost a name.
    pub fn expire(&mut self) -> Vec<IpAddr> {
        let now = Instant::now();
        let mut changed = Vec::new();
        self.addresses.retain(|address, names| {
            let freed = names.remove(|entry| entry.expiry <= now);
            if freed > 0 {
                self.bytes -= freed;
                changed.push(*address);
            }
            !names.0.is_empty()
        });
        self.addresses.shrink_to(2 * self.addresses.len());
        changed
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (IpAddr, &Entry)> {
        (self.iter()).flat_map(|(address, names)| names.0.iter().map(move |it| (address, it)))
    }
}

impl AddressNames {
    pub fn latest(&self) -> Option<&Arc<str>> {
        self.0.iter().rev().find_map(|entry| entry.name.as_ref())
    }

    pub fn contains(&self, name: &str) -> bool {
        (self.0.iter()).any(|entry| entry.name.as_deref() == Some(name))
    }

    pub fn facts(&self) -> impl DoubleEndedIterator<Item = Fact<&str>> {
        (self.0.iter()).map(|entry| entry.name.as_deref().map_or(Fact::Unknown, Fact::Is))
    }

    /// Returns the bytes that this frees.
    fn remove(&mut self, is_unwanted: impl Fn(&Entry) -> bool) -> usize {
        let removed = self.0.extract_if(.., |entry| is_unwanted(entry));
        removed.map(|entry| entry.cost()).sum()
    }
}

impl Entry {
    fn cost(&self) -> usize {
        BYTES_PER_NAME + self.name.as_deref().map_or(0, str::len)
    }
}
