//! Every name that a rule can send flows to, put together from the config and the providers' lists.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::group::{Exit, GroupExit};
use super::node::NodeExit;
use super::provider::Provider;
use crate::config::{Config, Group, Node, Rank, Target, Warning, Warnings};
use crate::route::Shortcuts;

/// Nodes that all groups together look at through `use` and `include-all`, such as 10,000 for each
/// of 100 groups. Each takes time in a filter, and memory as a member.
const MAX_CANDIDATES: usize = 1_000_000;

/// What a table is built from.
#[derive(Default)]
pub struct Sources {
    nodes: Vec<Arc<Node>>,
    groups: Vec<Arc<Group>>,
    pub providers: Vec<Arc<Provider>>,
    /// For downloads that fail directly.
    pub detour: Option<Target>,
}

/// Never changes; an update builds another.
#[derive(Default)]
pub struct ExitTable {
    pub own_nodes: Vec<Arc<NodeExit>>,
    pub providers: Vec<(Arc<Provider>, Vec<Arc<NodeExit>>)>,
    /// In the file's order.
    pub groups: Vec<Arc<GroupExit>>,
    pub sources: Arc<Sources>,
    by_name: HashMap<Arc<str>, Exit>,
    /// Each group's share of [`MAX_CANDIDATES`].
    max_candidates: usize,
}

impl Sources {
    pub fn new(config: &Config, providers: Vec<Arc<Provider>>) -> Arc<Self> {
        Arc::new(Self {
            nodes: config.nodes.iter().cloned().map(Arc::new).collect(),
            groups: config.groups.iter().cloned().map(Arc::new).collect(),
            providers,
            detour: Some(config.rules.global.clone()).filter(|it| matches!(it, Target::Proxy(_))),
        })
    }
}

impl ExitTable {
    /// Nodes that `previous` has too are taken over from it. Filters make this slow.
    pub fn build(sources: &Arc<Sources>, previous: &Self) -> Self {
        let takes_nodes = |group: &&Arc<Group>| group.all_nodes || !group.providers.is_empty();
        let takers = sources.groups.iter().filter(takes_nodes).count();
        let mut table = Self {
            sources: sources.clone(),
            max_candidates: MAX_CANDIDATES / takers.max(1),
            ..Self::default()
        };
        table.own_nodes = sources
            .nodes
            .iter()
            .map(|node| table.add_node(node.clone(), previous))
            .collect();
        let groups: HashMap<_, _> = sources
            .groups
            .iter()
            .map(|group| (&*group.name, group))
            .collect();
        // Groups may name nodes that were left out, and those must not come to mean another.
        let listed = sources
            .groups
            .iter()
            .flat_map(|group| &group.members)
            .map(Target::name);
        let reserved: HashSet<_> = listed.chain(groups.keys().copied()).collect();
        let mut repeats = HashMap::new();
        for provider in &sources.providers {
            let mut nodes = Vec::new();
            for node in &provider.list().nodes {
                let mut unique = node.clone();
                while reserved.contains(&*unique.name) || table.get(&unique.name).is_some() {
                    let count = repeats.entry(node.name.clone()).or_insert(1);
                    *count += 1;
                    Arc::make_mut(&mut unique).name = format!("{} ({count})", node.name).into();
                }
                nodes.push(table.add_node(unique, previous));
            }
            table.providers.push((provider.clone(), nodes));
        }
        table.groups = sources
            .groups
            .iter()
            .map(|group| table.add_group(group, &groups, previous))
            .collect();
        table
    }

    fn add_node(&mut self, node: Arc<Node>, previous: &Self) -> Arc<NodeExit> {
        let exit = match previous.by_name.get(&node.name) {
            Some(Exit::Node(known)) if known.node == node => known.clone(),
            _ => Arc::new(NodeExit::new(node)),
        };
        self.by_name
            .insert(exit.node.name.clone(), Exit::Node(exit.clone()));
        exit
    }

    fn add_group(
        &mut self,
        config: &Arc<Group>,
        all: &HashMap<&str, &Arc<Group>>,
        previous: &Self,
    ) -> Arc<GroupExit> {
        if let Some(done) = self.group(&config.name) {
            return done.clone();
        }
        let listed = config.members.iter();
        let listed: Vec<_> = listed
            .map(|it| self.add_member(it, all, previous))
            .collect();
        let lacks_first = listed
            .first()
            .is_some_and(|first| !first.as_ref().is_some_and(Exit::is_usable));

        let taken = self.candidates(config).take(self.max_candidates);
        let taken = config
            .filter
            .include(taken.cloned().map(Exit::Node).collect(), Exit::name);
        let mut members: Vec<_> = listed.into_iter().flatten().chain(taken).collect();
        config.filter.exclude(&mut members, Exit::name);
        let mut seen = HashSet::new();
        members.retain(|member| seen.insert(member.name().to_owned()));
        // A group with no members refuses its flows anyway, and other groups pass it over.
        if let Some(fallback) = config
            .empty_fallback
            .as_ref()
            .filter(|_| members.is_empty())
            && (fallback.passes() || !fallback.rejects())
        {
            members.extend(self.add_member(fallback, all, previous));
        }
        members.shrink_to_fit();

        let announcements = self.count_announcements(&members);
        let previous = previous.group(&config.name).map(|group| &**group);
        let group = Arc::new(GroupExit::new(
            config.clone(),
            members,
            lacks_first,
            announcements,
            previous,
        ));
        self.by_name
            .insert(config.name.clone(), Exit::Group(group.clone()));
        group
    }

