//! Where the config comes from: a YAML file, or OpenWrt's UCI with that file under it.

use std::path::{Path, PathBuf};

use super::load::{Config, load};
use super::reader::{Error, Warnings};
use super::uci::Uci;

const LAST_GOOD: &str = "last-good";

#[derive(Clone, Debug)]
pub enum Input {
    File(PathBuf),
    Uci(Uci),
}

impl Input {
    /// What counts when nobody names a file.
    pub fn usual() -> Self {
        let uci = Uci::under(Path::new("/etc"));
        if uci.settings.exists() {
            Self::Uci(uci)
        } else {
            Self::File(uci.yaml)
        }
    }

    pub fn load(&self, warnings: &mut Warnings) -> Result<Config, Error> {
        match self {
            Self::File(path) => load(path, warnings),
            Self::Uci(uci) => uci.load(warnings),
        }
    }

    /// The file that is read first.
    pub fn path(&self) -> &Path {
        match self {
            Self::File(path) => path,
            Self::Uci(uci) => &uci.settings,
        }
    }

    /// The YAML file, which simple mode does not read.
    pub fn yaml(&self) -> &Path {
        match self {
            Self::File(path) => path,
            Self::Uci(uci) => &uci.yaml,
        }
    }

    /// Each file that may be read, and where its last good copy is kept.
    pub fn files(&self) -> Vec<(&Path, PathBuf)> {
        let mut files = vec![(self.yaml(), copy_of(self.yaml()))];
        if let Self::Uci(uci) = self {
            files.push((&uci.settings, copy_of_settings(uci)));
        }
        files
    }

    /// The same with last good copies in place of files, those with the fewest copies first.
    pub fn fallbacks(&self) -> Vec<Self> {
        match self {
            // A file that is gone was removed on purpose.
            Self::File(path) if !path.is_file() => Vec::new(),
            Self::File(path) => vec![Self::File(copy_of(path))],
            Self::Uci(uci) => [uci.settings.clone(), copy_of_settings(uci)]
                .into_iter()
                .filter(|settings| settings.is_file())
                .map(|settings| {
                    Self::Uci(Uci {
                        settings,
                        yaml: copy_of(&uci.yaml),
                        ..uci.clone()
                    })
                })
                .collect(),
        }
    }
}

/// Beside the file, so that its relative paths mean the same.
fn copy_of(yaml: &Path) -> PathBuf {
    yaml.with_added_extension(LAST_GOOD)
}

/// Not beside the file, where `uci` would take it for another config.
fn copy_of_settings(uci: &Uci) -> PathBuf {
    copy_of(&uci.yaml.with_file_name("uci"))
}
