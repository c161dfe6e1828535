//! The `lan` section.

use super::nodes::defaults::interface_name;
use super::reader::{Error, Table, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lan {
    pub interfaces: Vec<String>,
    pub firewall: Firewall,
    /// Whether the router's own traffic follows the rules too.
    pub router: bool,
}

/// Whether a flow is proxied only if the router's firewall would forward it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Firewall {
    Obey,
    #[default]
    Skip,
}

pub(super) const EXAMPLE: &str = "write `lan: {interfaces: [br-lan]}`, with your LAN's interface";
pub(super) const MAX_INTERFACES: usize = 64;

/// `has_tun` is whether the file has mihomo capture the host's traffic. `given` replaces the
/// section's own interfaces.
pub(super) fn read(
    section: Value<'_>,
    has_tun: bool,
    given: Option<&[String]>,
) -> Result<Lan, Error> {
    let mut table = section.table().map_err(|error| error.fix(EXAMPLE))?;
    let list = table.require("interfaces");
    let interfaces = given.map_or_else(|| interfaces(list?), |given| Ok(given.to_vec()))?;
    let firewall = table.read("firewall", firewall)?;
    let router = table.read("router", Value::boolean)?;
    table.finish()?;
    Ok(Lan {
        interfaces,
        firewall: firewall.unwrap_or_default(),
        router: router.unwrap_or(has_tun),
    })
}

pub(super) fn firewall(value: Value<'_>) -> Result<Firewall, Error> {
    value.choice(&[("obey", Firewall::Obey), ("skip", Firewall::Skip)])
}

fn interfaces(list: Value<'_>) -> Result<Vec<String>, Error> {
    let mut interfaces = Vec::new();
    for entry in list.list()? {
        let name = interface_name(entry)?;
        if !interfaces.contains(&name) {
            interfaces.push(name);
        }
        if interfaces.len() > MAX_INTERFACES {
            return Err(entry.error(format!("more than {MAX_INTERFACES} interfaces")));
        }
    }
    if interfaces.is_empty() {
        return Err(list.error("names no interface").fix(EXAMPLE));
    }
    Ok(interfaces)
}

/// It leaves `tun` unread, since nothing else in it has a meaning here.
pub(super) fn enables_tun(top: &Table<'_>) -> bool {
    let tun = top.entries().find(|(name, _)| *name == "tun");
    let tun = tun.and_then(|(_, value)| value.table().ok());
    tun.is_some_and(|tun| {
        tun.entries()
            .any(|(name, value)| name == "enable" && matches!(value.boolean(), Ok(true)))
    })
}
