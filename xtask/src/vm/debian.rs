//! Debian packages of any architecture, unpacked into a folder. apt runs on lists of its
//! own, so nothing is installed and the machine's package state is left alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::shell;

pub struct Archive {
    architecture: &'static str,
    state: TempDir,
}

impl Archive {
    pub fn open(architecture: &'static str) -> Result<Self> {
        shell::which("apt-get").context("guests are made of Debian's packages: apt is needed")?;
        let state = tempfile::tempdir()?;
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(state.path().join(folder))?;
        }
        fs::write(state.path().join("status"), "")?;
        let archive = Self {
            architecture,
            state,
        };
        shell::read(archive.apt("apt-get").arg("update"))?;
        Ok(archive)
    }

    /// The package with the highest numbers among those whose name matches `pattern`.
    pub fn newest(&self, pattern: &str) -> Result<String> {
        let mut search = self.apt("apt-cache");
        let found = shell::read(search.args(["search", "--names-only", pattern]))?;
        let names = found.lines().filter_map(|line| line.split(' ').next());
        let newest = names.max_by_key(|name| numbers(name)).with_context(|| {
            format!("apt offers no package like {pattern}: Debian 12's sources have one")
        })?;
        Ok(newest.into())
    }

    /// Unpacks one package without what it depends on.
    pub fn unpack(&self, package: &str, into: &Path) -> Result<()> {
        let mut download = self.apt("apt-get");
        download.current_dir(self.state.path().join("archives"));
        shell::read(download.args(["download", package]))?;
        self.unpack_downloads(into)
    }

    /// Unpacks packages with all that they depend on.
    pub fn unpack_with_dependencies(&self, packages: &[&str], into: &Path) -> Result<()> {
        let flags = ["--yes", "--download-only", "--no-install-recommends"];
        let mut download = self.apt("apt-get");
        shell::read(download.arg("install").args(flags).args(packages))?;
        self.unpack_downloads(into)
    }

    fn unpack_downloads(&self, into: &Path) -> Result<()> {
        for entry in fs::read_dir(self.state.path().join("archives"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "deb") {
                shell::run(Command::new("dpkg-deb").arg("-x").arg(&path).arg(into))?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn apt(&self, program: &str) -> Command {
        let state = self.state.path().display();
        let mut apt = Command::new(program);
        for option in [
            format!("Dir::State={state}"),
            format!("Dir::State::status={state}/status"),
            format!("Dir::Cache={state}"),
            format!("APT::Architecture={}", self.architecture),
            format!("APT::Architectures={}", self.architecture),
            "Debug::NoLocking=true".into(),
        ] {
            apt.args(["-o", &option]);
        }
        apt
    }
}

/// Returns the tools' folder `name`, filling it first unless an earlier run finished that.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = shell::tools_dir().join("vm").join(name);
    if !folder.exists() {
        eprintln!("xtask: fetching {}", folder.display());
        let partial = folder.with_file_name(format!("{name}.partial"));
        fs::remove_dir_all(&partial).ok();
        fs::create_dir_all(&partial)?;
        fill(&partial)?;
        fs::rename(partial, &folder)?;
    }
    Ok(folder)
}

fn numbers(name: &str) -> Vec<u32> {
    name.split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok())
        .collect()
}
