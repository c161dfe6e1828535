//! Ages the names that DNS answers taught us, and keeps a copy for the next run.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tracing::warn;

use crate::route::Router;

const PERIOD: Duration = Duration::from_mins(5);

#[derive(Clone)]
pub struct NameKeeper {
    router: Arc<Router>,
    path: PathBuf,
}

impl NameKeeper {
    /// Beside the control socket, which on a router is in memory and goes with a reboot.
    pub fn path(socket: &Path) -> PathBuf {
        socket.with_extension("names")
    }

    pub fn restore(router: Arc<Router>, socket: &Path) -> Self {
        let path = Self::path(socket);
        if let Err(error) = router.restore_names(&path) {
            warn!("the names in {} are lost: {error:#}", path.display());
        }
        Self { router, path }
    }

    pub async fn run(self) {
        loop {
            tokio::time::sleep(PERIOD).await;
            self.save().await;
        }
    }

    pub async fn save(&self) {
        let Self { router, path } = self.clone();
        let _ = spawn_blocking(move || {
            router.expire();
            if let Err(error) = router.save_names(&path) {
                warn!("cannot save names in {}: {error:#}", path.display());
            }
        })
        .await;
    }
}
