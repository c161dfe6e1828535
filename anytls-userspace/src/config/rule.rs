//! Routing rules.

use std::fmt;
use std::sync::Arc;

use super::condition::Condition;
use super::reader::{Error, quote};
use super::target::Target;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The type as a file spells it, such as `DOMAIN-SUFFIX`.
    pub kind: &'static str,
    /// What follows the type, as typed. Empty for `MATCH`.
    pub payload: Box<str>,
    pub condition: Condition,
    pub target: Target,
    /// Its place in `rules`, from 1, or that of the `SUB-RULE` there that leads to it. A device's
    /// policy from UCI has 0.
    pub number: usize,
    /// `None` for the `MATCH` that a file leaves out.
    pub line: Option<u32>,
    pub within: Option<Arc<SubRule>>,
}

/// A `SUB-RULE`. The rules of the list that it names apply only where its condition holds.
#[derive(Debug, PartialEq)]
pub struct SubRule {
    pub payload: Box<str>,
    pub name: Box<str>,
    pub condition: Condition,
    pub outer: Option<Arc<Self>>,
}

impl Rule {
    pub fn blame(&self, error: Error) -> Error {
        let error = error.prefixed(&format!("{}: ", quote(&self.to_string())));
        error.at(self.line, format!("rules[{}]", self.number))
    }
}

impl SubRule {
    /// This one and those around it, from the inside out.
    pub fn and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |sub_rule| sub_rule.outer.as_deref())
    }
}

impl fmt::Display for SubRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(outer) = &self.outer {
            write!(f, "{outer} > ")?;
        }
        write!(f, "SUB-RULE,{},{}", self.payload, self.name)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(within) = &self.within {
            write!(f, "{within} > ")?;
        }
        let comma = if self.payload.is_empty() { "" } else { "," };
        let target = self.target.name();
        write!(f, "{}{comma}{},{target}", self.kind, self.payload)
    }
}

/// Whether the rules apply, or everything takes one way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Rule,
    Global,
    Direct,
}

impl Mode {
    pub const NAMES: [(&str, Self); 3] = [
        ("rule", Self::Rule),
        ("global", Self::Global),
        ("direct", Self::Direct),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}
