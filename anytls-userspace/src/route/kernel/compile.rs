//! Turns a router into diagrams. What the facts settle is left out; the kernel tests the rest.

use std::net::IpAddr;

use anytls_common::flow::{TCP, UDP};
use anytls_common::rules::{Field, MAX_NODES, Verdict, interface_tag};

use super::diagram::{Diagram, HIT, MISS, Outcomes, TooLarge, only};
use crate::config::{End, Error, Network, Target};
use crate::route::RuleSet;
use crate::route::facts::{Fact, Facts};
use crate::route::matcher::{Matcher, Truth};
use crate::route::sets::AddressSet;
use crate::route::steps::Step;

pub const TO_DAEMON: Diagram = Diagram::Leaf(only(Verdict::Proxy));

/// For addresses that no DNS answer has named.
pub fn unnamed(rule_set: &RuleSet, facts: &Facts<'_>) -> Result<Diagram, Error> {
    let with = |name| named(rule_set, &Facts { name, ..*facts });
    let nameless = with(Fact::Absent)?;
    if !rule_set.sniffs_unknown() {
        return Ok(nameless);
    }
    let http = Matcher::All([Matcher::Network(Network::Tcp), port(80)].into());
    let web = Matcher::Any([http, port(443)].into());
    let sniffed = with(Fact::Unknown)?;
    choose(&web, facts, &sniffed, &nameless).map_err(|TooLarge| too_large())
}

/// If the name is unknown, the daemon gets the flows whose verdict some name could change.
pub fn named(rule_set: &RuleSet, facts: &Facts<'_>) -> Result<Diagram, Error> {
    let rules = if let Some(target) = rule_set.forced() {
        outcome(rule_set, target, facts)
    } else {
        let steps: Vec<_> = rule_set.candidates(facts).map(|(step, _)| step).collect();
        first_match(rule_set, &steps, facts)?
    };
    let mut settled = rules.agreement(&Diagram::Leaf(0));
    drop(rules);
    if rule_set.answers_dns() {
        settled = settled.and_then(|rules| choose(&port(53), facts, &TO_DAEMON, &rules));
    }
    settled.map_err(|TooLarge| too_large())
}

/// For an address with several names: the daemon gets the flows on which they disagree.
pub fn shared(each_name: impl Iterator<Item = Diagram>) -> Diagram {
    let agree = |one: Diagram, other| {
        if one == other {
            return one;
        }
        one.agreement(&other).unwrap_or(TO_DAEMON)
    };
    each_name.reduce(agree).unwrap_or(TO_DAEMON)
}

/// Equal for facts that [`named`] turns into the same diagram, and far cheaper to find.
pub fn signature(rule_set: &RuleSet, facts: &Facts<'_>) -> Vec<(usize, Truth)> {
    let mut signature = Vec::new();
    // What `outcome` asks.
    if let (Fact::Absent | Fact::Unknown, Fact::Is(IpAddr::V6(_))) = (facts.name, facts.destination)
    {
        signature.push((usize::MAX, Truth::Yes));
    }
    for (step, truth) in rule_set.candidates(facts) {
        let mut note = |truth| signature.push((step.rules.start, truth));
        note(truth);
        if truth == Truth::Maybe {
            (step.matcher).for_each_test(&mut |test| note(test.test(facts)));
        }
    }
    signature
}

/// Works by halves, so that no large table is copied more than a few times.
fn first_match(rule_set: &RuleSet, steps: &[&Step], facts: &Facts<'_>) -> Result<Diagram, Error> {
    let (front, back) = steps.split_at(steps.len() / 2);
    let Some(step) = back.first() else {
        return Ok(Diagram::Leaf(MISS));
    };
    let diagram = if front.is_empty() {
        let target = outcome(rule_set, &step.target, facts);
        condition(&step.matcher, facts).and_then(|hits| hits.on(HIT, &target))
    } else {
        first_match(rule_set, front, facts)?.on(MISS, &first_match(rule_set, back, facts)?)
    };
    diagram.map_err(|TooLarge| rule_set.rules()[step.rules.start].blame(too_large()))
}

fn choose(
    matcher: &Matcher,
    facts: &Facts<'_>,
    then: &Diagram,
    otherwise: &Diagram,
) -> Result<Diagram, TooLarge> {
    let hits = condition(matcher, facts)?;
    hits.on(HIT, then)?.on(MISS, otherwise)
}

