//! Who uses the gateway: the kernel's count for each LAN address, summed by device.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::path::Path;

use anytls_common::flow::Traffic;
use serde::{Deserialize, Serialize};

use crate::config::{parse_mac, reader};
use crate::datapath::Device;

/// Where dnsmasq keeps them on OpenWrt.
const LEASES: &str = "/tmp/dhcp.leases";
const MAX_LEASES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceStatus {
    /// From its DHCP lease.
    pub name: Option<String>,
    pub mac: Option<String>,
    pub interface: Option<String>,
    /// IPv4 first.
    pub addresses: Vec<IpAddr>,
    #[serde(flatten)]
    pub traffic: Traffic,
}

impl DeviceStatus {
    pub fn label(&self) -> String {
        let address = || self.addresses.first().map(IpAddr::to_string);
        self.name.clone().or_else(address).unwrap_or_default()
    }
}

/// The busiest first. It blocks.
pub fn summarise(addresses: Vec<Device>) -> Vec<DeviceStatus> {
    let leases = Path::new(LEASES);
    let leases = leases
        .is_file()
        .then(|| reader::read_file(leases, MAX_LEASES).ok());
    group(
        addresses,
        &String::from_utf8_lossy(&leases.flatten().unwrap_or_default()),
    )
}

fn group(addresses: Vec<Device>, leases: &str) -> Vec<DeviceStatus> {
    let names: HashMap<_, _> = leases.lines().filter_map(lease).collect();
    let mut devices = BTreeMap::new();
    for Device {
        address,
        client,
        traffic,
    } in addresses
    {
        let mac = client.as_ref().and_then(|client| client.mac);
        let device = devices
            .entry(mac.ok_or(address))
            .or_insert_with(|| DeviceStatus {
                name: mac
                    .and_then(|mac| names.get(&mac))
                    .map(|name| (*name).into()),
                mac: mac.map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":")),
                interface: client.map(|client| client.interface.to_string()),
                addresses: Vec::new(),
                traffic: Traffic::default(),
            });
        device.addresses.push(address);
        device.traffic = device.traffic + traffic;
    }
    let mut devices: Vec<_> = devices.into_values().collect();
    devices.sort_by_key(|DeviceStatus { traffic: it, .. }| {
        std::cmp::Reverse(it.direct_up + it.direct_down + it.proxied_up + it.proxied_down)
    });
    devices
}

/// `EXPIRY MAC ADDRESS NAME CLIENT-ID`, with `*` for no name.
fn lease(line: &str) -> Option<([u8; 6], &str)> {
    let mut fields = line.split_whitespace();
    let mac = parse_mac(fields.nth(1)?).ok()?;
    Some((mac, fields.nth(1).filter(|name| *name != "*")?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::datapath::DeviceLink;

    #[test]
    fn addresses_with_one_mac_are_one_device() {
        let device = |address: &str, mac, direct_up| Device {
            address: address.parse().unwrap(),
            client: Some(DeviceLink {
                mac,
                interface: "br-lan".into(),
            }),
            traffic: Traffic {
                direct_up,
                ..Traffic::default()
            },
        };
        let phone = Some([2, 0, 0, 0, 0, 0xaa]);
        let addresses = vec![
            device("192.0.2.2", phone, 2),
            device("192.0.2.3", None, 3),
            device("192.0.2.4", None, 1),
            device("2001:db8::2", phone, 2),
        ];
        let leases = "duid 00:01\n1 02:00:00:00:00:aa 192.0.2.2 phone *\n";
        let devices = group(addresses, leases);
        let shown: Vec<_> = devices
            .iter()
            .map(|it| (it.label(), it.traffic.direct_up))
            .collect();
        assert_eq!(
            shown,
            [
                ("phone".into(), 4),
                ("192.0.2.3".into(), 3),
                ("192.0.2.4".into(), 1)
            ]
        );
        assert_eq!(devices[0].mac.as_deref(), Some("02:00:00:00:00:aa"));
    }
}
