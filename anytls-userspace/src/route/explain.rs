//! What would become of a flow, and why.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anytls_common::rules::Verdict;
use serde::{Deserialize, Serialize};

use super::facts::{Fact, Facts, normal_name};
use super::kernel::compile;
use super::learned::AddressNames;
use super::rule_set::Decision;
use super::{Router, RuleSet};
use crate::config::{Mode, Network, Target};
use crate::flow::{InboundKind, Metadata};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExplainRequest {
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub port: u16,
    pub network: Network,
    pub from: Option<IpAddr>,
    pub mac: Option<[u8; 6]>,
    pub interface: Option<String>,
}

impl ExplainRequest {
    pub const RESOLVE_LIMIT: Duration = Duration::from_secs(3);

    /// Takes one of the name's addresses: in the client's family, or else IPv4.
    pub fn choose_address(&mut self, addresses: Vec<IpAddr>) {
        let wants_v4 = self.from.is_none_or(|from| from.is_ipv4());
        let addresses = addresses.into_iter();
        self.address = addresses.min_by_key(|address| address.is_ipv4() != wants_v4);
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// As asked, or as the DNS last gave it to the address.
    pub name: Option<String>,
    /// As asked, or as the DNS last gave it to the name.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub network: Network,
    pub interface: Option<String>,
    /// There is no address, and some address would change the answer.
    pub needs_address: bool,
    pub mode: Mode,
    /// `None` where the rules are not consulted.
    pub rule: Option<String>,
    /// The place in `rules`, from 1, of the rule or of the `SUB-RULE` that leads to it.
    pub rule_number: Option<usize>,
    pub target: String,
    /// What a group stands for now; otherwise the target.
    pub exit: String,
    pub decided_by: Decider,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decider {
    Kernel,
    Daemon,
}

impl Explanation {
    fn with(self, rule_set: &RuleSet, decision: Decision<'_>) -> Self {
        let rule = decision.rule.map(|rule| &rule_set.rules()[rule]);
        Self {
            rule: rule.map(ToString::to_string),
            rule_number: rule.map(|rule| rule.number),
            target: decision.target.name().into(),
            exit: rule_set.shortcut(decision.target).name().into(),
            ..self
        }
    }
}

impl Router {
    /// `is_local` knows the destinations that are direct whatever the rules say.
    pub fn explain(
        &self,
        question: &ExplainRequest,
        is_local: impl Fn(SocketAddr) -> bool,
    ) -> Explanation {
        let rule_set = self.rule_set();
        let asked = question.name.as_deref().map(normal_name);
        let address = (question.address.map(|address| address.to_canonical()))
            .or_else(|| self.names.lock().learned.address_of(asked.as_deref()?));
        let fake = address.filter(|it| self.fake.contains(*it));
        let latest =
            address.and_then(|it| fake.map_or_else(|| self.name_of(it), |it| self.fake.name(it)));
        let nobody = Ipv4Addr::UNSPECIFIED.into();
        let mut flow = Metadata {
            inbound_kind: InboundKind::Lan,
            network: question.network,
            source: SocketAddr::new(question.from.unwrap_or(nobody), 0),
            mac: question.mac,
            interface: question.interface.as_deref().map(Into::into),
            address: address.filter(|_| fake.is_none()),
            port: question.port,
            name: asked.as_deref().map(Into::into).or(latest),
        };
        let mut explanation = Explanation {
            name: flow.name.as_deref().map(String::from),
            address,
            port: flow.port,
            network: flow.network,
            interface: question.interface.clone(),
            needs_address: address.is_none() && rule_set.depends_on_address(&flow),
            mode: rule_set.mode(),
            rule: None,
            rule_number: None,
            target: Target::Direct.name().into(),
            exit: Target::Direct.name().into(),
            decided_by: Decider::Kernel,
            reason: "local addresses and the nodes themselves are always direct".into(),
        };
        let may_get_fake = self.fake.is_on()
            && (asked.as_deref())
                .is_some_and(|it| it.contains('.') && rule_set.allows_fake_address(it));
        if fake.is_some() || may_get_fake {
            let decision = match flow.name {
                Some(_) => rule_set.decide_after_lookup(&flow),
                None => Decision {
                    rule: None,
                    target: &Target::Reject,
                },
            };
            if fake.is_some() || matches!(rule_set.shortcut(decision.target), Target::Proxy(_)) {
                explanation.needs_address = flow.address.is_none() && rule_set.needs_lookup(&flow);
                explanation.decided_by = Decider::Daemon;
                explanation.reason = match flow.name {
                    Some(_) => {
                        "the name has a fake address, so the daemon carries its flows by name"
                    }
                    None => "this fake address stands for no name, unless the flow's hello has one",
                }
                .into();
                return explanation.with(&rule_set, decision);
            }
        }
        if address.is_some_and(|address| is_local(SocketAddr::new(address, flow.port))) {
            return explanation;
        }

        let (verdict, is_named) = self.kernel_verdict(&rule_set, &flow);
        let by_name = rule_set.decide(&flow);
        if verdict != Verdict::Proxy && !is_named {
            flow.name = None;
        }
        let decision = rule_set.decide(&flow);
        let exit = rule_set.shortcut(decision.target);
        explanation.reason = match verdict {
            Verdict::Proxy if rule_set.answers_dns() && flow.port == 53 => {
                "the daemon answers DNS queries itself"
            }
            Verdict::Proxy if matches!(exit, Target::Proxy(_)) => "the daemon relays it to a node",
            Verdict::Proxy if is_named => "the address also serves names with other verdicts",
            Verdict::Proxy => "no DNS answer has named the address, so the daemon sniffs a name",
            Verdict::Reject if matches!(exit, Target::Proxy(_)) => {
                "the node has no IPv6, so the kernel refuses it and the client tries IPv4"
            }
            _ if by_name.target != decision.target => {
                "the name is never seen, so its rule is missed: turn on `dns`"
            }
            _ => "the daemon never sees it",
        }
        .into();
        if verdict == Verdict::Proxy {
            explanation.decided_by = Decider::Daemon;
        }
        explanation.with(&rule_set, decision)
    }

    /// The kernel's verdict once the client has looked the name up, and whether it goes by a name.
    fn kernel_verdict(&self, rule_set: &RuleSet, flow: &Metadata) -> (Verdict, bool) {
        let names = self.names.lock();
        let known = flow.address.and_then(|address| names.learned.get(address));
        let looked_up = flow
            .name
            .as_deref()
            .filter(|_| rule_set.answers_dns())
            .map(Fact::Is);
        let known = known.into_iter().flat_map(AddressNames::facts);
        let all: Vec<_> = known.chain(looked_up).collect();
        let diagram = if all.is_empty() {
            compile::unnamed(rule_set, &Facts::of(flow, Fact::Absent)).ok()
        } else {
            let each = |name: &Fact<&str>| compile::named(rule_set, &Facts::of(flow, *name)).ok();
            Some(compile::shared(all.iter().filter_map(each)))
        };
        let verdict = diagram.map_or(Verdict::Proxy, |diagram| diagram.constant());
        (verdict, !all.is_empty())
    }
}
