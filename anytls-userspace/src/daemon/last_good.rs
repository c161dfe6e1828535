//! A copy of the last config that served a LAN, for a start that finds it broken. Without it,
//! a typo and a power cut would leave the LAN unproxied.

use std::path::PathBuf;
use std::{fs, io};

use tokio::task::spawn_blocking;
use tracing::warn;

use super::setup::Setup;
use crate::config::{Config, Error, Input, Rank, Warning, Warnings};
use crate::file::{self, Stamp};

/// The config's files as they were before they were read.
pub struct Candidate(Vec<Original>);

struct Original {
    path: PathBuf,
    stamp: Option<Stamp>,
    copy: PathBuf,
}

impl Candidate {
    pub fn of(input: &Input) -> Self {
        let files = input.files().into_iter().filter(|(path, _)| path.is_file());
        let originals = files.map(|(path, copy)| Original {
            path: path.into(),
            stamp: Stamp::of(path),
            copy,
        });
        Self(originals.collect())
    }

    /// Leaves out a YAML file that `config` was not read from.
    pub fn narrow(&mut self, input: &Input, config: &Config) {
        (self.0).retain(|it| config.file.is_some() || it.path != input.yaml());
    }

    /// Makes it the last good config, unless it has been edited meanwhile.
    pub async fn keep(self) {
        if let Ok(Err(error)) = spawn_blocking(move || self.copy()).await {
            warn!("cannot keep a copy of the config, for a start that finds it broken: {error}");
        }
    }

    fn copy(&self) -> io::Result<()> {
        let texts = self.0.iter().map(|it| fs::read(&it.path));
        let texts = texts.collect::<io::Result<Vec<_>>>()?;
        if self.0.iter().any(|it| Stamp::of(&it.path) != it.stamp) {
            return Ok(());
        }
        for (Original { copy, .. }, text) in self.0.iter().zip(texts) {
            // Flash wears.
            if !fs::read(copy).is_ok_and(|it| it == text) {
                file::replace(copy, &text)?;
            }
        }
        Ok(())
    }
}

/// Loads the config, or else its copy. In that case it also gives what is wrong with the config.
pub fn load(input: &Input) -> Result<(Setup, Result<Candidate, Error>), Error> {
    let mut candidate = Candidate::of(input);
    let error = match Setup::load(input) {
        Ok(setup) => {
            candidate.narrow(input, &setup.config);
            return Ok((setup, Ok(candidate)));
        }
        Err(error) => error,
    };
    let Some(mut setup) = input.fallbacks().iter().find_map(|it| Setup::load(it).ok()) else {
        return Err(error);
    };
    let message = format!("the last good config is in use, since the file is broken: {error}");
    setup.warnings.insert(0, message.clone());
    (setup.config_warnings).add(Warning::new(Rank::Security, message));
    Ok((setup, Err(error)))
}

/// Like [`load`], but quick: it reads none of the files that the config names.
pub fn load_config(input: &Input) -> Result<Config, Error> {
    let load = |input: &Input| input.load(&mut Warnings::default());
    load(input).or_else(|error| {
        let copy = input.fallbacks().iter().find_map(|it| load(it).ok());
        copy.ok_or(error)
    })
}
