//! Wires the parts together, and follows signals, reloads and the network until told to stop.

mod lists;
mod names;
mod process;
mod setup;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout};
use tracing::{error, info, warn};

pub use names::NameKeeper;
pub use setup::Setup;

use crate::control::{self, Controller, Gateway, InstanceLock, ReloadReply};
use crate::datapath::Datapath;
use crate::dns::{Bootstrap, Dns};
use crate::inbound::{DnsListener, Inbound, MixedPorts};
use crate::logging;
use crate::outbound::Outbounds;
use crate::route::Router;
use crate::stats::Counters;

/// Beside the config file.
const STATE_FILE: &str = "state.json";
/// Together these stay under 3 s; procd kills after 5.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
const THREAD_LIMIT: Duration = Duration::from_millis(200);

/// Runs in the foreground until SIGTERM or SIGINT.
pub fn run(config_path: &Path, socket_path: &Path) -> Result<()> {
    process::allow_all_descriptors();
    let _record_slots = process::reserve_record_slots();
    let runtime = process::runtime().context("cannot start threads")?;
    let outcome = runtime.block_on(serve(config_path, socket_path));
    runtime.shutdown_timeout(THREAD_LIMIT);
    outcome
}

async fn serve(config_path: &Path, socket_path: &Path) -> Result<()> {
    // First of all, so that an early signal waits for us instead of killing us.
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let setup = Setup::load(config_path)?;
    logging::set_level(setup.config.log_level);
    log_warnings(&setup.warnings);
    let lock = InstanceLock::take(socket_path)?;
    let listener = control::listen(socket_path, &lock)?;
    let (reloads, mut reload_requests) = mpsc::channel(1);
    let mut daemon = Daemon::start(config_path, socket_path, setup, reloads).await?;
    daemon
        .services
        .spawn(control::serve(listener, daemon.gateway.clone()));
    info!(
        "anytls-gateway {}: gateway is ready",
        env!("CARGO_PKG_VERSION")
    );

    let reloading = async {
        loop {
            let reply = tokio::select! {
                _ = hangup.recv() => None,
                Some(reply) = reload_requests.recv() => Some(reply),
            };
            let outcome = daemon.reload().await.map_err(|error| format!("{error:#}"));
            match &outcome {
                Ok(warnings) => {
                    log_warnings(warnings);
                    info!("the config is reloaded");
                }
                Err(error) => error!("the old config stays in use: {error}"),
            }
            if let Some(reply) = reply {
                let _ = reply.send(outcome);
            }
        }
    };
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = reloading => {}
    }

    daemon.stop().await;
    let _ = std::fs::remove_file(socket_path);
    info!("the gateway has stopped");
    Ok(())
}

fn log_warnings(warnings: &[String]) {
    for warning in warnings {
        warn!("{warning}");
    }
}

struct Daemon {
    config_path: PathBuf,
    gateway: Arc<Gateway>,
    inbound: Arc<Inbound>,
    names: NameKeeper,
    dns_listener: DnsListener,
    controller: Controller,
    mixed: MixedPorts,
    /// Tasks that run for as long as we do.
    services: JoinSet<()>,
}

