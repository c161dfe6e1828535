//! A condition with its data loaded, and its truth for a flow that may be only partly known.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::facts::{Fact, Facts};
use super::sets::{AddressSet, NameSet};
use crate::config::{End, Network};

/// Cheap to clone, so rules can share a category or a list.
#[derive(Clone, Debug)]
pub enum Matcher {
    Names(Arc<NameSet>),
    Addresses(End, Arc<AddressSet>),
    Ports(End, Arc<[RangeInclusive<u16>]>),
    Mac([u8; 6]),
    Network(Network),
    Interface(Arc<str>),
    NoResolve(Arc<Self>),
    All(Arc<[Self]>),
    Any(Arc<[Self]>),
    Not(Arc<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Truth {
    No,
    Maybe,
    Yes,
}

impl Matcher {
    pub(super) fn test(&self, facts: &Facts<'_>) -> Truth {
        match self {
            Self::Names(names) => check(facts.name, |name| names.contains(name)),
            Self::Addresses(end, addresses) => {
                let address = end.pick(facts.source, facts.destination);
                check(address, |address| addresses.contains(address))
            }
            Self::Ports(end, ranges) => {
                let port = end.pick(facts.source_port, facts.destination_port);
                check(port, |port| ranges.iter().any(|it| it.contains(&port)))
            }
            Self::Mac(wanted) => check(facts.mac, |mac| mac == *wanted),
            Self::Network(wanted) => check(facts.network, |network| network == *wanted),
            Self::Interface(wanted) => check(facts.interface, |name| name == &**wanted),
            Self::NoResolve(inner) if facts.is_unresolved => inner.test(&Facts {
                destination: Fact::Absent,
                ..*facts
            }),
            Self::NoResolve(inner) => inner.test(facts),
            Self::All(parts) => join(parts, facts, Truth::No),
            Self::Any(parts) => join(parts, facts, Truth::Yes),
            Self::Not(inner) => inner.test(facts).negated(),
        }
    }

    /// Visits the matchers that hold no others.
    pub fn for_each_test(&self, visit: &mut impl FnMut(&Self)) {
        match self {
            Self::NoResolve(inner) | Self::Not(inner) => inner.for_each_test(visit),
            Self::All(parts) | Self::Any(parts) => {
                parts.iter().for_each(|part| part.for_each_test(visit));
            }
            test => visit(test),
        }
    }
}

impl Truth {
    fn negated(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

fn check<T>(fact: Fact<T>, holds: impl FnOnce(T) -> bool) -> Truth {
    match fact {
        Fact::Is(value) => [Truth::No, Truth::Yes][usize::from(holds(value))],
        Fact::Absent => Truth::No,
        Fact::Unknown => Truth::Maybe,
    }
}

/// One part with the `decisive` truth settles the whole.
fn join(parts: &[Matcher], facts: &Facts<'_>, decisive: Truth) -> Truth {
    let mut whole = decisive.negated();
    for part in parts {
        match part.test(facts) {
            Truth::Maybe => whole = Truth::Maybe,
            truth if truth == decisive => return decisive,
            _ => {}
        }
    }
    whole
}
