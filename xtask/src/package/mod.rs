//! `cargo xtask package`: a static binary, wrapped for opkg, for apk and as a tarball, and the
//! web page's package.

mod apk;
mod arch;
mod contents;
pub mod cross;
pub mod feed;
#[cfg(test)]
mod feed_tests;
mod ipk;
mod keys;
mod lmo;
mod luci;
#[cfg(test)]
mod tests;
mod tree;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};

pub use self::arch::Arch;
use self::contents::Package;
pub use self::contents::installed;
pub use self::tree::Tree;
use crate::shell;

#[derive(clap::Args)]
pub struct Args {
    /// The router's package architecture: `DISTRIB_ARCH` in its `/etc/openwrt_release`
    #[arg(long, required = true, value_delimiter = ',')]
    arch: Vec<Arch>,
    #[command(flatten)]
    build: Build,
}

/// What `package` and `feed` share.
#[derive(clap::Args)]
struct Build {
    /// The number after `-r` in the version; a router upgrades only to a higher version
    #[arg(long, default_value_t = 1)]
    revision: u32,
    /// Wrap this binary, unchecked, instead of building one
    #[arg(long, value_name = "FILE")]
    gateway: Option<PathBuf>,
}

impl Build {
    fn check(&self, architectures: &[Arch]) -> Result<()> {
        let is_alike = |pair: &[Arch]| pair[0].rust_target() == pair[1].rust_target();
        ensure!(
            self.gateway.is_none() || architectures.windows(2).all(is_alike),
            "one binary suits one kind of processor: name it with --arch"
        );
        Ok(())
    }

    fn version(&self) -> String {
        contents::version(env!("CARGO_PKG_VERSION"), self.revision)
    }

    fn binary(&self, arch: Arch) -> Result<Vec<u8>> {
        let path = (self.gateway.clone()).map_or_else(|| cross::gateway(arch), Ok)?;
        let binary = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        println!("{}: the binary has {} bytes", arch.name(), binary.len());
        Ok(binary)
    }
}

pub fn run(args: &Args) -> Result<()> {
    args.build.check(&args.arch)?;
    let version = args.build.version();
    let folder = shell::target_dir().join("package");
    let with_apk = apk::tool_is_installed();
    let page = luci::package(&shell::root().join("luci"), &version)?;
    let mut names = write_packages(&folder, &page, None, with_apk)?;
    for &arch in &args.arch {
        let binary = args.build.binary(arch)?;
        let (gateway, loose) = (
            contents::gateway(&binary, arch, &version),
            contents::loose(&binary),
        );
        names.extend(write_packages(&folder, &gateway, Some(&loose), with_apk)?);
    }
    for name in names {
        println!("{}", folder.join(name).display());
    }
    if !with_apk {
        eprintln!("xtask: no .apk (for OpenWrt 25.12): that needs apk-tools 3 on the PATH");
    }
    Ok(())
}

/// Writes a package in each format, with their checksums, and returns the files' names.
fn write_packages(
    folder: &Path,
    package: &Package,
    tarball: Option<&Tree>,
    with_apk: bool,
) -> Result<Vec<String>> {
    let stem = package.stem();
    let mut outputs = vec![("ipk", ipk::build(package)?)];
    if let Some(files) = tarball {
        outputs.push(("tar.gz", files.archive(&stem)?));
    }
    if with_apk {
        outputs.push(("apk", apk::build(package)?));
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
