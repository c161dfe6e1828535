//! Static musl builds for routers. Zig is the C compiler and linker, and the standard
//! library is built from source, since MIPS has no ready-made one.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Arch;
use crate::{build, shell};

/// Builds the binary that goes into `arch`'s packages.
pub fn gateway(arch: Arch) -> Result<PathBuf> {
    eprintln!("xtask: building the gateway for {}", arch.rust_target());
    shell::run(cargo("zigbuild", arch)?.args(["--release", "--package", "anytls-userspace"]))?;
    let binary = target_dir()
        .join(arch.rust_target())
        .join("release/anytls-gateway");
    let folders = local_folders()?;
    // With the slash, a checkout called `/app` is not mistaken in the word `/application`.
    let prefixes: Vec<String> = (folders.iter())
        .map(|(folder, _)| format!("{}/", folder.display()))
        .collect();
    inspect(&fs::read(&binary)?, arch, &prefixes)?;
    Ok(binary)
}

/// A cargo subcommand that builds for `arch`.
pub fn cargo(subcommand: &str, arch: Arch) -> Result<Command> {
    let zig = install_zig()?;
    let remaps = local_folders()?
        .map(|(folder, name)| format!("--remap-path-prefix={}={name}", folder.display()));
    let flags = [
        "-Clink-self-contained=no",
        "-Ctarget-feature=+crt-static",
        // A stripped binary that aborts on a panic has no use for them.
        "-Cforce-unwind-tables=no",
    ]
    .map(String::from);

    let mut cargo = shell::cargo_through(zig.join("bin/cargo-zigbuild"));
    cargo
        .args([subcommand, "--locked", "--target", arch.rust_target()])
        .arg("-Zbuild-std=std,panic_abort")
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", build::rust_src()?)
        .env("CARGO_TARGET_DIR", target_dir())
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            [&flags[..], &remaps].concat().join("\x1f"),
        )
        .env("CARGO_ZIGBUILD_ZIG_PATH", zig.join("ziglang/zig"))
        .env("PYTHONPATH", zig);
    Ok(cargo)
}

/// Refuses a binary that is too large to ship, or that names a folder of this machine.
pub(super) fn inspect(binary: &[u8], arch: Arch, folders: &[impl AsRef<str>]) -> Result<()> {
    if let Some(limit) = arch.size_limit() {
        let size = binary.len();
        ensure!(
            size < limit,
            "the binary has {size} bytes, and must stay under {limit}"
        );
    }
    let text = String::from_utf8_lossy(binary);
    for folder in folders.iter().map(AsRef::as_ref) {
        ensure!(!text.contains(folder), "the binary names {folder}");
    }
    Ok(())
}

/// The folders that the compiler would name in the binary, and what it says instead.
/// Where one lies inside another, the later entry wins.
fn local_folders() -> Result<[(PathBuf, &'static str); 4]> {
    let cargo_home = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")))
        .context("cannot find cargo's home: set CARGO_HOME")?;
    Ok([
        (shell::root().into(), "/src"),
        (target_dir(), "/target"),
        (cargo_home, "/cargo"),
        (build::rust_src()?, "/rust"),
    ])
}

/// Apart from cargo's usual folder, so that the differing flags rebuild nothing there.
fn target_dir() -> PathBuf {
    shell::target_dir().join("cross")
}

fn install_zig() -> Result<PathBuf> {
    let folder = shell::tools_dir().join("zig");
    if !has_zig(&folder) {
        shell::require(&[("pip3", "python3-pip")])?;
        eprintln!("xtask: installing zig into {}", folder.display());
        shell::run(
            Command::new("pip3")
                .args(["install", "--quiet", "--upgrade", "--target"])
                .arg(&folder)
                .args(WHEELS.map(|(name, version)| format!("{name}=={version}"))),
        )?;
    }
    Ok(folder)
}

fn has_zig(folder: &Path) -> bool {
    (WHEELS.iter())
        .all(|(name, version)| folder.join(format!("{name}-{version}.dist-info")).exists())
}

/// Pinned, because the linker and its musl decide the binary's bytes.
const WHEELS: [(&str, &str); 2] = [("ziglang", "0.15.2"), ("cargo_zigbuild", "0.24.1")];
