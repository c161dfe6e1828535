//! A copy of the last config that served a LAN, for a start that finds the file broken. Without it,
//! a typo and a power cut would leave the LAN unproxied.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::task::spawn_blocking;
use tracing::warn;

use super::setup::Setup;
use crate::config::{self, Config, Error, Rank, Warning, Warnings};
use crate::file::{self, Stamp};

/// A config file as it was before it was read.
pub struct Candidate {
    path: PathBuf,
    stamp: Option<Stamp>,
}

impl Candidate {
    pub fn of(path: &Path) -> Self {
        Self {
            path: path.into(),
            stamp: Stamp::of(path).filter(|_| path.is_file()),
        }
    }

    /// Makes it the last good config, unless it has been edited meanwhile.
    pub async fn keep(self) {
        if let Ok(Err(error)) = spawn_blocking(move || self.copy()).await {
            warn!("cannot keep a copy of the config, for a start that finds it broken: {error}");
        }
    }

    fn copy(&self) -> io::Result<()> {
        if self.stamp.is_none() {
            return Ok(());
        }
        let (text, copy) = (fs::read(&self.path)?, copy_of(&self.path));
        // Flash wears.
        if Stamp::of(&self.path) != self.stamp || fs::read(&copy).is_ok_and(|it| it == text) {
            return Ok(());
        }
        file::replace(&copy, &text)
    }
}

/// Loads the file, or else its copy. There is a candidate only in the first case.
pub fn load(path: &Path) -> Result<(Setup, Option<Candidate>), Error> {
    let candidate = Candidate::of(path);
    let error = match Setup::load(path) {
        Ok(setup) => return Ok((setup, Some(candidate))),
        Err(error) => error,
    };
    // A file that is gone was removed on purpose.
    let copy = candidate
        .stamp
        .and_then(|_| Setup::load(&copy_of(path)).ok());
    let Some(mut setup) = copy else {
        return Err(error);
    };
    let message = format!("the last good config is in use, since the file is broken: {error}");
    setup.warnings.insert(0, message.clone());
    (setup.config_warnings).add(Warning::new(Rank::Security, message));
    Ok((setup, None))
}

/// Like [`load`], but quick: it reads none of the files that the config names.
pub fn load_config(path: &Path) -> Result<Config, Error> {
    let load = |path: &Path| config::load(path, &mut Warnings::default());
    load(path).or_else(|error| {
        let copy = path.is_file().then(|| load(&copy_of(path)).ok());
        copy.flatten().ok_or(error)
    })
}

/// Beside the file, so that its relative paths mean the same.
fn copy_of(path: &Path) -> PathBuf {
    path.with_added_extension("last-good")
}
