//! How people and programs look at the running daemon and steer it.

mod publish;
mod socket;
mod status;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

pub use publish::publish;
pub use socket::{DEFAULT_SOCKET, InstanceLock, ask, listen, serve};
pub use status::Status;

use crate::datapath::Datapath;
use crate::outbound::Outbounds;
use crate::route::Routing;
use crate::stats::Counters;

/// The running daemon, as every view of it sees it.
pub struct Gateway {
    pub started: Instant,
    pub counters: Arc<Counters>,
    pub outbounds: Arc<Outbounds>,
    pub routing: Arc<Routing>,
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
    /// Answered with the new config's warnings.
    Reload,
}

impl Gateway {
    async fn answer(&self, request: Request) -> Result<serde_json::Value, String> {
        let answer = match request {
            Request::Status => serde_json::to_value(self.status()),
            Request::Reload => serde_json::to_value(self.reload().await?),
        };
        answer.map_err(|error| error.to_string())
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
