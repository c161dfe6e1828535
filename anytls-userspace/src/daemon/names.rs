//! Ages the names behind real and fake addresses, and keeps copies for the next run.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::warn;

use crate::config::Config;
use crate::route::Router;

const PERIOD: Duration = Duration::from_mins(5);
/// Lets the fake addresses of one page share a write.
const BATCH: Duration = Duration::from_millis(200);
/// In `state-dir`.
const LASTING_FILE: &str = "fake-addresses";

#[derive(Clone)]
pub struct NameKeeper {
    router: Arc<Router>,
    learned: PathBuf,
    fake: PathBuf,
    /// Outlasts a reboot. It is on flash, so only a stop writes it.
    lasting: PathBuf,
    wants_lasting: bool,
}

impl NameKeeper {
    /// Beside the control socket, which on a router is in memory and goes with a reboot.
    pub fn paths(socket: &Path) -> [PathBuf; 2] {
        ["names", "fake"].map(|kind| socket.with_extension(kind))
    }

    pub fn restore(router: Arc<Router>, socket: &Path, config: &Config) -> Self {
        let [learned, fake] = Self::paths(socket);
        let lasting = config.state_dir.join(LASTING_FILE);
        if let Err(error) = router.restore_names(&learned) {
            warn!("the names in {} are lost: {error:#}", learned.display());
        }
        let is_stale = fake.exists() || !config.store_fake_ip;
        let newest = if is_stale { &fake } else { &lasting };
        if let Err(error) = router.fake.restore(newest) {
            warn!("the names in {} are lost: {error:#}", newest.display());
        }
        let mut keeper = Self {
            router,
            learned,
            fake,
            lasting,
            wants_lasting: false,
        };
        keeper.apply(config);
        keeper
    }

    pub fn apply(&mut self, config: &Config) {
        self.wants_lasting = config.store_fake_ip;
        // Only the LAN's flows to a fake address can reach us.
        let fake_ip = config.dns.fake_ip().filter(|_| config.lan.is_some());
        let ranges = fake_ip.map(|it| [Some(IpNet::V4(it.range)), it.range6.map(IpNet::V6)]);
        let ranges = ranges.into_iter().flatten().flatten();
        self.router.fake.set_ranges(ranges.collect());
    }

    pub async fn run(self) {
        // The first tick comes at once, and mends a last line that a crash has cut.
        let mut ticks = interval(PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.aside(Self::save).await,
                () = self.router.fake.given_out() => {
                    self.aside(|it| report(&it.fake, it.router.fake.save_new(&it.fake))).await;
                    sleep(BATCH).await;
                }
            }
        }
    }

    pub async fn stop(&self) {
        self.aside(|it| {
            it.save();
            if it.wants_lasting {
                report(&it.lasting, it.router.fake.save(&it.lasting));
            } else {
                // There is one only if an earlier config asked for it.
                let _ = std::fs::remove_file(&it.lasting);
            }
        })
        .await;
    }

    fn save(&self) {
        self.router.expire();
        report(&self.learned, self.router.save_names(&self.learned));
        report(&self.fake, self.router.fake.save(&self.fake));
    }

    async fn aside(&self, work: fn(&Self)) {
        let keeper = self.clone();
        let _ = spawn_blocking(move || work(&keeper)).await;
    }
}

fn report(path: &Path, saved: Result<()>) {
    if let Err(error) = saved {
        warn!("cannot save names in {}: {error:#}", path.display());
    }
}
