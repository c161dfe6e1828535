//! Checks that a person asks for, from the command line or a dashboard.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::check::{Checks, Trial, milliseconds};
use super::group::Exit;
use super::refusal::{Refusal, missing};
use crate::config::{HealthCheck, Page, Secret};
use crate::flow::Error;
use crate::net::http::Url;

/// The command line waits no longer.
const TEST_LIMIT: Duration = Duration::from_secs(100);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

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

impl Checks {
    /// Tests a node, DIRECT, or each member of a group; without a name, every node.
    pub async fn test(
        self: &Arc<Self>,
        name: Option<&str>,
        options: &TestOptions,
    ) -> Result<Vec<TestResult>, Refusal> {
        let table = self.exits.table();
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
        let (provider, nodes) = self.exits.provider(name)?;
        let exits: Vec<_> = nodes.iter().cloned().map(Exit::Node).collect();
        Ok(self
            .test_all(
                &exits,
                &TestOptions::default().trial(provider.config.check.clone())?,
            )
            .await)
    }

    async fn test_all(self: &Arc<Self>, exits: &[Exit], trial: &Trial) -> Vec<TestResult> {
        let mut outcomes = vec![Err("there was no time left to test it".to_owned()); exits.len()];
        let mut running = JoinSet::new();
        let work = async {
            for (index, exit) in exits.iter().enumerate() {
                let turn = self.tests.clone().acquire_owned().await;
                let (checks, end, trial) =
                    (self.clone(), exit.end(&self.exits.context), trial.clone());
                running.spawn(async move {
                    let _turn = turn;
                    match end {
                        Some(end) => (index, checks.check(&end, &trial).await),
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
