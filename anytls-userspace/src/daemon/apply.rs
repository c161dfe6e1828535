//! Every change to the rules and the exits: a start, a reload, a new list or a selection.
//!
//! A change is prepared on another thread, where all that can fail does. The kernel is switched
//! last of that. The daemon then commits on the home thread without yielding, and since flows and
//! queries are routed on that thread, none sees half of a change.

use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use super::fetcher::Arrival;
use super::gateway::Gateway;
use super::last_good::Candidate;
use super::remote::Remote;
use super::setup::Setup;
use crate::config::{Config, GeoKind};
use crate::control::{Command, ListKind, Outcome};
use crate::datapath::Datapath;
use crate::logging;
use crate::memory;
use crate::outbound::{Exits, NextExits, Refusal};
use crate::route::{Router, RuleSet, Update};

/// What is left out stays as it is.
#[derive(Default)]
struct Change {
    rule_set: Option<RuleSet>,
    exits: Option<NextExits>,
    config: Option<Config>,
}

/// Complaints about ports that are taken. Those are tried until they are free.
pub struct BusyPorts {
    pub mixed: Vec<String>,
    controller: Option<String>,
}

impl Gateway {
    /// Puts a config in force, at the start and at each reload. An error has changed nothing.
    pub async fn apply(&mut self, setup: Setup) -> Result<BusyPorts> {
        ensure!(
            setup.config.lan.is_some() == self.datapath.is_some(),
            "adding or removing `lan` needs a restart"
        );
        let config = self.change(|exits, _| {
            Ok(Change {
                exits: Some(exits.prepare(&setup.config, setup.providers)),
                rule_set: Some(setup.rule_set),
                config: Some(setup.config),
            })
        });
        let config = config.await?.expect("the change has a config");
        memory::budget().set_limit(setup.memory_budget);
        *self.view.config_warnings.lock() = setup.config_warnings;
        self.fetcher.fetches.set_dashboard(config.dashboard.clone());
        self.refresher.keep(Remote::all(&self.fetcher, &self.exits));
        self.dns_listener.apply(&config, &self.inbound).await;
        Ok(BusyPorts {
            controller: self.controller.apply(&config).await,
            mixed: self.mixed.apply(&config.mixed, &self.inbound).await,
        })
    }

    /// Returns the new config's warnings.
    pub async fn reload(&mut self) -> Outcome {
        let (input, rule_set) = (self.input.clone(), self.router.rule_set());
        let mut candidate = Candidate::of(&input);
        let reloaded = async {
            let mut setup =
                spawn_blocking(move || Setup::reload(&input, rule_set.lists())).await??;
            candidate.narrow(&self.input, &setup.config);
            let mut warnings = std::mem::take(&mut setup.warnings);
            warnings.extend(self.apply(setup).await?.into_warnings());
            Ok(warnings)
        };
        let outcome: Outcome = reloaded.await.map_err(refusal);
        *self.view.config_error.lock() = outcome.as_ref().err().map(ToString::to_string);
        match &outcome {
            Ok(warnings) => {
                if self.datapath.is_some() {
                    candidate.keep().await;
                }
                log_new(warnings, &[]);
                info!("the config is reloaded");
            }
            Err(refusal) => error!("the old config stays in use: {refusal}"),
        }
        outcome
    }

    pub async fn run(&mut self, command: Command, reply: oneshot::Sender<Outcome>) {
        let done = match command {
            Command::Reload => return drop(reply.send(self.reload().await)),
            Command::UpdateProvider(name) => {
                return match self.exits.provider(&name) {
                    Ok(_) => self.update((ListKind::Subscription, name), reply),
                    Err(refusal) => drop(reply.send(Err(refusal))),
                };
            }
            Command::UpdateList(kind, name) => return self.update((kind, name), reply),
            Command::Select { group, member } => self.select(group, member).await,
            Command::FollowIpv6 => self.change(|_, _| Ok(Change::default())).await.map(drop),
            Command::SetMode(mode) => self.change_rules(move |it| Ok(it.with_mode(mode))).await,
            Command::SetGlobal(to) => self.change_rules(|it| Ok(it.with_global(to))).await,
        };
        let _ = reply.send(done.map(|()| Vec::new()).map_err(refusal));
    }

    /// Puts files that have arrived in force: all subscriptions at once, and then all the rest.
    pub async fn take_in(&mut self, mut arrivals: Vec<Arrival>) {
        for has_nodes in [true, false] {
            let is_due = |it: &mut Arrival| (it.kind == ListKind::Subscription) == has_nodes;
            let mut waiting: Vec<_> = arrivals.extract_if(.., is_due).collect();
            if waiting.is_empty() {
                continue;
            }
            let outcome = if has_nodes {
                self.rebuild_exits().await
            } else {
                let updates = waiting.iter_mut().filter_map(|it| it.update.take());
                self.update_lists(updates.collect()).await
            };
            let outcome = outcome.map_err(|error| format!("{error:#}"));
            for arrival in waiting {
                let _ = arrival.reply.send(outcome.clone());
            }
        }
    }

