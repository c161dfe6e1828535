//! The real programs, attached to nothing, for tests that hand them packets one at a time.

use std::net::{IpAddr, SocketAddr};

use anytls_common::datapath::Settings;
use anytls_common::rules::{Verdict, interface_tag};
use aya::maps::{Array, HashMap, MapData};

use super::RuleMaps;
use super::programs::Object;
use super::published::Published;
use crate::config::Network;

/// The kernel runs test packets as if they came in on `lo`.
const LOOPBACK: u32 = 1;

pub struct Rig {
    object: Object,
    published: Published,
    tags: HashMap<MapData, u32, u32>,
}

/// The first packet of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Opening {
    pub network: Network,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub mac: [u8; 6],
    pub interface: &'static str,
}

impl Rig {
    pub fn new() -> (Self, RuleMaps) {
        let mut object = Object::load().expect("root, to load the BPF programs");
        // With no daemon, only `block` makes the programs act on their verdicts.
        let settings = Settings {
            block: 1,
            ..Settings::default()
        };
        let mut map: Array<_, Settings> = object.take_map("anytls_settings").unwrap();
        map.set(0, settings, 0).unwrap();
        let maps = RuleMaps::new(&mut object).unwrap();
        let rig = Self {
            published: Published::new(&mut object).unwrap(),
            tags: object.take_map("anytls_lan_tags").unwrap(),
            object,
        };
        (rig, maps)
    }

    /// What the ingress program did with the packet, as its counters tell.
    pub fn verdict(&mut self, opening: &Opening) -> Verdict {
        let tag = interface_tag(opening.interface);
        self.tags.insert(LOOPBACK, tag, 0).unwrap();
        let before = self.counts();
        self.object.run_once("anytls_in", &opening.frame()).unwrap();
        let mut after = (0..).zip(self.counts());
        let grown = after.find(|(code, count)| *count > before[*code as usize]);
        Verdict::from_code(grown.expect("a verdict").0)
    }

    /// In the order of the verdicts' codes.
    fn counts(&self) -> [u64; 4] {
        let counters = self.published.counters().unwrap();
        [
            counters.direct_packets,
            counters.dropped_daemon_gone,
            counters.rejected_packets,
            counters.dropped_by_rule,
        ]
    }
}

impl Opening {
    fn frame(&self) -> Vec<u8> {
        let (protocol, rest) = match self.network {
            Network::Tcp => (6, [0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 1, 0, 0, 0, 0, 0]),
            Network::Udp => (17, [0, 20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        };
        let ip = match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let start = [8, 0, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, protocol, 0, 0];
                [&start[..], &from.octets(), &to.octets()].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let start = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 20, protocol, 64];
                [&start[..], &from.octets(), &to.octets()].concat()
            }
            _ => panic!("a packet has one family"),
        };
        let [from, to] = [self.source, self.destination].map(|end| end.port().to_be_bytes());
        [&[0; 6][..], &self.mac, &ip, &from, &to, &rest].concat()
    }
}
