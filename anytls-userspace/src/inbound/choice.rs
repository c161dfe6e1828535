//! What the rules make of a flow.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::{Inbound, dns};
use crate::config::{Network, Target};
use crate::flows::{Description, InboundKind, Listed, Matched};
use crate::net::Address;
use crate::outbound::Affinity;
use crate::route::{self, RuleSet};

/// What is known of a new flow.
pub struct Request {
    pub inbound_kind: InboundKind,
    pub network: Network,
    pub source: SocketAddr,
    pub address: Option<IpAddr>,
    pub port: u16,
    /// Given by the client, or sniffed.
    pub name: Option<Arc<str>>,
}

pub struct Choice {
    pub target: Target,
    /// `None` if the mode decided.
    pub rule: Option<Matched>,
    /// The name that the rules went by.
    pub name: Option<Arc<str>>,
}

impl Request {
    pub fn affinity(&self) -> Affinity<'_> {
        Affinity {
            source: Some(self.source.ip()),
            name: self.name.as_deref(),
        }
    }

    pub fn new(
        inbound_kind: InboundKind,
        network: Network,
        source: SocketAddr,
        destination: &Address,
    ) -> Self {
        let (address, name, port) = match destination {
            Address::Ip(address) => (Some(address.ip()), None, address.port()),
            Address::Name(name, port) => (None, Some(name.as_str().into()), *port),
        };
        Self {
            inbound_kind,
            network,
            source,
            address,
            port,
            name,
        }
    }
}

impl Inbound {
    pub(super) fn decide(&self, request: &Request) -> Choice {
        // With `dns.intercept-router`, this is what the router's own resolver has to answer.
        if request.port == dns::PORT
            && request.inbound_kind == InboundKind::Lan
            && request.address.is_some_and(|it| self.dns.is_inside(it))
        {
            return Choice {
                target: Target::Direct,
                rule: None,
                name: None,
            };
        }
        let name = (request.name.clone()).or_else(|| self.router.name_of(request.address?));
        let (target, rule) = self.ask(request, |rule_set, flow| {
            let name = name.as_deref();
            let decision = rule_set.decide(&route::Flow { name, ..flow });
            let rule = decision.rule.map(|index| (&rule_set.rules()[index]).into());
            (decision.target.clone(), rule)
        });
        Choice { target, rule, name }
    }

    /// Whether sniffing could change a flow's exit.
    pub(super) fn wants_name(&self, request: &Request) -> bool {
        self.router.rule_set().has_name_rules()
            && self.ask(request, |rule_set, flow| rule_set.depends_on_name(&flow))
    }

    /// Enters a flow in the list of open ones.
    pub(super) fn list(&self, request: &Request, choice: Choice) -> Listed {
        self.flows.open(Description {
            inbound_kind: request.inbound_kind,
            network: request.network,
            source: request.source,
            address: request.address,
            port: request.port,
            name: choice.name,
            rule: choice.rule,
            exit: match choice.target {
                Target::Proxy(exit) => exit,
                built_in => built_in.name().into(),
            },
        })
    }

    pub(super) fn ask<T>(
        &self,
        request: &Request,
        question: impl FnOnce(&RuleSet, route::Flow<'_>) -> T,
    ) -> T {
        let rule_set = self.router.rule_set();
        let datapath = self
            .datapath
            .as_ref()
            .filter(|_| rule_set.has_device_rules());
        let device = datapath.and_then(|datapath| datapath.client(request.source.ip()));
        let flow = route::Flow {
            network: request.network,
            source: request.source,
            mac: device.as_ref().and_then(|device| device.mac),
            interface: device.as_ref().map(|device| &*device.interface),
            address: request.address,
            port: request.port,
            name: request.name.as_deref(),
        };
        question(&rule_set, flow)
    }
}
