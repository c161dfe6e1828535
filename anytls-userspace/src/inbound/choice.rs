//! What the rules make of a flow.

use std::net::SocketAddr;
use std::sync::Arc;

use super::{Inbound, dns};
use crate::config::{Network, Target};
use crate::flow::{InboundKind, Metadata};
use crate::flows::{Listed, Matched};
use crate::net::Address;
use crate::outbound::Affinity;

pub struct Choice {
    pub target: Target,
    /// `None` if the mode decided.
    pub rule: Option<Matched>,
    /// The name that the rules went by.
    pub name: Option<Arc<str>>,
}

pub fn affinity(metadata: &Metadata) -> Affinity<'_> {
    Affinity {
        source: Some(metadata.source.ip()),
        name: metadata.name.as_deref(),
    }
}

impl Inbound {
    /// A new flow's metadata, with its device if a rule asks for that.
    pub(super) fn describe(
        &self,
        inbound_kind: InboundKind,
        network: Network,
        source: SocketAddr,
        destination: &Address,
    ) -> Metadata {
        let mut metadata = Metadata::new(inbound_kind, network, source, destination);
        if self.router.rule_set().has_device_rules()
            && let Some(device) = self.datapath.as_ref().and_then(|it| it.client(source.ip()))
        {
            (metadata.mac, metadata.interface) = (device.mac, Some(device.interface));
        }
        metadata
    }

    pub(super) fn decide(&self, metadata: &Metadata) -> Choice {
        // The kernel hands over all that is sent to the router's port 53 when we take its queries.
        // What we do not answer ourselves must reach the router's resolver, whatever the rules say.
        if metadata.port == dns::PORT
            && metadata.inbound_kind == InboundKind::Lan
            && metadata.address.is_some_and(|it| self.dns.is_inside(it))
        {
            return Choice {
                target: Target::Direct,
                rule: None,
                name: None,
            };
        }
        let name = (metadata.name.clone()).or_else(|| self.router.name_of(metadata.address?));
        let named = Metadata {
            name,
            ..metadata.clone()
        };
        let rule_set = self.router.rule_set();
        let decision = rule_set.decide(&named);
        Choice {
            target: decision.target.clone(),
            rule: decision.rule.map(|index| (&rule_set.rules()[index]).into()),
            name: named.name,
        }
    }

    /// Whether sniffing could change a flow's exit.
    pub(super) fn wants_name(&self, metadata: &Metadata) -> bool {
        let rule_set = self.router.rule_set();
        rule_set.has_name_rules() && rule_set.depends_on_name(metadata)
    }

    /// Enters a flow in the list of open ones.
    pub(super) fn list(&self, metadata: &Metadata, choice: Choice) -> Listed {
        let metadata = Metadata {
            name: choice.name,
            ..metadata.clone()
        };
        let exit = match choice.target {
            Target::Proxy(exit) => exit,
            built_in => built_in.name().into(),
        };
        self.flows.open(metadata, choice.rule, exit)
    }
}
