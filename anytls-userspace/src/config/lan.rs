//! The `lan` section.

use super::nodes::defaults::interface_name;
use super::reader::{Error, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lan {
    pub interfaces: Vec<String>,
}

pub(super) const EXAMPLE: &str = "write `lan: {interfaces: [br-lan]}`, with your LAN's interface";
const MAX_INTERFACES: usize = 64;

pub(super) fn read(section: Value<'_>) -> Result<Lan, Error> {
    let mut table = section.table().map_err(|error| error.fix(EXAMPLE))?;
    let list = table.require("interfaces")?;
    table.finish()?;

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
    Ok(Lan { interfaces })
}
