//! A gateway binary, a test binary, and the emulator that runs them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::machine::{self, Cpu, Machine};
use super::suite::Selection;
use crate::package::{Arch, cross};
use crate::shell;

pub struct Job {
    /// Holds `anytls-gateway` and `tests`.
    folder: TempDir,
    selection: Selection,
    emulator: Emulator,
}

enum Emulator {
    Machine(Machine),
    /// Only the processor, over this machine's kernel. BPF programs cannot be loaded that way.
    Processor {
        qemu: &'static str,
        cpu: &'static str,
    },
}

impl Job {
    /// Namespace tests inside `machine`.
    pub fn boot(machine: Machine, gateway: Option<&Path>, selection: Selection) -> Result<Self> {
        let arch = machine.cpu.arch();
        let mut cargo = match machine.cpu {
            Cpu::X86_64 => host_cargo_test(),
            _ => cross::cargo("test", arch)?,
        };
        cargo.args(["--package", "xtask", "--test", "gateway"]);
        let folder = binaries(arch, gateway, &mut cargo)?;
        let arguments: Vec<String> = selection.arguments().into_iter().map(quote).collect();
        let script = format!(
            "export ANYTLS_GATEWAY_BIN=/tmp/job/anytls-gateway LAB_PATIENCE={PATIENCE}\n\
             export LAB_PREFERRED_ATTACH_ONLY=1 XTASK_TOOLS={}\n\
             exec /tmp/job/tests {}\n",
            quote(&shell::tools_dir().to_string_lossy()),
            arguments.join(" ")
        );
        fs::write(folder.path().join("run"), script)?;
        Ok(Self {
            folder,
            selection,
            emulator: Emulator::Machine(machine),
        })
    }

    /// A start of the gateway binary, then the daemon's unit tests, on another processor.
    pub fn emulate(
        arch: Arch,
        qemu: &'static str,
        cpu: &'static str,
        gateway: Option<&Path>,
        selection: Selection,
    ) -> Result<Self> {
        shell::require(&[(qemu, "qemu-user-static")])?;
        let mut cargo = cross::cargo("test", arch)?;
        cargo.args(["--package", "anytls-userspace", "--lib"]);
        Ok(Self {
            folder: binaries(arch, gateway, &mut cargo)?,
            selection,
            emulator: Emulator::Processor { qemu, cpu },
        })
    }

    /// Returns how many tests passed. Each line of output is shown after `name`.
    pub fn run(&self, name: &str) -> Result<usize> {
        let output = match &self.emulator {
            Emulator::Machine(machine) => {
                let work = tempfile::tempdir()?;
                let console = follow(name, &machine.qemu(work.path(), self.folder.path())?)?;
                machine::judge(&console)?;
                console
            }
            Emulator::Processor { qemu, cpu } => {
                let emulated = |program| {
                    let mut command = Command::new(qemu);
                    command.args(["-cpu", cpu]);
                    command.arg(self.folder.path().join(program));
                    command
                };
                let example = shell::root().join("configs/minimal.yaml");
                follow(
                    name,
                    emulated("anytls-gateway")
                        .args(["check", "-c"])
                        .arg(example),
                )?;
                let mut tests: Command = emulated("tests");
                // The TLS transport asks for its socket's cookie, which qemu-user refuses.
                tests.arg("--skip=anytls::transport::tls::");
                follow(name, tests.args(self.selection.arguments()))?
            }
        };
        self.selection.count_passed(&output)
    }
}

/// Runs an emulator for a bounded time, showing and collecting what it prints.
fn follow(name: &str, emulator: &Command) -> Result<String> {
    let program = emulator.get_program();
    let mut child = Command::new("timeout")
        .args(["--foreground", TIME_LIMIT])
        .arg(program)
        .args(emulator.get_args())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start {}", program.display()))?;
    let mut output = String::new();
    for line in BufReader::new(child.stdout.take().context("no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned() + "\n";
        print!("[{name}] {line}");
        output += &line;
    }
    let status = child.wait()?;
    ensure!(
        status.code() != Some(TIMED_OUT),
        "stopped after {TIME_LIMIT}"
    );
    ensure!(status.success(), "{} failed: {status}", program.display());
    Ok(output)
}

/// Copies of both binaries, which a later build cannot change under a running guest.
fn binaries(arch: Arch, gateway: Option<&Path>, cargo_test: &mut Command) -> Result<TempDir> {
    let folder = with_gateway(arch, gateway)?;
    fs::copy(test_binary(cargo_test)?, folder.path().join("tests"))?;
    Ok(folder)
}

/// A new folder with a copy of the given gateway, or else of the packaged one.
pub fn with_gateway(arch: Arch, gateway: Option<&Path>) -> Result<TempDir> {
    let gateway = gateway.map_or_else(|| cross::gateway(arch), |own| Ok(own.into()))?;
    let folder = tempfile::tempdir()?;
    fs::copy(&gateway, folder.path().join("anytls-gateway"))
        .with_context(|| format!("cannot read {}", gateway.display()))?;
    Ok(folder)
}

/// One word for the shell.
fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn host_cargo_test() -> Command {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--locked"]);
    cargo
}

/// Builds the one test binary that a `cargo test` command selects.
fn test_binary(cargo_test: &mut Command) -> Result<PathBuf> {
    cargo_test.args(["--no-run", "--message-format=json-render-diagnostics"]);
    shell::read(cargo_test.stderr(Stdio::inherit()))?
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .filter(|message| message["profile"]["test"] == true)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo built no test binary")
}

/// How many times longer the lab waits on an emulated machine.
const PATIENCE: u32 = 5;
const TIME_LIMIT: &str = "30m";
/// The exit status of `timeout` when it had to step in.
const TIMED_OUT: i32 = 124;
