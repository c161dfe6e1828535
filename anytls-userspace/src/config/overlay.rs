//! Settings from outside the YAML file, which win over its own.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tracing::level_filters::LevelFilter;

use super::condition::Condition;
use super::controller::Controller;
use super::exits::Exits;
use super::groups::{Group, Strategy};
use super::lan::{Firewall, Lan};
use super::nodes::node::Secret;
use super::on_failure::OnFailure;
use super::reader::{Rank, Warning, Warnings};
use super::rule::{Mode, Rule};
use super::rules::Rules;
use super::target::Target;

/// Outside `/etc`, since all of our folder there goes into sysupgrade's backup.
const DASHBOARD_FOLDER: &str = "/usr/share/anytls-gateway/ui";

/// What is `None` stays as the file has it.
#[derive(Default)]
pub struct Overlay {
    pub interfaces: Option<Vec<String>>,
    /// For a file with no `lan` section.
    pub usual_interfaces: Option<Vec<String>>,
    pub firewall: Option<Firewall>,
    pub router: Option<bool>,
    pub on_failure: Option<OnFailure>,
    pub log_level: Option<LevelFilter>,
    pub state_dir: Option<PathBuf>,
    pub dashboard: Dashboard,
    pub devices: Vec<Device>,
}

#[derive(Default)]
pub enum Dashboard {
    #[default]
    AsInFile,
    Off,
    On {
        port: u16,
        secret: Secret,
    },
}

pub struct Device {
    pub mac: [u8; 6],
    pub policy: Policy,
}

pub enum Policy {
    Direct,
    Block,
    Node(String),
}

impl Overlay {
    pub(super) fn lan(&self, own: Option<Lan>, has_tun: bool) -> Option<Lan> {
        let mut lan = own.or_else(|| {
            Some(Lan {
                interfaces: self.interfaces.clone().or(self.usual_interfaces.clone())?,
                firewall: Firewall::default(),
                router: has_tun,
            })
        })?;
        lan.firewall = self.firewall.unwrap_or(lan.firewall);
        lan.router = self.router.unwrap_or(lan.router);
        Some(lan)
    }

    pub(super) fn controller(
        &self,
        own: Option<Controller>,
        state_dir: Option<&Path>,
    ) -> Option<Controller> {
        let (port, secret) = match &self.dashboard {
            Dashboard::AsInFile => return own,
            Dashboard::Off => return None,
            Dashboard::On { port, secret } => (*port, secret.clone()),
        };
        let (ui, origins) = own.map(|own| (own.ui, own.origins)).unwrap_or_default();
        let usual = || state_dir.map_or(DASHBOARD_FOLDER.into(), |folder| folder.join("ui"));
        Some(Controller {
            address: (Ipv4Addr::UNSPECIFIED, port).into(),
            secret: Some(secret),
            ui: Some(ui.unwrap_or_else(usual)),
            origins,
        })
    }

    /// Puts a rule for each device ahead of the file's, which keep their numbers.
    pub(super) fn add_devices(
        &self,
        rules: &mut Rules,
        exits: &mut Exits,
        warnings: &mut Warnings,
    ) {
        if self.devices.is_empty() {
            return;
        }
        if rules.mode != Mode::Rule {
            let message = "the devices' policies count only with `mode: rule`";
            warnings.add(Warning::new(Rank::Traffic, message));
        }
        let rule = |device: &Device| {
            let mac = device.mac.map(|byte| format!("{byte:02x}")).join(":");
            let target = match &device.policy {
                Policy::Direct => Target::Direct,
                Policy::Block => Target::Reject,
                Policy::Node(name) if exits.names.contains(name) => Target::Proxy((&**name).into()),
                Policy::Node(name) => {
                    add_group(format!("device {mac}"), name, &rules.global, exits)
                }
            };
            Rule {
                kind: "SRC-MAC",
                payload: mac.into(),
                condition: Condition::Mac(device.mac),
                target,
                number: 0,
                line: None,
                within: None,
            }
        };
        let first = self.devices.iter().map(rule);
        rules.list = first.chain(rules.list.iter().cloned()).collect();
    }
}

/// A rule cannot name a subscription's node, which comes and goes, but a group can select it.
fn add_group(name: String, node: &str, stand_in: &Target, exits: &mut Exits) -> Target {
    let name = Arc::<str>::from(name);
    if exits.names.insert(name.clone()) {
        exits.groups.push(Group {
            strategy: Strategy::Select {
                default: Some(node.into()),
            },
            providers: exits.providers.iter().map(|it| it.name.clone()).collect(),
            ..Group::alias(name.clone(), Some(stand_in.clone()))
        });
    }
    Target::Proxy(name)
}
