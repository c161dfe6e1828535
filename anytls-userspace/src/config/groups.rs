//! The `proxy-groups` section.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::health_check::HealthCheck;
use super::nodes::filter::{Filter, excludes_anytls};
use super::proxy_providers::ProxyProvider;
use super::reader::{Error, Rank, Table, Value, Warning, Warnings, closest, quote};
use super::target::{ExitNames, Target};

const MAX_DEPTH: usize = 16;
/// Latencies wander by this much, and a switch changes the address that sites see.
const TOLERANCE_MS: u64 = 30;

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub name: Arc<str>,
    pub strategy: Strategy,
    /// Those under `proxies`. Some may name nodes that we cannot use.
    pub members: Vec<Target>,
    /// Whether it also takes every node of the file's own.
    pub all_nodes: bool,
    pub providers: Vec<Arc<str>>,
    pub filter: Filter,
    /// Takes the group's flows while it has no members.
    pub empty_fallback: Option<Target>,
    /// Only a `select` group can be without.
    pub check: Option<HealthCheck>,
    pub udp: bool,
    pub hidden: bool,
    pub icon: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Strategy {
    Select { default: Option<Arc<str>> },
    UrlTest { tolerance: Duration },
    Fallback,
    LoadBalance(Balance),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balance {
    /// One site keeps to one member.
    ConsistentHashing,
    RoundRobin,
    /// One device and one site keep to one member.
    StickySessions,
}

impl Group {
    /// Another name for `target`, or for nothing that we can use.
    pub(super) fn alias(name: Arc<str>, target: Option<Target>) -> Self {
        Self {
            name,
            strategy: Strategy::Select { default: None },
            members: target.into_iter().collect(),
            all_nodes: false,
            providers: Vec::new(),
            filter: Filter::default(),
            empty_fallback: None,
            check: None,
            udp: true,
            hidden: true,
            icon: None,
        }
    }

    /// For a file that has providers and nothing that uses them.
    pub(super) fn automatic(providers: &[ProxyProvider]) -> Self {
        let check = providers.iter().find_map(|provider| provider.check.clone());
        let tolerance = Duration::from_millis(TOLERANCE_MS);
        Self {
            strategy: Strategy::UrlTest { tolerance },
            providers: providers.iter().map(|it| it.name.clone()).collect(),
            check: Some(check.unwrap_or_default()),
            hidden: false,
            ..Self::alias("auto".into(), None)
        }
    }
}

pub(super) struct GroupReader<'a> {
    pub exits: &'a ExitNames,
    pub providers: &'a [ProxyProvider],
    pub warnings: &'a mut Warnings,
}

impl<'a> GroupReader<'a> {
    pub fn read(&mut self, name: Arc<str>, entry: Value<'_>) -> Result<Group, Error> {
        let mut table = entry.table()?;
        table.get_verbatim("name");
        let mut flag = |key| Ok::<_, Error>(table.read(key, Value::boolean)? == Some(true));
        let all = flag("include-all")?;
        let all_nodes = flag("include-all-proxies")? || all;
        let all_providers = flag("include-all-providers")? || all;
        let (udp, hidden) = (!flag("disable-udp")?, flag("hidden")?);
        let member = |entry: Value<'_>| {
            self.exits
                .target(entry.word()?)
                .map_err(|it| entry.place(it))
        };
        let members = table.read("proxies", |list| list.each(member))?;
        let mut members = members.unwrap_or_default();
        let empty_fallback = table.read("empty-fallback", member)?;
        let mut providers = self.used(&mut table)?;
        if all_providers {
            providers = self.providers.iter().collect();
        }
        let is_empty = members.is_empty() && providers.is_empty() && !all_nodes && !all_providers;

