//! Everything that a config file needs read and checked before any of it takes effect.

use crate::config::{self, Config, Input, Rank, Warning, Warnings};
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
    pub fn load(input: &Input) -> Result<Self, config::Error> {
        Self::reload(input, &Lists::default())
    }

    /// Takes over the lists in force where their files have not changed.
    pub fn reload(input: &Input, in_force: &Lists) -> Result<Self, config::Error> {
        let (mut config_warnings, mut node_warnings) = (Warnings::default(), Warnings::default());
        let config = input.load(&mut config_warnings)?;
        let place = |error: config::Error| match &config.file {
            Some(path) => error.in_file(path),
            // Nobody sees the rules that UCI's simple mode makes.
            None => error.at(None, String::new()),
        };
        let providers = Providers::load(&config, &mut node_warnings).map_err(place)?;
        let mut warnings = config_warnings.clone();
        warnings.append(providers.list_warnings());
        warnings.append(node_warnings.clone());
        let rule_set = RuleSet::new(&config, in_force).map_err(place)?;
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
