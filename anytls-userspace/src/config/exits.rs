//! `proxies`, `proxy-providers` and `proxy-groups`, whose names refer to each other.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::groups::{self, Group, GroupReader};
use super::nodes::defaults::NodeDefaults;
use super::nodes::entry::{self, NodeReader, Origin};
use super::nodes::node::Node;
use super::proxy_providers::{self, ProxyProvider};
use super::reader::{Error, Rank, Table, Value, Warning, Warnings, quote};
use super::target::{ExitNames, Target};

/// The cause of the error for a config that is only waiting to be filled in.
pub const NO_NODE: &str = "no node is configured yet";
const MAX_GROUPS: usize = 1024;

/// The keys, fetched before anything is read.
pub(super) struct Sections<'a> {
    root: Value<'a>,
    proxies: Option<Value<'a>>,
    providers: Option<Value<'a>>,
    groups: Option<Value<'a>>,
}

#[derive(Default)]
pub(super) struct Exits {
    pub nodes: Vec<Node>,
    pub providers: Vec<ProxyProvider>,
    pub groups: Vec<Group>,
    pub names: ExitNames,
    /// Entries of `proxies` that ask for something we lack, with the error that says what.
    skipped: Vec<(Arc<str>, Error)>,
    /// Entries of `proxies` that stand for a built-in target.
    aliases: Vec<Group>,
}

impl<'a> Sections<'a> {
    pub fn take(root: Value<'a>, top: &mut Table<'a>) -> Self {
        Self {
            root,
            proxies: top.get("proxies"),
            providers: top.get("proxy-providers"),
            groups: top.get("proxy-groups"),
        }
    }

    pub fn read(
        self,
        defaults: &NodeDefaults,
        base_dir: &Path,
        warnings: &mut Warnings,
    ) -> Result<Exits, Error> {
        let entries = |section: Option<Value<'a>>| {
            let list = section.map(Value::list).transpose();
            list.map(|list| list.into_iter().flatten().collect::<Vec<_>>())
        };
        let mut exits = Exits::default();
        let mut reader = NodeReader {
            defaults,
            origin: Origin::Local(base_dir),
            warnings,
        };
        for entry in entries(self.proxies)? {
            entry.recover(exits.add_proxy(entry, &mut reader))?;
        }
        entry::warn_of_unverified(&exits.nodes, warnings);
        let listed = entries(self.groups)?;
        if let Some(entry) = listed.get(MAX_GROUPS) {
            return Err(entry.error(format!("more than {MAX_GROUPS} groups")));
        }
        let (mut names, mut groups) = (Vec::new(), Vec::new());
        for entry in listed {
            let name = name_of(entry).and_then(|it| exits.claim(it, entry, "groups or nodes"));
            if let Some(name) = entry.recover(name)? {
                names.push(name);
                groups.push(entry);
            }
        }
        let nodes = exits.nodes.iter().map(|node| &node.name);
        let aliases = exits.aliases.iter().map(|alias| &alias.name);
        exits.names.default = names.iter().chain(nodes).chain(aliases).next().cloned();

        if let Some(section) = self.providers {
            exits.providers =
                proxy_providers::read(section, defaults, base_dir, &exits.names, warnings)?;
        }
        let mut reader = GroupReader {
            exits: &exits.names,
            providers: &exits.providers,
            warnings,
        };
        for (entry, name) in groups.iter().zip(&names) {
            let group = entry.recover(reader.read(name.clone(), *entry))?;
            let group = group.unwrap_or_else(|| Group::alias(name.clone(), None));
            exits.groups.push(group);
        }
        (self.root).recover(groups::check_nesting(&exits.groups, &groups))?;
        exits.names.passing = groups::passing(&exits.groups);
        if self.root.has_errors() {
            return Ok(exits);
        }
        exits.complete(warnings)
    }
}

fn name_of(entry: Value<'_>) -> Result<&str, Error> {
    let mut table = entry.table()?;
    let name = table.get_verbatim("name");
    name.ok_or_else(|| table.missing("name"))?.word()
}

