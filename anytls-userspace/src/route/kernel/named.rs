//! Keeps the kernel's verdicts for named addresses in step with their names and the rules.

use std::net::IpAddr;

use anytls_common::rules::{Links, Verdict};
use tracing::warn;

use super::Generation;
use crate::datapath::NamedAddresses;
use crate::route::facts::Fact;
use crate::route::learned::AddressNames;

pub struct Named {
    map: NamedAddresses,
    /// The rule set in force and, during a switch, the next one.
    pub slots: [Option<Generation>; 2],
    is_failing: bool,
}

impl Named {
    pub fn new(map: NamedAddresses) -> Self {
        Self {
            map,
            slots: [None, None],
            is_failing: false,
        }
    }

    /// Writes the address in every rule set. `added` is the one of its `names` that is new.
    pub fn write(&mut self, address: IpAddr, names: &AddressNames, added: Option<Fact<&str>>) {
        let slots = self.slots.each_mut().map(|slot| match slot {
            Some(generation) => generation.link(address, names, added),
            None => Verdict::Proxy as u32,
        });
        let written = self.map.set(address, Links { slots });
        if let Err(error) = &written {
            self.map.remove(address);
            if !self.is_failing {
                warn!("domain rules may miss some flows: {error:#}");
            }
        }
        self.is_failing = written.is_err();
    }

    /// For an address that has lost names, and is left with `names`.
    pub fn rewrite(&mut self, address: IpAddr, names: Option<&AddressNames>) {
        for generation in self.slots.iter_mut().flatten() {
            generation.forget(address);
        }
        match names {
            Some(names) => self.write(address, names, None),
            None => self.map.remove(address),
        }
    }
}
