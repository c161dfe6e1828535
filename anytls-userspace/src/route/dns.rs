//! What the rules and the `dns` section say about a name, before there is a flow.

use std::net::IpAddr;

use super::facts::{Asker, Fact, Facts, normal_name};
use super::matcher::Truth;
use super::rule_set::{Decision, RuleSet};
use super::steps::Step;
use crate::config::{DnsEffect, NameServer, Network, Target};
use crate::flow::Metadata;

/// What the rules make of a name that has no address yet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent facts")]
pub struct NameVerdict {
    /// Where it goes if no rule about addresses matches.
    pub target: Target,
    /// Whether the rule that decided is about this name.
    pub is_listed: bool,
    /// Whether that rule is the final `MATCH`.
    pub is_catch_all: bool,
    /// Whether a rule about addresses, without `no-resolve`, comes before it.
    pub meets_address_rule: bool,
    /// Whether such a rule could change more than which node it goes to.
    pub needs_address: bool,
}

impl RuleSet {
    /// Where flows to `name` will go, as far as can be told before it is resolved.
    ///
    /// Rules that hang on an address or a port are passed over, with two exceptions. A name that
    /// such a rule singles out for a proxy is proxied, so that it does not leak. And a name is not
    /// rejected while a rule singles it out to pass, or when the rejection only catches what is left.
    pub fn decide_name(&self, name: &str, client: Option<&Asker<'_>>) -> Decision<'_> {
        let name = normal_name(name);
        let facts = facts_of(&name, client);
        self.decision(self.likely_step(&facts), &facts)
    }

    /// Like [`Self::decide_name`], for a name in lower case that may get a fake address.
    pub fn judge_name(&self, name: &str, client: Option<&Asker<'_>>) -> NameVerdict {
        let facts = facts_of(name, client).by_name();
        let addressless = Facts {
            destination: Fact::Absent,
            ..facts
        };
        let chosen = self.likely_step(&facts);
        let decision = self.decision(chosen, &facts);
        let way = |target: &Target| std::mem::discriminant(self.shortcut(target));
        let mut verdict = NameVerdict {
            target: decision.target.clone(),
            is_listed: chosen.is_some_and(|step| {
                step.matcher.test(&addressless) != Truth::No && singles_out(step, &addressless)
            }),
            is_catch_all: (decision.rule).is_some_and(|it| self.rules()[it].kind == "MATCH"),
            meets_address_rule: false,
            needs_address: false,
        };
        for (step, truth) in self.candidates(&facts) {
            if verdict.is_listed && chosen.is_some_and(|it| std::ptr::eq(it, step)) {
                break;
            }
            let is_about_address =
                truth == Truth::Maybe && step.matcher.test(&addressless) != Truth::Maybe;
            // A flow to a rejected address is refused whatever the answer was.
            if (is_about_address && !self.shortcut(&step.target).rejects()) || truth == Truth::Yes {
                verdict.meets_address_rule |= is_about_address;
                verdict.needs_address |= way(&step.target) != way(decision.target);
            }
        }
        verdict.needs_address &= verdict.meets_address_rule;
        verdict
    }

    /// Where a name in lower case goes, now that a lookup has found `address` or nothing.
    pub fn decide_resolved(
        &self,
        name: &str,
        client: Option<&Asker<'_>>,
        address: Option<IpAddr>,
    ) -> &Target {
        let facts = Facts {
            destination: address.map(|it| it.to_canonical()).into(),
            ..facts_of(name, client).by_name()
        };
        self.decision(self.likely_step(&facts), &facts).target
    }

    /// Like [`Self::needs_address`], in a file that was written for mihomo's DNS.
    pub fn needs_lookup(&self, flow: &Metadata) -> bool {
        let name = flow.name.as_deref().map(normal_name);
        self.is_open(&Facts {
            destination: Fact::Unknown,
            ..Facts::of(flow, name.as_deref().into()).by_name()
        })
    }

    /// Like [`Self::decide`], for a flow whose address is from that lookup.
    pub fn decide_after_lookup(&self, flow: &Metadata) -> Decision<'_> {
        let name = flow.name.as_deref().map(normal_name);
        let facts = Facts::of(flow, name.as_deref().into()).by_name();
        let step = self.candidates(&facts).next().map(|(step, _)| step);
        self.decision(step, &facts)
    }