        let strategy = strategy(&mut table)?;
        let inherited = providers.iter().find_map(|it| it.check.as_ref());
        let mut check = HealthCheck::read(&mut table, inherited)?;
        if !matches!(strategy, Some(Strategy::Select { .. }) | None) {
            check.get_or_insert_default();
        }
        if strategy.is_none() {
            let message = "`relay` is not supported, so these groups are empty";
            (self.warnings).add(Warning::new(Rank::Traffic, message).about(&name));
        }
        let has_nodes = strategy.is_some() && !excludes_anytls(&mut table)?;
        if !has_nodes {
            members.retain(|member| strategy.is_some() && !matches!(member, Target::Proxy(_)));
            providers.clear();
        }
        let group = Group {
            strategy: strategy.unwrap_or(Strategy::Select { default: None }),
            members,
            all_nodes: all_nodes && has_nodes,
            providers: providers.iter().map(|it| it.name.clone()).collect(),
            filter: Filter::read(&mut table)?,
            empty_fallback,
            check,
            udp,
            hidden,
            icon: table.read("icon", Value::text)?.map(String::from),
            name,
        };
        self.note_ignored(&mut table, &group.name);
        table.finish()?;
        if is_empty && !entry.has_errors() {
            let error = entry.error("the group has no members");
            return Err(error.fix("give it `proxies`, `use` or `include-all: true`"));
        }
        Ok(group)
    }

    fn used(&self, table: &mut Table<'_>) -> Result<Vec<&'a ProxyProvider>, Error> {
        let providers = self.providers;
        let find = |entry: Value<'_>| {
            let name = entry.word()?;
            providers
                .iter()
                .find(|it| &*it.name == name)
                .ok_or_else(|| {
                    let error = entry.error(format!("no proxy provider is named {}", quote(name)));
                    match closest(name, providers.iter().map(|it| &*it.name)) {
                        Some(name) => error.fix(format!("did you mean {}?", quote(name))),
                        None => error.fix("add it under `proxy-providers`"),
                    }
                })
        };
        let used = table.read("use", |list| list.each(find))?;
        let (mut used, mut seen) = (used.unwrap_or_default(), HashSet::new());
        used.retain(|provider| seen.insert(&provider.name));
        Ok(used)
    }

    fn note_ignored(&mut self, table: &mut Table<'_>, group: &str) {
        // One failed flow is enough for us.
        table.get("max-failed-times");
        let [interface, mark] = ["interface-name", "routing-mark"].map(|key| table.get(key));
        if interface.or(mark).is_some() {
            let message = "these groups have no interface or mark of their own; set those on nodes";
            (self.warnings).add(Warning::new(Rank::Traffic, message).about(group));
        }
    }
}

/// `None` for `relay`.
fn strategy(table: &mut Table<'_>) -> Result<Option<Strategy>, Error> {
    let kinds = ["select", "url-test", "fallback", "load-balance", "relay"];
    let kind = table
        .require("type")?
        .choice(&kinds.map(|kind| (kind, kind)))?;
    // Files share these keys between groups through anchors, so each type tolerates them all.
    let default = table
        .read("default-selected", Value::text)?
        .map(|name| name.trim().into());
    let tolerance = table.read("tolerance", |value| value.number(0..=65_535))?;
    let tolerance = Duration::from_millis(tolerance.unwrap_or(TOLERANCE_MS));
    let balance = table.read("strategy", |value| {
        value.choice(&[
            ("consistent-hashing", Balance::ConsistentHashing),
            ("round-robin", Balance::RoundRobin),
            ("sticky-sessions", Balance::StickySessions),
        ])
    })?;
    Ok(Some(match kind {
        "select" => Strategy::Select { default },
        "url-test" => Strategy::UrlTest { tolerance },
        "fallback" => Strategy::Fallback,
        "load-balance" => Strategy::LoadBalance(balance.unwrap_or(Balance::ConsistentHashing)),
        _ => return Ok(None),
    }))
}

/// The groups that selections can lead to `PASS`. Those that choose by health never go there.
pub(super) fn passing(groups: &[Group]) -> HashSet<Arc<str>> {
    let mut passing = HashSet::new();
    for _ in 0..MAX_DEPTH {
        let before = passing.len();
        for group in groups
            .iter()
            .filter(|it| matches!(it.strategy, Strategy::Select { .. }))
        {
            let mut members = group.members.iter().chain(&group.empty_fallback);
            if members.any(|member| member.passes() || passing.contains(member.name())) {
                passing.insert(group.name.clone());
            }
        }
        if passing.len() == before {
            break;
        }
    }
    passing
}

/// Refuses a group that holds itself. `entries` are where `groups` were read from.
pub(super) fn check_nesting(groups: &[Group], entries: &[Value<'_>]) -> Result<(), Error> {
    let by_name = groups.iter().map(|group| (&*group.name, group)).collect();
    let mut heights = HashMap::new();
    for (group, entry) in groups.iter().zip(entries) {
        height(group, &by_name, &mut heights, &mut Vec::new())
            .map_err(|error| entry.place(error))?;
    }
    Ok(())
}

fn height<'a>(
    group: &'a Group,
    by_name: &HashMap<&str, &'a Group>,
    heights: &mut HashMap<&'a str, usize>,
    path: &mut Vec<&'a str>,
) -> Result<usize, Error> {
    let known = heights.get(&*group.name).copied();
    if let Some(start) = path.iter().position(|name| *name == &*group.name) {
        let circle: Vec<_> = path[start..]
            .iter()
            .chain([&path[start]])
            .map(|name| quote(name))
            .collect();
        let error = Error::new(format!("the groups form a cycle: {}", circle.join(" > ")));
        return Err(error.fix("take one of them out of the other's `proxies`"));
    }
    if path.len() + known.unwrap_or(1) > MAX_DEPTH {
        return Err(Error::new(format!(
            "groups are nested more than {MAX_DEPTH} deep"
        )));
    }
    if let Some(height) = known {
        return Ok(height);
    }
    path.push(&group.name);
    let mut below = 0;
    let members = group.members.iter().chain(&group.empty_fallback);
    for inner in members.filter_map(|member| by_name.get(member.name())) {
        below = below.max(height(inner, by_name, heights, path)?);
    }
    path.pop();
    heights.insert(&group.name, below + 1);
    Ok(below + 1)
}
