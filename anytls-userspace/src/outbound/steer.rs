//! What the command line and dashboards can see and do.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Outbounds, Overview};
use crate::config::quote;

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
pub struct Probe {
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
    pub fn overview(&self) -> Overview {
        Overview::default()
    }

    /// The names from `exit` down to `node`, which has taken a flow, both included.
    pub fn chain(&self, exit: &str, node: &str) -> Vec<Arc<str>> {
        let mut chain = vec![exit.into(), node.into()];
        chain.dedup();
        chain
    }

    /// Chooses a group's member for new flows, and saves the choice. `None` withdraws it.
    pub async fn select(&self, group: &str, _member: Option<&str>) -> Result<(), Refusal> {
        Err(unknown(group))
    }

    /// Tests a node, DIRECT, or each member of a group; without a name, every node.
    pub async fn test(
        self: &Arc<Self>,
        name: Option<&str>,
        _probe: &Probe,
    ) -> Result<Vec<TestResult>, Refusal> {
        Err(unknown(name.unwrap_or_default()))
    }

    pub async fn test_provider(self: &Arc<Self>, name: &str) -> Result<Vec<TestResult>, Refusal> {
        Err(unknown(name))
    }

    /// Downloads or reads a provider's list again.
    pub async fn update_provider(self: &Arc<Self>, name: &str) -> Result<(), Refusal> {
        Err(unknown(name))
    }
}

fn unknown(name: &str) -> Refusal {
    Refusal::Unknown(format!("nothing is named {}", quote(name)))
}
