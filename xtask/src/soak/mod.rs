//! `cargo xtask soak`: mixed traffic through faults and reloads, then a search for leaks.

mod faults;
mod load;
mod report;
mod rig;
mod watch;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use self::faults::Fault;
use self::load::Tally;
use self::report::Outcome;
use self::rig::{Rig, Servers};
use self::watch::{Rest, Timeline};
use crate::lab::{Lab, stretch, tools};
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// How many flows must succeed
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(1000..))]
    flows: u32,
    /// Also write the outcome into docs/reliability.md
    #[arg(long)]
    docs: bool,
    #[command(flatten)]
    subject: Subject,
}

/// Flows before the warm levels are read; half of them in a shorter run.
const WARM_UP: u64 = 50_000;
/// Flows between one fault and the next, in a run that is long enough to meet every kind.
const FLOWS_PER_FAULT: u64 = 8000;
/// The run is given up after this long without a successful flow.
const STALL: Duration = Duration::from_mins(1);

pub fn run(args: &Args) -> Result<()> {
    tools::fetch_all();
    let binary = args.subject.prepare_as_root(true)?;
    let lab = Lab::new();
    let servers = Servers::start(&lab);
    let mut soak = Soak {
        rig: &Rig::start(&lab, &binary, &servers),
        servers,
        tally: &Tally::default(),
        timeline: Timeline::start(),
        faults: BTreeMap::new(),
        slowest_recovery: Duration::ZERO,
    };

    let flows = u64::from(args.flows);
    let warm = soak.run_to(WARM_UP.min(flows / 2))?;
    let end = soak.run_to(flows)?;
    let audit = soak.rig.gateway.cli(&["status"]);
    let stopping = Instant::now();
    let exit = soak.rig.gateway.stop();
    let outcome = Outcome {
        stop_time: stopping.elapsed(),
        stopped_cleanly: exit.success() && soak.rig.gateway.log_lines("panicked").is_empty(),
        audit_passed: audit.is_ok(),
        counts: soak.tally.counts(),
        faults: soak.faults,
        slowest_recovery: soak.slowest_recovery,
        timeline: soak.timeline,
        warm,
        end,
    };
    outcome.report().publish(args.docs)?;
    ensure!(
        outcome.passed(),
        "the soak failed. The gateway's log ends:\n{}",
        soak.rig.log_tail()
    );
    Ok(())
}

struct Soak<'a> {
    rig: &'a Rig<'a>,
    servers: Servers,
    tally: &'a Tally,
    timeline: Timeline,
    faults: BTreeMap<Fault, u32>,
    slowest_recovery: Duration,
}

impl Soak<'_> {
    /// Drives traffic until `goal` flows have succeeded in all, then lets the gateway rest.
    fn run_to(&mut self, goal: u64) -> Result<Rest> {
        /// Ends the workers on a panic too, or their scope would never close.
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let (lab, tally, stop) = (self.rig.lab, self.tally, &AtomicBool::new(false));
        std::thread::scope(|scope| {
            let _stop = Stop(stop);
            for device in load::workers() {
                scope.spawn(move || load::work(lab, device, tally, stop));
            }
            self.disturb_until(goal)
        })?;
        Ok(Rest::wait(self.rig, &mut self.timeline))
    }

    fn disturb_until(&mut self, goal: u64) -> Result<()> {
        let from = self.tally.counts().succeeded;
        let span = goal.saturating_sub(from);
        let count = (span / FLOWS_PER_FAULT).max(Fault::ALL.len() as u64);
        for (step, fault) in (1..=count).zip(Fault::ALL.into_iter().cycle()) {
            self.watch_until(from + span * step / (count + 1))?;
            self.timeline.mark_fault();
            let recovery = fault.inflict(self.rig, &mut self.servers, self.tally)?;
            self.slowest_recovery = self.slowest_recovery.max(recovery);
            *self.faults.entry(fault).or_default() += 1;
            let counts = self.tally.counts();
            eprintln!(
                "[{:>4.0} s] {} flows, {fault:?}",
                self.timeline.now(),
                counts.succeeded
            );
        }
        self.watch_until(goal)
    }

    fn watch_until(&mut self, flows: u64) -> Result<()> {
        let mut progress = (0, Instant::now());
        loop {
            self.timeline.sample(self.rig);
            let succeeded = self.tally.counts().succeeded;
            if succeeded >= flows {
                return Ok(());
            }
            if succeeded > progress.0 {
                progress = (succeeded, Instant::now());
            }
            ensure!(
                progress.1.elapsed() < stretch(STALL),
                "no flow succeeds:\n{}",
                self.rig.log_tail()
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
