//! The `proxy-groups` section.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::reader::{Table, Value};
use super::{Error, Filter, HealthCheck, ProxyProvider, Target, Warnings, closest, quote};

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
    /// Finds what a name under `proxies` stands for.
    pub target: &'a dyn Fn(&str) -> Result<Target, Error>,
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
        let mut members = self.members(&mut table, &name)?;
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
            self.warnings
                .about(&name, "`relay` is not supported, so these groups are empty");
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

    fn members(&mut self, table: &mut Table<'_>, group: &str) -> Result<Vec<Target>, Error> {
        let mut members = Vec::new();
        for entry in table.read("proxies", Value::list)?.into_iter().flatten() {
            let name = entry.word()?;
            members.push(match ((self.target)(name), name) {
                (Ok(target), _) => target,
                (Err(_), "COMPATIBLE") => Target::Direct,
                (Err(_), "PASS") => {
                    self.warnings.about(
                        group,
                        "PASS is not supported, and is left out of these groups",
                    );
                    Target::Proxy(name.into())
                }
                (Err(error), _) => {
                    entry.note(entry.place(error))?;
                    continue;
                }
            });
        }
        Ok(members)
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
        Ok(used.unwrap_or_default())
    }

    fn note_ignored(&mut self, table: &mut Table<'_>, group: &str) {
        // One failed flow is enough for us.
        table.get("max-failed-times");
        for key in ["interface-name", "routing-mark", "empty-fallback"] {
            if table.get(key).is_some() {
                self.warnings
                    .about(group, &format!("`{key}` is ignored on these groups"));
            }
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

pub(super) fn excludes_anytls(table: &mut Table<'_>) -> Result<bool, Error> {
    let types = table.read("exclude-type", Value::text)?.unwrap_or_default();
    Ok(types
        .split('|')
        .any(|kind| kind.trim().eq_ignore_ascii_case("anytls")))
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
    for inner in group
        .members
        .iter()
        .filter_map(|member| by_name.get(member.name()))
    {
        below = below.max(height(inner, by_name, heights, path)?);
    }
    path.pop();
    heights.insert(&group.name, below + 1);
    Ok(below + 1)
}
