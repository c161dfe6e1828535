//! What the rules and the `dns` section say about a name, before there is a flow.

use super::facts::{Asker, Fact, Facts, normal_name};
use super::matcher::Truth;
use super::rule_set::{Decision, RuleSet};
use crate::config::{DnsEffect, NameServer, Target};

impl RuleSet {
    /// Where flows to `name` will go, as far as can be told before it is resolved.
    ///
    /// Rules that hang on an address or a port are passed over, with two exceptions. A name that
    /// such a rule singles out for a proxy is proxied, so that it does not leak. And a name is not
    /// rejected while a rule singles it out to pass, or when the rejection only catches what is left.
    pub fn decide_name(&self, name: &str, client: Option<&Asker<'_>>) -> Decision<'_> {
        let name = normal_name(name);
        let nameless = Facts {
            name: Fact::Absent,
            ..client.map(Facts::of_asker).unwrap_or_default()
        };
        let facts = Facts {
            name: Fact::Is(&name),
            ..nameless
        };
        let (mut by_name, mut by_chance) = (None, None);
        let chosen = self.candidates(&facts).find_map(|(step, truth)| {
            let singles_out = || step.matcher.test(&nameless) == Truth::No;
            let target = self.shortcut(&step.target);
            match (truth, target.rejects()) {
                (Truth::Yes, false) => return Some(step),
                (Truth::Yes, true) if singles_out() => return by_name.or(Some(step)),
                (Truth::Yes, true) => return by_name.or(by_chance).or(Some(step)),
                (_, true) => {}
                _ if !singles_out() => by_chance = by_chance.or(Some(step)),
                _ if *target == Target::Direct => by_name = by_name.or(Some(step)),
                _ => return Some(step),
            }
            None
        });
        self.decision(chosen, &facts)
    }

    /// The servers that `dns.nameserver-policy` gives a name in lower case.
    pub fn dns_servers(&self, name: &str) -> Option<&[NameServer]> {
        let facts = Facts {
            name: Fact::Is(name),
            ..Facts::default()
        };
        let mut policies = self.dns_policies.as_ref()?.iter().zip(&*self.dns_matchers);
        policies.find_map(|(policy, matcher)| match &policy.effect {
            DnsEffect::Servers(servers) if matcher.test(&facts) == Truth::Yes => Some(&servers[..]),
            _ => None,
        })
    }
}