fn condition(matcher: &Matcher, facts: &Facts<'_>) -> Result<Diagram, TooLarge> {
    match matcher.test(facts) {
        Truth::Yes => return Ok(Diagram::Leaf(HIT)),
        Truth::No => return Ok(Diagram::Leaf(MISS)),
        Truth::Maybe => {}
    }
    let equals = |fields: &[Field], value: u128| Diagram::within(fields, [(value, value)]);
    let part = |part: &Matcher| condition(part, facts);
    Ok(match matcher {
        Matcher::Names(_) => Diagram::Leaf(HIT | MISS),
        Matcher::Addresses(end, set) => addresses(*end, set),
        Matcher::Ports(end, ranges) => {
            let field = [end.pick(Field::SourcePort, Field::DestinationPort)];
            chain(ranges, MISS, &|range| {
                let range = ((*range.start()).into(), (*range.end()).into());
                Ok(Diagram::within(&field, [range]))
            })?
        }
        Matcher::Mac(mac) => {
            let number = (mac.iter()).fold(0, |high, byte| high << 8 | u128::from(*byte));
            equals(&[Field::MacHigh, Field::MacLow], number)
        }
        Matcher::Network(Network::Tcp) => equals(&[Field::Protocol], TCP.into()),
        Matcher::Network(Network::Udp) => equals(&[Field::Protocol], UDP.into()),
        Matcher::Interface(name) => equals(&[Field::Interface], interface_tag(name).into()),
        Matcher::NoResolve(inner) => part(inner)?,
        Matcher::All(parts) => chain(parts, HIT, &part)?,
        Matcher::Any(parts) => chain(parts, MISS, &part)?,
        Matcher::Not(inner) => part(inner)?.negated()?,
    })
}

/// Tries each part for as long as the one before ends in `outcome`.
fn chain<T>(
    parts: &[T],
    outcome: Outcomes,
    compile: &impl Fn(&T) -> Result<Diagram, TooLarge>,
) -> Result<Diagram, TooLarge> {
    match parts {
        [] => Ok(Diagram::Leaf(outcome)),
        [part] => compile(part),
        _ => {
            let (front, back) = parts.split_at(parts.len() / 2);
            chain(front, outcome, compile)?.on(outcome, &chain(back, outcome, compile)?)
        }
    }
}

fn addresses(end: End, set: &AddressSet) -> Diagram {
    use Field::{Destination0, Destination1, Destination2, Destination3};
    use Field::{Source0, Source1, Source2, Source3};

    let words = end.pick(
        [Source0, Source1, Source2, Source3],
        [Destination0, Destination1, Destination2, Destination3],
    );
    let v4 = set.v4.iter().map(|&(low, high)| (low.into(), high.into()));
    let v6 = Diagram::within(&words, set.v6.iter().copied());
    Diagram::branch(Field::IsV4, v6, Diagram::within(&words[3..], v4))
}

fn port(port: u16) -> Matcher {
    Matcher::Ports(End::Destination, [port..=port].into())
}

/// An exit without IPv6 can still be given a name. If there is none, a refusal makes the client
/// fall back to IPv4, which it would not do once the daemon had accepted the flow.
fn outcome(rule_set: &RuleSet, target: &Target, facts: &Facts<'_>) -> Diagram {
    let target = rule_set.shortcut(target);
    let (usual, refusal) = (leaf(target), leaf(&Target::Reject));
    if !rule_set.without_ipv6.contains(target.name()) {
        return usual;
    }
    match (facts.name, facts.destination) {
        (Fact::Is(_), _) | (_, Fact::Is(IpAddr::V4(_))) => usual,
        (_, Fact::Is(IpAddr::V6(_))) => refusal,
        _ => Diagram::branch(Field::IsV4, refusal, usual),
    }
}

fn leaf(target: &Target) -> Diagram {
    Diagram::Leaf(only(match target {
        Target::Direct => Verdict::Direct,
        Target::Reject | Target::Pass(_) => Verdict::Reject,
        Target::RejectDrop => Verdict::Drop,
        Target::Proxy(_) => Verdict::Proxy,
    }))
}

fn too_large() -> Error {
    let cause = format!("the rules would take more than {MAX_NODES} entries in the kernel");
    Error::new(cause).fix("use shorter address lists, or fewer rules that join one with another")
}
