//! Routing rules.

use std::fmt;
use std::sync::Arc;

use super::{Condition, Error, quote};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The type as a file spells it, such as `DOMAIN-SUFFIX`.
    pub kind: &'static str,
    /// What follows the type, as typed. Empty for `MATCH`.
    pub payload: Box<str>,
    pub condition: Condition,
    pub target: Target,
    /// `None` for the `MATCH` that a file leaves out.
    pub line: Option<u32>,
}

impl Rule {
    /// Blames the rule, which is at `index` of the list.
    pub fn blame(&self, index: usize, error: Error) -> Error {
        let error = error.prefixed(&format!("{}: ", quote(&self.to_string())));
        error.at(self.line, format!("rules[{}]", index + 1))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = if self.payload.is_empty() { "" } else { "," };
        let target = self.target.name();
        write!(f, "{}{comma}{},{target}", self.kind, self.payload)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Direct,
    Reject,
    RejectDrop,
    /// A name that the config defines.
    Proxy(Arc<str>),
}

impl Target {
    /// The target that needs no definition, in any case.
    pub fn built_in(name: &str) -> Option<Self> {
        let mut targets = [Self::Direct, Self::Reject, Self::RejectDrop].into_iter();
        targets.find(|target| target.name().eq_ignore_ascii_case(name))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Direct => "DIRECT",
            Self::Reject => "REJECT",
            Self::RejectDrop => "REJECT-DROP",
            Self::Proxy(name) => name,
        }
    }

    pub fn rejects(&self) -> bool {
        matches!(self, Self::Reject | Self::RejectDrop)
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
