//! Makes a config's rule set, and checks that the kernel could hold it.

use super::facts::Facts;
use super::kernel::compile;
use super::lists::Lists;
use super::rule_set::RuleSet;
use crate::config::{Config, Error};

impl RuleSet {
    /// Reads the categories and lists that the rules name, unless `earlier` has. It blocks.
    pub fn new(config: &Config, earlier: &Lists) -> Result<Self, Error> {
        let dns_policies = config.dns.service.as_ref().map(|dns| dns.policies.clone());
        let rule_set = Self::load(config.rules.clone().into(), dns_policies, earlier)?;
        // Rules that the kernel cannot hold are refused before it is touched.
        rule_set.check_size()?;
        Ok(rule_set.with_mode(config.rules.mode))
    }

    /// Fails if the kernel could not hold these rules.
    pub(super) fn check_size(&self) -> Result<(), Error> {
        compile::unnamed(self, &Facts::default()).map(drop)
    }
}
