//! Decision diagrams: functions from a flow's fields to what may become of it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anytls_common::rules::{Field, MAX_NODES, Verdict};

/// A set of verdicts, [`HIT`] and [`MISS`]. It has several members where a name is unknown.
pub type Outcomes = u8;
pub const HIT: Outcomes = 1 << 4;
pub const MISS: Outcomes = 1 << 5;

pub const fn only(verdict: Verdict) -> Outcomes {
    1 << verdict as u32
}

/// The daemon decides wherever there is a doubt.
pub fn verdict(outcomes: Outcomes) -> Verdict {
    if outcomes.is_power_of_two() {
        return Verdict::from_code(outcomes.trailing_zeros());
    }
    Verdict::Proxy
}

/// Every path meets the fields in their order, and each at most once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Diagram {
    Leaf(Outcomes),
    Split(Arc<Split>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Split {
    hash: u64,
    pub field: Field,
    /// Each applies from its value up to the next one's. The first value is zero.
    pub edges: Box<[(u32, Diagram)]>,
}

impl Hash for Split {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

/// The result would have more than [`MAX_NODES`] nodes.
#[derive(Debug)]
pub struct TooLarge;

impl Diagram {
    /// A hit within `ranges`, which are inclusive, sorted and apart. `fields` are the number's
    /// words, the highest first.
    pub fn within(fields: &[Field], ranges: impl IntoIterator<Item = (u128, u128)>) -> Self {
        let greatest = u128::MAX >> (128 - 32 * fields.len());
        let ends = |(first, last)| [Some(first), (last < greatest).then(|| last + 1)];
        let flips: Vec<_> = ranges.into_iter().flat_map(ends).flatten().collect();
        Self::flipping(fields, false, &flips)
    }

    /// `zero` where the field is zero, and `other` elsewhere. Both must test only later fields.
    pub fn branch(field: Field, zero: Self, other: Self) -> Self {
        let mut edges = Edges::default();
        edges.push(0, zero);
        edges.push(1, other);
        edges.finish(field)
    }

    /// Goes on to `then` wherever `self` ends in `outcome`. On [`HIT`] that is "and"; on [`MISS`]
    /// it is "or", and also the next rule.
    pub fn on(&self, outcome: Outcomes, then: &Self) -> Result<Self, TooLarge> {
        self.combine(then, &|first, second| match first & outcome {
            0 => first,
            _ => first & !outcome | second,
        })
    }

    pub fn negated(&self) -> Result<Self, TooLarge> {
        self.combine(&Self::Leaf(0), &|outcomes, _| match outcomes {
            HIT => MISS,
            MISS => HIT,
            both => both,
        })
    }

    /// Their common verdict, or the daemon where either is in doubt or the two differ.
    pub fn agreement(&self, other: &Self) -> Result<Self, TooLarge> {
        self.combine(other, &|one, other| only(verdict(one | other)))
    }

    /// The verdict, if no field is left to test.
    pub fn constant(&self) -> Verdict {
        match self {
            Self::Leaf(outcomes) => verdict(*outcomes),
            Self::Split(_) => Verdict::Proxy,
        }
    }

    fn combine(&self, other: &Self, join: Join<'_>) -> Result<Self, TooLarge> {
        let mut combiner = Combiner {
            join,
            done: HashMap::new(),
            distinct: HashSet::new(),
            nodes: 0,
        };
        combiner.combine(self, other)
    }

    /// `flips` are the numbers at which `hit` changes. They agree in all words above `fields`.
    fn flipping(fields: &[Field], mut hit: bool, flips: &[u128]) -> Self {
        let leaf = |hit| Self::Leaf(if hit { HIT } else { MISS });
        let Some((field, lower)) = fields.split_first() else {
            return leaf(hit ^ (flips.len() % 2 == 1));
        };
        #[expect(clippy::cast_possible_truncation, reason = "one word is wanted")]
        let word = |flip: &u128| (flip >> (32 * lower.len())) as u32;
        let mut edges = Edges::default();
        edges.push(0, leaf(hit));
        for group in flips.chunk_by(|one, other| word(one) == word(other)) {
            let value = word(&group[0]);
            edges.push(value, Self::flipping(lower, hit, group));
            hit ^= group.len() % 2 == 1;
            if let Some(next) = value.checked_add(1) {
                edges.push(next, leaf(hit));
            }
        }
        edges.finish(*field)
    }

    fn field(&self) -> Option<Field> {
        match self {
            Self::Leaf(_) => None,
            Self::Split(split) => Some(split.field),
        }
    }
}

/// Collects a split's edges in order, leaving out those that change nothing.
#[derive(Default)]
struct Edges(Vec<(u32, Diagram)>);

impl Edges {
    fn push(&mut self, start: u32, to: Diagram) {
        self.0.pop_if(|(last, _)| *last == start);
        if self.0.last().is_none_or(|(_, last)| *last != to) {
            self.0.push((start, to));
        }
    }

    fn finish(self, field: Field) -> Diagram {
        if let [(_, only)] = &self.0[..] {
            return only.clone();
        }
        let mut hasher = DefaultHasher::new();
        (field, &self.0).hash(&mut hasher);
        let (hash, edges) = (hasher.finish(), self.0.into());
        Diagram::Split(Split { hash, field, edges }.into())
    }
}

type Join<'a> = &'a dyn Fn(Outcomes, Outcomes) -> Outcomes;

/// Walks two diagrams in step, and builds the one that joins their leaves.
struct Combiner<'a> {
    join: Join<'a>,
    done: HashMap<(&'a Diagram, &'a Diagram), Diagram>,
    distinct: HashSet<Diagram>,
    nodes: usize,
}

impl<'a> Combiner<'a> {
    fn combine(&mut self, one: &'a Diagram, other: &'a Diagram) -> Result<Diagram, TooLarge> {
        let field = match (one, other) {
            (Diagram::Leaf(one), Diagram::Leaf(other)) => {
                return Ok(Diagram::Leaf((self.join)(*one, *other)));
            }
            (Diagram::Split(split), rest) | (rest, Diagram::Split(split)) => {
                split.field.min(rest.field().unwrap_or(split.field))
            }
        };
        if let Some(done) = self.done.get(&(one, other)) {
            return Ok(done.clone());
        }
        let (mut left, mut right) = (Cursor::new(one, field), Cursor::new(other, field));
        let mut edges = Edges::default();
        let mut next = Some(0);
        while let Some(start) = next {
            edges.push(start, self.combine(left.at(start), right.at(start))?);
            next = left.next().into_iter().chain(right.next()).min();
        }
        let nodes = edges.0.len() - 1;
        let mut result = edges.finish(field);
        if let Some(same) = self.distinct.get(&result) {
            result = same.clone();
        } else {
            self.distinct.insert(result.clone());
            self.nodes += nodes;
        }
        self.done.insert((one, other), result.clone());
        if self.nodes > MAX_NODES || self.done.len() > MAX_NODES / 4 {
            return Err(TooLarge);
        }
        Ok(result)
    }
}

/// A place among a diagram's edges on one field. One that does not test it has a single edge.
struct Cursor<'a> {
    current: &'a Diagram,
    ahead: &'a [(u32, Diagram)],
}

impl<'a> Cursor<'a> {
    fn new(diagram: &'a Diagram, field: Field) -> Self {
        let ahead = match diagram {
            Diagram::Split(split) if split.field == field => &split.edges[..],
            _ => &[],
        };
        let current = diagram;
        Self { current, ahead }
    }

    fn next(&self) -> Option<u32> {
        self.ahead.first().map(|(start, _)| *start)
    }

    fn at(&mut self, value: u32) -> &'a Diagram {
        if let [(start, to), rest @ ..] = self.ahead
            && *start == value
        {
            (self.current, self.ahead) = (to, rest);
        }
        self.current
    }
}
