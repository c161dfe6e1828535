//! What the command line and dashboards can do to groups, nodes and providers.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use super::Outbounds;
use super::check::{Trial, milliseconds};
use super::exit::Exit;
use super::table::ExitTable;
use crate::config::{HealthCheck, Page, Secret, Strategy, closest, quote};
use crate::flow::Error;
use crate::net::http::Url;

/// For all tests together.
pub(super) const TESTS_AT_ONCE: usize = 16;
/// The command line waits no longer.
const TEST_LIMIT: Duration = Duration::from_secs(100);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// No group, node or provider has the name.
    #[error("{0}")]
    Unknown(String),
    /// The request makes no sense for what it names.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

/// How to test. What is left out is as the config has it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TestOptions {
    pub url: Option<String>,
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TestResult {
    pub name: String,
    pub latency_ms: Option<u32>,
    pub error: Option<String>,
}

impl Outbounds {
    /// Chooses a group's member for new flows, and saves the choice. `None` withdraws it.
    pub async fn select(
        self: &Arc<Self>,
        group: &str,
        member: Option<&str>,
    ) -> Result<(), Refusal> {
        let table = self.table();
        let groups = table.groups.iter().map(|group| &*group.config.name);
        let found = table
            .group(group)
            .ok_or_else(|| Refusal::Unknown(missing("no group is named", group, groups)))?;
        if let Some(member) = member {
            if matches!(found.config.strategy, Strategy::LoadBalance(_)) {
                return Err(Refusal::Invalid(format!(
                    "{} balances its load, so there is nothing to select",
                    quote(group)
                )));
            }
            if found.position(member).is_none() {
                let complaint = format!("{} has no member named", quote(group));
                return Err(Refusal::Invalid(missing(
                    &complaint,
                    member,
                    found.members.iter().map(Exit::name),
                )));
            }
        }
        self.context.selections.set(group, member);
        self.context.changed();
        self.publish_shortcuts();
        let outbounds = self.clone();
        let saved = spawn_blocking(move || outbounds.context.selections.save()).await;
        saved.map_err(Into::into).flatten().map_err(|error| {
            Refusal::Failed(format!(
                "the selection holds until a restart, since it cannot be saved: {error}"
            ))
        })
    }

    /// Tests a node, DIRECT, or each member of a group; without a name, every node.
    pub async fn test(
        self: &Arc<Self>,
        name: Option<&str>,
        options: &TestOptions,
    ) -> Result<Vec<TestResult>, Refusal> {
        let table = self.table();
        let names = table.groups.iter().map(|group| &*group.config.name);
        let names = names.chain(table.nodes().map(|node| &*node.node.name));
        let find = |name| {
            table
                .get(name)
                .ok_or_else(|| Refusal::Unknown(missing("no node or group is named", name, names)))
        };
        let (exits, check) = match name.map(find).transpose()? {
            None => (table.nodes().cloned().map(Exit::Node).collect(), None),
            Some(Exit::Group(group)) => (group.members.clone(), group.config.check.clone()),
            Some(end) => (vec![end], None),
        };
        drop(table);
        Ok(self.test_all(&exits, &options.trial(check)?).await)
    }

    pub async fn test_provider(self: &Arc<Self>, name: &str) -> Result<Vec<TestResult>, Refusal> {
        let table = self.table();
        let (provider, nodes) = table
            .provider(name)
            .ok_or_else(|| no_provider(&table, name))?;
        let exits: Vec<_> = nodes.iter().cloned().map(Exit::Node).collect();
        Ok(self
            .test_all(
                &exits,
                &TestOptions::default().trial(provider.config.check.clone())?,
            )
            .await)
    }

    /// Downloads or reads a provider's list again.
    pub async fn update_provider(self: &Arc<Self>, name: &str) -> Result<(), Refusal> {
        let table = self.table();
        let provider = table
            .provider(name)
            .ok_or_else(|| no_provider(&table, name))?
            .0
            .clone();
        drop(table);
        self.update(&provider).await.map_err(Refusal::Failed)
    }

    async fn test_all(self: &Arc<Self>, exits: &[Exit], trial: &Trial) -> Vec<TestResult> {
        let mut outcomes = vec![Err("there was no time left to test it".to_owned()); exits.len()];
        let mut running = JoinSet::new();
        let work = async {
            for (index, exit) in exits.iter().enumerate() {
                let turn = self.tests.clone().acquire_owned().await;
                let (outbounds, end, trial) =
                    (self.clone(), exit.end(&self.context), trial.clone());
                running.spawn(async move {
                    let _turn = turn;
                    match end {
                        Some(end) => (index, outbounds.check(&end, &trial).await),
                        None => (index, Err(Error::NoNode.to_string())),
                    }
                });
                while let Some(Ok((index, outcome))) = running.try_join_next() {
                    outcomes[index] = outcome;
                }
            }
            while let Some(Ok((index, outcome))) = running.join_next().await {
                outcomes[index] = outcome;
            }
        };
        let _ = timeout(TEST_LIMIT, work).await;
        let result = |(exit, outcome): (&Exit, Result<Duration, String>)| TestResult {
            name: exit.name().into(),
            latency_ms: outcome.as_ref().ok().copied().map(milliseconds),
            error: outcome.err(),
        };
        exits.iter().zip(outcomes).map(result).collect()
    }
}

impl TestOptions {
    fn trial(&self, check: Option<HealthCheck>) -> Result<Trial, Refusal> {
        let HealthCheck {
            mut page, timeout, ..
        } = check.unwrap_or_default();
        if let Some(url) = &self.url
            && page.as_ref().is_none_or(|page| page.url.expose() != url)
        {
            Url::parse(url).map_err(|error| Refusal::Invalid(error.to_string()))?;
            page = Some(Page {
                url: Secret::new(url),
                expected: Vec::new(),
            });
        }
        Ok(Trial {
            page,
            limit: self
                .timeout
                .map_or(timeout, |limit| limit.min(LONGEST_TIMEOUT)),
            counts: self.timeout.is_none_or(|limit| limit >= timeout),
        })
    }
}

fn no_provider(table: &ExitTable, name: &str) -> Refusal {
    let names = table
        .providers
        .iter()
        .map(|(provider, _)| &*provider.config.name);
    Refusal::Unknown(missing("no provider is named", name, names))
}

/// Names are hard to type with their flags and spaces, so a part of one earns a hint too.
fn missing<'a>(complaint: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    let part = name.to_lowercase();
    let holding = || {
        known
            .iter()
            .copied()
            .find(|it| it.to_lowercase().contains(&part))
    };
    let hint = closest(name, known.iter().copied()).or_else(holding);
    let hint = hint.map(|hint| format!("; did you mean {}?", quote(hint)));
    format!("{complaint} {}{}", quote(name), hint.unwrap_or_default())
}
