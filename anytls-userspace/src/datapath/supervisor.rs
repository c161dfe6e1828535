//! Makes the kernel's state match the config and the host's network, as often as either changes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use anytls_common::datapath::{LAYOUT_VERSION, Settings};
use aya::maps::{Array, MapData};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tokio::sync::watch;
use tracing::{info, warn};

use super::attach::{self, Hook, Method};
use super::flows::Flows;
use super::local::LocalPrefixes;
use super::namespace::Namespace;
use super::netlink::Netlink;
use super::network::{self, Framing, Link, Network};
use super::programs::Object;
use super::rules::InterfaceTags;
use super::veth::{self, Veth};
use super::{Problem, fake, pins};
use crate::config::{Config, OnFailure};

const ETHERNET_MTU: u32 = 1500;

/// A configured LAN interface.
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

/// The part of a config that the kernel goes by, besides the rules.
#[derive(Clone)]
struct LanSettings {
    interfaces: Vec<String>,
    on_failure: OnFailure,
    takes_own_dns: bool,
}

/// A program that an earlier run has left attached, with its id.
type Leftover = (Link, Method, u32);

impl LanSettings {
    fn of(config: &Config) -> Self {
        let interfaces = config.lan.iter().flat_map(|lan| lan.interfaces.clone());
        Self {
            interfaces: interfaces.collect(),
            on_failure: config.on_failure,
            takes_own_dns: (config.dns.service.as_ref()).is_some_and(|dns| dns.intercept_router),
        }
    }

    fn links<'a>(&self, network: &'a Network) -> Vec<&'a Link> {
        let names = self.interfaces.iter();
        names.filter_map(|name| network.link(name)).collect()
    }
}

pub struct Supervisor {
    object: Object,
    pub(super) namespace: Namespace,
    /// The programs take the daemon for gone once this is closed.
    alive: Option<Socket>,
    host: Netlink,
    method: Method,
    veth: Veth,
    settings: Array<MapData, Settings>,
    local: LocalPrefixes,
    tags: InterfaceTags,
    flows: Arc<Mutex<Flows>>,
    /// `None` until the first config is applied.
    applied: Option<LanSettings>,
    /// Stands for the host's addresses and routes as last seen.
    digest: u64,
    interfaces: watch::Sender<Vec<Interface>>,
    network_changes: watch::Sender<()>,
}

impl Supervisor {
    pub fn new(
        mut object: Object,
        namespace: Namespace,
        alive: Socket,
        flows: Arc<Mutex<Flows>>,
    ) -> Result<Self> {
        let mut host = Netlink::open()?;
        let method = Method::detect();
        Ok(Self {
            veth: Veth::create(&mut host, &namespace, &object, method)?,
            settings: object.take_map("anytls_settings")?,
            local: LocalPrefixes::new(&mut object)?,
            tags: InterfaceTags::new(&mut object)?,
            object,
            namespace,
            alive: Some(alive),
            host,
            method,
            flows,
            applied: None,
            digest: 0,
            interfaces: watch::Sender::default(),
            network_changes: watch::Sender::default(),
        })
    }

    pub fn subscribe(&self) -> (watch::Receiver<Vec<Interface>>, watch::Receiver<()>) {
        (
            self.interfaces.subscribe(),
            self.network_changes.subscribe(),
        )
    }

