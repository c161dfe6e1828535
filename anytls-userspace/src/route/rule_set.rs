//! One rule set, ready for questions. It never changes: a reload makes another.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::facts::{Fact, Facts, normal_name};
use super::lists::Lists;
use super::loader::Loader;
use super::matcher::{Matcher, Truth};
use super::sniffer::Sniffer;
use super::steps::{self, Step};
use crate::config::{DnsPolicy, Error, GLOBAL, Mode, Rule, RuleProvider, Rules, Target};
use crate::flow::Metadata;

/// The groups that are set to a built-in target, which the kernel can then carry out itself.
pub type Shortcuts = HashMap<Arc<str>, Target>;

#[derive(Clone, Debug)]
pub struct RuleSet {
    pub(super) config: Arc<Rules>,
    /// As the file has them.
    loaded: Arc<[Step]>,
    /// With `PASS` and `GLOBAL` worked out for the present selections.
    steps: Arc<[Step]>,
    lists: Arc<Lists>,
    mode: Mode,
    pub shortcuts: Arc<Shortcuts>,
    /// The nodes and groups that cannot dial an IPv6 address.
    pub without_ipv6: Arc<BTreeSet<Arc<str>>>,
    has_name_rules: bool,
    has_device_rules: bool,
    sniffer: Option<Arc<Sniffer>>,
    /// `None` unless the daemon answers DNS queries.
    pub(super) dns_policies: Option<Arc<[DnsPolicy]>>,
    /// One for each policy.
    pub(super) dns_matchers: Arc<[Matcher]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision<'a> {
    /// An index into [`RuleSet::rules`]; `None` if the mode decided.
    pub rule: Option<usize>,
    pub target: &'a Target,
}

impl RuleSet {
    pub(super) fn load(
        rules: Arc<Rules>,
        dns_policies: Option<Arc<[DnsPolicy]>>,
        earlier: &Lists,
    ) -> Result<Self, Error> {
        let mut loader = Loader::new(&rules, earlier);
        let steps = steps::load(&rules.list, &mut loader)?;
        let (mut has_name_rules, mut has_device_rules) = (false, false);
        for step in &steps {
            let mut visit = |test: &Matcher| {
                has_name_rules |= matches!(test, Matcher::Names(_));
                has_device_rules |= matches!(test, Matcher::Mac(_) | Matcher::Interface(_));
            };
            step.matcher.for_each_test(&mut visit);
        }
        let sniffer = (rules.sniffer.as_ref()).map(|it| Sniffer::load(it, &mut loader));
        let sniffer = sniffer.transpose()?.map(Arc::new);
        let dns_matchers = dns_policies
            .as_deref()
            .unwrap_or_default()
            .iter()
            .map(|policy| {
                let place = |error: Error| error.at(policy.line, policy.effect.key().into());
                loader.matcher(&policy.names).map_err(place)
            });
        let rule_set = Self {
            dns_matchers: dns_matchers.collect::<Result<_, _>>()?,
            loaded: steps.into(),
            steps: Arc::default(),
            lists: loader.finish().into(),
            mode: Mode::Rule,
            shortcuts: Arc::default(),
            without_ipv6: Arc::default(),
            has_name_rules,
            has_device_rules,
            sniffer,
            dns_policies,
            config: rules,
        };
        Ok(rule_set.with_steps())
    }

    /// Needed whenever `shortcuts` or the global target has changed.
    fn with_steps(self) -> Self {
        let steps = self.loaded.iter().cloned().map(|mut step| {
            if step.target.name() == GLOBAL {
                step.target.clone_from(&self.config.global);
            }
            step
        });
        let skip = |target: &Target| match self.shortcut(target) {
            Target::Pass(skip) => Some(*skip),
            _ => None,
        };
        let steps = steps::without_passing(steps, &self.config.list, skip);
        Self { steps, ..self }
    }

    pub fn rules(&self) -> &[Rule] {
        &self.config.list
    }

    /// The rule providers and the geodata that are in use.
    pub fn lists(&self) -> &Lists {
        &self.lists
    }

    pub fn provider(&self, name: &str) -> Option<&RuleProvider> {
        self.config.provider(name)
    }

    /// About lists that are missing or partly skipped.
    pub fn warnings(&self) -> Vec<String> {
        self.lists.warnings()
    }

    pub fn sniffer(&self) -> Option<&Sniffer> {
        self.sniffer.as_deref()
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Where everything goes in global mode.
    pub fn global(&self) -> &Target {
        &self.config.global
    }

    /// The first rule that matches. A name or an address that the flow lacks matches nothing.
    pub fn decide(&self, flow: &Metadata) -> Decision<'_> {
        let name = flow.name.as_deref().map(normal_name);
        let facts = Facts::of(flow, name.as_deref().into());
        let mut candidates = self.candidates(&facts);
        self.decision(candidates.next().map(|(step, _)| step), &facts)
    }

    /// If not, [`Self::depends_on_name`] is false for every flow.
    pub fn has_name_rules(&self) -> bool {
        self.has_name_rules
    }

