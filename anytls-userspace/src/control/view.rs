//! What views can see of the running daemon.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::command::Commands;
use super::fetches::Fetches;
use super::memory::MemoryWatch;
use crate::config::Warnings;
use crate::datapath::Datapath;
use crate::dns::Dns;
use crate::flows::Flows;
use crate::outbound::{Checks, Exits};
use crate::route::Router;
use crate::stats::Counters;

/// Whatever changes the rules or the exits goes through `commands`.
pub struct View {
    pub started: Instant,
    pub counters: Arc<Counters>,
    pub flows: Arc<Flows>,
    pub exits: Arc<Exits>,
    pub checks: Arc<Checks>,
    pub router: Arc<Router>,
    pub dns: Arc<Dns>,
    /// Absent without a `lan` section.
    pub datapath: Option<Arc<Datapath>>,
    pub fetches: Arc<Fetches>,
    pub config_warnings: Mutex<Warnings>,
    /// Why the config on disk is not the one in force.
    pub config_error: Mutex<Option<String>>,
    pub memory: MemoryWatch,
    pub commands: Commands,
}

impl View {
    /// Runs slow work away from the threads that relay, one piece at a time.
    pub(super) async fn aside<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, String> {
        static TURN: Semaphore = Semaphore::const_new(1);
        let (turn, view) = (TURN.acquire().await, self.clone());
        let done = spawn_blocking(move || {
            let _turn = turn;
            work(&view)
        });
        done.await.map_err(|error| error.to_string())
    }
}
