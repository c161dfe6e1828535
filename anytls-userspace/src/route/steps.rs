//! The rules as steps, which are tried in order.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use super::facts::{Fact, Facts};
use super::loader::{Loader, Union};
use super::matcher::Matcher;
use crate::config::{Condition, Error, NamePattern, Rule, Skip, SubRule, Target};

/// Bounds the search for the very rule that matched within a step.
const MAX_RULES_PER_STEP: usize = 256;

/// One rule, or a run of plain ones with the same target, which are then looked up at once.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub matcher: Matcher,
    pub target: Target,
    pub rules: Range<usize>,
}

pub(super) fn load(rules: &[Rule], loader: &mut Loader<'_>) -> Result<Vec<Step>, Error> {
    let belong_together = |one: &Rule, other: &Rule| {
        one.target == other.target
            && one.within.as_ref().map(Arc::as_ptr) == other.within.as_ref().map(Arc::as_ptr)
            && is_plain(&one.condition)
            && is_plain(&other.condition)
    };
    let runs = rules.chunk_by(belong_together);
    let (mut steps, mut next) = (Vec::new(), 0);
    for run in runs.flat_map(|run| run.chunks(MAX_RULES_PER_STEP)) {
        let mut union = Union::default();
        for rule in run {
            let added = loader.add(&mut union, &rule.condition);
            added.map_err(|error| rule.blame(error))?;
        }
        let mut matcher = union.finish();
        if let Some(within) = &run[0].within {
            let load = |sub_rule: &SubRule| loader.matcher(&sub_rule.condition);
            let guards: Result<Vec<_>, _> = within.and_outer().map(load).collect();
            let guards = guards.map_err(|error| run[0].blame(error))?;
            matcher = Matcher::All(guards.into_iter().rev().chain([matcher]).collect());
        }
        steps.push(Step {
            matcher,
            target: run[0].target.clone(),
            rules: next..next + run.len(),
        });
        next += run.len();
    }
    Ok(steps)
}

/// The same decisions with no step that passes a flow on, so that the first match is final.
/// `skip` tells what a target, as things are selected, passes over.
pub(super) fn without_passing(
    steps: impl Iterator<Item = Step>,
    rules: &[Rule],
    skip: impl Fn(&Target) -> Option<Skip>,
) -> Arc<[Step]> {
    let mut kept = Vec::new();
    // What has left the `SUB-RULE` of this number early.
    let (mut number, mut left) = (0, Arc::<[Matcher]>::default());
    for mut step in steps {
        let rule = &rules[step.rules.start];
        if rule.number != number {
            (number, left) = (rule.number, Arc::default());
        }
        match skip(&step.target) {
            Some(Skip::SubRules) => left = left.iter().cloned().chain([step.matcher]).collect(),
            Some(Skip::Rule) => {}
            None => {
                if !left.is_empty() {
                    let stayed = Matcher::Not(Matcher::Any(left.clone()).into());
                    step.matcher = Matcher::All([step.matcher, stayed].into());
                }
                kept.push(step);
            }
        }
    }
    kept.into()
}

impl Step {
    /// The index of the very rule that matched.
    pub fn matching_rule(&self, rules: &[Rule], facts: &Facts<'_>) -> usize {
        let mut indices = self.rules.clone();
        let found = indices.find(|index| plainly_matches(&rules[*index].condition, facts));
        found.unwrap_or(self.rules.start)
    }
}

/// Whether [`plainly_matches`] can judge it.
fn is_plain(condition: &Condition) -> bool {
    match condition {
        Condition::Name(
            NamePattern::Exact(_) | NamePattern::Suffix(_) | NamePattern::Keyword(_),
        )
        | Condition::Prefix(..) => true,
        Condition::NoResolve(inner) => is_plain(inner),
        _ => false,
    }
}

fn plainly_matches(condition: &Condition, facts: &Facts<'_>) -> bool {
    match (condition, facts.name) {
        (Condition::Name(NamePattern::Exact(exact)), Fact::Is(name)) => name == &**exact,
        (Condition::Name(NamePattern::Keyword(word)), Fact::Is(name)) => name.contains(&**word),
        (Condition::Name(NamePattern::Suffix(suffix)), Fact::Is(name)) => name
            .strip_suffix(&**suffix)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
        (Condition::Prefix(end, prefix), _) => {
            let address: Fact<IpAddr> = end.pick(facts.source, facts.destination);
            matches!(address, Fact::Is(address) if prefix.contains(&address))
        }
        (Condition::NoResolve(inner), _) => plainly_matches(inner, facts),
        _ => false,
    }
}
