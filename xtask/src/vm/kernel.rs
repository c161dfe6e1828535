//! The guests' kernels: Debian's own builds, and one built with stock OpenWrt's BPF options.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::debian::{Archive, cached};
use crate::shell;

pub struct Kernel {
    pub image: PathBuf,
    /// `None` when everything is built in.
    pub modules: Option<Modules>,
}

pub struct Modules {
    /// The folder that holds `lib/modules`.
    pub root: PathBuf,
    release: String,
}

impl Kernel {
    /// Debian's newest kernel of a series such as `6.1`.
    pub fn debian(series: &str, architecture: &'static str) -> Result<Self> {
        shell::require(&[("depmod", "kmod")])?;
        let flavour = match architecture {
            "armhf" => "armmp",
            "mipsel" => "4kc-malta",
            other => other,
        };
        let root = cached(&format!("linux-{series}-{architecture}"), |root| {
            let archive = Archive::open(architecture)?;
            let series = series.replace('.', r"\.");
            // Digits only, which leaves out the cloud and real-time flavours.
            let pattern = format!(r"^linux-image-{series}\.[-0-9]+(\+deb[0-9]+)?-{flavour}$");
            archive.unpack(&archive.newest(&pattern)?, root)?;
            shell::run(kmod("depmod").arg("-b").arg(root).arg(release_in(root)?))
        })?;
        let release = release_in(&root)?;
        Ok(Self {
            image: root.join(format!("boot/vmlinuz-{release}")),
            modules: Some(Modules { root, release }),
        })
    }

    /// Linux 6.12 for x86-64, as `stock.config` describes it.
    pub fn stock() -> Result<Self> {
        let source = cached("linux-source", |source| {
            shell::require(&[("xz", "xz-utils")])?;
            let package = tempfile::tempdir()?;
            Archive::open("amd64")?.unpack("linux-source-6.12", package.path())?;
            shell::run(
                Command::new("tar")
                    .args(["--strip-components=1", "-xf"])
                    .arg(package.path().join("usr/src/linux-source-6.12.tar.xz"))
                    .current_dir(source),
            )
        })?;
        let built_from = source.join("built-from.config");
        if fs::read_to_string(&built_from).ok().as_deref() != Some(STOCK_OPTIONS) {
            build_stock(&source)?;
            fs::write(built_from, STOCK_OPTIONS)?;
        }
        Ok(Self {
            image: source.join("arch/x86/boot/bzImage"),
            modules: None,
        })
    }
}

impl Modules {
    /// The files of these modules and of those they need, in the order to load them.
    pub fn files(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = shell::read(
            kmod("modprobe")
                .args(["--show-depends", "--set-version", &self.release, "-d"])
                .arg(&self.root)
                .arg("--all")
                .args(names),
        )?;
        let mut files = Vec::new();
        for line in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = PathBuf::from(line.trim_end());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn build_stock(source: &Path) -> Result<()> {
    let tools = ["make", "gcc", "flex", "bison", "bc"];
    shell::require(&tools.map(|tool| (tool, tool)))?;
    if !Path::new("/usr/include/gelf.h").exists() {
        shell::install(&["libelf-dev"])?;
    }
    eprintln!("xtask: building Linux in {}", source.display());
    let jobs = format!("-j{}", std::thread::available_parallelism()?);
    let make = |target: &str| {
        shell::read(
            Command::new("make")
                .args([&jobs, target])
                .current_dir(source),
        )
    };

    let config = source.join(".config");
    make("tinyconfig")?;
    fs::write(&config, fs::read_to_string(&config)? + STOCK_OPTIONS)?;
    make("olddefconfig")?;
    let unmet = unmet_options(STOCK_OPTIONS, &fs::read_to_string(&config)?);
    ensure!(unmet.is_empty(), "the kernel would not have: {unmet:?}");
    make("bzImage").map(drop)
}

/// Kconfig silently drops an option whose dependencies are off, and turns on what others select.
fn unmet_options<'a>(wanted: &'a str, config: &str) -> Vec<&'a str> {
    let has = |setting: &str| config.lines().any(|line| line == setting);
    wanted
        .lines()
        .filter(|line| match line.strip_suffix(" is not set") {
            Some(name) => has(&format!("{}=y", name.trim_start_matches("# "))),
            None => line.starts_with("CONFIG_") && !has(line),
        })
        .collect()
}

fn release_in(root: &Path) -> Result<String> {
    let entry = fs::read_dir(root.join("lib/modules"))?.next();
    let entry = entry.context("the kernel's package has no modules")??;
    Ok(entry.file_name().to_string_lossy().into_owned())
}

/// kmod's programs live in `sbin`, which a user's PATH leaves out.
fn kmod(program: &str) -> Command {
    Command::new(shell::which(program).unwrap_or_else(|| program.into()))
}

const STOCK_OPTIONS: &str = include_str!("stock.config");

#[cfg(test)]
mod tests {
    #[test]
    fn options_that_kconfig_overruled_are_found() {
        let wanted = "# A remark.\nCONFIG_A=y\nCONFIG_B=y\n\
                      # CONFIG_C is not set\n# CONFIG_D is not set\n";
        assert_eq!(
            super::unmet_options(wanted, "CONFIG_A=y\nCONFIG_C=y\n"),
            ["CONFIG_B=y", "# CONFIG_C is not set"]
        );
    }
}
