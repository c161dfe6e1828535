//! The UCI settings that are about the router, which count in both modes.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::networks::{self, Network};
use super::options::{SectionReader, flag, line, required};
use super::syntax::Section;
use crate::config::condition::parse_mac;
use crate::config::controller::read_secret;
use crate::config::lan::{self, MAX_INTERFACES};
use crate::config::load::LOG_LEVELS;
use crate::config::on_failure;
use crate::config::overlay::{Dashboard, Device, Overlay, Policy};
use crate::config::reader::{Error, Rank, Table, Value, Warning, Warnings, quote};

const DEFAULT_NETWORK: &str = "lan";
pub const DEFAULT_PORT: u16 = 9090;
const MAX_DEVICES: usize = 256;

/// Leaves the networks and the devices to the functions below.
pub fn read_main(table: &mut Table<'_>) -> Result<Overlay, Error> {
    table.get("network");
    let port = table.read("dashboard_port", |value| value.number(1..=u16::MAX))?;
    let secret = table.read("dashboard_secret", read_secret)?;
    let dashboard = match table.read("dashboard", flag)? {
        None => Dashboard::AsInFile,
        Some(false) => Dashboard::Off,
        Some(true) => Dashboard::On {
            port: port.unwrap_or(DEFAULT_PORT),
            secret: required("dashboard_secret", secret, table)?,
        },
    };
    Ok(Overlay {
        firewall: table.read("firewall", lan::firewall)?,
        router: table.read("router", flag)?,
        on_failure: table.read("on_failure", on_failure::read)?,
        log_level: table.read("log_level", |value| value.choice(&LOG_LEVELS))?,
        state_dir: table.read("state_dir", absolute_path)?,
        dashboard,
        ..Overlay::default()
    })
}

fn absolute_path(value: Value<'_>) -> Result<PathBuf, Error> {
    let path = Some(PathBuf::from(line(value)?)).filter(|path| path.is_absolute());
    path.ok_or_else(|| value.error("expected a path that starts with `/`"))
}

/// The devices of the networks that `main` names, or else that of `lan`.
pub fn interfaces(
    main: &Section,
    folder: &Path,
    warnings: &mut Warnings,
) -> Result<Vec<String>, Error> {
    let networks = networks::read(folder).map_err(|error| Error::new(error.to_string()))?;
    let mut names: Vec<&str> = main.words("network").collect();
    if names.is_empty() {
        names.push(DEFAULT_NETWORK);
    }
    let mut devices = Vec::new();
    for name in &names {
        match networks.iter().find(|it| it.name == *name) {
            Some(Network { wan: true, .. }) => {
                let error = Error::new(format!("{} is a WAN", quote(name)));
                return Err(error.fix("name only networks that your own devices are on"));
            }
            Some(Network {
                device: Some(device),
                ..
            }) => devices.push(device.clone()),
            _ => {
                let message =
                    "these networks do not exist or have no device, so they are not served";
                warnings.add(Warning::new(Rank::Traffic, message).about(name));
            }
        }
    }
    let mut seen = HashSet::new();
    devices.retain(|device| seen.insert(device.clone()));
    match devices.len() {
        0 => {
            let cause = format!("there is no network {} with a device", quote(names[0]));
            Err(Error::new(cause).fix("`uci show network` lists them"))
        }
        1..=MAX_INTERFACES => Ok(devices),
        _ => Err(Error::new(format!("more than {MAX_INTERFACES} networks"))),
    }
}

pub fn devices(sections: &[&Section], reader: &mut SectionReader<'_>) -> Vec<Device> {
    let (mut devices, mut seen) = (Vec::new(), HashSet::new());
    if let Some(section) = sections.get(MAX_DEVICES) {
        reader.refuse(
            section,
            "mac",
            Error::new(format!("more than {MAX_DEVICES} devices")),
        );
    }
    for section in sections.iter().take(MAX_DEVICES) {
        let Some((mac, policy)) = reader.read(section, device) else {
            continue;
        };
        if !seen.insert(mac) {
            reader.refuse(
                section,
                "mac",
                Error::new("another device has this address"),
            );
        }
        devices.extend(policy.map(|policy| Device { mac, policy }));
    }
    devices
}

/// A device that follows the rules has no policy.
fn device(table: &mut Table<'_>) -> Result<([u8; 6], Option<Policy>), Error> {
    table.get("name");
    let mac = table.read("mac", |value| {
        parse_mac(value.word()?).map_err(|error| value.place(error))
    })?;
    let node = table.read("node", line)?;
    let kinds = ["rules", "direct", "node", "block"].map(|kind| (kind, kind));
    let policy = match table.read("policy", |value| value.choice(&kinds))? {
        Some("direct") => Some(Policy::Direct),
        Some("block") => Some(Policy::Block),
        Some("node") => Some(Policy::Node(required("node", node, table)?)),
        _ => None,
    };
    Ok((required("mac", mac, table)?, policy))
}