    /// Where the rules send our own connection to a DNS server.
    pub fn decide_server(
        &self,
        name: Option<&str>,
        address: Option<IpAddr>,
        (network, port): (Network, u16),
    ) -> &Target {
        let facts = Facts {
            name: name.into(),
            destination: address.into(),
            is_unresolved: name.is_some(),
            destination_port: Fact::Is(port),
            network: Fact::Is(network),
            ..Facts::default()
        };
        let step = self
            .candidates(&facts)
            .find(|(_, truth)| *truth == Truth::Yes);
        self.decision(step.map(|(step, _)| step), &facts).target
    }

    /// The servers that `nameserver-policy` gives a name. Here and below, it is in lower case.
    pub fn dns_servers(&self, name: &str) -> Option<&[NameServer]> {
        self.effect(&facts_of(name, None), |effect| match effect {
            DnsEffect::Servers(servers) => Some(&servers[..]),
            _ => None,
        })
    }

    /// The servers that `proxy-server-nameserver-policy` gives a node's name.
    pub fn node_servers(&self, name: &str) -> Option<&[NameServer]> {
        self.effect(&facts_of(name, None), |effect| match effect {
            DnsEffect::NodeServers(servers) => Some(&servers[..]),
            _ => None,
        })
    }

    /// What `fake-ip-filter` says.
    pub fn allows_fake_address(&self, name: &str) -> bool {
        let allows = self.effect(&facts_of(name, None), |effect| match effect {
            DnsEffect::Fake(allows) => Some(*allows),
            _ => None,
        });
        allows.unwrap_or(false)
    }

    /// Whether `fallback-filter` lists the name.
    pub fn is_only_for_fallback(&self, name: &str) -> bool {
        let pick = |effect: &DnsEffect| (*effect == DnsEffect::OnlyFallback).then_some(());
        self.effect(&facts_of(name, None), pick).is_some()
    }

    /// Whether `fallback-filter` takes an answer with this address to be false.
    pub fn distrusts(&self, address: IpAddr) -> bool {
        let facts = Facts {
            destination: Fact::Is(address.to_canonical()),
            ..Facts::default()
        };
        let pick = |effect: &DnsEffect| (*effect == DnsEffect::Distrust).then_some(());
        self.effect(&facts, pick).is_some()
    }

    /// What `pick` makes of the first policy that it accepts and that matches.
    fn effect<'a, T>(
        &'a self,
        facts: &Facts<'_>,
        pick: impl Fn(&'a DnsEffect) -> Option<T>,
    ) -> Option<T> {
        let mut policies = self.dns_policies.as_ref()?.iter().zip(&*self.dns_matchers);
        policies.find_map(|(policy, matcher)| {
            pick(&policy.effect).filter(|_| matcher.test(facts) == Truth::Yes)
        })
    }

    fn likely_step(&self, facts: &Facts<'_>) -> Option<&Step> {
        let (mut by_name, mut by_chance) = (None, None);
        self.walk(*facts).find_map(|(step, truth, facts)| {
            let facts = &facts;
            let target = self.shortcut(&step.target);
            match (truth, target.rejects()) {
                (Truth::Yes, false) => return Some(step),
                (Truth::Yes, true) if singles_out(step, facts) => return by_name.or(Some(step)),
                (Truth::Yes, true) => return by_name.or(by_chance).or(Some(step)),
                (_, true) => {}
                _ if !singles_out(step, facts) => by_chance = by_chance.or(Some(step)),
                _ if *target == Target::Direct => by_name = by_name.or(Some(step)),
                _ => return Some(step),
            }
            None
        })
    }
}

fn facts_of<'a>(name: &'a str, client: Option<&Asker<'a>>) -> Facts<'a> {
    Facts {
        name: Fact::Is(name),
        ..client.map(Facts::of_asker).unwrap_or_default()
    }
}

/// Whether a step that may match could not without the name.
fn singles_out(step: &Step, facts: &Facts<'_>) -> bool {
    let nameless = Facts {
        name: Fact::Absent,
        ..*facts
    };
    step.matcher.test(&nameless) == Truth::No
}
