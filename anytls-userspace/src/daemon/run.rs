//! Starts the gateway, and follows signals and commands until told to stop.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::gateway::{Gateway, Inbox};
use super::{last_good, process};
use crate::config::Input;
use crate::control::{self, InstanceLock};
use crate::{datapath, logging};

/// With the wait for flows, this stays under 3 s; procd kills after 5.
const THREAD_LIMIT: Duration = Duration::from_millis(200);
const SIGNAL_GAP: Duration = Duration::from_millis(100);

/// Runs in the foreground until SIGTERM or SIGINT, or SIGUSR2 if another daemon is to follow.
pub fn run(input: &Input, socket_path: &Path) -> Result<()> {
    process::allow_all_descriptors();
    let runtime = process::runtime().context("cannot start threads")?;
    let outcome = runtime.block_on(serve(input, socket_path));
    runtime.shutdown_timeout(THREAD_LIMIT);
    outcome
}

async fn serve(input: &Input, socket_path: &Path) -> Result<()> {
    // First of all, so that an early signal waits for us instead of killing us.
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut restart = signal(SignalKind::user_defined2())?;

    let (mut gateway, mut inbox) = start(input, socket_path).await?;
    info!(
        "anytls-gateway {}: gateway is ready",
        env!("CARGO_PKG_VERSION")
    );

    let has_lan = gateway.datapath.is_some();
    // The only place that changes rules and exits, so no two changes overlap.
    let changing = async {
        loop {
            tokio::select! {
                _ = hangup.recv() => drop(gateway.reload().await),
                Some((command, reply)) = inbox.commands.recv() => gateway.run(command, reply).await,
                Some(first) = inbox.arrivals.recv() => {
                    let others = std::iter::from_fn(|| inbox.arrivals.try_recv().ok());
                    gateway.take_in(std::iter::once(first).chain(others).collect()).await;
                }
            }
        }
    };
    let is_restart = tokio::select! {
        biased;
        is_restart = told_to_stop(restart.recv(), terminate.recv()) => is_restart,
        _ = interrupt.recv() => false,
        () = datapath::watchdog(), if has_lan => false,
        () = changing => false,
    };

    gateway.stop(is_restart).await;
    let _ = std::fs::remove_file(socket_path);
    info!("the gateway has stopped");
    Ok(())
}

/// Returns whether another daemon is to follow. For a restart, SIGTERM is sent just after SIGUSR2,
/// and may be handled first.
async fn told_to_stop(restart: impl Future, terminate: impl Future) -> bool {
    let plain_stop = async {
        terminate.await;
        tokio::time::sleep(SIGNAL_GAP).await;
    };
    tokio::select! {
        biased;
        _ = restart => true,
        () = plain_stop => false,
    }
}

async fn start(input: &Input, socket_path: &Path) -> Result<(Gateway, Inbox)> {
    let (mut setup, candidate) = last_good::load(input)?;
    logging::set_level(setup.config.log_level);
    for warning in std::mem::take(&mut setup.warnings) {
        warn!("{warning}");
    }
    let lock = InstanceLock::take(socket_path)?;
    let listener = control::listen(socket_path, &lock)?;
    let (mut gateway, inbox) = Gateway::new(input, socket_path, lock, &setup)?;
    let busy = gateway.apply(setup).await?;
    // With a LAN to serve, a port that is taken is no reason to give up.
    ensure!(
        gateway.datapath.is_some() || busy.mixed.is_empty(),
        busy.mixed.join("; ")
    );
    for warning in busy.into_warnings() {
        warn!("{warning}");
    }
    gateway.serve(listener)?;
    match candidate {
        Ok(candidate) if gateway.datapath.is_some() => candidate.keep().await,
        Ok(_) => {}
        Err(error) => *gateway.view.config_error.lock() = Some(error.to_string()),
    }
    Ok((gateway, inbox))
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_restart_is_known_whichever_of_its_signals_is_handled_first() {
        assert!(told_to_stop(ready(()), pending::<()>()).await);
        assert!(told_to_stop(sleep(SIGNAL_GAP / 2), ready(())).await);
        assert!(!told_to_stop(pending::<()>(), ready(())).await);
    }
}
