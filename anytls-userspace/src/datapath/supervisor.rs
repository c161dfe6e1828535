//! Makes the kernel's state match the config and the host's network, as often as either changes.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use anytls_common::datapath::{Options, Settings};
use aya::maps::{Array, MapData};
use parking_lot::Mutex;
use socket2::Socket;
use tokio::sync::watch;
use tracing::{info, warn};

use super::attach::{self, Hook, Method};
use super::block::Block;
use super::flows::{self, Flows};
use super::interface::{self, Interface};
use super::local::LocalPrefixes;
use super::lock::KernelLock;
use super::namespace::Namespace;
use super::netlink::Netlink;
use super::network::{self, Framing, Link, Network};
use super::programs::Object;
use super::routed::{Attacher, RoutedLinks};
use super::rules::InterfaceTags;
use super::settings::LanSettings;
use super::veth::{self, Veth};
use super::{Problem, fake, nftables, pins, saved};
use crate::config::{Config, OnFailure};
use crate::net::socket;

const ETHERNET_MTU: u32 = 1500;
/// How long traffic waits for the daemon that a restart brings: about 30 s.
const RESTART_TICKS: u32 = 28;
/// The service starts before the network, so until then a LAN that is not ready is no news.
const BOOT_TICKS: u32 = 120;

/// A program that an earlier run has left attached, with its id.
type Leftover = (Link, Method, u32);

