//! Which name each fake address stands for.
//!
//! A client may use an address long after its TTL, so none is taken from its name while it is in
//! use. A device that has had its share is refused instead, and gets real addresses.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anytls_common::rules::MAX_FAKE_ADDRESSES;
use ipnet::IpNet;
use tokio::time::Instant;

use super::derive;
use crate::route::facts::DeviceId;

/// How long an address is kept after its last answer or flow.
pub const LIFETIME: Duration = Duration::from_hours(24);
/// The same, if only one device has asked for it and that device has had its share.
pub const CROWDED_LIFETIME: Duration = Duration::from_hours(1);
/// Between searches for room, each of which reads the whole table.
const SWEEP_PAUSE: Duration = Duration::from_secs(10);

/// An address, its name, and the time that it has left.
pub type Stored = (IpAddr, Arc<str>, Duration);

#[derive(Default)]
pub struct FakeTable {
    /// At most one of each family.
    ranges: Vec<IpNet>,
    /// Those outside `ranges` were given out under an earlier config.
    entries: HashMap<IpAddr, Entry>,
    usage: Usage,
    last_sweep: Option<Instant>,
}

struct Entry {
    name: Arc<str>,
    expiry: Instant,
    /// The first to ask for it; `None` if that was in an earlier run.
    device: Option<DeviceId>,
    /// Another device has asked for it too.
    is_shared: bool,
}

/// The weight of the entries that are within the ranges.
#[derive(Default)]
struct Usage {
    capacity: usize,
    total: usize,
    by_device: HashMap<Option<DeviceId>, usize>,
}

impl FakeTable {
    pub fn set_ranges(&mut self, ranges: Vec<IpNet>) {
        self.ranges = ranges;
        let mut former: Vec<_> = (self.former())
            .map(|address| (self.entries[&address].expiry, address))
            .collect();
        former.sort_unstable();
        for (_, address) in former.iter().rev().skip(MAX_FAKE_ADDRESSES) {
            self.entries.remove(address);
        }
        self.recount();
    }

    /// The name's address, and whether it is new. `is_usable` may rule addresses out.
    pub fn assign(
        &mut self,
        name: &str,
        range: IpNet,
        device: DeviceId,
        is_usable: impl Fn(IpAddr) -> bool,
    ) -> Option<(IpAddr, bool)> {
        let mut candidates = derive::candidates(name, range);
        let (expiry, device) = (Instant::now() + LIFETIME, Some(device));
        for address in candidates.clone() {
            if let Some(entry) = self.entries.get_mut(&address)
                && &*entry.name == name
                && is_usable(address)
            {
                entry.expiry = expiry;
                entry.is_shared |= entry.device.is_some() && entry.device != device;
                return Some((address, false));
            }
        }
        if !self.usage.has_room_for(device) {
            self.sweep();
        }
        if !self.usage.has_room_for(device) {
            return None;
        }
        let address = candidates.find(|it| !self.entries.contains_key(it) && is_usable(*it))?;
        let entry = Entry {
            name: name.into(),
            expiry,
            device,
            is_shared: false,
        };
        self.usage.add(&entry);
        self.entries.insert(address, entry);
        Some((address, true))
    }

    /// Counts as a use.
    pub fn name(&mut self, address: IpAddr) -> Option<Arc<str>> {
        let entry = self.entries.get_mut(&address)?;
        entry.expiry = Instant::now() + LIFETIME;
        Some(entry.name.clone())
    }

    pub fn get(&self, address: IpAddr) -> Option<(&Arc<str>, Instant)> {
        (self.entries.get(&address)).map(|entry| (&entry.name, entry.expiry))
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.entries.keys().copied()
    }

    pub fn range(&self, ipv6: bool) -> Option<IpNet> {
        (self.ranges.iter().copied()).find(|range| range.addr().is_ipv6() == ipv6)
    }

    pub fn range_of(&self, address: IpAddr) -> Option<IpNet> {
        (self.ranges.iter().copied()).find(|range| range.contains(&address))
    }

    /// Covers every address that a client may hold.
    pub fn prefixes(&self) -> impl Iterator<Item = IpNet> {
        (self.ranges.iter().copied()).chain(self.former().map(IpNet::from))
    }

    /// Takes the entries of an earlier run. Of two for one address, the later counts.
    pub fn restore(&mut self, entries: impl Iterator<Item = Stored>) {
        let now = Instant::now();
        for (address, name, left) in entries {
            let entry = Entry {
                name,
                expiry: now + left.min(LIFETIME),
                device: None,
                is_shared: false,
            };
            self.entries.insert(address, entry);
        }
        self.recount();
    }

    pub fn expire(&mut self) {
        let now = Instant::now();
        self.entries.retain(|_, entry| entry.expiry > now);
        self.entries.shrink_to(2 * self.entries.len());
        self.recount();
    }

    fn former(&self) -> impl Iterator<Item = IpAddr> {
        (self.addresses()).filter(|address| self.range_of(*address).is_none())
    }

    /// Frees the idle addresses of the devices that have had their share.
    fn sweep(&mut self) {
        let now = Instant::now();
        if self.last_sweep.is_some_and(|last| now < last + SWEEP_PAUSE) {
            return;
        }
        self.last_sweep = Some(now);
        self.entries.retain(|_, entry| {
            let is_idle = entry.expiry + CROWDED_LIFETIME <= now + LIFETIME;
            !is_idle || entry.is_shared || self.usage.has_room_for(entry.device)
        });
        self.recount();
    }

    fn recount(&mut self) {
        let capacities = self.ranges.iter().copied().map(derive::capacity);
        let mut usage = Usage {
            capacity: capacities.fold(MAX_FAKE_ADDRESSES, usize::min),
            ..Usage::default()
        };
        for (address, entry) in &self.entries {
            if self.range_of(*address).is_some() {
                usage.add(entry);
            }
        }
        self.usage = usage;
    }
}

impl Usage {
    /// As with flows, a device may hold three times what is left free.
    fn has_room_for(&self, device: Option<DeviceId>) -> bool {
        let held = self.by_device.get(&device).copied().unwrap_or(0);
        held < 3 * self.capacity.saturating_sub(self.total)
    }

    /// A long name weighs more, so that the limit bounds memory too.
    fn add(&mut self, entry: &Entry) {
        let weight = 1 + entry.name.len() / 64;
        self.total += weight;
        *self.by_device.entry(entry.device).or_default() += weight;
    }
}
