//! The programs on every interface that packets are routed through, which `lan.firewall: obey` and
//! `lan.router` need.

use anyhow::{Result, bail, ensure};
use anytls_common::datapath::{MAX_ROUTED_INTERFACES, role};
use tracing::{info, warn};

use super::attach::{self, Hook, Method};
use super::interface::Interface;
use super::netlink::Netlink;
use super::network::{Framing, Link, Network};
use super::programs::Object;
use super::published::Mirror;

pub const NO_EGRESS_HOOK: &str = "an `ingress` qdisc, as SQM adds, leaves it no egress hook; use Linux 6.6 or later, or go without \
     `lan.firewall: obey` and `lan.router`";

pub struct RoutedLinks {
    roles: Mirror<u32, u32>,
    served: Vec<Interface>,
}

/// What it takes to attach a program.
pub struct Attacher<'a> {
    pub object: &'a Object,
    pub host: &'a mut Netlink,
    pub method: Method,
}

impl RoutedLinks {
    pub fn new(object: &mut Object) -> Result<Self> {
        Ok(Self {
            roles: Mirror::new(object, "anytls_routed", MAX_ROUTED_INTERFACES)?,
            served: Vec::new(),
        })
    }

    pub fn served(&self) -> &[Interface] {
        &self.served
    }

    pub fn contains(&self, index: u32) -> bool {
        self.served.iter().any(|it| it.index == Some(index))
    }

    /// The links to serve. One that has lost its addresses keeps its programs, for the next ones.
    pub fn wanted<'a>(&self, network: &'a Network) -> Vec<&'a Link> {
        let routed = network.routed();
        let is_wanted = |link: &&Link| {
            link.framing != Framing::Other
                && (routed.contains(&link.index) || self.contains(link.index))
        };
        network.links.iter().filter(is_wanted).collect()
    }

    /// Attaches to `links`, and forgets the others. Those in `lan` have their own ingress program.
    pub fn serve(
        &mut self,
        mut attacher: Attacher<'_>,
        links: &[&Link],
        lan: &[&Link],
        network: &Network,
    ) -> Result<()> {
        let before = std::mem::take(&mut self.served);
        let mut roles = Vec::new();
        for link in links {
            let is_lan = lan.iter().any(|lan| lan.index == link.index);
            let outcome = attacher.attach(link, is_lan, roles.len());
            let interface = Interface {
                name: link.name.clone(),
                index: Some(link.index),
                attached: outcome.is_ok().then_some(attacher.method),
                problem: outcome.err().map(|error| format!("{error:#}")),
            };
            match &interface.problem {
                _ if before.contains(&interface) => {}
                Some(problem) => warn!(
                    "no flow that is routed to {} can be proxied: {problem}",
                    link.name
                ),
                None => info!("watching what leaves by {}", link.name),
            }
            if interface.attached.is_some() {
                let is_uplink = network.uplinks().any(|index| index == link.index);
                let role = (u32::from(is_lan) * role::LAN) | (u32::from(is_uplink) * role::UPLINK);
                roles.push((link.index, role));
            }
            self.served.push(interface);
        }
        self.roles.replace(roles.into_iter())
    }
}

impl Attacher<'_> {
    fn attach(&mut self, link: &Link, is_lan: bool, attached: usize) -> Result<()> {
        ensure!(
            attached < MAX_ROUTED_INTERFACES,
            "more than {MAX_ROUTED_INTERFACES} interfaces have addresses"
        );
        if self.method == Method::Clsact && attach::lacks_egress(self.host, link)? {
            bail!(NO_EGRESS_HOOK);
        }
        let (ingress, egress) = match link.framing {
            Framing::Ethernet => ("anytls_enter", "anytls_leave"),
            _ => ("anytls_enter_ip", "anytls_leave_ip"),
        };
        if !is_lan {
            let program = self.object.program(ingress)?;
            self.method
                .attach(self.host, link, Hook::Ingress, program)?;
        }
        let program = self.object.program(egress)?;
        self.method.attach(self.host, link, Hook::Egress, program)?;
        Ok(())
    }
}
