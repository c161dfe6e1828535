//! `cargo xtask vm`: the packaged binary on other kernels and processors, under QEMU.

mod boards;
pub(crate) mod debian;
mod job;
mod kernel;
mod machine;
mod router;
mod suite;

use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::job::Job;
use self::kernel::Kernel;
use self::router::{OVERLOADS, Router, TRAFFIC};
use self::suite::Suite;
use crate::package::Arch;

#[derive(clap::Args)]
pub struct Args {
    /// Where to run the tests
    #[arg(default_values = ["6.1", "6.12"])]
    guests: Vec<Guest>,
    /// Run only a few tests of each kind, as CI does
    #[arg(long)]
    short: bool,
    /// Run the tests whose name contains this instead
    #[arg(long, value_name = "NAME", conflicts_with = "short")]
    test: Vec<String>,
    /// Test this gateway binary instead of building the packaged one
    #[arg(long, value_name = "FILE")]
    gateway: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Guest {
    /// Debian's Linux 6.1, where programs attach through clsact
    #[value(name = "6.1")]
    Clsact,
    /// Debian's Linux 6.12, where programs attach through tcx
    #[value(name = "6.12")]
    Tcx,
    /// Linux 6.12 built with stock OpenWrt's BPF options, in 128 MB
    Stock,
    /// Overloads on Debian's Linux 6.12 in 128 MB, as the lab's router; needs root
    Small,
    /// Debian's Linux 6.12 on an emulated Cortex-A53
    Aarch64,
    /// Debian's Linux 6.12 on an emulated Cortex-A7, as the lab's router; needs root
    Armv7,
    /// Debian's Linux 6.1 on an emulated MIPS 24Kc, as the lab's router; needs root
    Mipsel,
    /// The protocol's unit tests on 32-bit ARM, without a kernel
    Armv7User,
    /// The protocol's unit tests on 32-bit MIPS, without a kernel
    MipselUser,
}

/// A guest that is ready to start.
enum Prepared {
    Job(Job),
    Router(Router),
}

pub fn run(args: &Args) -> Result<()> {
    let mut jobs = Vec::new();
    for guest in &args.guests {
        let name = guest.to_possible_value().context("a guest has no name")?;
        jobs.push((name.get_name().to_owned(), guest.prepare(args)?));
    }

    // An emulator keeps one processor busy.
    let mut outcomes = Vec::new();
    for batch in jobs.chunks(thread::available_parallelism()?.get()) {
        thread::scope(|scope| {
            let running: Vec<_> = (batch.iter())
                .map(|(name, job)| scope.spawn(move || (name, timed(name, job))))
                .collect();
            for thread in running {
                outcomes.push(thread.join().expect("a guest's thread does not panic"));
            }
        });
    }

    for (name, outcome) in &outcomes {
        match outcome {
            Ok(summary) => println!("vm {name}: {summary}"),
            Err(error) => println!("vm {name}: FAILED: {error:#}"),
        }
    }
    let passed = outcomes.iter().all(|(_, outcome)| outcome.is_ok());
    ensure!(passed, "not every guest passed");
    Ok(())
}

fn timed(name: &str, guest: &Prepared) -> Result<String> {
    let started = Instant::now();
    let count = match guest {
        Prepared::Job(job) => job.run(name)?,
        Prepared::Router(router) => router.run(name)?,
    };
    Ok(format!("{count} tests passed in {:.0?}", started.elapsed()))
}

impl Guest {
    /// Fetches and builds all that the guest needs.
    fn prepare(self, args: &Args) -> Result<Prepared> {
        let gateway = args.gateway.as_deref();
        let boot = |machine, suite: Suite| {
            Job::boot(machine, gateway, suite.or_named(&args.test)).map(Prepared::Job)
        };
        let route = |machine, course| Router::new(machine, gateway, course).map(Prepared::Router);
        let emulate = |arch, qemu, cpu| {
            Job::emulate(
                arch,
                qemu,
                cpu,
                gateway,
                Suite::PROTOCOL.or_named(&args.test),
            )
            .map(Prepared::Job)
        };
        let usual = if args.short {
            Suite::SHORT
        } else {
            Suite::DATAPATH
        };
        match self {
            Self::Clsact => boot(boards::pc(Kernel::debian("6.1", "amd64")?, 1024)?, usual),
            Self::Tcx => boot(boards::pc(Kernel::debian("6.12", "amd64")?, 1024)?, usual),
            Self::Stock => boot(boards::pc(Kernel::stock()?, 128)?, usual),
            Self::Small => route(
                boards::pc(Kernel::debian("6.12", "amd64")?, 128)?,
                OVERLOADS,
            ),
            Self::Aarch64 => boot(boards::arm()?, Suite::SHORT),
            Self::Armv7 => route(boards::armv7()?, TRAFFIC),
            Self::Mipsel => route(boards::mipsel()?, TRAFFIC),
            Self::Armv7User => emulate(Arch::ArmCortexA7, "qemu-arm-static", "cortex-a7"),
            Self::MipselUser => emulate(Arch::Mipsel24kc, "qemu-mipsel-static", "24Kc"),
        }
    }
}
