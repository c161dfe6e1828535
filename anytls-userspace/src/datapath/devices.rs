//! What the programs have learned about the LAN's devices.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use anytls_common::address::Address;
use anytls_common::flow::Hop;
use aya::maps::{HashMap, MapData};

use super::Interface;
use super::programs::Object;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    /// `None` behind an interface with no link header.
    pub mac: Option<[u8; 6]>,
    pub interface: Arc<str>,
}

pub struct Devices {
    hops: HashMap<MapData, Address, Hop>,
}

impl Devices {
    pub fn new(object: &mut Object) -> Result<Self> {
        Ok(Self {
            hops: object.take_map("anytls_clients")?,
        })
    }

    pub fn client(&self, address: IpAddr, interfaces: &[Interface]) -> Option<Client> {
        let hop = self.hops.get(&address.into(), 0).ok()?;
        let interface = interfaces
            .iter()
            .find(|lan| lan.index == Some(hop.ifindex))?;
        Some(Client {
            mac: hop.client_mac(),
            interface: interface.name.as_str().into(),
        })
    }
}
