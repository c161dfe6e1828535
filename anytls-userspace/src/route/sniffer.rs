//! The `sniffer` section with its lists loaded.

use super::facts::{Fact, Facts};
use super::loader::Loader;
use super::matcher::{Matcher, Truth};
use crate::config::{self, Condition, Error, Network, SniffKind, SniffedProtocol};
use crate::flow::Metadata;

#[derive(Debug)]
pub struct Sniffer {
    protocols: Vec<SniffedProtocol>,
    for_unnamed: bool,
    for_answered: bool,
    forced: Matcher,
    skipped_names: Matcher,
    skipped_addresses: Matcher,
}

impl Sniffer {
    pub(super) fn load(config: &config::Sniffer, loader: &mut Loader<'_>) -> Result<Self, Error> {
        let mut load = |condition: &Condition| {
            let matcher = loader.matcher(condition);
            matcher.map_err(|error| error.at(config.line, "sniffer".into()))
        };
        Ok(Self {
            protocols: config.protocols.clone(),
            for_unnamed: config.for_unnamed,
            for_answered: config.for_answered,
            forced: load(&config.forced)?,
            skipped_names: load(&config.skipped_names)?,
            skipped_addresses: load(&config.skipped_addresses)?,
        })
    }

    /// Whether it applies to a flow whose destination is known as `name` so far.
    pub fn covers(&self, flow: &Metadata, name: Option<&str>) -> bool {
        let is_udp = flow.network == Network::Udp;
        let mut protocols = self.on_port(flow.port);
        let facts = Facts::of(flow, name.into());
        protocols.any(|it| (it.kind == SniffKind::Quic) == is_udp)
            && self.skipped_addresses.test(&facts) != Truth::Yes
            && match name {
                None => self.for_unnamed,
                Some(_) if flow.address.is_some() && self.for_answered => true,
                Some(_) => self.forced.test(&facts) == Truth::Yes,
            }
    }

    /// Whether a name that was sniffed from this flow counts for nothing.
    pub fn skips(&self, flow: &Metadata, sniffed: &str) -> bool {
        let facts = Facts::of(flow, Fact::Is(sniffed));
        let mut skipped = [&self.skipped_names, &self.skipped_addresses].into_iter();
        skipped.any(|it| it.test(&facts) == Truth::Yes)
    }

    /// Whether a name that was found in this way replaces the destination of a flow that it covers.
    pub fn overrides(&self, kind: SniffKind, port: u16) -> bool {
        self.on_port(port).any(|it| it.kind == kind && it.overrides)
    }

    fn on_port(&self, port: u16) -> impl Iterator<Item = &SniffedProtocol> {
        (self.protocols.iter()).filter(move |it| it.ports.iter().any(|it| it.contains(&port)))
    }
}