impl Daemon {
    async fn start(
        config_path: &Path,
        socket_path: &Path,
        setup: Setup,
        reloads: mpsc::Sender<ReloadReply>,
    ) -> Result<Self> {
        let Setup {
            config,
            lists,
            rule_set,
            ..
        } = setup;
        let counters = Arc::new(Counters::default());
        let bootstrap = Bootstrap::new(&config);
        let outbounds = Arc::new(Outbounds::new(counters.clone(), bootstrap.clone()));
        outbounds.restore(config_path.with_file_name(STATE_FILE));
        outbounds.apply(&config, lists);

        let router = Arc::new(Router::new(rule_set));
        router.set_shortcuts(|| outbounds.shortcuts().borrow().clone())?;
        let names = NameKeeper::restore(router.clone(), socket_path);
        let (datapath, listeners) = config
            .lan
            .as_ref()
            .map(|_| Datapath::start(&config, |maps| router.attach(maps)))
            .transpose()?
            .unzip();
        let datapath = datapath.map(Arc::new);
        let dns = Dns::new(&config, bootstrap, outbounds.clone(), router.clone());
        let inbound = Arc::new(Inbound::new(
            &config,
            router.clone(),
            datapath.clone(),
            dns.clone(),
            outbounds.clone(),
            counters.clone(),
        ));
        let mut dns_listener = DnsListener::default();
        dns_listener.apply(&config, &inbound).await;
        let mut mixed = MixedPorts::default();
        for complaint in mixed.apply(&config.mixed, &inbound).await {
            // The LAN is worth serving even so.
            ensure!(datapath.is_some(), complaint);
            warn!("{complaint}");
        }
        let mut services = JoinSet::new();
        services.spawn(dns.clone().tend());
        services.spawn(outbounds.clone().watch());
        #[cfg(target_env = "gnu")]
        services.spawn(process::return_free_memory());
        if let (Some(datapath), Some(listeners)) = (&datapath, listeners) {
            datapath.set_node_endpoints(&outbounds.endpoints())?;
            inbound.serve_lan(listeners)?;
            let (mut changes, outbounds) = (datapath.network_changes(), outbounds.clone());
            services.spawn(async move {
                while changes.changed().await.is_ok() {
                    outbounds.network_changed();
                }
            });
        }

        let gateway = Arc::new(Gateway {
            started: Instant::now(),
            counters,
            flows: inbound.flows.clone(),
            outbounds,
            router,
            dns,
            datapath,
            reloads,
        });
        services.spawn(control::publish(gateway.clone()));
        services.spawn(names.clone().run());
        services.spawn(gateway.clone().follow_shortcuts());
        services.spawn(lists::keep_fresh(gateway.clone()));
        let controller = Controller::new(gateway.clone());
        log_warnings(controller.apply(&config).await.as_slice());
        Ok(Self {
            config_path: config_path.into(),
            gateway,
            inbound,
            names,
            dns_listener,
            controller,
            mixed,
            services,
        })
    }

    /// Returns the new config's warnings. Whatever can fail comes before anything changes.
    async fn reload(&mut self) -> Result<Vec<String>> {
        let (path, datapath) = (self.config_path.clone(), self.gateway.datapath.clone());
        let (router, outbounds) = (self.gateway.router.clone(), self.gateway.outbounds.clone());
        let prepare = move || {
            let Setup {
                config,
                lists,
                rule_set,
                warnings,
            } = Setup::load(&path)?;
            ensure!(
                config.lan.is_some() == datapath.is_some(),
                "adding or removing `lan` needs a restart"
            );
            router.stage(&rule_set)?;
            if let Some(Err(error)) = datapath.map(|datapath| datapath.apply(&config)) {
                router.stage(&router.rule_set())?;
                return Err(error);
            }
            outbounds.apply(&config, lists);
            Ok((config, warnings))
        };
        let (config, mut warnings) = spawn_blocking(prepare).await??;
        logging::set_level(config.log_level);
        self.gateway.dns.apply(&config);
        self.gateway.router.publish();
        self.inbound.apply(&config);
        self.gateway.sync_shortcuts().await;
        self.dns_listener.apply(&config, &self.inbound).await;
        warnings.extend(self.controller.apply(&config).await);
        warnings.extend(self.mixed.apply(&config.mixed, &self.inbound).await);
        Ok(warnings)
    }

    async fn stop(mut self) {
        self.services.shutdown().await;
        drop(self.dns_listener);
        self.controller.stop().await;
        drop(self.mixed);
        // Flows end first, while their resets still have a way to the LAN.
        let close = async {
            self.inbound.close().await;
            self.gateway.outbounds.close().await;
        };
        if timeout(CLOSE_LIMIT, close).await.is_err() {
            warn!("some flows did not close in time");
        }
        if let Some(datapath) = &self.gateway.datapath {
            datapath.stop().await;
        }
        self.names.save().await;
    }
}
