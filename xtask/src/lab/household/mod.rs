//! A household behind a censor, as most of the gateway's users live.
//!
//! ```text
//! lan ------ router ------ censor --- internet --- abroad
//! IPv4 and   dnsmasq       drops,     sites and    sing-box, on IPv4 alone,
//! IPv6                     lies       resolvers    with an honest resolver
//! ```
//!
//! Whichever resolver the household asks, a blocked name gets a false address. The true one is no
//! use either, since the censor drops what is sent to it.

mod censor;
mod files;
mod provider;

use std::net::IpAddr;
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Context, Result};

pub use self::censor::FALSE_ADDRESS;
use self::censor::{BLOCKED_HOSTS, HOME_HOSTS, HONEST_RESOLVER};
pub use self::provider::NODE_ADDRESS;
use super::{
    Browser, Dual, Gateway, LAN_INTERFACE, Lab, NameServer, Process, RESOLVER, ROUTER, Website,
    far, gateway_binary, patience,
};
use crate::shell;

/// A file in the style of the public mihomo templates. Like them, it has no `lan` section.
const TEMPLATE: &str = include_str!("template.yaml");
/// The template's `blocked` list has it.
pub const BLOCKED_SITE: &str = "www.blocked.example";
/// The template's geodata has it under `cn`.
pub const HOME_SITE: &str = "www.home.example";

/// Also a [`Lab`].
pub struct Household {
    /// Every resolver that the household can reach.
    pub lying_resolver: NameServer,
    /// The node's.
    pub honest_resolver: NameServer,
    blocked_sites: AtomicU8,
    home_sites: AtomicU8,
    _node: Process,
    _dnsmasq: Process,
    lab: Lab,
}

impl Household {
    /// With [`BLOCKED_SITE`], [`HOME_SITE`], and a provider that serves its subscription at
    /// `https://provider.example.com/subscribe`.
    #[expect(clippy::new_without_default, reason = "a lab is no plain value")]
    pub fn new() -> Self {
        let lab = Lab::new();
        censor::install(&lab);
        let household = Self {
            lying_resolver: lab.name_server(),
            honest_resolver: lab.name_server_at(HONEST_RESOLVER),
            blocked_sites: AtomicU8::new(BLOCKED_HOSTS),
            home_sites: AtomicU8::new(HOME_HOSTS),
            _node: provider::start_node(&lab),
            _dnsmasq: start_dnsmasq(&lab),
            lab,
        };
        for name in provider::NODE_NAMES {
            household.set_name(name, NODE_ADDRESS, NODE_ADDRESS);
        }
        household.blocked_site(BLOCKED_SITE);
        household.home_site(HOME_SITE);
        let panel = household.home_site("provider.example.com");
        panel.put("subscribe", provider::subscription());
        household
    }

    /// A site that only the node can find and reach.
    pub fn blocked_site(&self, name: &str) -> Website {
        let address = next_address(&self.blocked_sites);
        self.set_name(name, address, FALSE_ADDRESS);
        self.website(name, address)
    }

    /// A site that the censor leaves alone, at an address that the geodata has under `cn`.
    pub fn home_site(&self, name: &str) -> Website {
        let address = next_address(&self.home_sites);
        self.set_name(name, address, address);
        self.website(name, address)
    }

    /// Publishes the lists and the geodata that the template names, on a blocked site.
    pub fn template_files(&self) -> Website {
        let site = self.blocked_site("files.example");
        files::publish(&self.lab, &site);
        site
    }

    /// The template with the one section that its user has to add.
    pub fn template() -> String {
        format!("{TEMPLATE}\nlan:\n  interfaces: [{LAN_INTERFACE}]\n")
    }

    /// Starts the gateway, which trusts the lab's authority, and waits until it serves.
    #[track_caller]
    pub fn start_gateway(&self, yaml: &str) -> Gateway {
        self.start_gateway_from(&gateway_binary(), yaml)
    }

    #[track_caller]
    pub fn start_gateway_from(&self, binary: &Path, yaml: &str) -> Gateway {
        let gateway = self.spawn_gateway_from(binary, yaml, |command| {
            command.env("SSL_CERT_FILE", self.ca.path());
        });
        gateway.ready()
    }

    /// Opens `https://name/` with curl on the LAN, and returns the address that the site saw.
    pub fn curl(&self, name: &str, options: &[&str]) -> Result<IpAddr> {
        let limit = patience().as_secs();
        let mut curl = self.lan.command("curl");
        curl.args(["-sSf", "--max-time", &limit.to_string(), "--cacert"]);
        curl.arg(self.ca.path()).args(options);
        visitor(shell::read(curl.arg(format!("https://{name}/")))?)
    }

    /// Chromium on the LAN. It has no flag for trusting the lab's authority alone.
    pub fn browser(&self) -> Result<Browser> {
        let profile = self.dir().join("profile");
        Browser::open(&self.lan, &profile, &["--ignore-certificate-errors"])
    }

    /// Like [`Self::curl`], in a browser.
    pub fn browse(browser: &mut Browser, name: &str) -> Result<IpAddr> {
        visitor(browser.text_of(&format!("https://{name}/"), patience())?)
    }

    /// How many packets the censor has dropped.
    pub fn censored_packets(&self) -> u64 {
        censor::dropped(&self.lab)
    }

    fn set_name(&self, name: &str, abroad: Dual, at_home: Dual) {
        self.honest_resolver.set(name, abroad);
        self.lying_resolver.set(name, at_home);
    }
}

impl Deref for Household {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

/// The address that a site's front page greets.
fn visitor(page: String) -> Result<IpAddr> {
    let seen = page.trim().strip_prefix("hello, ");
    seen.and_then(|seen| seen.parse().ok()).context(page)
}

fn next_address(next: &AtomicU8) -> Dual {
    let host = next.fetch_add(1, Ordering::Relaxed);
    assert!(host % 16 < 15, "a household has 15 sites of each kind");
    far(host)
}

/// As on OpenWrt, both the LAN and the router ask dnsmasq, and a file names the ISP's resolver.
fn start_dnsmasq(lab: &Lab) -> Process {
    let folder = "/run/systemd/resolve";
    lab.router.sh(&format!(
        "mkdir -p {folder}
         echo nameserver {} > {folder}/resolv.conf
         echo nameserver 127.0.0.1 > /etc/resolv.conf",
        RESOLVER.v4
    ));
    lab.lan
        .sh(&format!("echo nameserver {} > /etc/resolv.conf", ROUTER.v4));
    lab.dnsmasq(&lab.router, &format!("resolv-file={folder}/resolv.conf"))
}
