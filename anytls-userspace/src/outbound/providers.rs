//! The providers of a config, read and checked before any of it takes effect.

use std::sync::Arc;

use super::provider::Provider;
use super::table::{ExitTable, Sources};
use crate::config::{Config, Error, Rank, Warning, Warnings, quote};

/// How many providers a warning tells about.
const MAX_NOTES: usize = 4;

/// The providers of a config, with the lists that their files hold.
pub struct Providers(pub(super) Vec<Arc<Provider>>);

impl Providers {
    /// Reads files only. It fails if no node is there, and none could be downloaded.
    pub fn load(config: &Config, warnings: &mut Warnings) -> Result<Self, Error> {
        let providers: Vec<_> = config
            .providers
            .iter()
            .cloned()
            .map(Provider::load)
            .map(Arc::new)
            .collect();
        let mut about_nodes = Warnings::default();
        for provider in &providers {
            about_nodes.append(provider.list().warnings.clone());
        }
        let table = ExitTable::build(
            &Sources::new(config, providers.clone()),
            &ExitTable::default(),
        );
        if table.nodes().next().is_none() && !providers.iter().any(|it| it.is_awaited()) {
            let notes = notes(&providers).into_iter().flat_map(|(_, notes)| notes);
            let mut causes = notes.chain(about_nodes.lines());
            let cause = causes.next();
            return Err(Error::new(
                cause.unwrap_or_else(|| "no provider has a node".into()),
            ));
        }
        warnings.append(table.warnings());
        warnings.append(about_nodes);
        Ok(Self(providers))
    }

    /// The lists that could not be read, and the entries that were skipped.
    pub fn list_warnings(&self) -> Warnings {
        let mut warnings: Warnings = Warnings::default();
        for (rank, mut notes) in notes(&self.0) {
            if notes.len() > MAX_NOTES {
                let more = notes.split_off(MAX_NOTES).len();
                notes.push(format!("and {more} more"));
            }
            if !notes.is_empty() {
                warnings.add(Warning::new(rank, notes.join("; ")));
            }
        }
        warnings
    }

    pub fn all(&self) -> &[Arc<Provider>] {
        &self.0
    }
}

fn notes(providers: &[Arc<Provider>]) -> [(Rank, Vec<String>); 2] {
    let (mut errors, mut skipped): (Vec<String>, Vec<String>) = (Vec::new(), Vec::new());
    for provider in providers {
        let state = provider.state.lock();
        let note = |note| format!("provider {}: {note}", quote(&provider.config.name));
        errors.extend(state.error.clone().map(note));
        skipped.extend(state.list.describe_skipped().map(note));
    }
    [(Rank::Traffic, errors), (Rank::Notice, skipped)]
}
