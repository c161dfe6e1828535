//! What the programs have learned about the LAN's devices.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use anytls_common::address::Address;
use anytls_common::flow::{Hop, MAX_DEVICES, Traffic};
use aya::maps::{HashMap, MapData, PerCpuHashMap, PerCpuValues};

use super::interface::Interface;
use super::programs::Object;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceLink {
    /// `None` behind an interface with no link header.
    pub mac: Option<[u8; 6]>,
    pub interface: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub address: IpAddr,
    pub client: Option<DeviceLink>,
    pub traffic: Traffic,
}

pub struct Devices {
    traffic: PerCpuHashMap<MapData, Address, Traffic>,
    hops: HashMap<MapData, Address, Hop>,
}

impl Devices {
    pub fn new(object: &mut Object) -> Result<Self> {
        Ok(Self {
            traffic: object.take_map("anytls_traffic")?,
            hops: object.take_map("anytls_clients")?,
        })
    }

    pub fn all(&self, interfaces: &[Interface]) -> Vec<Device> {
        let device = |(address, per_cpu): (Address, PerCpuValues<Traffic>)| Device {
            address: address.into(),
            client: self.client(address.into(), interfaces),
            traffic: per_cpu
                .iter()
                .fold(Traffic::default(), |sum, more| sum + *more),
        };
        let entries = self.traffic.iter().take(MAX_DEVICES).flatten();
        let mut devices: Vec<_> = entries.map(device).collect();
        // The walk starts over if the entry that it stands on is evicted.
        devices.sort_by_key(|device| device.address);
        devices.dedup_by_key(|device| device.address);
        devices
    }

    pub fn client(&self, address: IpAddr, interfaces: &[Interface]) -> Option<DeviceLink> {
        let hop = self.hops.get(&address.into(), 0).ok()?;
        let interface = interfaces
            .iter()
            .find(|lan| lan.index == Some(hop.ifindex))?;
        Some(DeviceLink {
            mac: hop.client_mac(),
            interface: interface.name.as_str().into(),
        })
    }
}
