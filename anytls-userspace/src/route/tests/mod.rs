mod data;
mod decisions;
mod dns;
mod explain;
mod kernel;
mod model;
mod names;
mod passing;

use std::fs;
use std::path::Path;

use super::*;
use crate::config::{self, Config, Mode, Network};
use crate::flow::{InboundKind, Metadata};
use crate::net::Address;

const HEAD: &str = "lan: {interfaces: [lan0, guest0]}\n\
    proxies: ['anytls://p@a.example#a', 'anytls://p@b.example#b']\n";
const SOURCE: &str = "192.0.2.2:40000";

/// A config with these rules, which start on line 4, and then `more`.
fn config_in(dir: &Path, rules: &[&str], more: &str) -> Result<Config, String> {
    let entries: Vec<_> = rules.iter().map(|rule| format!("- '{rule}'\n")).collect();
    let text = format!("{HEAD}rules:\n{}{more}", entries.concat());
    let loaded = config::parse(&text, dir).map_err(|error| error.to_string())?;
    Ok(loaded.config)
}

fn router_in(dir: &Path, rules: &[&str], more: &str) -> Result<RuleSet, String> {
    RuleSet::new(&config_in(dir, rules, more)?, &Lists::default())
        .map_err(|error| error.to_string())
}

fn rule_set(rules: &[&str]) -> RuleSet {
    router_in(Path::new("/nonexistent"), rules, "").unwrap()
}

/// `host` is a name or an address.
fn flow(host: &str, port: u16) -> Metadata {
    let (source, destination) = (SOURCE.parse().unwrap(), Address::new(host, port).unwrap());
    Metadata::new(InboundKind::Lan, Network::Tcp, source, &destination)
}

/// The targets of HTTPS flows to these hosts, joined by spaces.
fn targets(rule_set: &RuleSet, hosts: &str) -> String {
    let target = |host| rule_set.decide(&flow(host, 443)).target.name();
    hosts.split(' ').map(target).collect::<Vec<_>>().join(" ")
}
