//! `cargo xtask fuzz`: runs the parsers under libFuzzer, on the stable compiler.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell;

/// What cargo-fuzz passes, less the sanitizers: they need nightly, and the parsers have no `unsafe`.
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions -Copt-level=2";

/// Each target, with inputs that get it past the first checks.
const TARGETS: [(&str, &[&[u8]]); 6] = [
    ("frames", &[b"\x0a\0\0\0\0\0\x03v=2\x02\0\0\0\x01\0\x02ab"]),
    ("padding", &[b"stop=8\n0=30-30\n1=100-400\n2=400-500,c,500-1000\n3=9-9"]),
    ("datagrams", &[b"\0\xcb\0\x71\x01\0\x35\0\x02ab\x02\x01a\0\x35\0\0"]),
    ("sniff-stream", &[
        b"GET / HTTP/1.1\r\nHost: example.com:80\r\n\r\n",
        b"\x16\x03\x01\0\x3b\x01\0\0\x37\x03\x0301234567890123456789012345678901\0\0\x02\x13\x01\x01\0\
          \0\x0c\0\0\0\x08\0\x06\0\0\x03a.b",
    ]),
    ("sniff-quic", &[
        include_bytes!("../../anytls-userspace/src/sniff/samples/aioquic-v1.bin"),
        b"\x06\0\x3b\x01\0\0\x37\x03\x0301234567890123456789012345678901\0\0\x02\x13\x01\x01\0\
          \0\x0c\0\0\0\x08\0\x06\0\0\x03a.b",
    ]),
    ("dns", &[b"\0\x07\x81\x80\0\x01\0\x01\0\0\0\0\x01a\x01b\0\0\x01\0\x01\
        \xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xcb\0\x71\x01"]),
];

#[derive(clap::Args)]
pub struct Args {
    /// The parsers to fuzz; all by default
    #[arg(value_parser = TARGETS.map(|(name, _)| name))]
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

    for (name, seeds) in TARGETS {
        if !args.targets.is_empty() && !args.targets.iter().any(|target| target == name) {
            continue;
        }
        let corpus = folder.join("corpus").join(name);
        fs::create_dir_all(&corpus)?;
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed)?;
        }
        let output = Command::new(folder.join(host.trim()).join("debug/anytls-fuzz"))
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
