//! The gateway binary that a command puts in the lab.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{build, lab, shell};

#[derive(clap::Args)]
pub struct Subject {
    /// Use this gateway binary instead of building one
    #[arg(long, value_name = "FILE", env = lab::BINARY_VARIABLE)]
    gateway: Option<PathBuf>,
}

impl Subject {
    /// Installs what the lab runs, and builds the gateway unless one was given.
    pub fn prepare(&self, release: bool) -> Result<PathBuf> {
        shell::require(lab::tools::PROGRAMS)?;
        match &self.gateway {
            Some(path) => path
                .canonicalize()
                .with_context(|| format!("cannot use {} as the gateway", path.display())),
            None => build::build(release),
        }
    }

    /// Like [`Self::prepare`], but for anyone other than root the command then starts over under
    /// sudo. Building first keeps root's files out of cargo's folders.
    pub fn prepare_as_root(&self, release: bool) -> Result<PathBuf> {
        let binary = self.prepare(release)?;
        if nix::unistd::geteuid().is_root() {
            return Ok(binary);
        }
        eprintln!("xtask: namespaces and eBPF need root, so this goes on under sudo");
        let error = shell::as_root(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .env(lab::BINARY_VARIABLE, binary)
            .exec();
        Err(error).context("cannot start sudo: run this as root")
    }
}