    /// If not, a flow's `mac` and `interface` need not be looked up.
    pub fn has_device_rules(&self) -> bool {
        self.has_device_rules
    }

    /// Whether some name could change the flow's target. If not, sniffing is pointless.
    pub fn depends_on_name(&self, flow: &Metadata) -> bool {
        self.is_open(&Facts::of(flow, Fact::Unknown))
    }

    /// Whether a flow that has only a name must be resolved before [`Self::decide`].
    pub fn needs_address(&self, flow: &Metadata) -> bool {
        let name = flow.name.as_deref().map(normal_name);
        flow.address.is_none()
            && self.is_open(&Facts {
                destination: Fact::Unknown,
                is_unresolved: true,
                ..Facts::of(flow, name.as_deref().into())
            })
    }

    /// Whether queries to outside resolvers go to the daemon, whatever the rules say.
    pub(super) fn answers_dns(&self) -> bool {
        self.dns_policies.is_some()
    }

    pub(super) fn with_lists(&self, lists: &Lists) -> Result<Self, Error> {
        Ok(Self {
            mode: self.mode,
            shortcuts: self.shortcuts.clone(),
            ..Self::load(self.config.clone(), self.dns_policies.clone(), lists)?
        }
        .with_steps())
    }

    /// The built-in target that a group is set to, or else `target`.
    pub(super) fn shortcut<'a>(&'a self, target: &'a Target) -> &'a Target {
        match target {
            Target::Proxy(name) => self.shortcuts.get(name).unwrap_or(target),
            built_in => built_in,
        }
    }

    /// Like [`Self::needs_address`] for a LAN flow, to which `no-resolve` makes no difference.
    pub(super) fn depends_on_address(&self, flow: &Metadata) -> bool {
        self.is_open(&Facts {
            destination: Fact::Unknown,
            ..Facts::of(flow, flow.name.as_deref().into())
        })
    }

    /// Without our DNS no address has a name, so only sniffing can make domain rules apply.
    pub fn sniffs_unknown(&self) -> bool {
        self.config.sniff_unknown.unwrap_or(!self.answers_dns())
    }

    pub fn with_global(&self, global: Target) -> Self {
        let config = Rules {
            global,
            ..Rules::clone(&self.config)
        };
        Self {
            config: config.into(),
            ..self.clone()
        }
        .with_steps()
    }

    pub fn with_mode(&self, mode: Mode) -> Self {
        Self {
            mode,
            ..self.clone()
        }
    }

    pub fn with_shortcuts(&self, shortcuts: Arc<Shortcuts>) -> Self {
        Self {
            shortcuts,
            ..self.clone()
        }
        .with_steps()
    }

    /// Where everything goes, unless the mode leaves that to the rules.
    pub(super) fn forced(&self) -> Option<&Target> {
        match self.mode {
            Mode::Rule => None,
            Mode::Global => Some(&self.config.global),
            Mode::Direct => Some(&Target::Direct),
        }
    }

    /// The steps that may match, up to the first that surely does. None if the mode decides.
    pub(super) fn candidates<'a>(
        &'a self,
        facts: &Facts<'_>,
    ) -> impl Iterator<Item = (&'a Step, Truth)> {
        self.walk(*facts).map(|(step, truth, _)| (step, truth))
    }

    /// Like [`Self::candidates`], each with the facts as they stood at that step.
    pub(super) fn walk<'a, 'f>(
        &'a self,
        mut facts: Facts<'f>,
    ) -> impl Iterator<Item = (&'a Step, Truth, Facts<'f>)> {
        let mut is_settled = self.forced().is_some();
        let tested = self.steps.iter().map_while(move |step| {
            let truth = (!is_settled).then(|| step.matcher.test(&facts))?;
            is_settled = truth == Truth::Yes;
            let tested = (truth != Truth::No).then_some((step, truth, facts));
            if facts.is_unresolved && facts.resolves_in_order && !is_settled {
                let with = |destination| {
                    step.matcher.test(&Facts {
                        destination,
                        ..facts
                    })
                };
                let unknown = match facts.destination {
                    Fact::Unknown => truth,
                    _ => with(Fact::Unknown),
                };
                facts.is_unresolved = unknown != Truth::Maybe || with(Fact::Absent) == Truth::Maybe;
            }
            Some(tested)
        });
        tested.flatten()
    }

    /// Whether the target hangs on something unknown.
    pub(super) fn is_open(&self, facts: &Facts<'_>) -> bool {
        let mut targets = (self.candidates(facts)).map(|(step, _)| self.shortcut(&step.target));
        let first = targets.next();
        targets.any(|target| Some(target) != first)
    }

    pub(super) fn decision<'a>(
        &'a self,
        step: Option<&'a Step>,
        facts: &Facts<'_>,
    ) -> Decision<'a> {
        let Some(step) = step else {
            let target = self.forced().unwrap_or(&Target::Direct);
            return Decision { rule: None, target };
        };
        Decision {
            rule: Some(step.matching_rule(self.rules(), facts)),
            target: &step.target,
        }
    }
}
