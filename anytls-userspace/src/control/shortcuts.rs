//! Tells the kernel which groups are set to DIRECT or REJECT, so that their flows stay in it.

use std::sync::Arc;

use tokio::task::spawn_blocking;
use tracing::warn;

use super::Gateway;

impl Gateway {
    /// Returns once the kernel goes by the groups' present choices.
    pub async fn sync_shortcuts(&self) {
        let (router, shortcuts) = (self.router.clone(), self.outbounds.shortcuts());
        let set = move || router.set_shortcuts(|| shortcuts.borrow().clone());
        if let Ok(Err(error)) = spawn_blocking(set).await {
            warn!("the kernel still goes by the groups' earlier choices: {error:#}");
        }
    }

    pub async fn follow_shortcuts(self: Arc<Self>) {
        let mut changes = self.outbounds.shortcuts();
        changes.mark_changed();
        while changes.changed().await.is_ok() {
            self.sync_shortcuts().await;
        }
    }
}
