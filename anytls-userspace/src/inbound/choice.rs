//! What the rules make of a flow, and the hand-over to the exit that they choose.

use std::sync::Arc;

use super::arrival::{Arrival, is_domain};
use super::{Inbound, dns};
use crate::config::Target;
use crate::flow::{Error, Failure, Flow, InboundKind, Metadata};
use crate::flows::{Listed, Matched};
use crate::net::Address;
use crate::outbound::Affinity;

pub struct Choice {
    pub target: Target,
    /// What the exit is given.
    pub destination: Address,
    /// `None` if the rules were not asked, or the mode decided.
    rule: Option<Matched>,
    /// The name that the rules went by.
    name: Option<Arc<str>>,
}

impl Inbound {
    pub(super) fn decide(&self, arrival: &Arrival) -> Choice {
        let flow = &arrival.metadata;
        let without_rules = |target| Choice {
            target,
            destination: arrival.asked.clone(),
            rule: None,
            name: None,
        };
        if arrival.is_fake && arrival.name_for_node.is_none() {
            return without_rules(Target::Reject);
        }
        // The kernel hands over all that is sent to the router's port 53 when we take its queries.
        // What we do not answer ourselves must reach the router's resolver, whatever the rules say.
        // The same goes for what that resolver asks of others.
        if flow.port == dns::PORT
            && flow.inbound_kind == InboundKind::Lan
            && arrival.has_real_address()
            && (flow.address.is_some_and(|it| self.dns.is_inside(it))
                || self.dns.is_router(flow.source.ip()))
        {
            return without_rules(Target::Direct);
        }
        let named = Metadata {
            name: self.known(flow),
            ..flow.clone()
        };
        let rule_set = self.router.rule_set();
        let was_looked_up = !arrival.has_real_address()
            && flow.address.is_some()
            && self.settings().is_enhanced
            && !(named.name.as_deref()).is_some_and(|it| self.dns.is_in_hosts(it));
        let decision = if was_looked_up {
            rule_set.decide_after_lookup(&named)
        } else {
            rule_set.decide(&named)
        };
        // A node without IPv6 finds the site's IPv4 address by itself.
        let needs_name = arrival.has_real_address()
            && flow.address.is_some_and(|it| it.is_ipv6())
            && rule_set.without_ipv6.contains(decision.target.name());
        let last_resort = (named.name.as_deref()).filter(|it| needs_name && is_domain(it));
        let name_for_node = arrival.name_for_node.as_deref().or(last_resort);
        Choice {
            target: decision.target.clone(),
            destination: self.destination(arrival, name_for_node, decision.target),
            rule: decision.rule.map(|index| (&rule_set.rules()[index]).into()),
            name: named.name,
        }
    }

    fn destination(&self, arrival: &Arrival, name: Option<&str>, target: &Target) -> Address {
        let Metadata { address, port, .. } = arrival.metadata;
        let chosen = name.and_then(|name| {
            let is_for_node = || matches!(self.outbounds.resolve(target.clone()), Target::Proxy(_));
            match address {
                // No node knows our `hosts`, and DIRECT has no use for a name once it has an address.
                Some(address) if self.dns.is_in_hosts(name) => {
                    Some(Address::Ip((address, port).into()))
                }
                _ if arrival.has_real_address() && !is_for_node() => None,
                _ => Address::new(name, port),
            }
        });
        chosen.unwrap_or_else(|| arrival.asked.clone())
    }

    /// Enters a flow in the list of open ones.
    pub(super) fn list(&self, arrival: &Arrival, choice: Choice) -> Listed {
        let metadata = Metadata {
            name: choice.name,
            ..arrival.metadata.clone()
        };
        let exit = match choice.target {
            Target::Proxy(exit) => exit,
            built_in => built_in.name().into(),
        };
        self.flows.open(metadata, choice.rule, exit)
    }

    /// Carries a flow through the exit called `exit`, until it ends.
    pub(super) async fn relay(
        &self,
        arrival: &Arrival,
        exit: &str,
        flow: Flow,
    ) -> Result<(), Failure> {
        let affinity = Affinity {
            source: Some(arrival.metadata.source.ip()),
            name: arrival.metadata.name.as_deref(),
        };
        self.outbounds.relay(exit, flow, affinity, &*self.dns).await
    }

    /// Where the rules now send a flow that failed because a reload had removed `exit`.
    pub(super) fn successor(&self, arrival: &Arrival, exit: &str, error: &Error) -> Option<Target> {
        let target = (*error == Error::NoExit).then(|| self.decide(arrival).target);
        target.filter(|it| it.name() != exit)
    }
}