pub struct Supervisor {
    object: Object,
    pub(super) namespace: Namespace,
    /// The programs take the daemon for gone once this is closed.
    alive: Option<Socket>,
    host: Netlink,
    method: Method,
    veth: Veth,
    settings: Array<MapData, Settings>,
    options: Array<MapData, Options>,
    routed: RoutedLinks,
    block: Block,
    local: LocalPrefixes,
    tags: InterfaceTags,
    flows: Arc<Mutex<Flows>>,
    /// `None` until the first config is applied.
    applied: Option<LanSettings>,
    /// Stands for the host's addresses and routes as last seen.
    digest: u64,
    interfaces: watch::Sender<Vec<Interface>>,
    routed_interfaces: watch::Sender<Vec<Interface>>,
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
            options: object.take_map("anytls_options")?,
            routed: RoutedLinks::new(&mut object)?,
            block: Block::default(),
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
            routed_interfaces: watch::Sender::default(),
            network_changes: watch::Sender::default(),
        })
    }

    pub fn subscribe(&self) -> (watch::Receiver<Vec<Interface>>, watch::Receiver<()>) {
        (
            self.interfaces.subscribe(),
            self.network_changes.subscribe(),
        )
    }

    pub fn subscribe_to_routed(&self) -> watch::Receiver<Vec<Interface>> {
        self.routed_interfaces.subscribe()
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
        let before = self.applied.as_ref();
        if wanted.serves_router && before.is_some_and(|it| !it.serves_router) {
            self.flows.lock().keep_answered_direct();
        }
        self.serve_all(&wanted, &network);
        for (link, method, _) in leftovers.unwrap_or_default() {
            let is_served =
                wanted.interfaces.contains(&link.name) || self.routed.contains(link.index);
            if method != self.method || !is_served {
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
        if settings.watches_routed() {
            self.object.load_for_routed_links()?;
        }
        socket::identify_own(settings.serves_router);
        self.repair_veth(network)?;
        let mtu = lan.iter().map(|link| link.mtu).min();
        self.veth.set_reply_mtu(mtu.unwrap_or(ETHERNET_MTU))?;
        self.local.update(network, settings)?;
        self.tags.replace(&lan)?;
        Ok(self
            .settings
            .set(0, settings.settings(self.veth.host_end.index), 0)?)
    }

    /// Returns whether every interface that exists is served. `status` shows those that are not.
    fn serve_all(&mut self, settings: &LanSettings, network: &Network) -> bool {
        let (lan, before) = (settings.links(network), self.interfaces.borrow().clone());
        let earlier = before.iter().chain(self.routed.served());
        let earlier: BTreeSet<u32> = earlier.filter_map(|it| it.index).collect();
        // First, so that no packet is sent through the firewall with nothing to catch it.
        let routed = self.serve_routed(settings, &lan, network);
        let routed = routed.inspect_err(|error| warn!("will try again: {error:#}"));
        for link in earlier
            .into_iter()
            .filter_map(|index| network.link_at(index))
        {
            let is_lan = lan.iter().any(|lan| lan.index == link.index);
            if !is_lan && !self.routed.contains(link.index) {
                self.detach(self.method, link);
            }
        }
        let names = settings.interfaces.iter();
        let mut now: Vec<_> = names
            .map(|name| self.serve(name, settings, network, &before))
            .collect();
        self.block.update(settings.on_failure, &mut now);
        let failed = (now.iter().chain(self.routed.served()))
            .any(|it| it.index.is_some() && it.attached.is_none());
        self.interfaces.send_replace(now);
        self.routed_interfaces
            .send_replace(self.routed.served().to_vec());
        routed.is_ok() && !failed
    }

    fn serve_routed(
        &mut self,
        settings: &LanSettings,
        lan: &[&Link],
        network: &Network,
    ) -> Result<()> {
        let mut links = self.routed.wanted(network);
        links.retain(|link| settings.watches_routed() && link.index != self.veth.host_end.index);
        let attacher = Attacher {
            object: &self.object,
            host: &mut self.host,
            method: self.method,
        };
        let served = self.routed.serve(attacher, &links, lan, network);
        let written = self.options.set(0, settings.options(), 0);
        served.and(written.context("cannot update anytls_options"))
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

    /// The programs stay, and for a while drop what the next daemon will get.
    pub fn stop_for_restart(&mut self) -> Result<()> {
        let mut options = self.options.get(&0, 0)?;
        options.restart_until = flows::now() + RESTART_TICKS;
        self.options.set(0, options, 0)?;
        self.leave_programs("proxied traffic waits for up to 30 s,")
    }

    pub fn stop(&mut self) -> Result<()> {
        let on_failure = self.applied.as_ref().map(|it| it.on_failure);
        let left = match on_failure.unwrap_or_default() {
            OnFailure::Block => "proxied traffic stays blocked",
            OnFailure::Direct if fake::is_in_use(&self.object) => "fake addresses are refused",
            OnFailure::Direct => {
                self.stop_serving();
                return remove_all().map(drop);
            }
        };
        self.leave_programs(left)
    }

    /// The next run may find no flow tables, or tables that it cannot read.
    fn stop_serving(&mut self) {
        self.alive = None;
        if let Err(error) = self.flows.lock().save() {
            warn!("open flows may go direct after the next start: {error}");
        }
    }

    fn leave_programs(&mut self, left: &str) -> Result<()> {
        self.stop_serving();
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

    /// Attaches to one interface, and logs what is new about it.
    fn serve(
        &mut self,
        name: &str,
        settings: &LanSettings,
        network: &Network,
        before: &[Interface],
    ) -> Interface {
        let link = network.link(name);
        let (attached, problem) = match link.map(|link| (link, self.attach(link))) {
            Some((link, Ok(caveat))) => {
                let objection = interface::objection(network, link, &settings.interfaces);
                (
                    Some(self.method),
                    objection.map(|it| it.to_string()).or(caveat),
                )
            }
            Some((_, Err(error))) => (None, Some(format!("cannot be served: {error:#}"))),
            None => match interface::device_of_network(network, name) {
                Some(problem) => (None, Some(problem.to_string())),
                None => (
                    None,
                    Some("does not exist; it will be served once it does".into()),
                ),
            },
        };
        let is_known = |old: &Interface| old.name == name && old.problem == problem;
        if let Some(problem) = problem.as_ref().filter(|_| !before.iter().any(is_known)) {
            let is_ready = link.is_some_and(|link| network.routed().contains(&link.index));
            if is_ready || flows::now() > BOOT_TICKS {
                warn!("LAN interface {name} {problem}");
            } else {
                info!("LAN interface {name} {problem}");
            }
        }
        Interface {
            name: name.into(),
            index: link.map(|link| link.index),
            attached,
            problem,
        }
    }

    /// Returns what does not work on this link, if anything.
    fn attach(&mut self, link: &Link) -> Result<Option<String>> {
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
        if !self.routed.contains(link.index) {
            method.attach(host, link, Hook::Egress, self.object.program(egress)?)?;
        }
        Ok(None)
    }
}

/// Removes all that any run has left in the kernel, and returns how many things that were.
pub fn cleanup() -> Result<usize> {
    Problem::require_privileges()?;
    let _lock = KernelLock::take()?;
    saved::take();
    remove_all()
}

fn remove_all() -> Result<usize> {
    let mut host = Netlink::open()?;
    let mut count = 0;
    for link in network::links(&mut host)? {
        for method in Method::all() {
            count += method.detach(&mut host, &link)?;
        }
    }
    count += usize::from(veth::remove(&mut host)?);
    count += usize::from(nftables::remove()?);
    Ok(count + usize::from(pins::remove()?))
}
