//! `cargo xtask test`: unit and property tests, then the real gateway in the lab.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::subject::Subject;
use crate::{lab, shell};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the tests whose name contains one of these
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Test the binary that `cargo install --git` makes of the last commit, on stable Rust alone
    #[arg(long, conflicts_with = "gateway")]
    install: bool,
    /// How many labs run side by side
    #[arg(long, default_value_t = 6)]
    jobs: u16,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    lab::tools::fetch_all();
    if args.install {
        return test_installed(args);
    }
    shell::require(&[lab::Browser::PROGRAM])?;
    let binary = args.subject.prepare(false)?;
    let mut units = cargo_test(&["anytls-common", "anytls-userspace"]);
    let units = shell::run(units.args(["--", "--include-ignored"]).args(&args.names));
    let labs = shell::run(lab_tests(&binary, args.jobs).args(&args.names));
    ensure!(units.is_ok() && labs.is_ok(), "some tests failed");
    Ok(())
}

fn test_installed(args: &Args) -> Result<()> {
    shell::require(lab::tools::PROGRAMS)?;
    let elsewhere = tempfile::tempdir()?;
    let mut tests = lab_tests(&install(elsewhere.path())?, args.jobs);
    if args.names.is_empty() {
        tests.arg("interop::");
    }
    shell::run(tests.args(&args.names))
}

fn install(folder: &Path) -> Result<PathBuf> {
    let checkout = format!("file://{}", shell::root().display());
    shell::run(
        shell::cargo()
            .args(["install", "--locked", "--git", &checkout])
            .args(["anytls-userspace", "--root", "."])
            .env_remove("CARGO_TARGET_DIR")
            .env_remove("RUSTC_BOOTSTRAP")
            .current_dir(folder),
    )?;
    Ok(folder.join("bin/anytls-gateway"))
}

fn lab_tests(binary: &Path, jobs: u16) -> Command {
    let mut cargo = cargo_test(&["xtask"]);
    cargo.env(lab::BINARY_VARIABLE, binary);
    cargo.args(["--", &format!("--test-threads={jobs}")]);
    cargo
}

/// Naming packages keeps their features, and so their compiled dependencies, as they were built.
fn cargo_test(packages: &[&str]) -> Command {
    let mut cargo = shell::cargo();
    cargo.args(["test", "--no-fail-fast"]);
    cargo.args(packages.iter().flat_map(|name| ["--package", name]));
    if !nix::unistd::geteuid().is_root() {
        eprintln!("xtask: namespaces and eBPF need root, so the tests run under sudo");
        let runner = r#"target."cfg(unix)".runner = "sudo --preserve-env""#;
        cargo.args(["--config", runner]);
    }
    cargo
}
