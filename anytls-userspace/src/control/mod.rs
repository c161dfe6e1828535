//! How people and programs look at the running daemon and steer it.

mod audit;
mod devices;
mod explain;
mod flows;
mod http;
mod list_download;
mod process;
mod publish;
mod shortcuts;
mod socket;
mod status;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

pub use audit::Audit;
pub use devices::DeviceStatus;
pub use flows::FlowStatus;
pub use http::Controller;
pub use publish::publish;
pub use socket::{InstanceLock, ask, default_socket, listen, serve};
pub use status::{NodeState, NodeStatus, Status};

use crate::datapath::Datapath;
use crate::dns::Dns;
use crate::flows::Flows;
use crate::outbound::{Outbounds, Refusal, TestOptions};
use crate::route::{ExplainRequest, Router};
use crate::stats::Counters;

/// The running daemon, as every view of it sees it.
pub struct Gateway {
    pub started: Instant,
    pub counters: Arc<Counters>,
    pub flows: Arc<Flows>,
    pub outbounds: Arc<Outbounds>,
    pub router: Arc<Router>,
    pub dns: Arc<Dns>,
    /// Absent without a `lan` section.
    pub datapath: Option<Arc<Datapath>>,
    pub reloads: mpsc::Sender<ReloadReply>,
}

/// Takes a reload's warnings, or why the old config stays.
pub type ReloadReply = oneshot::Sender<Result<Vec<String>, String>>;

/// What the command line asks of the daemon.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Answered with a [`Status`].
    Status,
    /// Answered with one look of an [`Audit`].
    Audit,
    /// Answered with a list of [`DeviceStatus`].
    Devices,
    /// Answered with a list of [`FlowStatus`].
    Flows,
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
}

impl Gateway {
    async fn answer(self: &Arc<Self>, request: Request) -> Result<Vec<u8>, String> {
        match request {
            Request::Status => self.aside(|it| encode(it.status())).await?,
            Request::Audit => {
                self.aside(|it| encode(it.audit().map_err(|error| format!("{error:#}"))?))
                    .await?
            }
            Request::Devices => self.aside(|it| encode(it.devices())).await?,
            Request::Flows => self.aside(|it| encode(it.list_flows())).await?,
            Request::CloseFlows(ids) => encode(self.close_flows(&ids)),
            Request::Nodes => self.aside(|it| encode(it.outbounds.overview())).await?,
            Request::Select { group, member } => {
                let selected = self.outbounds.select(&group, member.as_deref()).await;
                self.sync_shortcuts().await;
                selected
                    .map_err(|refusal| refusal.to_string())
                    .and_then(encode)
            }
            Request::Test { name, probe } => {
                let results = self.outbounds.test(name.as_deref(), &probe).await;
                encode(results.map_err(|refusal| refusal.to_string())?)
            }
            Request::UpdateProvider(name) => match self.outbounds.update_provider(&name).await {
                Ok(()) | Err(Refusal::Failed(_)) => encode(()),
                Err(refusal) => Err(refusal.to_string()),
            },
            Request::Explain(question) => encode(self.explain(question).await?),
            Request::Reload => encode(self.reload().await?),
        }
    }

    /// Runs slow work away from the threads that relay, one piece at a time.
    async fn aside<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, String> {
        static TURN: Semaphore = Semaphore::const_new(1);
        let (turn, gateway) = (TURN.acquire().await, self.clone());
        let done = spawn_blocking(move || {
            let _turn = turn;
            work(&gateway)
        });
        done.await.map_err(|error| error.to_string())
    }

    async fn reload(&self) -> Result<Vec<String>, String> {
        let (reply, outcome) = oneshot::channel();
        // If this fails, the reply is dropped with it.
        let _ = self.reloads.send(reply).await;
        outcome
            .await
            .unwrap_or_else(|_| Err("the daemon is stopping".into()))
    }
}

/// A successful answer, as it goes over the socket.
fn encode(answer: impl Serialize) -> Result<Vec<u8>, String> {
    serde_json::to_vec(&Ok::<_, ()>(answer)).map_err(|error| error.to_string())
}
