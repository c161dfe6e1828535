//! Keeps what a download turns into within the budget. Its size says little about that: 30 MiB of
//! geodata may leave 200 KiB, and 1 MiB of compressed prefixes may take 100 MiB to compile.
//!
//! Files on disk are read by the same code, and must always load. So the checks act only on a
//! thread that is inside [`watch`].

use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};

use super::budget::budget;
use super::limits::{KIB, MIB};
use super::system::resident_bytes;

/// A download may always take this much, so that usual lists are updated in a busy home.
const ALWAYS: usize = 4 * MIB;
/// Bytes of input between two measurements.
const STEP: usize = 128 * KIB;

#[derive(Clone, Copy)]
struct Watch {
    resident_before: usize,
    unmeasured: usize,
    has_failed: bool,
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "it needs more memory than is left of `memory-budget` ({} MiB); raise that, or use a smaller one",
    budget().limits().budget / MIB
)]
pub struct OverBudget;

impl From<OverBudget> for io::Error {
    fn from(error: OverBudget) -> Self {
        Self::other(error)
    }
}

/// Runs `read`, which takes in a download. If a check has failed in it, so does the whole.
pub fn watch<T>(read: impl FnOnce() -> T) -> Result<T, OverBudget> {
    WATCH.set(Some(Watch {
        resident_before: resident_bytes().unwrap_or(0),
        unmeasured: 0,
        has_failed: false,
    }));
    let outcome = read();
    match WATCH.take() {
        Some(watch) if watch.has_failed => Err(OverBudget),
        _ => Ok(outcome),
    }
}

/// To be called as input is read or unpacked.
pub fn progress(bytes: usize) -> Result<(), OverBudget> {
    let Some(mut watch) = WATCH.get() else {
        return Ok(());
    };
    watch.unmeasured += bytes;
    WATCH.set(Some(watch));
    if watch.unmeasured < STEP && !watch.has_failed {
        return Ok(());
    }
    afford(0)
}

/// Reports its [`progress`], for a library that keeps much of what it reads.
pub struct Watched<R>(pub R);

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        progress(count)?;
        Ok(count)
    }
}

impl<R: Seek> Seek for Watched<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

/// To be called before work that will take `bytes`, and cannot be stopped halfway.
pub fn afford(bytes: usize) -> Result<(), OverBudget> {
    let Some(mut watch) = WATCH.get() else {
        return Ok(());
    };
    let resident = resident_bytes().unwrap_or(0) + bytes;
    watch.has_failed |= resident > watch.resident_before + ALWAYS && !budget().fits(resident);
    watch.unmeasured = 0;
    WATCH.set(Some(watch));
    if watch.has_failed {
        return Err(OverBudget);
    }
    Ok(())
}