    /// Writes the maps for `config`, calls `switch_rules`, and then serves the config's interfaces.
    /// If either of the first two fails, the maps are put back.
    pub fn apply(
        &mut self,
        config: &Config,
        switch_rules: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        ensure!(self.alive.is_some(), "the daemon is stopping");
        let (wanted, network) = (LanSettings::of(config), self.read_network()?);
        let leftovers = self.applied.is_none().then(|| self.leftovers(&network));
        if let Err(error) = self
            .write_maps(&wanted, &network)
            .and_then(|()| switch_rules())
        {
            if let Some(before) = self.applied.clone()
                && let Err(error) = self.write_maps(&before, &network)
            {
                warn!("cannot put the kernel's settings back, and will try again: {error:#}");
            }
            return Err(error);
        }
        // The flows of an earlier run keep their verdicts.
        if let Some(leftovers) = &leftovers {
            let ids = leftovers.iter().map(|(_, _, id)| *id);
            self.flows.lock().inherit(&ids.collect());
        }
        self.serve_all(&wanted, &network);
        for (link, method, _) in leftovers.unwrap_or_default() {
            if method != self.method || !wanted.interfaces.contains(&link.name) {
                self.detach(method, &link);
            }
        }
        self.applied = Some(wanted);
        Ok(())
    }

    /// Changes only what differs. Returns false if an interface is worth another try.
    pub fn reconcile(&mut self) -> Result<bool> {
        let Some(applied) = self.applied.clone().filter(|_| self.alive.is_some()) else {
            return Ok(true);
        };
        let network = self.read_network()?;
        self.write_maps(&applied, &network)?;
        Ok(self.serve_all(&applied, &network))
    }

    fn read_network(&mut self) -> Result<Network> {
        let network = Network::read(&mut self.host).context("cannot read the host's network")?;
        self.note_changes(&network);
        Ok(network)
    }

    fn leftovers(&mut self, network: &Network) -> Vec<Leftover> {
        let mut leftovers = Vec::new();
        let own = self.veth.host_end.index;
        for link in network.links.iter().filter(|link| link.index != own) {
            for method in Method::all() {
                let program = method.attached(&mut self.host, link);
                leftovers.extend(program.map(|id| (link.clone(), method, id)));
            }
        }
        leftovers
    }

    fn write_maps(&mut self, settings: &LanSettings, network: &Network) -> Result<()> {
        let lan = settings.links(network);
        self.repair_veth(network)?;
        let mtu = lan.iter().map(|link| link.mtu).min();
        self.veth.set_reply_mtu(mtu.unwrap_or(ETHERNET_MTU))?;
        self.local.update(network, &lan, settings.takes_own_dns)?;
        self.tags.replace(&lan)?;
        self.write_settings(settings)
    }

    /// Returns whether every interface that exists is served. `status` shows those that are not.
    fn serve_all(&mut self, settings: &LanSettings, network: &Network) -> bool {
        let (lan, before) = (settings.links(network), self.interfaces.borrow().clone());
        for index in before.iter().filter_map(|interface| interface.index) {
            let is_lan = lan.iter().any(|link| link.index == index);
            if let Some(link) = network.link_at(index).filter(|_| !is_lan) {
                self.detach(self.method, link);
            }
        }
        let names = settings.interfaces.iter().cloned();
        let now: Vec<_> = names
            .map(|name| self.serve(name, network, &before))
            .collect();
        let failed = now
            .iter()
            .any(|lan| lan.index.is_some() && lan.attached.is_none());
        self.interfaces.send_replace(now);
        !failed
    }

    fn detach(&mut self, method: Method, link: &Link) {
        match method.detach(&mut self.host, link) {
            Ok(_) => info!("no longer serving {} through {}", link.name, method.name()),
            Err(error) => warn!("cannot stop serving {}: {error:#}", link.name),
        }
    }

    pub fn local(&self) -> &LocalPrefixes {
        &self.local
    }

    pub fn stop(&mut self) -> Result<()> {
        self.alive = None;
        let on_failure = self.applied.as_ref().map(|it| it.on_failure);
        let left = match on_failure.unwrap_or_default() {
            OnFailure::Block => "proxied traffic stays blocked",
            OnFailure::Direct if fake::is_in_use(&self.object) => "fake addresses are refused",
            OnFailure::Direct => return cleanup().map(drop),
        };
        info!("{left} until the next start or `anytls-gateway cleanup`");
        veth::remove(&mut self.host)?;
        pins::remove().map(drop)
    }

