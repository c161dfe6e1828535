//! Decision diagrams: functions from a flow's fields to what may become of it.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter::Peekable;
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
    /// Apart from the branches, since most steps change only where a long list leads, and can
    /// then share it.
    table: Arc<EdgeTable>,
    /// Distinct, and in the order in which the edges first lead to them.
    branches: Box<[Diagram]>,
}

#[derive(Debug, PartialEq, Eq)]
struct EdgeTable {
    hash: u64,
    edges: Box<[Edge]>,
}

/// Applies from its start up to the next one's. The first starts at zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    pub start: u32,
    branch: u32,
}

impl Split {
    fn diagram(field: Field, table: Arc<EdgeTable>, branches: Vec<Diagram>) -> Diagram {
        Diagram::Split(Arc::new(Self {
            hash: hash_of((field, table.hash, &branches)),
            field,
            table,
            branches: branches.into(),
        }))
    }

    pub fn edges(&self) -> &[Edge] {
        &self.table.edges
    }

    pub fn follow(&self, edge: Edge) -> &Diagram {
        &self.branches[edge.branch as usize]
    }

    /// The same edges, which now lead to `branches`.
    fn with_branches(&self, branches: Vec<Diagram>) -> Diagram {
        let mut builder = Builder::default();
        let places: Vec<u32> = branches.into_iter().map(|it| builder.place(it)).collect();
        if builder.branches.len() == places.len() {
            return Self::diagram(self.field, self.table.clone(), builder.branches);
        }
        for edge in self.edges() {
            builder.push_placed(edge.start, places[edge.branch as usize]);
        }
        builder.finish(self.field)
    }
}

fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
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
        let flips = ranges.into_iter().flat_map(ends).flatten();
        Self::flipping(fields, 0, &mut false, &mut flips.peekable())
    }

    /// `zero` where the field is zero, and `other` elsewhere. Both must test only later fields.
    pub fn branch(field: Field, zero: Self, other: Self) -> Self {
        let mut edges = Builder::default();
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

    /// `flips` are the numbers at which `hit` changes. Takes those whose words above `fields`
    /// are `prefix`.
    fn flipping(
        fields: &[Field],
        prefix: u128,
        hit: &mut bool,
        flips: &mut Peekable<impl Iterator<Item = u128>>,
    ) -> Self {
        let leaf = |hit| Self::Leaf(if hit { HIT } else { MISS });
        let Some((field, lower)) = fields.split_first() else {
            while flips.next_if_eq(&prefix).is_some() {
                *hit = !*hit;
            }
            return leaf(*hit);
        };
        let mut edges = Builder::default();
        let mut gap = Some(0);
        while let Some(upper) = flips.peek().map(|flip| flip >> (32 * lower.len()))
            && upper >> 32 == prefix
        {
            #[expect(clippy::cast_possible_truncation, reason = "one word is wanted")]
            let value = upper as u32;
            if let Some(start) = gap.filter(|start| *start < value) {
                edges.push(start, leaf(*hit));
            }
            edges.push(value, Self::flipping(lower, upper, hit, flips));
            gap = value.checked_add(1);
        }
        if let Some(start) = gap {
            edges.push(start, leaf(*hit));
        }
        edges.finish(*field)
    }

    fn field(&self) -> Option<Field> {
        match self {
            Self::Leaf(_) => None,
            Self::Split(split) => Some(split.field),
        }
    }

    fn split_on(&self, field: Field) -> Option<&Split> {
        match self {
            Self::Split(split) if split.field == field => Some(split),
            _ => None,
        }
    }
}

/// Most splits have no more branches than this, and need no hash table to find them.
const FEW_BRANCHES: usize = 8;

/// Collects a split's edges in order, leaving out those that change nothing.
#[derive(Default)]
struct Builder {
    edges: Vec<Edge>,
    branches: Vec<Diagram>,
    /// Of the branches after the first few.
    places: HashMap<Diagram, usize>,
}

impl Builder {
    fn push(&mut self, start: u32, to: Diagram) {
        let branch = self.place(to);
        self.push_placed(start, branch);
    }

