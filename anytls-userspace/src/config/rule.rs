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
