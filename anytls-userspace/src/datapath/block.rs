//! `on-failure: block` for a LAN interface that has no programs: at boot, or once it is recreated.
//!
//! Programs go with their interface. A firewall rule knows the interface by name, and tells by its
//! index whether it is still the one that got them.

use anyhow::{Context, Result};
use tracing::warn;

use super::attach::Method;
use super::interface::Interface;
use super::lock::KernelLock;
use super::netlink::Netlink;
use super::network::{self, Link};
use super::nftables::{self, Rule};
use super::problem::Problem;
use super::settings::LanSettings;
use super::{flows, veth};
use crate::config::{Config, OnFailure};

#[derive(Default)]
pub struct Block {
    /// `None` while the kernel's rules are not known.
    written: Option<Vec<Rule>>,
    has_warned: bool,
}

impl Block {
    /// Follows the LAN's interfaces. A failure becomes their problem.
    pub fn update(&mut self, on_failure: OnFailure, lan: &mut [Interface]) {
        let rule = |interface: &Interface| Rule {
            name: interface.name.clone(),
            unless_index: interface.attached.and(interface.index),
        };
        let rules = match on_failure {
            OnFailure::Block => lan.iter().map(rule).collect(),
            OnFailure::Direct => Vec::new(),
        };
        // Stopping a firewall may delete every table.
        if self.written.as_ref() == Some(&rules) && (rules.is_empty() || nftables::exists()) {
            return;
        }
        let outcome = write(&rules);
        self.written = outcome.is_ok().then_some(rules);
        let had_warned = std::mem::replace(&mut self.has_warned, outcome.is_err());
        if let Err(error) = outcome {
            if !had_warned {
                warn!("{error:#}");
            }
            for interface in lan {
                (interface.problem).get_or_insert_with(|| format!("{error:#}"));
            }
        }
    }
}

/// Puts the config's block in force ahead of the daemon. Returns whether it has one.
pub fn prepare(config: &Config) -> Result<bool> {
    let settings = LanSettings::of(config);
    if settings.on_failure != OnFailure::Block || settings.interfaces.is_empty() {
        return Ok(false);
    }
    Problem::require_privileges()?;
    let _lock = KernelLock::take()?;
    let mut host = Netlink::open()?;
    let links = network::links(&mut host)?;
    let blocking = blocking(&mut host, &links);
    let rule = |name: String| Rule {
        unless_index: blocking
            .iter()
            .find(|it| it.name == name)
            .map(|it| it.index),
        name,
    };
    let rules: Vec<_> = settings.interfaces.into_iter().map(rule).collect();
    write(&rules).map(|()| true)
}

/// The block that a daemon which is gone has left, if any.
pub fn left_behind() -> Option<Problem> {
    let mut host = Netlink::open().ok()?;
    let links = network::links(&mut host).ok()?;
    // The veth goes with the daemon's namespace.
    if links.iter().any(|link| link.name == veth::HOST_END) {
        return None;
    }
    let blocking = blocking(&mut host, &links);
    let names: Vec<_> = blocking.iter().map(|link| &*link.name).collect();
    let dropped = match names[..] {
        [] => nftables::exists().then(|| "all that the LAN sends through the router".into())?,
        _ => format!("proxied traffic on {}", names.join(", ")),
    };
    Some(Problem::new(
        format!("`on-failure: block` is dropping {dropped}"),
        "start the gateway, or lift the block with `anytls-gateway cleanup`",
    ))
}

/// The links on which an earlier run's programs uphold a block.
fn blocking<'a>(host: &mut Netlink, links: &'a [Link]) -> Vec<&'a Link> {
    let is_blocking = |link: &&Link| {
        let mut programs = Method::all().filter_map(|method| method.attached(host, link));
        programs.any(flows::is_blocking)
    };
    links.iter().filter(is_blocking).collect()
}

fn write(rules: &[Rule]) -> Result<()> {
    if rules.is_empty() {
        let removed = nftables::remove().map(drop);
        return removed.context("cannot remove the nftables table of `on-failure: block`");
    }
    nftables::replace(rules)
        .context("`on-failure: block` needs nftables to hold at boot and on a recreated interface")
}
