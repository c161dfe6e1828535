//! Why a command from a person was not carried out.

use crate::config::{closest, quote};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// No group, node or provider has the name.
    #[error("{0}")]
    Unknown(String),
    /// The request makes no sense for what it names.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
}

/// Names are hard to type with their flags and spaces, so a part of one earns a hint too.
pub fn missing<'a>(complaint: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    let part = name.to_lowercase();
    let holding = || {
        known
            .iter()
            .copied()
            .find(|it| it.to_lowercase().contains(&part))
    };
    let hint = closest(name, known.iter().copied()).or_else(holding);
    let hint = hint.map(|hint| format!("; did you mean {}?", quote(hint)));
    format!("{complaint} {}{}", quote(name), hint.unwrap_or_default())
}
