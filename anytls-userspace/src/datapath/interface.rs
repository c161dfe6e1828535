//! An interface that gets programs: how it is doing, and why it may be the wrong one.

use serde::{Deserialize, Serialize};

use super::attach::Method;
use super::network::{Framing, Link, Network};
use super::problem::Problem;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    /// `None` while no interface has this name.
    pub index: Option<u32>,
    /// `None` while it is not served.
    pub attached: Option<Method>,
    /// Why it is not served, or not fully.
    pub problem: Option<String>,
}

/// The device that is meant, if `name` is that of one of OpenWrt's networks.
pub fn device_of_network(network: &Network, name: &str) -> Option<Problem> {
    let device = network.link(&format!("br-{name}"))?;
    let cause = "does not exist: it is the name of a network, not of a device";
    Some(Problem::new(cause, format!("list {} instead", device.name)))
}

/// Why `link` should not be among the `listed` LAN interfaces.
pub fn objection(network: &Network, link: &Link, listed: &[String]) -> Option<Problem> {
    if let Some(bridge) = link.controller.and_then(|index| network.link_at(index)) {
        let cause = format!("is a port of {}", bridge.name);
        return Some(Problem::new(cause, format!("list {} instead", bridge.name)));
    }
    let routed = network.routed();
    if !routed.contains(&link.index) {
        let prefix = format!("{}.", link.name);
        let is_vlan = |it: &&Link| it.name.starts_with(&prefix) && routed.contains(&it.index);
        let vlans: Vec<_> = network
            .links
            .iter()
            .filter(is_vlan)
            .map(|it| &*it.name)
            .collect();
        let remedy = match &vlans[..] {
            [] => "give it one, or list the device that has the LAN's".into(),
            _ => format!("list {} instead", vlans.join(" or ")),
        };
        return Some(Problem::new(
            "has no address, so no device is routed by it",
            remedy,
        ));
    }
    is_wan(network, link, listed).then(|| {
        let cause = "is the WAN, so whoever is on that side can use the nodes";
        Problem::new(cause, "remove it from `lan.interfaces`")
    })
}

/// A side router's LAN leads to the internet too, so a default route does not settle it.
fn is_wan(network: &Network, link: &Link, listed: &[String]) -> bool {
    let is_uplink = |link: &Link| network.uplinks().any(|index| index == link.index);
    let is_true_lan = |other: &Link| {
        (listed.contains(&other.name) || other.name == "br-lan")
            && other.framing == Framing::Ethernet
            && !is_uplink(other)
    };
    let name = &link.name;
    is_uplink(link)
        && (name.contains("wan")
            || name.starts_with("ppp")
            || (!name.contains("lan") && network.links.iter().any(is_true_lan)))
}
