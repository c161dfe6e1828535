//! The YAML file, parsed once into types that cannot be invalid. Each section has a file.

#[cfg(any(test, fuzzing))]
pub mod checks;
mod condition;
mod controller;
mod dashboard;
mod dns;
mod dns_policy;
mod exits;
mod foreign;
mod geodata;
mod groups;
mod health_check;
mod hosts;
mod input;
mod keep_alive;
mod lan;
mod load;
mod mixed;
mod name_pattern;
mod name_server;
mod nodes;
mod on_failure;
mod overlay;
mod proxy_providers;
pub mod reader;
mod rebind;
mod regex;
mod rule;
mod rule_list;
mod rule_providers;
mod rules;
mod sniffer;
mod source;
mod state_dir;
mod subscription;
mod target;
#[cfg(test)]
mod tests;
pub mod uci;

pub use condition::{Condition, End, Network, parse_mac};
pub use controller::Controller;
pub use dns::{Dns, DnsService, FakeIp};
pub use dns_policy::{DnsEffect, DnsPolicy};
pub use exits::NO_NODE;
pub use geodata::{GeoKind, GeoSource};
pub use groups::{Balance, Group, Strategy};
pub use health_check::{HealthCheck, Page};
pub use hosts::Host;
pub use input::Input;
pub use keep_alive::KeepAlive;
pub use lan::{Firewall, Lan};
pub use load::{Config, LOG_LEVELS};
#[cfg(test)]
pub use load::{Loaded, from_text, parse};
pub use mixed::Mixed;
pub use name_pattern::NamePattern;
pub use name_server::{NameServer, Protocol, Remote};
pub use nodes::defaults::NodeDefaults;
#[cfg(test)]
pub use nodes::node::PoolOptions;
pub use nodes::node::{Node, Secret};
pub use on_failure::OnFailure;
pub use proxy_providers::{NodeSource, ProxyProvider};
pub use reader::{Error, Rank, Warning, Warnings, closest, quote};
pub use regex::Regex;
pub use rule::{Mode, Rule, SubRule};
pub use rule_providers::{Behavior, ListSource, MAX_LIST_BYTES, RuleProvider};
pub use rules::Rules;
pub use sniffer::{SniffKind, SniffedProtocol, Sniffer};
pub use source::Download;
pub use subscription::NodeList;
pub use target::{GLOBAL, Skip, Target};
