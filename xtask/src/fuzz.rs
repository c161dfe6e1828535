//! `cargo xtask fuzz`: runs the parsers under libFuzzer, on the stable compiler.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell;

/// What cargo-fuzz passes, less the sanitizers: they need nightly, and the parsers have no `unsafe`.
const FLAGS: &str = "--cfg=fuzzing -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions -Copt-level=2";

#[derive(clap::Args)]
pub struct Args {
    /// The parsers to fuzz; all by default
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 180)]
    seconds: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let folder = shell::target_dir().join("fuzz");
    // With a target named, the flags spare the build scripts, which have no engine to link.
    let host = shell::read(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let mut build = shell::cargo();
    build.args([
        "build",
        "--locked",
        "--package=anytls-fuzz",
        "--features=engine",
    ]);
    build
        .args(["--target", host.trim(), "--target-dir"])
        .arg(&folder);
    shell::run(build.env("RUSTFLAGS", FLAGS))?;

    let fuzzer = folder.join(host.trim()).join("debug/anytls-fuzz");
    let names = shell::read(Command::new(&fuzzer).env("FUZZ_SEEDS", folder.join("corpus")))?;
    let names: Vec<_> = names.lines().collect();
    for target in &args.targets {
        ensure!(
            names.contains(&&**target),
            "{target} is none of {}",
            names.join(", ")
        );
    }
    for name in names {
        if !args.targets.is_empty() && !args.targets.iter().any(|target| target == name) {
            continue;
        }
        let corpus = folder.join("corpus").join(name);
        let output = Command::new(&fuzzer)
            .env("FUZZ_TARGET", name)
            .arg(format!("-max_total_time={}", args.seconds))
            .arg(format!("-artifact_prefix={}/{name}-", folder.display()))
            .args(["-timeout=10".as_ref(), corpus.as_os_str()])
            .output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{log}\nthe fuzzer broke {name}");
        println!(
            "{name}: {}",
            log.lines()
                .rfind(|line| line.contains("DONE"))
                .unwrap_or(&log)
        );
    }
    Ok(())
}
