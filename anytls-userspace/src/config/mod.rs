//! The YAML file, parsed once into types that cannot be invalid.

mod node;
mod rule;

pub use node::{IpVersion, Node, PoolOptions, Secret, SocketOptions, TlsOptions, Trust};
pub use rule::{Condition, Rule, Target};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub lan: Option<Lan>,
    pub on_failure: OnFailure,
    pub log_level: tracing::level_filters::LevelFilter,
    pub nodes: Vec<Node>,
    /// Never empty: the last rule matches everything.
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lan {
    pub interfaces: Vec<String>,
}

/// What happens to LAN traffic while the daemon is not running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnFailure {
    #[default]
    Direct,
    Block,
}
