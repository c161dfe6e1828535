//! Makes the kernel's state match the config and the host's network, as often as either changes.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, bail};
use anytls_common::datapath::{LAYOUT_VERSION, Settings};
use aya::maps::{Array, MapData};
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
use super::{Problem, pins};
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
    lan: Vec<String>,
    on_failure: OnFailure,
    takes_own_dns: bool,
    /// Stands for the host's addresses and routes as last seen.
    digest: u64,
    interfaces: watch::Sender<Vec<Interface>>,
    network_changes: watch::Sender<()>,
}

impl Supervisor {
    pub fn new(mut object: Object, namespace: Namespace, alive: Socket) -> Result<Self> {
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
            lan: Vec::new(),
            on_failure: OnFailure::default(),
            takes_own_dns: false,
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

    /// Starts serving in place of an earlier run, whose flows keep their verdicts.
    pub fn take_over(&mut self, config: &Config, flows: &mut Flows) -> Result<()> {
        let mut earlier = Vec::new();
        for link in network::links(&mut self.host)? {
            if link.index == self.veth.host_end.index {
                continue;
            }
            for method in Method::all() {
                let program = method.attached(&mut self.host, &link);
                earlier.extend(program.map(|id| (link.clone(), method, id)));
            }
        }
        flows.inherit(&earlier.iter().map(|(_, _, id)| *id).collect());
        self.configure(config)?;
        for (link, method, _) in earlier {
            if method != self.method || !self.lan.contains(&link.name) {
                method.detach(&mut self.host, &link)?;
            }
        }
        Ok(())
    }

    pub fn configure(&mut self, config: &Config) -> Result<()> {
        self.lan = config
            .lan
            .iter()
            .flat_map(|lan| lan.interfaces.clone())
            .collect();
        self.on_failure = config.on_failure;
        self.takes_own_dns = (config.dns.service.as_ref()).is_some_and(|dns| dns.intercept_router);
        self.reconcile().map(drop)
    }

    /// Changes only what differs. Returns false if an interface is worth another try.
    pub fn reconcile(&mut self) -> Result<bool> {
        if self.alive.is_none() {
            return Ok(true);
        }
        let network = Network::read(&mut self.host).context("cannot read the host's network")?;
        self.note_changes(&network);
        let lan: Vec<&Link> = self
            .lan
            .iter()
            .filter_map(|name| network.link(name))
            .collect();
        self.repair_veth(&network)?;
        self.veth.set_reply_mtu(
            lan.iter()
                .map(|link| link.mtu)
                .min()
                .unwrap_or(ETHERNET_MTU),
        )?;
        self.local.update(&network, &lan, self.takes_own_dns)?;
        self.tags.replace(&lan)?;
        self.write_settings()?;

        let before = self.interfaces.borrow().clone();
        for index in before.iter().filter_map(|interface| interface.index) {
            let is_lan = lan.iter().any(|link| link.index == index);
            if let Some(link) = network.link_at(index).filter(|_| !is_lan) {
                self.method.detach(&mut self.host, link)?;
                info!("no longer serving {}", link.name);
            }
        }
        let names = self.lan.clone().into_iter();
        let now: Vec<_> = names
            .map(|name| self.serve(name, &network, &before))
            .collect();
        let failed = now
            .iter()
            .any(|lan| lan.index.is_some() && lan.attached.is_none());
        self.interfaces.send_replace(now);
        Ok(!failed)
    }

    pub fn local(&self) -> &LocalPrefixes {
        &self.local
    }

    pub fn stop(&mut self) -> Result<()> {
        self.alive = None;
        if self.on_failure == OnFailure::Direct {
            return cleanup().map(drop);
        }
        info!("proxied traffic stays blocked until the next start or `anytls-gateway cleanup`");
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

    fn write_settings(&mut self) -> Result<()> {
        let redirect = std::env::var_os("ANYTLS_GATEWAY_REDIRECT");
        let settings = Settings {
            version: LAYOUT_VERSION,
            veth: self.veth.host_end.index,
            block: (self.on_failure == OnFailure::Block).into(),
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
