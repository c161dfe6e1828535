//! Exits, and which member of a group takes a flow. Each is defined by the other.
//!
//! Members are ranked only when health or a selection has changed; a flow just reads the ranking.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::info;

use super::context::Context;
use super::health::{Health, Standing, Tier};
use super::node::NodeExit;
use crate::config::{Balance, Group, Page, Strategy, Target};
use crate::net::Address;
use crate::net::class::is_this_host;

/// What a rule can name: a node, a group or a built-in target.
#[derive(Clone)]
pub enum Exit {
    Node(Arc<NodeExit>),
    Group(Arc<GroupExit>),
    BuiltIn(Target),
}

pub struct GroupExit {
    pub config: Arc<Group>,
    pub members: Vec<Exit>,
    pub has_nodes: bool,
    /// The member that the file lists first leads nowhere, or was left out.
    pub lacks_first: bool,
    /// How many members at the front are a provider's announcements, which are no place to start.
    announcements: usize,
    /// The member that it uses before any selection or check.
    start: Option<usize>,
    /// Of each member's name, for `load-balance`.
    hashes: Vec<u64>,
    plan: Mutex<Arc<Plan>>,
    used: AtomicBool,
    turn: AtomicUsize,
}

#[derive(Default)]
pub struct Plan {
    epoch: Option<usize>,
    /// Indices of the members to try, best first.
    pub order: Vec<usize>,
    /// How many at the front are as good as the first.
    equals: usize,
    pub failing: u32,
    /// The name of the first.
    pub now: Option<Box<str>>,
    /// Where the first leads.
    pub end: Option<Exit>,
}

/// What a flow asks of a group.
pub struct Criteria<'a> {
    pub destination: &'a Address,
    pub is_udp: bool,
    pub affinity: Affinity<'a>,
    /// Nodes and built-in targets that are out of the question.
    pub excluded: &'a dyn Fn(&str) -> bool,
    /// False when only asking what would be next.
    pub is_for_flow: bool,
}

/// What keeps related flows on one member of a `load-balance` group, besides their destination.
#[derive(Clone, Copy, Default)]
pub struct Affinity<'a> {
    pub source: Option<IpAddr>,
    /// The destination's name, where the flow itself has only an address.
    pub name: Option<&'a str>,
}

impl Exit {
    /// The node or built-in target for a flow.
    pub fn pick(&self, context: &Context, criteria: &Criteria<'_>) -> Option<Self> {
        self.search(context, criteria, &mut BTreeSet::new())
    }

    /// `exhausted` holds the groups that have nothing for this flow. Many ways may lead to each.
    fn search<'a>(
        &'a self,
        context: &Context,
        criteria: &Criteria<'_>,
        exhausted: &mut BTreeSet<&'a str>,
    ) -> Option<Self> {
        let udp = criteria.is_udp;
        match self {
            Self::Group(group) if udp && !group.config.udp => None,
            Self::Group(group) if exhausted.contains(&*group.config.name) => None,
            Self::Group(group) => {
                let found = group.search(context, criteria, exhausted);
                // A `select` group has one way on, and most flows should not pay for an entry.
                if found.is_none() && !group.is_select() {
                    exhausted.insert(&group.config.name);
                }
                found
            }
            Self::Node(node) if udp && !node.node.udp => None,
            end => (!(criteria.excluded)(end.name())).then(|| end.clone()),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Node(node) => &node.node.name,
            Self::Group(group) => &group.config.name,
            Self::BuiltIn(target) => target.name(),
        }
    }

    /// The node or built-in target to which it leads right now.
    pub fn end(&self, context: &Context) -> Option<Self> {
        self.end_since(context, context.epoch())
    }

    fn end_since(&self, context: &Context, epoch: usize) -> Option<Self> {
        match self {
            Self::Group(group) => group.plan_since(context, epoch).end.clone(),
            end => Some(end.clone()),
        }
    }

    /// The name of what it leads to before any selection or check.
    pub fn first_end(&self) -> &str {
        match self {
            Self::Group(group) => group.start().map_or(self.name(), Self::first_end),
            end => end.name(),
        }
    }

    pub fn health<'a>(&'a self, context: &'a Context) -> Option<&'a Mutex<Health>> {
        match self {
            Self::Node(node) => Some(&node.health),
            Self::BuiltIn(Target::Direct) => Some(&context.direct),
            _ => None,
        }
    }

    /// For a node or a built-in target.
    pub fn standing(&self, context: &Context, page: Option<&Page>) -> Standing {
        match self.health(context) {
            Some(health) => health.lock().standing(page),
            None => Health::default().standing(None),
        }
    }

    /// Whether it leads anywhere, as long as nothing is selected.
    pub fn is_usable(&self) -> bool {
        !matches!(self, Self::Group(group) if group.start().is_none())
    }

    /// Panels announce the quota and the expiry date as nodes at 127.0.0.1 or 0.0.0.0.
    pub fn is_on_this_host(&self) -> bool {
        matches!(self, Self::Node(exit) if exit.node.server.parse().is_ok_and(is_this_host))
    }

    /// Whether any node is among what it could lead to.
    pub fn has_nodes(&self) -> bool {
        match self {
            Self::Node(_) => true,
            Self::Group(group) => group.has_nodes,
            Self::BuiltIn(_) => false,
        }
    }
}

