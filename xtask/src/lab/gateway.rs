//! The real gateway, running on the lab's router.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::wait::poll;
use super::{Host, Lab, Node, Process, config, patience};
use crate::shell;

/// Names the binary under test.
pub const BINARY_VARIABLE: &str = "ANYTLS_GATEWAY_BIN";

/// What [`BINARY_VARIABLE`] names, or else the debug build.
pub fn gateway_binary() -> PathBuf {
    let path = std::env::var_os(BINARY_VARIABLE).map_or_else(
        || shell::target_dir().join("debug/anytls-gateway"),
        |path| shell::root().join(path),
    );
    assert!(
        path.is_file(),
        "{} is missing: run `cargo xtask build`",
        path.display()
    );
    path
}

/// Also a [`Process`], for its log, signals and costs.
pub struct Gateway {
    process: Process,
    router: Host,
    binary: PathBuf,
    config: PathBuf,
}

impl Lab {
    /// Starts the gateway with this config, and waits until it serves.
    #[track_caller]
    pub fn gateway(&self, yaml: &str) -> Gateway {
        self.spawn_gateway(yaml, |_| {}).ready()
    }

    /// Starts a gateway that sends everything public through `node`.
    #[track_caller]
    pub fn gateway_to(&self, node: Node) -> Gateway {
        self.gateway(&config(&[node], ""))
    }

    /// Starts the gateway without waiting. `adjust` may add arguments and variables.
    pub fn spawn_gateway(&self, yaml: &str, adjust: impl FnOnce(&mut Command)) -> Gateway {
        self.spawn_gateway_from(&gateway_binary(), yaml, adjust)
    }

    /// Like [`Self::spawn_gateway`], for a given binary.
    pub fn spawn_gateway_from(
        &self,
        binary: &Path,
        yaml: &str,
        adjust: impl FnOnce(&mut Command),
    ) -> Gateway {
        let config = self.write("config.yaml", yaml);
        let mut command = self.router.command(binary);
        command.args(["run", "-c"]).arg(&config);
        adjust(&mut command);
        Gateway {
            process: Process::spawn(command),
            router: self.router.clone(),
            binary: binary.to_owned(),
            config,
        }
    }
}

impl Gateway {
    /// Waits until it serves.
    #[must_use]
    #[track_caller]
    pub fn ready(self) -> Self {
        self.wait_log("gateway is ready");
        self
    }

    pub fn config_path(&self) -> &Path {
        &self.config
    }

    /// `anytls-gateway`, to be run on the router.
    pub fn command(&self) -> Command {
        self.router.command(&self.binary)
    }

    /// Runs a subcommand and returns what it printed. A failure carries its error output.
    pub fn cli(&self, args: &[&str]) -> Result<String> {
        shell::read(self.command().args(args))
    }

    /// Replaces the config file, and runs `anytls-gateway reload`.
    pub fn reload(&self, yaml: &str) -> Result<String> {
        std::fs::write(&self.config, yaml)?;
        self.cli(&["reload"])
    }

    /// What `status --json` prints, without waiting for an audit.
    #[track_caller]
    pub fn status(&self) -> Value {
        let output = self
            .command()
            .args(["status", "--json", "--no-audit"])
            .output();
        let output = output.expect("a gateway binary");
        let complaint = String::from_utf8_lossy(&output.stderr);
        serde_json::from_slice(&output.stdout)
            .unwrap_or_else(|error| panic!("no status ({error}): {complaint}"))
    }

    /// A counter at the top level of [`Self::status`].
    #[track_caller]
    pub fn stat(&self, name: &str) -> u64 {
        let status = self.status();
        let value = status[name].as_u64();
        value.unwrap_or_else(|| panic!("no {name} in {status}"))
    }

    /// Waits until a counter has this value.
    #[track_caller]
    pub fn wait_stat(&self, name: &str, value: u64) {
        let reached = poll(patience(), || (self.stat(name) == value).then_some(()));
        assert!(
            reached.is_some(),
            "{name} never became {value}: {}",
            self.status()
        );
    }

    /// Its TCP sockets in `state`, as `ss` names it.
    pub fn sockets_in(&self, state: &str) -> Vec<String> {
        self.router.ss_around(self, &format!("-t state {state}"))
    }
}

impl Deref for Gateway {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
