//! The part of a config that the kernel goes by, besides the rules.

use anytls_common::datapath::{LAYOUT_VERSION, Options, Settings};
use ipnet::IpNet;

use super::network::{Link, Network};
use crate::config::{Config, Firewall, OnFailure};

#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "each is a key of the file")]
pub struct LanSettings {
    pub interfaces: Vec<String>,
    pub on_failure: OnFailure,
    /// Whether the daemon answers the LAN's queries to the host's own addresses.
    pub takes_own_dns: bool,
    pub obeys_firewall: bool,
    pub serves_router: bool,
    answers_dns: bool,
    /// The destinations that rules name, other than to send them direct.
    pub ruled: Vec<IpNet>,
}

impl LanSettings {
    pub fn of(config: &Config) -> Self {
        let (lan, dns) = (config.lan.as_ref(), config.dns.service.as_ref());
        Self {
            interfaces: lan.map(|lan| lan.interfaces.clone()).unwrap_or_default(),
            on_failure: config.on_failure,
            takes_own_dns: dns.is_some_and(|dns| dns.intercept_router),
            obeys_firewall: lan.is_some_and(|lan| lan.firewall == Firewall::Obey),
            serves_router: config.serves_router(),
            answers_dns: dns.is_some(),
            ruled: config.rules.private_destinations(),
        }
    }

    pub fn links<'a>(&self, network: &'a Network) -> Vec<&'a Link> {
        let names = self.interfaces.iter();
        names.filter_map(|name| network.link(name)).collect()
    }

    /// Whether every interface that packets are routed through needs programs.
    pub fn watches_routed(&self) -> bool {
        self.obeys_firewall || self.serves_router
    }

    /// `veth` is the index of the veth's host end.
    pub fn settings(&self, veth: u32) -> Settings {
        let redirect = std::env::var_os("ANYTLS_GATEWAY_REDIRECT");
        Settings {
            version: LAYOUT_VERSION,
            veth,
            block: (self.on_failure == OnFailure::Block).into(),
            plain_redirect: redirect.is_some_and(|kind| kind == "plain").into(),
        }
    }

    pub fn options(&self) -> Options {
        Options {
            obey_firewall: self.obeys_firewall.into(),
            router: self.serves_router.into(),
            router_dns: self.answers_dns.into(),
            restart_until: 0,
        }
    }
}