    fn push_placed(&mut self, start: u32, branch: u32) {
        if self.edges.last().is_none_or(|last| last.branch != branch) {
            self.edges.push(Edge { start, branch });
        }
    }

    /// The index of `branch`, which is added if it is new.
    #[expect(clippy::cast_possible_truncation, reason = "MAX_NODES bounds it")]
    fn place(&mut self, branch: Diagram) -> u32 {
        let mut few = self.branches.iter().take(FEW_BRANCHES);
        let known = few.position(|known| *known == branch);
        if let Some(place) = known.or_else(|| self.places.get(&branch).copied()) {
            return place as u32;
        }
        let place = self.branches.len();
        if place >= FEW_BRANCHES {
            self.places.insert(branch.clone(), place);
        }
        self.branches.push(branch);
        place as u32
    }

    fn finish(self, field: Field) -> Diagram {
        if let [only] = &self.branches[..] {
            return only.clone();
        }
        let table = EdgeTable {
            hash: hash_of(&self.edges),
            edges: self.edges.into(),
        };
        Split::diagram(field, table.into(), self.branches)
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
        let mut result = match (one.split_on(field), other.split_on(field)) {
            (Some(left), Some(right)) if left.table != right.table => self.merge(left, right)?,
            (Some(left), Some(right)) => {
                self.map(left, left.branches.iter().zip(&right.branches))?
            }
            (Some(left), None) => self.map(left, left.branches.iter().map(|it| (it, other)))?,
            (None, Some(right)) => self.map(right, right.branches.iter().map(|it| (one, it)))?,
            (None, None) => unreachable!("the field is that of one of them"),
        };
        let nodes = result.split_on(field).map_or(0, |it| it.edges().len() - 1);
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

    /// Where the edges of `split` serve both sides. `pairs` has what each of its branches joins.
    fn map(
        &mut self,
        split: &Split,
        pairs: impl Iterator<Item = (&'a Diagram, &'a Diagram)>,
    ) -> Result<Diagram, TooLarge> {
        let branches = pairs.map(|(one, other)| self.combine(one, other));
        Ok(split.with_branches(branches.collect::<Result<_, _>>()?))
    }

    fn merge(&mut self, left: &'a Split, right: &'a Split) -> Result<Diagram, TooLarge> {
        let [mut one, mut other] = [left, right].map(|split| Cursor { split, index: 0 });
        let mut edges = Builder::default();
        let mut next = Some(0);
        while let Some(start) = next {
            edges.push(start, self.combine(one.at(start), other.at(start))?);
            next = one.next().into_iter().chain(other.next()).min();
        }
        Ok(edges.finish(left.field))
    }
}

/// A place among a split's edges.
struct Cursor<'a> {
    split: &'a Split,
    index: usize,
}

impl<'a> Cursor<'a> {
    fn next(&self) -> Option<u32> {
        Some(self.split.edges().get(self.index + 1)?.start)
    }

    /// `value` is never past the start of the next edge.
    fn at(&mut self, value: u32) -> &'a Diagram {
        self.index += usize::from(self.next() == Some(value));
        self.split.follow(self.split.edges()[self.index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A copy of its edges takes 8 bytes each, and up to twice that while it grows.
    #[test]
    fn a_long_list_is_not_copied_for_each_step() {
        const RANGES: u128 = 1 << 15;
        let [direct, proxy] = [Verdict::Direct, Verdict::Proxy].map(|it| Diagram::Leaf(only(it)));
        let ranges = (1..=RANGES).map(|n| (4 * n, 4 * n + 1));
        let mut list = Diagram::Leaf(0);
        let building = allocation_counter::measure(|| {
            list = Diagram::within(&[Field::Destination3], ranges);
        });
        assert!(u128::from(building.bytes_max) < 64 * RANGES, "{building:?}");
        let steps = allocation_counter::measure(|| {
            let outside = list.negated().unwrap().on(HIT, &proxy).unwrap();
            let rules = outside.on(MISS, &direct).unwrap();
            assert_eq!(rules.agreement(&rules).unwrap(), rules);
            assert_eq!(rules.agreement(&proxy).unwrap(), proxy);
        });
        assert!(steps.bytes_total < 10_000, "{steps:?}");
    }
}
