//! The gateway under soak, and the three servers that it uses.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use crate::lab::{Gateway, Lab, Node, ORIGIN_C, Peer, PeerServer, Server, config, on_lan};

/// The LAN's devices, by the last part of their addresses.
pub const DEVICES: std::ops::Range<u8> = 10..18;

pub struct Rig<'a> {
    pub lab: &'a Lab,
    pub gateway: Gateway,
    pub endpoints: [SocketAddr; 3],
}

/// sing-box and mihomo take turns as the main node. The lab's own serves `ORIGIN_C`, over so few
/// sessions that streams must share them.
pub struct Servers {
    pub main: PeerServer,
    pub standby: PeerServer,
    pub own: Server,
}

impl<'a> Rig<'a> {
    pub fn start(lab: &'a Lab, binary: &Path, servers: &Servers) -> Self {
        for device in DEVICES {
            lab.lan.add_address("eth0", on_lan(device));
        }
        let nodes = [
            servers.main.node(),
            servers.standby.node(),
            servers.own.node(),
        ];
        Self {
            lab,
            gateway: lab
                .spawn_gateway_from(binary, &servers.config(), |_| {})
                .ready(),
            endpoints: nodes.each_ref().map(Node::endpoint),
        }
    }

    /// One origin behind each node in use.
    pub fn probes() -> [IpAddr; 2] {
        [crate::lab::ORIGIN.v4, ORIGIN_C.v4]
    }

    pub fn log_tail(&self) -> String {
        let log = self.gateway.log();
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }
}

impl Servers {
    /// Spares that each node in use keeps.
    pub const SPARES: u64 = 4;

    pub fn start(lab: &Lab) -> Self {
        Self {
            main: lab.peer_server(Peer::SingBox),
            standby: lab.peer_server(Peer::Mihomo),
            own: lab.server(),
        }
    }

    /// Timeouts are short, so that a run sees much expire and comes to rest soon.
    pub fn config(&self) -> String {
        let own = self.own.node().named("own").set("max-sessions", 8);
        let rest = format!(
            "udp-timeout: 3\nidle-session-timeout: 3\nidle-session-check-interval: 1\n\
             min-idle-session: {}\n\
             rules: ['IP-CIDR,{}/32,own', 'IP-CIDR6,{}/128,own', 'MATCH,node']",
            Self::SPARES,
            ORIGIN_C.v4,
            ORIGIN_C.v6
        );
        config(&[self.main.node(), own], &rest)
    }
}
