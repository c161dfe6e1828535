//! Everything that a config file needs read and checked before any of it takes effect.

use std::path::Path;

use crate::config::{self, Config, Rank, Warning, Warnings};
use crate::outbound::Providers;
use crate::route::{Lists, RuleSet};

pub struct Setup {
    pub config: Config,
    pub providers: Providers,
    pub rule_set: RuleSet,
    /// To be printed, the most important first.
    pub warnings: Vec<String>,
}

impl Setup {
    /// Reads files only: it needs no privileges, network or interfaces.
    pub fn load(path: &Path) -> Result<Self, config::Error> {
        Self::reload(path, &Lists::default())
    }

    /// Takes over the lists in force where their files have not changed.
    pub fn reload(path: &Path, in_force: &Lists) -> Result<Self, config::Error> {
        let mut warnings = Warnings::default();
        let config = config::load(path, &mut warnings)?;
        let providers =
            Providers::load(&config, &mut warnings).map_err(|error| error.in_file(path))?;
        let rule_set = RuleSet::new(&config, in_force).map_err(|error| error.in_file(path))?;
        for message in rule_set.warnings() {
            warnings.add(Warning::new(Rank::Traffic, message));
        }
        Ok(Self {
            config,
            providers,
            rule_set,
            warnings: warnings.lines(),
        })
    }
}
