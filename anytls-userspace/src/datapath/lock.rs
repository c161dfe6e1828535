//! One owner for the kernel's state, whichever control socket each process was given.

use std::fs::{File, TryLockError};

use anyhow::{Context, Result, bail};

/// A lock on the host's network namespace, which is where that state is. The kernel releases it
/// however the process ends.
pub struct KernelLock {
    _namespace: File,
}

impl KernelLock {
    pub fn take() -> Result<Self> {
        let namespace = File::open("/proc/thread-self/ns/net");
        let namespace = namespace.context("cannot open the network namespace")?;
        match namespace.try_lock() {
            Ok(()) => Ok(Self {
                _namespace: namespace,
            }),
            Err(TryLockError::WouldBlock) => bail!(
                "another anytls-gateway is already running, with another --socket; stop it first"
            ),
            Err(TryLockError::Error(error)) => bail!("cannot lock the network namespace: {error}"),
        }
    }
}
