//! The datapath's background work. Whatever can block does so off the runtime's threads.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::flows::Flows;
use super::netlink::Events;
use super::programs::Logger;
use super::supervisor::Supervisor;

/// Changes come in bursts, and one look at the end of a burst serves for all of it.
const SETTLE: Duration = Duration::from_millis(50);
const RETRY: Duration = Duration::from_secs(2);
/// No event tells of a tcx program that somebody has detached.
const RECHECK: Duration = Duration::from_mins(1);
const EXPIRY_INTERVAL: Duration = Duration::from_mins(1);

pub async fn blocking<T: Send + 'static>(
    supervisor: &Arc<Mutex<Supervisor>>,
    work: fn(&mut Supervisor) -> Result<T>,
) -> Result<T> {
    let supervisor = Arc::clone(supervisor);
    spawn_blocking(move || work(&mut supervisor.lock())).await?
}

pub async fn follow_network(events: Events, supervisor: Arc<Mutex<Supervisor>>) {
    let mut pause = RECHECK;
    let mut last_error = None;
    loop {
        let _ = timeout(pause, events.wait()).await;
        sleep(SETTLE).await;
        events.clear();
        let outcome = blocking(&supervisor, Supervisor::reconcile).await;
        pause = if matches!(outcome, Ok(true)) {
            RECHECK
        } else {
            RETRY
        };
        let error = outcome.err().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            warn!("cannot follow a change in the network, and will try again: {error}");
        }
        last_error = error;
    }
}

pub async fn expire_flows(flows: Arc<Mutex<Flows>>) {
    loop {
        sleep(EXPIRY_INTERVAL).await;
        let flows = Arc::clone(&flows);
        let _ = spawn_blocking(move || flows.lock().expire()).await;
    }
}

/// Passes the programs' messages to the `log` crate, and so to `tracing`.
pub async fn forward_log(logger: Logger) {
    let Ok(mut logger) = super::readiness::readable(logger) else {
        return debug!("cannot wait for messages from the BPF programs");
    };
    while let Ok(mut ready) = logger.readable_mut().await {
        ready.get_inner_mut().flush();
        ready.clear_ready();
    }
}
