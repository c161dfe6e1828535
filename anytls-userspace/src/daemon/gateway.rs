//! The root object, which owns every part of the running daemon.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use tokio::net::UnixListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::exemptions::exempt_nodes;
use super::fetcher::{Arrival, Fetcher};
use super::names::NameKeeper;
use super::refresher::Refresher;
use super::remote::Remote;
use super::setup::Setup;
use crate::config::Input;
use crate::control::{
    self, Command, Commands, Controller, InstanceLock, MemoryWatch, Outcome, View,
};
use crate::cores::sleep_about;
use crate::datapath::{Datapath, Listeners};
use crate::dns::{Bootstrap, Dns};
use crate::inbound::{DnsListener, Inbound, MixedPorts};
use crate::memory;
use crate::outbound::{Checks, Exits, Outbounds};
use crate::route::Router;
use crate::stats::Counters;

/// In `state-dir`.
const STATE_FILE: &str = "state.json";
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// A group moves to another node, and a finding ends, with no event to tell of it.
const IPV6_RECHECK: Duration = Duration::from_secs(1);

pub struct Gateway {
    pub input: Input,
    pub router: Arc<Router>,
    pub exits: Arc<Exits>,
    pub outbounds: Arc<Outbounds>,
    pub dns: Arc<Dns>,
    pub inbound: Arc<Inbound>,
    /// Absent without a `lan` section.
    pub datapath: Option<Arc<Datapath>>,
    pub fetcher: Arc<Fetcher>,
    pub refresher: Arc<Refresher<Remote>>,
    pub dns_listener: DnsListener,
    pub mixed: MixedPorts,
    pub controller: Controller,
    /// Where the LAN's flows arrive, until they are served.
    listeners: Option<Listeners>,
    pub view: Arc<View>,
    pub names: NameKeeper,
    /// Tasks that run for as long as we do.
    services: JoinSet<()>,
    _lock: InstanceLock,
}

/// The changes that wait for the gateway to make them.
pub struct Inbox {
    pub commands: mpsc::Receiver<(Command, oneshot::Sender<Outcome>)>,
    pub arrivals: mpsc::Receiver<Arrival>,
}

impl Gateway {
    /// Makes the parts. They have no exits and see no traffic until the first [`Self::apply`].
    pub fn new(
        input: &Input,
        socket_path: &Path,
        lock: InstanceLock,
        setup: &Setup,
    ) -> Result<(Self, Inbox)> {
        let config = &setup.config;
        // First, since the sizes of maps and listeners follow from it.
        memory::budget().set_limit(setup.memory_budget);
        let counters = Arc::new(Counters::default());
        let router = Arc::new(Router::new(setup.rule_set.clone()));
        let bootstrap = Bootstrap::new(config, router.clone());
        let state_file = config.state_dir.join(STATE_FILE);
        let exits = Arc::new(Exits::new(counters.clone(), bootstrap.clone(), state_file));
        let outbounds = Arc::new(Outbounds::new(
            exits.clone(),
            counters.clone(),
            bootstrap.clone(),
        ));
        let names = NameKeeper::restore(router.clone(), socket_path, config);
        let (mut datapath, mut listeners) = (None, None);
        if config.lan.is_some() {
            let (loaded, sockets, rule_maps) = Datapath::load()?;
            router.attach(rule_maps);
            (datapath, listeners) = (Some(Arc::new(loaded)), Some(sockets));
        }
        let dns = Dns::new(config, bootstrap, outbounds.clone());
        let inbound = Arc::new(Inbound::new(
            config,
            router.clone(),
            datapath.clone(),
            dns.clone(),
            outbounds.clone(),
            counters.clone(),
        ));
        let (commands, command_queue) = Commands::channel();
        let (fetcher, arrivals) = Fetcher::new(router.clone(), outbounds.clone());
        let view = Arc::new(View {
            started: Instant::now(),
            counters,
            flows: inbound.flows.clone(),
            exits: exits.clone(),
            checks: Arc::new(Checks::new(outbounds.clone())),
            router: router.clone(),
            dns: dns.clone(),
            datapath: datapath.clone(),
            fetches: fetcher.fetches.clone(),
            config_error: parking_lot::Mutex::default(),
            config_warnings: parking_lot::Mutex::default(),
            memory: MemoryWatch::default(),
            commands,
        });
        let gateway = Self {
            input: input.clone(),
            router,
            exits,
            outbounds,
            dns,
            inbound,
            datapath,
            fetcher: Arc::new(fetcher),
            refresher: Arc::new(Refresher::new(SystemTime::now)),
            dns_listener: DnsListener::default(),
            mixed: MixedPorts::default(),
            controller: Controller::new(view.clone()),
            view,
            names,
            services: JoinSet::new(),
            listeners,
            _lock: lock,
        };
        let inbox = Inbox {
            commands: command_queue,
            arrivals,
        };
        Ok((gateway, inbox))
    }

    /// Starts taking the LAN's flows and the command line's requests, and the background work.
    pub fn serve(&mut self, control_socket: UnixListener) -> Result<()> {
        if let (Some(datapath), Some(listeners)) = (&self.datapath, self.listeners.take()) {
            self.inbound.serve_lan(listeners)?;
            self.services.spawn(exempt_nodes(
                self.exits.clone(),
                self.router.clone(),
                datapath.clone(),
            ));
            let counted = datapath.clone();
            self.services
                .spawn(self.dns.clone().watch_coverage(move || {
                    let counters = counted.counters().unwrap_or_default();
                    counters.direct_flows + counters.proxied_flows
                }));
            let mut changes = datapath.network_changes();
            let (exits, refresher) = (self.exits.clone(), self.refresher.clone());
            self.services.spawn(async move {
                while changes.changed().await.is_ok() {
                    exits.network_changed();
                    refresher.retry_soon();
                }
            });
        }
        self.services.spawn(self.dns.clone().tend());
        self.services.spawn(self.view.checks.clone().watch());
        self.services.spawn(self.names.clone().run());
        self.services.spawn(follow_ipv6(self.view.clone()));
        self.services.spawn(control::publish(self.view.clone()));
        self.services
            .spawn(control::serve(control_socket, self.view.clone()));
        #[cfg(target_env = "gnu")]
        self.services.spawn(super::process::return_free_memory());
        Ok(())
    }

    pub async fn stop(mut self, is_restart: bool) {
        self.services.shutdown().await;
        self.refresher.keep(Vec::new());
        drop(self.dns_listener);
        self.controller.stop().await;
        drop(self.mixed);
        // Flows end first, while their resets still have a way to the LAN.
        let close = async {
            self.inbound.close().await;
            self.exits.close().await;
        };
        if timeout(CLOSE_LIMIT, close).await.is_err() {
            warn!("some flows did not close in time");
        }
        if let Some(datapath) = &self.datapath {
            datapath.stop(is_restart).await;
        }
        self.names.stop().await;
    }
}

/// While a node has no IPv6, keeps the rules informed of the groups that lead to it.
async fn follow_ipv6(view: Arc<View>) {
    loop {
        let now = view.exits.without_ipv6();
        if now != *view.router.rule_set().without_ipv6 {
            if let Err(refusal) = view.commands.run(Command::FollowIpv6).await {
                warn!("cannot tell the kernel which nodes have no IPv6: {refusal}");
            }
        } else if now.is_empty() {
            view.exits.ipv6_lost().await;
            continue;
        }
        sleep_about(IPV6_RECHECK).await;
    }
}