impl GroupExit {
    /// `previous` is the group that had its name before.
    pub fn new(
        config: Arc<Group>,
        members: Vec<Exit>,
        lacks_first: bool,
        announcements: usize,
        previous: Option<&Self>,
    ) -> Self {
        let balanced = members
            .iter()
            .filter(|_| matches!(config.strategy, Strategy::LoadBalance(_)));
        let plan = Plan {
            now: previous.and_then(|previous| previous.plan.lock().now.clone()),
            ..Plan::default()
        };
        let mut group = Self {
            start: None,
            hashes: balanced.map(|member| hash(member.name())).collect(),
            has_nodes: members.iter().any(Exit::has_nodes),
            config,
            members,
            lacks_first,
            announcements,
            plan: Mutex::new(Arc::new(plan)),
            used: AtomicBool::new(previous.is_none_or(|previous| previous.used.load(Relaxed))),
            turn: AtomicUsize::new(0),
        };
        group.start = match &group.config.strategy {
            Strategy::Select { default } => group.selected(None, default.as_deref()),
            _ => group.members.iter().position(Exit::is_usable),
        };
        group
    }

    pub fn start(&self) -> Option<&Exit> {
        Some(&self.members[self.start?])
    }

    pub fn is_select(&self) -> bool {
        matches!(self.config.strategy, Strategy::Select { .. })
    }

    pub fn lacks_default(&self) -> bool {
        matches!(&self.config.strategy, Strategy::Select { default: Some(name) }
            if self.position(name).is_none())
    }

    pub fn page(&self) -> Option<&Page> {
        self.config.check.as_ref()?.page.as_ref()
    }

    pub fn position(&self, member: &str) -> Option<usize> {
        self.members.iter().position(|it| it.name() == member)
    }

    /// The member of a `select` group that `selection` stands for.
    pub fn selected_member(&self, selection: Option<&str>) -> Option<&Exit> {
        let Strategy::Select { default } = &self.config.strategy else {
            return None;
        };
        Some(&self.members[self.selected(selection, default.as_deref())?])
    }

    /// Keeps the checks of a lazy group going, and those of the group that it has selected.
    pub fn touch(&self, context: &Context) {
        self.used.store(true, Relaxed);
        if self.is_select()
            && let Some(index) = self.plan(context).order.first()
            && let Exit::Group(inner) = &self.members[*index]
        {
            inner.touch(context);
        }
    }

    /// Whether it has been needed since the last call.
    pub fn take_used(&self) -> bool {
        self.used.swap(false, Relaxed)
    }

