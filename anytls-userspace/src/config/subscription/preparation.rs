//! A provider's filters and overrides.

use super::overrides::{self, Overrides};
use crate::config::nodes::defaults::NodeDefaults;
use crate::config::nodes::filter::{self, Filter};
use crate::config::reader::{Error, Table};

/// What the config does to each of a provider's nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preparation {
    pub(super) defaults: NodeDefaults,
    pub(super) filter: Filter,
    pub(super) excludes_all: bool,
    /// The nodes are to be reached through another one, and must not be reached without.
    pub needs_dialer: bool,
    pub(super) overrides: Overrides,
}

impl Preparation {
    pub fn read(
        table: &mut Table<'_>,
        defaults: &NodeDefaults,
        overrides: Overrides,
    ) -> Result<Self, Error> {
        Ok(Self {
            needs_dialer: overrides::names_dialer(table) || overrides.needs_dialer,
            defaults: defaults.clone(),
            filter: Filter::read(table)?,
            excludes_all: filter::excludes_anytls(table)?,
            overrides,
        })
    }
}