    fn note_changes(&mut self, network: &Network) {
        let mut hasher = DefaultHasher::new();
        (&network.addresses, &network.routes).hash(&mut hasher);
        if std::mem::replace(&mut self.digest, hasher.finish()) != self.digest {
            self.network_changes.send_replace(());
        }
    }

    fn repair_veth(&mut self, network: &Network) -> Result<()> {
        let end = &self.veth.host_end;
        if network.link_at(end.index).is_some_and(|link| link.is_up) {
            let program = self.object.program("anytls_reply")?;
            self.method
                .attach(&mut self.host, end, Hook::Ingress, program)?;
        } else {
            self.veth = Veth::create(&mut self.host, &self.namespace, &self.object, self.method)?;
            warn!(
                "{} was taken down or deleted; it is back",
                self.veth.host_end.name
            );
        }
        Ok(())
    }

    fn write_settings(&mut self, lan: &LanSettings) -> Result<()> {
        let redirect = std::env::var_os("ANYTLS_GATEWAY_REDIRECT");
        let settings = Settings {
            version: LAYOUT_VERSION,
            veth: self.veth.host_end.index,
            block: (lan.on_failure == OnFailure::Block).into(),
            plain_redirect: redirect.is_some_and(|kind| kind == "plain").into(),
        };
        Ok(self.settings.set(0, settings, 0)?)
    }

    /// Attaches to one interface, and logs what is new about it.
    fn serve(&mut self, name: String, network: &Network, before: &[Interface]) -> Interface {
        let link = network.link(&name);
        let (attached, problem) = match link.map(|link| self.attach(link, network)) {
            Some(Ok(caveat)) => (Some(self.method), caveat),
            Some(Err(error)) => (None, Some(format!("cannot be served: {error:#}"))),
            None => (
                None,
                Some("does not exist; it will be served once it does".into()),
            ),
        };
        let is_known = |old: &Interface| old.name == name && old.problem == problem;
        if let Some(problem) = problem.as_ref().filter(|_| !before.iter().any(is_known)) {
            warn!("LAN interface {name} {problem}");
        }
        let index = link.map(|link| link.index);
        Interface {
            name,
            index,
            attached,
            problem,
        }
    }

    /// Returns what does not work on this link, if anything.
    fn attach(&mut self, link: &Link, network: &Network) -> Result<Option<String>> {
        let (ingress, egress) = match link.framing {
            _ if link.index == self.veth.host_end.index => bail!("it is the gateway's own"),
            Framing::Ethernet => ("anytls_in", "anytls_out"),
            Framing::RawIp => ("anytls_in_ip", "anytls_out_ip"),
            Framing::Other => bail!("it carries neither Ethernet nor bare IP"),
        };
        let (method, host) = (self.method, &mut self.host);
        if method.attach(host, link, Hook::Ingress, self.object.program(ingress)?)? {
            info!("serving {} through {}", link.name, method.name());
        }
        if method == Method::Clsact && attach::lacks_egress(host, link)? {
            let caveat = "has an `ingress` qdisc, so UDP flows opened from outside are not \
                          recognised; shape on the WAN instead, or use Linux 6.6 or later";
            return Ok(Some(caveat.into()));
        }
        method.attach(host, link, Hook::Egress, self.object.program(egress)?)?;
        let bridge = link.controller.and_then(|index| network.link_at(index));
        Ok(bridge.map(|bridge| format!("is a port of {0}; list {0} instead", bridge.name)))
    }
}

/// Removes all that any run has left in the kernel, and returns how many things that were.
pub fn cleanup() -> Result<usize> {
    Problem::require_privileges()?;
    let mut host = Netlink::open()?;
    let mut count = 0;
    for link in network::links(&mut host)? {
        for method in Method::all() {
            count += method.detach(&mut host, &link)?;
        }
    }
    count += usize::from(veth::remove(&mut host)?);
    Ok(count + usize::from(pins::remove()?))
}
