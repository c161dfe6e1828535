//! `cargo xtask package`: a static binary, wrapped for opkg, for apk and as a tarball.

mod apk;
mod arch;
mod contents;
pub mod cross;
mod ipk;
#[cfg(test)]
mod tests;
mod tree;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};

pub use self::arch::Arch;
use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// The router's package architecture: `DISTRIB_ARCH` in its `/etc/openwrt_release`
    #[arg(long, required = true, value_delimiter = ',')]
    arch: Vec<Arch>,
    /// The number after `-r` in the version; a router upgrades only to a higher version
    #[arg(long, default_value_t = 1)]
    revision: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let version = contents::version(env!("CARGO_PKG_VERSION"), args.revision);
    let folder = shell::target_dir().join("package");
    let with_apk = apk::tool_is_installed();
    for &arch in &args.arch {
        let binary = fs::read(cross::gateway(arch)?)?;
        println!("{}: the binary has {} bytes", arch.name(), binary.len());
        for name in write_packages(&folder, &binary, arch, &version, with_apk)? {
            println!("{}", folder.join(name).display());
        }
    }
    if !with_apk {
        eprintln!("xtask: no .apk (for OpenWrt 25.12): that needs apk-tools 3 on the PATH");
    }
    Ok(())
}

/// Writes one architecture's packages and their checksums, and returns the files' names.
fn write_packages(
    folder: &Path,
    binary: &[u8],
    arch: Arch,
    version: &str,
    with_apk: bool,
) -> Result<Vec<String>> {
    let stem = format!("{}_{version}_{}", contents::NAME, arch.name());
    let installed = contents::installed(binary);
    let mut outputs = vec![
        ("ipk", ipk::build(&installed, arch, version)?),
        ("tar.gz", contents::loose(binary).archive(&stem)?),
    ];
    if with_apk {
        outputs.push(("apk", apk::build(&installed, arch, version)?));
    } else {
        // An earlier run's would pass for this one's.
        fs::remove_file(folder.join(format!("{stem}.apk"))).ok();
    }
    let mut sums = String::new();
    for (extension, bytes) in &outputs {
        writeln!(sums, "{}  {stem}.{extension}", sha256(bytes))?;
    }
    outputs.push(("sha256", sums.into_bytes()));

    fs::create_dir_all(folder)?;
    outputs
        .into_iter()
        .map(|(extension, bytes)| {
            let name = format!("{stem}.{extension}");
            fs::write(folder.join(&name), bytes).with_context(|| format!("cannot write {name}"))?;
            Ok(name)
        })
        .collect()
}

fn sha256(bytes: &[u8]) -> String {
    let hash = digest(&SHA256, bytes);
    let pairs: Vec<String> = hash.as_ref().iter().map(|b| format!("{b:02x}")).collect();
    pairs.concat()
}
