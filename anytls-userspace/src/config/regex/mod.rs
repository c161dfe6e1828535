//! Regular expressions over names, for filters, renaming and `DOMAIN-REGEX`.
//!
//! Those written for mihomo are full of look-arounds, and the names come from strangers. The small
//! engines on crates.io either lack look-arounds or can backtrack for ever, and the ones that have
//! both a limit and look-arounds are too large for a router. This one never repeats a failed step.

mod program;
mod search;
mod syntax;
#[cfg(test)]
mod tests;

pub use search::Regex;