impl Exits {
    fn add_proxy(&mut self, entry: Value<'_>, reader: &mut NodeReader<'_>) -> Result<(), Error> {
        let error = match reader.entry(entry) {
            Ok(node) => {
                self.claim(&node.name, entry, "nodes")?;
                self.nodes.push(node);
                return Ok(());
            }
            // A link has no name by which the rest of the file could need it.
            Err(error) if !entry.is_table() => return Err(error),
            Err(error) => error,
        };
        let Ok(name) = name_of(entry) else {
            return Err(error);
        };
        let name = self.claim(name, entry, "nodes")?;
        if !error.is_unsupported() {
            // What refers to it is not at fault.
            self.skipped.push((name, error.clone()));
            return Err(error);
        }
        let mut table = entry.table()?;
        let target = match table.read("type", Value::word)? {
            Some("direct" | "dns") => Target::Direct,
            Some("reject") => Target::Reject,
            _ => {
                let cause = match table.read("type", Value::word)? {
                    Some(kind) if !kind.eq_ignore_ascii_case("anytls") => {
                        "only AnyTLS is supported"
                    }
                    _ => error.cause(),
                };
                let message = format!("{cause}, so these nodes are left out");
                (reader.warnings).add(Warning::new(Rank::Traffic, message).about(&name));
                self.skipped.push((name, error));
                return Ok(());
            }
        };
        if ["interface-name", "routing-mark", "dialer-proxy"]
            .iter()
            .any(|key| table.get(key).is_some())
        {
            let message = "these are plain DIRECT, with no interface, mark or dialer of their own";
            (reader.warnings).add(Warning::new(Rank::Traffic, message).about(&name));
        }
        self.aliases.push(Group::alias(name, Some(target)));
        Ok(())
    }

    fn claim(&mut self, name: &str, entry: Value<'_>, kinds: &str) -> Result<Arc<str>, Error> {
        if Target::built_in(name).is_some_and(|it| it.name() == name && !it.passes()) {
            let error = entry.error(format!("{} is a built-in target", quote(name)));
            return Err(error.fix("choose another name"));
        }
        let name = Arc::<str>::from(name);
        if !self.names.insert(name.clone()) {
            let error = entry.error(format!("two {kinds} are named {}", quote(&name)));
            return Err(error.fix("rename one of them"));
        }
        Ok(name)
    }

    fn complete(mut self, warnings: &mut Warnings) -> Result<Self, Error> {
        if self.nodes.is_empty() && self.providers.is_empty() {
            return Err(self.skipped.drain(..).next().map_or_else(
                || Error::new(NO_NODE).fix(
                    "add your AnyTLS server or its anytls:// link under `proxies`, or a subscription under `proxy-providers`"),
                |(_, error)| error,
            ));
        }
        if self.nodes.is_empty() && self.groups.is_empty() && !self.names.contains("auto") {
            self.groups.push(Group::automatic(&self.providers));
            self.names.insert(self.groups[0].name.clone());
            self.names.default = Some(self.groups[0].name.clone());
        }
        for provider in &self.providers {
            if !self
                .groups
                .iter()
                .any(|group| group.providers.contains(&provider.name))
            {
                warnings.about(&provider.name, "no group has these providers under `use`");
            }
        }
        self.groups.append(&mut self.aliases);
        Ok(self)
    }

    /// Makes an empty group of each node that was left out although `targets` send flows to it.
    pub fn note_targets<'a>(&mut self, targets: impl Iterator<Item = &'a Target>) {
        if self.skipped.is_empty() {
            return;
        }
        let named: HashSet<_> = targets.map(Target::name).collect();
        let needed = self
            .skipped
            .drain(..)
            .filter(|(name, _)| named.contains(&**name));
        self.groups
            .extend(needed.map(|(name, _)| Group::alias(name, None)));
    }
}
