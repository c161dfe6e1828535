//! What the command line asks of the daemon, and the answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::command::Command;
use super::view::View;
use crate::outbound::{Refusal, TestOptions};
use crate::route::ExplainRequest;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Answered with a [`Status`](super::Status).
    Status,
    /// Answered with one look of an [`Audit`](super::Audit).
    Audit,
    /// Answered with a list of [`DeviceStatus`](super::DeviceStatus).
    Devices,
    /// Answered with a list of [`FlowStatus`](super::FlowStatus).
    Flows,
    /// Answered with a list of [`FailedFlowStatus`](super::FailedFlowStatus).
    FailedFlows,
    /// Answered with those of the ids that were open.
    CloseFlows(Vec<u64>),
    /// Answered with the new config's warnings.
    Reload,
    /// Answered with an [`Explanation`](crate::route::Explanation).
    Explain(ExplainRequest),
    /// Answered with an [`Overview`](crate::outbound::Overview).
    Nodes,
    Select {
        group: String,
        member: Option<String>,
    },
    /// Answered with a list of [`TestResult`](crate::outbound::TestResult).
    Test {
        name: Option<String>,
        probe: TestOptions,
    },
    /// Whether it has worked shows in the provider's `last_error`.
    UpdateProvider(String),
    /// Answered with a list of [`ListStatus`](super::ListStatus), as is the next.
    Lists,
    UpdateLists(Option<String>),
}

impl Request {
    pub(super) async fn answer(self, view: &Arc<View>) -> Result<Vec<u8>, String> {
        let refused = |refusal: Refusal| refusal.to_string();
        match self {
            Self::Status => view.aside(|it| encode(it.status())).await?,
            Self::Audit => {
                view.aside(|it| encode(it.audit().map_err(|error| format!("{error:#}"))?))
                    .await?
            }
            Self::Devices => view.aside(|it| encode(it.devices())).await?,
            Self::Flows => view.aside(|it| encode(it.list_flows())).await?,
            Self::FailedFlows => view.aside(|it| encode(it.list_failed_flows())).await?,
            Self::CloseFlows(ids) => encode(view.close_flows(&ids)),
            Self::Nodes => view.aside(|it| encode(it.exits.overview())).await?,
            Self::Select { group, member } => {
                let selected = view.commands.run(Command::Select { group, member }).await;
                selected.map_err(refused).and_then(|_| encode(()))
            }
            Self::Test { name, probe } => {
                let results = view.checks.test(name.as_deref(), &probe).await;
                encode(results.map_err(refused)?)
            }
            Self::UpdateProvider(name) => {
                match view.commands.run(Command::UpdateProvider(name)).await {
                    Ok(_) | Err(Refusal::Failed(_)) => encode(()),
                    Err(refusal) => Err(refused(refusal)),
                }
            }
            Self::Lists => view.aside(|it| encode(it.lists())).await?,
            Self::UpdateLists(name) => encode(view.update_lists(name.as_deref()).await?),
            Self::Explain(question) => encode(view.explain(question).await?),
            Self::Reload => encode(view.commands.run(Command::Reload).await.map_err(refused)?),
        }
    }
}

/// A successful answer, as it goes over the socket.
fn encode(answer: impl Serialize) -> Result<Vec<u8>, String> {
    serde_json::to_vec(&Ok::<_, ()>(answer)).map_err(|error| error.to_string())
}
