//! The providers of a config, read and checked before any of it takes effect.

use std::sync::Arc;

use super::provider::Provider;
use super::table::{ExitTable, Sources};
use crate::config::{Config, Error, Node, quote};

/// The providers of a config, with the lists that their files hold.
pub struct Providers(pub(super) Vec<Arc<Provider>>);

impl Providers {
    /// Reads files only. It fails if no node is there, and none could be downloaded.
    pub fn load(config: &Config, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let providers: Vec<_> = config
            .providers
            .iter()
            .cloned()
            .map(Provider::load)
            .map(Arc::new)
            .collect();
        let mut first_error = None;
        for provider in &providers {
            let state = provider.state.lock();
            let notes = state
                .error
                .iter()
                .cloned()
                .chain(state.list.describe_skipped());
            let notes = notes.chain(state.list.warnings.iter().cloned());
            let notes =
                notes.map(|note| format!("provider {}: {note}", quote(&provider.config.name)));
            let notes: Vec<_> = notes.collect();
            first_error = first_error.or(notes.first().cloned());
            warnings.extend(notes);
        }
        let table = ExitTable::build(
            &Sources::new(config, providers.clone()),
            &ExitTable::default(),
        );
        if table.nodes().next().is_none() && !providers.iter().any(|it| it.is_awaited()) {
            return Err(Error::new(
                first_error.unwrap_or_else(|| "no provider has a node".into()),
            ));
        }
        warnings.extend(table.warnings());
        Ok(Self(providers))
    }

    /// Each provider's name and nodes. A subscription that has never been downloaded has none.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Vec<Arc<Node>>)> {
        self.0
            .iter()
            .map(|provider| (&*provider.config.name, provider.list().nodes.clone()))
    }
}
