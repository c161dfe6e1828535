//! Everything that a config file needs read and checked before any of it takes effect.

use std::path::Path;

use crate::config::{self, Config, Rank, Warning, Warnings};
use crate::memory;
use crate::outbound::Providers;
use crate::route::{Lists, RuleSet};

pub struct Setup {
    pub config: Config,
    pub providers: Providers,
    pub rule_set: RuleSet,
    /// In bytes, with the default filled in.
    pub memory_budget: usize,
    /// To be printed, the most important first.
    pub warnings: Vec<String>,
    /// Those of them that hold for as long as the config does.
    pub config_warnings: Warnings,
    /// Those about nodes and groups, which the next subscription may change.
    pub node_warnings: Warnings,
}

impl Setup {
    /// Reads files only: it needs no privileges, network or interfaces.
    pub fn load(path: &Path) -> Result<Self, config::Error> {
        Self::reload(path, &Lists::default())
    }

    /// Takes over the lists in force where their files have not changed.
    pub fn reload(path: &Path, in_force: &Lists) -> Result<Self, config::Error> {
        let (mut config_warnings, mut node_warnings) = (Warnings::default(), Warnings::default());
        let config = config::load(path, &mut config_warnings)?;
        let providers =
            Providers::load(&config, &mut node_warnings).map_err(|error| error.in_file(path))?;
        let mut warnings = config_warnings.clone();
        warnings.append(node_warnings.clone());
        let rule_set = RuleSet::new(&config, in_force).map_err(|error| error.in_file(path))?;
        for message in rule_set.warnings() {
            warnings.add(Warning::new(Rank::Traffic, message));
        }
        Ok(Self {
            memory_budget: memory::budget_bytes(config.memory_budget),
            config,
            providers,
            rule_set,
            warnings: warnings.lines(),
            config_warnings,
            node_warnings,
        })
    }
}