    fn search<'a>(
        &'a self,
        context: &Context,
        criteria: &Criteria<'_>,
        exhausted: &mut BTreeSet<&'a str>,
    ) -> Option<Exit> {
        self.used.store(true, Relaxed);
        let plan = self.plan(context);
        let equals = &plan.order[..plan.equals];
        let favourite = match self.config.strategy {
            Strategy::LoadBalance(Balance::RoundRobin) if !equals.is_empty() => {
                equals.get(self.turn.fetch_add(criteria.is_for_flow.into(), Relaxed) % equals.len())
            }
            // The highest score wins, so a member's failure moves only its own sites.
            Strategy::LoadBalance(balance) if criteria.is_for_flow => {
                let key = criteria.key(balance);
                equals
                    .iter()
                    .max_by_key(|index| mix(key ^ self.hashes[**index]))
            }
            _ => None,
        };
        let mut order = favourite.into_iter().chain(&plan.order);
        order.find_map(|index| self.members[*index].search(context, criteria, exhausted))
    }

    pub fn plan(&self, context: &Context) -> Arc<Plan> {
        self.plan_since(context, context.epoch())
    }

    /// A plan that is no older than `epoch`. All groups below go by the same one, so that changes
    /// which arrive meanwhile cannot have them ranked once for each way that leads to them.
    fn plan_since(&self, context: &Context, epoch: usize) -> Arc<Plan> {
        // Groups hold no cycle, so taking the members' locks under this one cannot deadlock.
        let mut plan = self.plan.lock();
        let is_older = |known: usize| epoch.wrapping_sub(known).cast_signed() > 0;
        if plan.epoch.is_none_or(is_older) {
            let mut new = self.rank(context, epoch, plan.now.as_deref());
            let first = new.order.first().map(|index| &self.members[*index]);
            (new.epoch, new.now) = (Some(epoch), first.map(|member| member.name().into()));
            new.end = first.and_then(|member| member.end_since(context, epoch));
            if let (Some(old), Some(now)) = (&plan.now, &new.now)
                && old != now
                && !matches!(self.config.strategy, Strategy::LoadBalance(_))
            {
                info!("group {} now uses {now} instead of {old}", self.config.name);
            }
            *plan = Arc::new(new);
        }
        plan.clone()
    }

    fn rank(&self, context: &Context, epoch: usize, current: Option<&str>) -> Plan {
        let selection = context.selections.get(&self.config.name);
        if let Strategy::Select { default } = &self.config.strategy {
            let order = self
                .selected(selection.as_deref(), default.as_deref())
                .into_iter()
                .collect();
            return Plan {
                order,
                ..Plan::default()
            };
        }
        let mut ranked = self.standings(context, epoch);
        let by_latency = matches!(self.config.strategy, Strategy::UrlTest { .. });
        ranked.sort_by_key(|(_, standing)| {
            // Of the nodes that are down, the one that worked last is the likeliest to be back.
            let last_alive = standing.last_alive.filter(|_| standing.tier == Tier::Down);
            let latency = standing.latency.filter(|_| by_latency);
            (
                standing.tier,
                Reverse(last_alive),
                latency.unwrap_or(Duration::MAX),
            )
        });
        let Some(&(_, best)) = ranked.first() else {
            return Plan::default();
        };
        let find = |name: Option<&str>| {
            ranked
                .iter()
                .position(|(index, _)| Some(self.members[*index].name()) == name)
        };
        let is_near_best = |at: &usize| match (&self.config.strategy, ranked[*at].1) {
            (
                Strategy::UrlTest { tolerance },
                Standing {
                    tier,
                    latency: Some(latency),
                    ..
                },
            ) => {
                tier == best.tier
                    && tier != Tier::Down
                    && best
                        .latency
                        .is_some_and(|best| latency <= best + *tolerance)
            }
            _ => false,
        };
        let pinned = find(selection.as_deref())
            .filter(|at| ranked[*at].1.tier <= best.tier.max(Tier::PageFails));
        if let Some(at) = pinned.or(find(current).filter(is_near_best)) {
            ranked[..=at].rotate_right(1);
        }
        let count =
            |wanted: &dyn Fn(Tier) -> bool| ranked.iter().filter(|(_, it)| wanted(it.tier)).count();
        Plan {
            equals: count(&|tier| tier == best.tier),
            failing: count(&|tier| tier != Tier::Good)
                .try_into()
                .unwrap_or(u32::MAX),
            order: ranked.iter().map(|(index, _)| *index).collect(),
            ..Plan::default()
        }
    }

    fn standings(&self, context: &Context, epoch: usize) -> Vec<(usize, Standing)> {
        let mut page_in_doubt = false;
        let standing = |(index, member): (usize, &Exit)| {
            let end = member.end_since(context, epoch)?;
            // Only a selection leads to PASS, since the rules have to know beforehand.
            if matches!(&end, Exit::BuiltIn(target) if target.passes()) {
                return None;
            }
            let mut standing = end.standing(context, self.page());
            if matches!(end, Exit::Node(_)) {
                page_in_doubt |= standing.tier == Tier::PageFails;
            } else if page_in_doubt {
                // A page that is blocked is no reason to give up a node that answers.
                standing.tier = Tier::PageFails;
            }
            Some((index, standing))
        };
        self.members
            .iter()
            .enumerate()
            .filter_map(standing)
            .collect()
    }

    /// When the member that was meant is missing, a node takes its place, and never DIRECT.
    fn selected(&self, selection: Option<&str>, default: Option<&str>) -> Option<usize> {
        let first = (!self.lacks_first).then_some(self.announcements);
        let is_usable = |index: &usize| self.members.get(*index).is_some_and(Exit::is_usable);
        let meant = selection
            .or(default)
            .map_or(first, |name| self.position(name));
        let is_real = |member: &Exit| member.has_nodes() && !member.is_on_this_host();
        (meant.filter(is_usable))
            .or_else(|| self.members.iter().position(is_real))
            .or_else(|| self.members.iter().position(Exit::has_nodes))
    }
}

impl Criteria<'_> {
    fn key(&self, balance: Balance) -> u64 {
        let source = self
            .affinity
            .source
            .filter(|_| balance == Balance::StickySessions);
        let (name, address) = match (self.affinity.name, self.destination) {
            (Some(name), _) => (name, None::<IpAddr>),
            (_, Address::Name(name, _)) => (name.as_str(), None),
            (_, Address::Ip(to)) => ("", Some(to.ip())),
        };
        hash((source, site(name), address))
    }
}

/// The last two labels, or three where they look like `co.uk`.
fn site(name: &str) -> &str {
    let name = name.trim_end_matches('.');
    let mut labels = name.rsplit('.').map(str::len);
    let is_shared = labels.next() == Some(2) && labels.next().is_some_and(|length| length <= 3);
    let cut = name.rmatch_indices('.').nth(1 + usize::from(is_shared));
    cut.map_or(name, |(dot, _)| &name[dot + 1..])
}

/// The same in every run, so that sites keep their exits across restarts.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn mix(value: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let value = value.wrapping_mul(ODD);
    (value ^ (value >> 32)).wrapping_mul(ODD)
}
