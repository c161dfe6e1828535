//! The maps that the programs consult for each new flow. `route` decides what goes into them.

use std::net::IpAddr;

use anyhow::{Context, Result};
use anytls_common::address::Address;
use anytls_common::rules::{BPF_F_INNER_MAP, Links, MAX_INTERFACE_TAGS, Node, interface_tag};
use aya::maps::{Array, ArrayOfMaps, HashMap, MapData};

use super::fake::FakePrefixes;
use super::network::Link;
use super::programs::Object;
use super::published::Mirror;

pub struct RuleMaps {
    pub switch: RuleSwitch,
    pub named: NamedAddresses,
    pub fake: FakePrefixes,
}

impl RuleMaps {
    pub(super) fn new(object: &mut Object) -> Result<Self> {
        Ok(Self {
            switch: RuleSwitch(object.take_map("anytls_rules")?),
            named: NamedAddresses(object.take_map("anytls_named")?),
            fake: FakePrefixes::new(object)?,
        })
    }
}

/// One rule set.
pub struct NodeArray(Array<MapData, Node>);

impl NodeArray {
    pub fn new(capacity: u32) -> Result<Self> {
        let array = Array::create(capacity, BPF_F_INNER_MAP);
        array.map(Self).context("cannot make a map for the rules")
    }

    pub fn write(&mut self, index: u32, node: Node) -> Result<()> {
        (self.0.set(index, node, 0)).context("cannot write the rules' map")
    }
}

pub struct RuleSwitch(ArrayOfMaps<MapData, Array<MapData, Node>>);

impl RuleSwitch {
    /// Returns once no program can still be reading the rule set before.
    pub fn set(&mut self, nodes: &NodeArray) -> Result<()> {
        (self.0.set(0, &nodes.0, 0)).context("cannot switch to the new rules")
    }
}

pub struct NamedAddresses(HashMap<MapData, Address, Links>);

impl NamedAddresses {
    pub fn set(&mut self, address: IpAddr, links: Links) -> Result<()> {
        let stored = self.0.insert(Address::from(address), links, 0);
        stored.with_context(|| format!("cannot tell the kernel about {address}"))
    }

    pub fn remove(&mut self, address: IpAddr) {
        // It fails only if the address is not there.
        let _ = self.0.remove(&address.into());
    }
}

/// Tells the rules the name behind each LAN interface's index.
pub struct InterfaceTags(Mirror<u32, u32>);

impl InterfaceTags {
    pub fn new(object: &mut Object) -> Result<Self> {
        Mirror::new(object, "anytls_lan_tags", MAX_INTERFACE_TAGS).map(Self)
    }

    pub fn replace(&mut self, lan: &[&Link]) -> Result<()> {
        let tag = |link: &&Link| (link.index, interface_tag(&link.name));
        self.0.replace(lan.iter().map(tag))
    }
}