    fn count_announcements(&self, members: &[Exit]) -> usize {
        let is_real = |member: &Exit| !member.is_on_this_host();
        let count = members.iter().position(is_real).unwrap_or(0);
        let is_the_owners = |name: &str| self.own_nodes.iter().any(|it| *it.node.name == *name);
        match members.first() {
            Some(first) if count > 0 && !is_the_owners(first.name()) => count,
            _ => 0,
        }
    }

    /// `None` for a node that was left out.
    fn add_member(
        &mut self,
        member: &Target,
        all: &HashMap<&str, &Arc<Group>>,
        previous: &Self,
    ) -> Option<Exit> {
        match (member, all.get(member.name())) {
            (Target::Proxy(_), Some(inner)) => {
                Some(Exit::Group(self.add_group(inner, all, previous)))
            }
            (Target::Proxy(name), None) => self.by_name.get(name).cloned(),
            (built_in, _) => Some(Exit::BuiltIn(built_in.clone())),
        }
    }

    /// The nodes that a group takes if its filter lets them through.
    fn candidates<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Arc<NodeExit>> {
        let own = group.all_nodes.then_some(&self.own_nodes);
        let provided = group
            .providers
            .iter()
            .filter_map(|name| self.provider(name));
        own.into_iter()
            .chain(provided.map(|(_, nodes)| nodes))
            .flatten()
    }

    pub fn get(&self, name: &str) -> Option<Exit> {
        self.by_name
            .get(name)
            .cloned()
            .or_else(|| Target::built_in(name).map(Exit::BuiltIn))
    }

    pub fn group(&self, name: &str) -> Option<&Arc<GroupExit>> {
        match self.by_name.get(name)? {
            Exit::Group(group) => Some(group),
            _ => None,
        }
    }

    pub fn provider(&self, name: &str) -> Option<&(Arc<Provider>, Vec<Arc<NodeExit>>)> {
        self.providers
            .iter()
            .find(|(provider, _)| &*provider.config.name == name)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Arc<NodeExit>> {
        self.own_nodes
            .iter()
            .chain(self.providers.iter().flat_map(|(_, nodes)| nodes))
    }

    pub fn holds(&self, node: &Arc<NodeExit>) -> bool {
        matches!(self.by_name.get(&node.node.name), Some(Exit::Node(held)) if Arc::ptr_eq(held, node))
    }

    /// The groups whose selections alone lead to a built-in target.
    pub fn shortcuts(&self, selection: impl Fn(&str) -> Option<String>) -> Shortcuts {
        let mut chosen = HashMap::new();
        for group in &self.groups {
            let name = &*group.config.name;
            chosen.insert(name, group.selected_member(selection(name).as_deref()));
        }
        let shortcut = |outer: &Arc<GroupExit>| {
            let (mut group, mut has_udp) = (outer, true);
            loop {
                has_udp &= group.config.udp;
                match chosen[&*group.config.name]? {
                    Exit::Group(inner) => group = inner,
                    // With `disable-udp`, the group would treat TCP and UDP differently.
                    Exit::BuiltIn(end) if has_udp || end.passes() => {
                        return Some((outer.config.name.clone(), end.clone()));
                    }
                    _ => return None,
                }
            }
        };
        self.groups.iter().filter_map(shortcut).collect()
    }

    /// Names the groups that do not lead where the file meant them to.
    pub fn warnings(&self) -> Warnings {
        let (mut warnings, mut waiting) = (Warnings::default(), HashMap::new());
        for group in &self.groups {
            let config = &group.config;
            let mut warn = |message: &str| {
                warnings.add(Warning::new(Rank::Traffic, message).about(&config.name));
            };
            if self.candidates(config).nth(self.max_candidates).is_some() {
                let most = self.max_candidates;
                warn(&format!(
                    "with so many groups, these look only at their first {most} nodes"
                ));
            }
            if self.is_waiting(group, &mut waiting) || config.empty_fallback.is_some() {
                continue;
            }
            let is_lost = |member: &Target| self.get(member.name()).is_none();
            let wants_nodes = config.all_nodes
                || !config.providers.is_empty()
                || config.members.iter().any(is_lost);
            match group.start() {
                None => warn("these have no usable node, so flows sent to them are refused"),
                Some(start) if !group.has_nodes && (wants_nodes || group.lacks_first) => {
                    let end = start.first_end();
                    warn(&format!(
                        "these groups have no usable node, so their flows go to `{end}`"
                    ));
                }
                Some(_) if group.is_select() && group.lacks_first => {
                    warn(
                        "the first member of these groups is unusable, so they start with the next that has nodes",
                    );
                }
                Some(_) if group.lacks_default() => {
                    warn(
                        "the node that these groups should start with is missing, so another stands in",
                    );
                }
                Some(_) => {}
            }
        }
        warnings
    }

    /// Whether some of the group's nodes have yet to be downloaded.
    fn is_waiting<'a>(&self, group: &'a GroupExit, known: &mut HashMap<&'a str, bool>) -> bool {
        if let Some(is_waiting) = known.get(&*group.config.name) {
            return *is_waiting;
        }
        let mut providers = (group.config.providers.iter()).filter_map(|it| self.provider(it));
        let is_waiting = providers.any(|(provider, _)| provider.is_awaited())
            || group.members.iter().any(
                |member| matches!(member, Exit::Group(inner) if self.is_waiting(inner, known)),
            );
        known.insert(&group.config.name, is_waiting);
        is_waiting
    }
}