    /// A download takes long, so other commands go on meanwhile.
    fn update(&self, key: (ListKind, String), reply: oneshot::Sender<Outcome>) {
        let refresher = self.refresher.clone();
        tokio::spawn(async move {
            let _ = reply.send(match refresher.update(&key).await {
                Some(outcome) => outcome.map(|()| Vec::new()).map_err(Refusal::Failed),
                None => Err(Refusal::Unknown("no list in use has that name".into())),
            });
        });
    }

    async fn select(&mut self, group: String, member: Option<String>) -> Result<()> {
        self.change_exits(move |exits| Ok(exits.prepare_selection(&group, member.as_deref())?))
            .await?;
        let exits = self.exits.clone();
        Ok(spawn_blocking(move || exits.save_selections()).await??)
    }

    async fn rebuild_exits(&mut self) -> Result<()> {
        let known = self.exits.warnings().lines();
        let changed = self.change_exits(|exits| Ok(exits.prepare_update())).await;
        log_new(&self.exits.warnings().lines(), &known);
        // A download that has failed may have lacked a node.
        self.refresher.retry_soon();
        changed.inspect_err(|error| warn!("the old nodes stay in use: {error:#}"))
    }

    async fn update_lists(&mut self, updates: Vec<Update>) -> Result<()> {
        let changed = self.change_rules(|it| Ok(it.with_updates(updates)?)).await;
        // A list may name a category that nothing has needed so far.
        for kind in GeoKind::ALL {
            let key = (ListKind::Geodata, kind.name().into());
            self.refresher.fetch_if_missing(&key);
        }
        changed.inspect_err(|error| warn!("the old rule lists stay in use: {error:#}"))
    }

    async fn change_exits(
        &mut self,
        prepare: impl FnOnce(&Exits) -> Result<NextExits> + Send + 'static,
    ) -> Result<()> {
        let change = self.change(|exits, _| {
            let exits = Some(prepare(exits)?);
            Ok(Change {
                exits,
                ..Change::default()
            })
        });
        change.await.map(drop)
    }

    async fn change_rules(
        &mut self,
        prepare: impl FnOnce(&RuleSet) -> Result<RuleSet> + Send + 'static,
    ) -> Result<()> {
        let change = self.change(|_, rule_set| {
            let rule_set = Some(prepare(rule_set)?);
            Ok(Change {
                rule_set,
                ..Change::default()
            })
        });
        change.await.map(drop)
    }

    /// Returns the change's config, if it has one.
    async fn change(
        &mut self,
        prepare: impl FnOnce(&Exits, &RuleSet) -> Result<Change> + Send + 'static,
    ) -> Result<Option<Config>> {
        let (exits, router) = (self.exits.clone(), self.router.clone());
        let datapath = self.datapath.clone();
        let prepared = spawn_blocking(move || {
            let mut change = prepare(&exits, &router.rule_set())?;
            let rule_set = change.switch_kernel(&router, &exits, datapath.as_deref())?;
            anyhow::Ok((rule_set, change))
        });
        let (rule_set, change) = prepared.await??;

        // Nothing below may fail or wait.
        self.router.commit(rule_set);
        if let Some(next) = change.exits {
            self.exits.commit(next);
        }
        if let Some(config) = &change.config {
            logging::set_level(config.log_level);
            self.outbounds.apply(config);
            self.dns.apply(config);
            self.inbound.apply(config);
            self.names.apply(config);
        }
        Ok(change.config)
    }
}

impl Change {
    /// Returns the rule set that the kernel goes by now. It blocks.
    fn switch_kernel(
        &mut self,
        router: &Router,
        exits: &Exits,
        datapath: Option<&Datapath>,
    ) -> Result<Arc<RuleSet>> {
        let current = router.rule_set();
        let shortcuts = self
            .exits
            .as_ref()
            .map_or(&current.shortcuts, |it| &it.shortcuts);
        let without_ipv6 = Arc::new(exits.without_ipv6());
        if self.rule_set.is_none()
            && *shortcuts == current.shortcuts
            && without_ipv6 == current.without_ipv6
        {
            return Ok(current);
        }
        let rule_set = self.rule_set.take();
        let rule_set = rule_set.as_ref().unwrap_or(&current);
        let mut rule_set = rule_set.with_shortcuts(shortcuts.clone());
        rule_set.without_ipv6 = without_ipv6;
        let rule_set = Arc::new(rule_set);
        let prepared = router.prepare(&rule_set)?;
        match datapath.zip(self.config.as_ref()) {
            Some((datapath, config)) => datapath.apply(config, || prepared.switch())?,
            None => prepared.switch()?,
        }
        Ok(rule_set)
    }
}

impl BusyPorts {
    pub fn into_warnings(self) -> impl Iterator<Item = String> {
        self.controller.into_iter().chain(self.mixed)
    }
}

fn refusal(error: anyhow::Error) -> Refusal {
    let failed = |error: anyhow::Error| Refusal::Failed(format!("{error:#}"));
    error.downcast().unwrap_or_else(failed)
}

fn log_new(warnings: &[String], known: &[String]) {
    for warning in warnings.iter().filter(|warning| !known.contains(warning)) {
        warn!("{warning}");
    }
}
