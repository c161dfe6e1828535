//! OpenWrt's networks, read from its files, since the gateway starts before netifd could be asked.

use std::path::Path;

use serde::Serialize;

use super::syntax::{self, Section};
use crate::config::reader::Error;

const WAN_NAMES: [&str; 3] = ["wan", "wan6", "wwan"];
/// These make a device that is named as the network is.
const OWN_NAME_PROTOCOLS: [&str; 2] = ["wireguard", "amneziawg"];
const MAX_ALIAS_DEPTH: usize = 4;

#[derive(Debug, Serialize)]
pub struct Network {
    pub name: String,
    pub device: Option<String>,
    pub wan: bool,
}

/// All but loopback. `folder` is `/etc/config`.
pub fn read(folder: &Path) -> Result<Vec<Network>, Error> {
    let mut sections = syntax::read_foreign(&folder.join("network"))?;
    sections.retain(|it| it.kind == "interface" && it.name != "loopback");
    let mut zones = syntax::read_foreign(&folder.join("firewall"))?;
    zones.retain(|it| it.kind == "zone" && faces_outside(it));

    let describe = |section: &Section| {
        let device = device(section, &sections, MAX_ALIAS_DEPTH);
        let holds = |zone: &Section| {
            zone.words("network").any(|it| it == section.name)
                || zone.words("device").any(|it| Some(it) == device.as_deref())
        };
        Network {
            wan: WAN_NAMES.contains(&&*section.name) || zones.iter().any(holds),
            name: section.name.clone(),
            device,
        }
    };
    let mut networks: Vec<Network> = sections.iter().map(describe).collect();
    let wans = networks.iter().filter(|it| it.wan);
    let wan_devices: Vec<String> = wans.filter_map(|it| it.device.clone()).collect();
    // A router with one port has its `wan6` on the LAN's device.
    for network in networks.iter_mut().filter(|it| it.name != "lan") {
        network.wan |= (network.device.as_ref()).is_some_and(|it| wan_devices.contains(it));
    }
    Ok(networks)
}

/// A side router masquerades its LAN too, so that alone does not settle it.
fn faces_outside(zone: &Section) -> bool {
    let accepts = (zone.get("input")).is_some_and(|it| it.eq_ignore_ascii_case("accept"));
    zone.get("name") == Some("wan") || (zone.flag("masq") == Some(true) && !accepts)
}

fn device(section: &Section, all: &[Section], depth: usize) -> Option<String> {
    if OWN_NAME_PROTOCOLS.contains(&section.get("proto").unwrap_or_default()) {
        return Some(section.name.clone());
    }
    // This and `ifname` are the forms from before OpenWrt 21.02, which still work.
    if section.get("type") == Some("bridge") {
        return Some(format!("br-{}", section.name));
    }
    let name = section.get("device").or(section.get("ifname"))?;
    let Some(alias) = name.strip_prefix('@') else {
        return Some(name.into());
    };
    let (parent, vlan) = alias.split_at(alias.find('.').unwrap_or(alias.len()));
    let parent = all.iter().find(|it| it.name == parent)?;
    Some(device(parent, all, depth.checked_sub(1)?)? + vlan)
}
