//! Routing rules.

use std::sync::Arc;

use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub condition: Condition,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Destination(IpNet),
    Always,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Direct,
    Reject,
    /// A name that the config defines.
    Proxy(Arc<str>),
}

impl Target {
    /// The target that needs no definition, in any case.
    pub fn built_in(name: &str) -> Option<Self> {
        let mut targets = [Self::Direct, Self::Reject].into_iter();
        targets.find(|target| target.name().eq_ignore_ascii_case(name))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Direct => "DIRECT",
            Self::Reject => "REJECT",
            Self::Proxy(name) => name,
        }
    }
}
