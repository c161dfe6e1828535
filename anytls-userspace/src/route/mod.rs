//! Rule matching, in the daemon and for the kernel. See `docs/routing.md`.

mod checked;
mod data;
mod dns;
mod download;
mod explain;
mod facts;
mod fake;
mod geodata;
mod kernel;
mod learned;
mod lists;
mod loader;
mod matcher;
mod router;
mod rule_set;
mod saved;
mod sets;
mod sniffer;
mod steps;
#[cfg(test)]
mod tests;

#[cfg(any(test, fuzzing))]
pub use data::checks;
pub use dns::NameVerdict;
pub use download::{Kept, Update};
pub use explain::{Decider, ExplainRequest, Explanation};
pub use facts::Asker;
pub use geodata::{Category, Need};
pub use lists::{Lists, Missing};
pub use router::Router;
pub use rule_set::{RuleSet, Shortcuts};
