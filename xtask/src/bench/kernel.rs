//! Costs that the kernel bears for a process.

use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};

use crate::lab::{Process, bpf_total};
use crate::publish::real;

const MIB: f64 = 1_048_576.0;

/// The time that all cores have been busy, interrupts included.
pub fn machine_cpu_seconds() -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks = stat.split_whitespace().skip(1).take(7).map(str::parse);
    let [user, nice, system, _idle, _iowait, irq, softirq] =
        ticks.collect::<Result<Vec<f64>, _>>()?[..]
    else {
        anyhow::bail!("/proc/stat is too short");
    };
    Ok((user + nice + system + irq + softirq) / TICKS_PER_SECOND)
}

/// The maps and programs that it holds.
pub fn bpf_mib(process: &Process) -> f64 {
    real(bpf_total(process, "memlock")) / MIB
}

/// The kernel times BPF programs for as long as this lives.
pub struct ProgramClock {
    _switch: OwnedFd,
}

impl ProgramClock {
    #[expect(unsafe_code, reason = "no safe wrapper of bpf(2) is at hand")]
    pub fn start() -> Result<Self> {
        const BPF_ENABLE_STATS: libc::c_int = 32;
        const RUN_TIME: u32 = 0;
        // SAFETY: the kernel reads the four bytes of `RUN_TIME`, and writes nothing.
        let result = unsafe { libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &RUN_TIME, 4) };
        let descriptor = nix::errno::Errno::result(result).context("BPF_ENABLE_STATS")?;
        // SAFETY: the call has just made this descriptor, so nothing else owns it.
        let switch = unsafe { OwnedFd::from_raw_fd(descriptor.try_into()?) };
        Ok(Self { _switch: switch })
    }

    /// The mean over all programs that `process` holds, while `work` runs.
    #[expect(clippy::unused_self, reason = "holding a clock is the precondition")]
    pub fn nanoseconds_per_run<T>(
        &self,
        process: &Process,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<f64> {
        let totals = || ["run_time_ns", "run_cnt"].map(|field| bpf_total(process, field));
        let before = totals();
        work()?;
        let after = totals();
        ensure!(after[1] > before[1], "no BPF program ran");
        Ok(real(after[0] - before[0]) / real(after[1] - before[1]))
    }
}
