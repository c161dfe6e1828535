//! `rules`, and the other top-level keys that decide where a flow goes.

use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;

use super::condition::{Condition, End};
use super::geodata::Geodata;
use super::lan::Lan;
use super::reader::{Error, Table, Value, Warnings};
use super::rule::{Mode, Rule};
use super::rule_list::RuleReader;
use super::rule_providers::{self, RuleProvider};
use super::target::{ExitNames, GLOBAL, Target};
use crate::net::class::may_be_behind_node;

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    /// Never empty: the last rule matches everything.
    pub list: Arc<[Rule]>,
    pub providers: Vec<RuleProvider>,
    pub geodata: Geodata,
    pub mode: Mode,
    /// Where everything goes in [`Mode::Global`].
    pub global: Target,
    /// Whether web flows to addresses that no DNS answer has named go to the daemon.
    pub sniff_unknown: Option<bool>,
    /// `None` unless it is enabled.
    pub sniffer: Option<super::sniffer::Sniffer>,
}

impl Rules {
    /// The private networks that `IP-CIDR` rules send anywhere but direct.
    pub fn private_destinations(&self) -> Vec<IpNet> {
        let rules = self
            .list
            .iter()
            .filter(|rule| !matches!(rule.target, Target::Direct | Target::Pass(_)));
        let mut prefixes = Vec::new();
        for rule in rules.filter(|_| self.mode == Mode::Rule) {
            add_destinations(&rule.condition, &mut prefixes);
        }
        prefixes.retain(|prefix| may_be_behind_node(*prefix));
        prefixes
    }

    pub fn provider(&self, name: &str) -> Option<&RuleProvider> {
        self.providers.iter().find(|it| &*it.name == name)
    }
}

fn add_destinations(condition: &Condition, prefixes: &mut Vec<IpNet>) {
    match condition {
        Condition::Prefix(End::Destination, prefix) => prefixes.push(prefix.trunc()),
        Condition::NoResolve(inner) => add_destinations(inner, prefixes),
        Condition::All(parts) | Condition::Any(parts) => {
            for part in parts {
                add_destinations(part, prefixes);
            }
        }
        _ => {}
    }
}

/// The keys, fetched before the names that they refer to are known.
pub(super) struct Sections<'a> {
    rules: Option<Value<'a>>,
    sub_rules: Option<Value<'a>>,
    providers: Option<Value<'a>>,
    geodata: Geodata,
    mode: Mode,
    sniff_unknown: Option<bool>,
}

impl<'a> Sections<'a> {
    pub fn take(top: &mut Table<'a>, base_dir: &Path) -> Result<Self, Error> {
        let mode = top.read("mode", |value| value.choice(&Mode::NAMES))?;
        Ok(Self {
            rules: top.get("rules"),
            sub_rules: top.get("sub-rules"),
            providers: top.get("rule-providers"),
            geodata: Geodata::read(top, base_dir)?,
            mode: mode.unwrap_or_default(),
            sniff_unknown: top.read("sniff-unknown", Value::boolean)?,
        })
    }

    pub fn read(
        self,
        exits: &ExitNames,
        lan: Option<&Lan>,
        base_dir: &Path,
        warnings: &mut Warnings,
    ) -> Result<Rules, Error> {
        let providers = match self.providers {
            Some(section) => rule_providers::read(section, base_dir, exits, warnings)?,
            None => Vec::new(),
        };
        let mut reader = RuleReader {
            exits,
            providers: providers.iter().map(|provider| &*provider.name).collect(),
            interfaces: lan.map_or(&[], |lan| &lan.interfaces),
            warnings,
        };
        let list = reader.read(self.rules, self.sub_rules)?;
        Ok(Rules {
            global: global(&list, exits),
            list: list.into(),
            providers,
            geodata: self.geodata,
            mode: self.mode,
            sniff_unknown: self.sniff_unknown,
            sniffer: None,
        })
    }
}

/// The group `GLOBAL`, else the exit of the last rule that always leads somewhere, else the first.
fn global(rules: &[Rule], exits: &ExitNames) -> Target {
    let is_exit = |target: &Target| matches!(target, Target::Proxy(name) if exits.contains(name));
    let named = Some(Target::Proxy(GLOBAL.into())).filter(is_exit);
    let mut targets = rules.iter().rev().map(|rule| &rule.target);
    let last = targets.find(|target| is_exit(target) && !exits.may_pass(target));
    let first = exits.default.clone().map(Target::Proxy);
    named.or(last.cloned()).or(first).unwrap_or(Target::Direct)
}
