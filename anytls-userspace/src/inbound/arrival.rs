//! What a new flow's destination is called: for the rules, and for the exit. See `docs/names.md`.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Inbound;
use crate::config::{Network, SniffKind};
use crate::flow::{InboundKind, Metadata};
use crate::net::Address;
use crate::sniff::is_host_name;

/// A flow that has no exit yet.
pub struct Arrival {
    /// Has no address if the client's is fake, until a rule needs the real one.
    pub metadata: Metadata,
    /// Where the client sent it.
    pub asked: Address,
    /// `asked` is a fake address.
    pub is_fake: bool,
    /// What a node is given in place of `asked`, unless that is a name already.
    pub name_for_node: Option<Arc<str>>,
}

impl Arrival {
    /// Whether the exit could dial `asked` as it is.
    pub fn has_real_address(&self) -> bool {
        matches!(self.asked, Address::Ip(_)) && !self.is_fake
    }
}

impl Inbound {
    pub(super) fn arrive(
        &self,
        inbound_kind: InboundKind,
        network: Network,
        source: SocketAddr,
        asked: Address,
    ) -> Arrival {
        let mut metadata = Metadata::new(inbound_kind, network, source, &asked);
        if self.router.rule_set().has_device_rules()
            && let Some(device) = self.datapath.as_ref().and_then(|it| it.client(source.ip()))
        {
            (metadata.mac, metadata.interface) = (device.mac, Some(device.interface));
        }
        let fake = (metadata.address).take_if(|it| self.router.fake.contains(*it));
        if let Some(fake) = fake {
            metadata.name = self.router.fake.name(fake);
        }
        // UDP keeps its address, so that all of a client socket's peers share one at the node.
        let answered = (metadata.address)
            .filter(|_| network == Network::Tcp && self.settings().is_enhanced)
            .and_then(|address| self.router.name_of(address));
        Arrival {
            name_for_node: answered.or_else(|| metadata.name.clone()),
            metadata,
            asked,
            is_fake: fake.is_some(),
        }
    }

    /// Whether a name in the first bytes could change the flow's exit, or what the exit is given.
    pub(super) fn wants_sniffing(&self, arrival: &Arrival) -> bool {
        let (flow, rule_set) = (&arrival.metadata, self.router.rule_set());
        let is_web = matches!(flow.port, 80 | 443);
        let is_needed = match flow.address {
            // A reboot may have given the address to another name than the client knows it by.
            None => arrival.is_fake && (flow.name.is_none() || is_web),
            Some(address) => {
                // TCP needs its hello only to choose among several names. UDP goes by name only if
                // it is QUIC, which takes sniffing to tell.
                let enough = usize::from(flow.network == Network::Tcp);
                (rule_set.has_name_rules() && rule_set.depends_on_name(flow))
                    || self.was_unreached(arrival)
                    || (address.is_ipv6() && !rule_set.without_ipv6.is_empty())
                    || (self.settings().is_enhanced && self.router.count_names(address) > enough)
            }
        };
        is_needed
            || (rule_set.sniffer()).is_some_and(|it| it.covers(flow, self.known(flow).as_deref()))
    }

    pub(super) fn take_sniffed(&self, arrival: &mut Arrival, name: Arc<str>, kind: SniffKind) {
        let (flow, rule_set) = (&arrival.metadata, self.router.rule_set());
        // A name that we answered with this very address counts whatever `sniffer` says.
        let was_answered = match &arrival.asked {
            Address::Ip(to) if arrival.is_fake => self.router.fake.could_stand_for(to.ip(), &name),
            Address::Ip(to) => self.settings().is_enhanced && self.router.has_name(to.ip(), &name),
            Address::Name(..) => false,
        };
        if !was_answered {
            let sniffer = rule_set.sniffer();
            let known = self.known(flow);
            let covering = sniffer.filter(|it| it.covers(flow, known.as_deref()));
            let has_own_name = flow.name.is_some();
            if sniffer.is_some_and(|it| it.skips(flow, &name))
                || (has_own_name && covering.is_none())
            {
                return;
            }
            let leads_nowhere = (arrival.is_fake && !has_own_name) || self.was_unreached(arrival);
            let replaces =
                leads_nowhere || covering.is_some_and(|it| it.overrides(kind, flow.port));
            if !(replaces && is_domain(&name)) {
                arrival.metadata.name = Some(name);
                return;
            }
        }
        arrival.name_for_node = Some(name.clone());
        arrival.metadata.name = Some(name);
    }

    /// Whether a node that cannot reach the flow's address may be given its sniffed name instead.
    /// A file with a `sniffer` section has said itself where names replace addresses.
    pub(super) fn may_retry_by_name(&self, arrival: &Arrival) -> bool {
        matches!(arrival.metadata.port, 80 | 443)
            && arrival.metadata.inbound_kind == InboundKind::Lan
            && arrival.has_real_address()
            && arrival.name_for_node.is_none()
            && self.router.rule_set().sniffer().is_none()
    }

    fn was_unreached(&self, arrival: &Arrival) -> bool {
        self.may_retry_by_name(arrival)
            && (arrival.metadata.address).is_some_and(|it| self.unreached.contains(it))
    }

    /// Whether [`Self::look_up`] must come before the rules.
    pub(super) fn needs_lookup(&self, arrival: &Arrival) -> bool {
        let (flow, name) = (&arrival.metadata, arrival.name_for_node.as_deref());
        flow.address.is_none()
            && name.is_some_and(|name| {
                let rule_set = self.router.rule_set();
                self.dns.is_in_hosts(name)
                    || if self.settings().is_enhanced {
                        rule_set.needs_lookup(flow)
                    } else {
                        rule_set.needs_address(flow)
                    }
            })
    }

    /// Finds the address for the rules. A name that has none here may still have one at the node.
    pub(super) async fn look_up(&self, arrival: &mut Arrival) {
        if let Some(name) = &arrival.name_for_node {
            let found = self.dns.addresses(name).await;
            arrival.metadata.address = found.unwrap_or_default().first().copied();
        }
    }

    /// The flow's own name, or else the one that we last answered with its address.
    pub(super) fn known(&self, flow: &Metadata) -> Option<Arc<str>> {
        (flow.name.clone()).or_else(|| self.router.name_of(flow.address?))
    }
}

/// Whether a node could look a sniffed name up. Devices also send words of their own there.
pub fn is_domain(name: &str) -> bool {
    name.contains('.') && is_host_name(name)
}
