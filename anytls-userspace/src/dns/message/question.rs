//! A question, and the query with which we ask it.

use std::net::IpAddr;

use domain::base::iana::{Class, Rtype};
use domain::base::{Header, HeaderCounts};
use ipnet::IpNet;

use super::record::name_text;

/// The largest UDP message that we invite, which no usual path has to fragment.
const EDNS_SIZE: u16 = 1232;
const CLIENT_SUBNET: u8 = 8;

/// All that an answer depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Question {
    /// The name in lower case, the type and the class, as on the wire.
    pub(super) wire: Box<[u8]>,
    pub(super) dnssec_ok: bool,
    pub(super) checking_disabled: bool,
    /// From a server's `ecs` option, never from a client.
    pub(super) subnet: Option<IpNet>,
}

impl Question {
    /// `None` if `name` is too long or has an empty label.
    pub fn new(name: &str, kind: Rtype) -> Option<Self> {
        let mut wire = Vec::new();
        for label in name.strip_suffix('.').unwrap_or(name).split('.') {
            wire.push(
                u8::try_from(label.len())
                    .ok()
                    .filter(|it| (1..64).contains(it))?,
            );
            wire.extend(label.bytes().map(|byte| byte.to_ascii_lowercase()));
        }
        wire.push(0);
        let fits = wire.len() <= 255;
        wire.extend(
            [kind.to_int(), Class::IN.to_int()]
                .map(u16::to_be_bytes)
                .as_flattened(),
        );
        fits.then(|| Self {
            wire: wire.into(),
            dnssec_ok: false,
            checking_disabled: false,
            subnet: None,
        })
    }

    /// The same question about another name.
    pub fn about(&self, name: &str) -> Option<Self> {
        Some(Self {
            wire: Self::new(name, self.kind())?.wire,
            ..*self
        })
    }

    /// Another question about the same name.
    pub fn of_kind(&self, kind: Rtype) -> Self {
        let mut question = self.clone();
        question.wire[self.wire.len() - 4..][..2].copy_from_slice(&kind.to_int().to_be_bytes());
        question
    }

    pub fn with_subnet(&self, subnet: IpNet) -> Self {
        Self {
            subnet: Some(subnet),
            ..self.clone()
        }
    }

    /// For rules and logs: bytes that no host name has become `?`.
    pub fn name(&self) -> String {
        name_text(self.wire_name())
    }

    pub fn wire_name(&self) -> &[u8] {
        &self.wire[..self.wire.len() - 4]
    }

    /// Whether its class is IN, the only one that has addresses.
    pub fn is_internet(&self) -> bool {
        self.wire.ends_with(&Class::IN.to_int().to_be_bytes())
    }

    pub fn kind(&self) -> Rtype {
        let at = self.wire.len() - 4;
        Rtype::from_int(u16::from_be_bytes([self.wire[at], self.wire[at + 1]]))
    }

    pub fn size(&self) -> usize {
        self.wire.len()
    }

    /// A query of our own, which carries nothing about the client that asked.
    pub fn encode(&self, id: u16) -> Vec<u8> {
        let mut header = Header::new();
        header.set_id(id);
        header.set_rd(true);
        header.set_ad(true);
        header.set_cd(self.checking_disabled);
        let mut wire = start(header, &self.wire);
        let options = self.subnet.map(subnet_option).unwrap_or_default();
        push_opt(&mut wire, self.dnssec_ok, 0, &options);
        wire
    }
}

/// A message with a question and no record yet.
pub(super) fn start(header: Header, question: &[u8]) -> Vec<u8> {
    let mut counts = HeaderCounts::new();
    counts.set_qdcount(1);
    [header.as_slice(), counts.as_slice(), question].concat()
}

pub(super) fn push_opt(wire: &mut Vec<u8>, dnssec_ok: bool, extended_code: u8, options: &[u8]) {
    let counts = HeaderCounts::for_message_slice_mut(wire);
    counts.set_arcount(counts.arcount().saturating_add(1));
    wire.push(0);
    wire.extend(
        [Rtype::OPT.to_int(), EDNS_SIZE]
            .map(u16::to_be_bytes)
            .as_flattened(),
    );
    wire.extend([extended_code, 0, u8::from(dnssec_ok) << 7, 0]);
    wire.extend(u16::try_from(options.len()).unwrap_or(0).to_be_bytes());
    wire.extend_from_slice(options);
}

/// As in RFC 7871.
fn subnet_option(subnet: IpNet) -> Vec<u8> {
    let (family, address) = match subnet.network() {
        IpAddr::V4(ip) => (1, ip.octets().to_vec()),
        IpAddr::V6(ip) => (2, ip.octets().to_vec()),
    };
    let (bits, bytes) = (subnet.prefix_len(), subnet.prefix_len().div_ceil(8));
    let head = [0, CLIENT_SUBNET, 0, 4 + bytes, 0, family, bits, 0];
    [&head, &address[..bytes.into()]].concat()
}
