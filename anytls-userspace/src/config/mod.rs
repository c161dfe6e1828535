//! The YAML file, parsed once into types that cannot be invalid. Each section has a file.

mod condition;
mod controller;
mod dashboard;
mod dns;
mod dns_policy;
mod exits;
mod filter;
mod foreign;
mod geodata;
mod groups;
mod health_check;
mod hosts;
mod lan;
mod link;
mod load;
mod mixed;
mod name_pattern;
mod name_server;
mod node;
mod proxies;
mod proxy_providers;
pub mod reader;
mod regex;
mod rule;
mod rule_providers;
mod rules;
mod source;
mod subscription;
#[cfg(test)]
mod tests;

pub use condition::{Condition, End, Network, parse_mac};
pub use controller::Controller;
pub use dns::{Dns, DnsService, FakeIp};
pub use dns_policy::{DnsEffect, DnsPolicy};
pub use filter::Filter;
pub use geodata::{GeoKind, GeoSource, Geodata};
pub use groups::{Balance, Group, Strategy};
pub use health_check::{HealthCheck, Page};
pub use hosts::Host;
pub use lan::Lan;
#[cfg(test)]
pub use load::parse;
pub use load::{Config, LOG_LEVELS, Loaded, OnFailure, load};
pub use mixed::Mixed;
pub use name_pattern::NamePattern;
pub use name_server::{NameServer, Protocol, Remote};
pub use node::{Node, PoolOptions, Secret};
pub use proxies::{NodeDefaults, NodeReader, Origin};
pub use proxy_providers::{NodeSource, ProxyProvider};
pub use reader::{Error, Rank, Warning, Warnings, closest, quote};
pub use regex::Regex;
pub use rule::{Mode, Rule, Target};
pub use rule_providers::{Behavior, ListSource, MAX_LIST_BYTES, RuleProvider};
pub use rules::Rules;
pub use source::Download;
pub use subscription::NodeList;
