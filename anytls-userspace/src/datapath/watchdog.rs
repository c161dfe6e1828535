//! Ends a daemon that is stuck, so that `on-failure` applies and its supervisor starts another.

use std::time::Duration;

use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use tracing::warn;

use crate::cores::sleep_about;

const LIMIT: Duration = Duration::from_secs(14);
const PERIOD: Duration = Duration::from_secs(3);

/// Never completes, and must be polled on the thread that takes new flows. The timer is the
/// kernel's, so it also ends a process that has been stopped.
pub async fn watchdog() {
    if let Err(error) = postpone_for_ever().await {
        warn!("a daemon that is stuck will not be noticed: {error}");
    }
    std::future::pending::<()>().await;
}

async fn postpone_for_ever() -> nix::Result<()> {
    let kill = SigEvent::new(SigevNotify::SigevSignal {
        signal: Signal::SIGKILL,
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, kill)?;
    loop {
        timer.set(
            Expiration::OneShot(LIMIT.into()),
            TimerSetTimeFlags::empty(),
        )?;
        sleep_about(PERIOD).await;
    }
}
