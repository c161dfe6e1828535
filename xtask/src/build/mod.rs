//! `cargo xtask build`: the eBPF object, then the gateway that embeds it.

mod btf;
mod toolchain;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::toolchain::Toolchain;
use crate::shell;

/// The checked-in object, which lets the gateway build with stable Rust alone.
const OBJECT: &str = "anytls-userspace/src/datapath/programs.bpf.o";

pub use toolchain::rust_src;

#[derive(clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are flags")]
pub struct Options {
    /// Build the gateway with optimisations
    #[arg(long)]
    release: bool,
    /// Only regenerate the checked-in eBPF object
    #[arg(long, group = "only")]
    ebpf: bool,
    /// Only check that the checked-in eBPF object matches its source
    #[arg(long, group = "only")]
    check: bool,
    /// Only run clippy on the eBPF crate
    #[arg(long, group = "only")]
    clippy: bool,
}

pub fn run(options: &Options) -> Result<()> {
    if options.check {
        check()
    } else if options.clippy {
        clippy()
    } else if options.ebpf {
        regenerate()
    } else {
        println!("{}", build(options.release)?.display());
        Ok(())
    }
}

/// Builds everything from source, and returns the gateway's path.
pub fn build(release: bool) -> Result<PathBuf> {
    regenerate()?;
    let mut cargo = shell::cargo();
    cargo.args(["build", "--package", "anytls-userspace"]);
    shell::run(cargo.args(release.then_some("--release")))?;
    let profile = if release { "release" } else { "debug" };
    Ok(shell::target_dir().join(profile).join("anytls-gateway"))
}

/// Fails if the checked-in object is not what its source compiles to.
pub fn check() -> Result<()> {
    ensure!(
        is_checked_in(&compile()?),
        "{OBJECT} differs from its source: run `cargo xtask build --ebpf` and commit the result"
    );
    Ok(())
}

/// Lints the eBPF crate, which a build for the host leaves empty.
pub fn clippy() -> Result<()> {
    let mut clippy = Toolchain::install()?.cargo("clippy");
    shell::run(clippy.args(["--", "-D", "warnings"]))
}

fn regenerate() -> Result<()> {
    let object = compile()?;
    // An untouched file saves cargo a rebuild.
    if !is_checked_in(&object) {
        eprintln!("xtask: updating {OBJECT}");
        fs::write(shell::root().join(OBJECT), object).context(OBJECT)?;
    }
    Ok(())
}

fn is_checked_in(object: &[u8]) -> bool {
    fs::read(shell::root().join(OBJECT)).is_ok_and(|old| old == object)
}

fn compile() -> Result<Vec<u8>> {
    let toolchain = Toolchain::install()?;
    shell::run(&mut toolchain.cargo("build"))?;
    let stripped = tempfile::NamedTempFile::new()?;
    // Without line numbers, an edit to a comment leaves the object as it is.
    shell::run(
        toolchain
            .objcopy()
            .args(["--strip-debug", "--remove-section=.BTF.ext"])
            .arg("--remove-section=.rel.BTF.ext")
            .args([&Toolchain::output(), stripped.path()]),
    )?;
    let mut object = fs::read(stripped.path())?;
    btf::mark_bytes_as_text(&mut object)?;
    Ok(object)
}
