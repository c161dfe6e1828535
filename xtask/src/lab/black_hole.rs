//! Silent packet loss between the router and the internet.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Host, Lab};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the router to the internet.
    Up,
    Down,
    Both,
}

/// Packets vanish until this is dropped.
#[must_use = "dropping it lets packets through again"]
pub struct BlackHole {
    host: Host,
    table: String,
}

impl Lab {
    /// Drops all TCP and UDP to or from `peer`, new connections included.
    pub fn black_hole(&self, direction: Direction, peer: SocketAddr) -> BlackHole {
        BlackHole::open(&self.internet, direction, peer, "0-65535")
    }

    /// Drops the router's present connections to `peer` and lets new ones through, as a NAT
    /// does that has forgotten them.
    pub fn black_hole_sessions(&self, direction: Direction, peer: SocketAddr) -> BlackHole {
        let ports = self.router.connections_to(peer);
        let ports: Vec<String> = ports.iter().map(u16::to_string).collect();
        // No connection has port 0, which keeps the set from being empty.
        let set = format!("{{ 0, {} }}", ports.join(", "));
        BlackHole::open(&self.internet, direction, peer, &set)
    }
}

impl BlackHole {
    fn open(host: &Host, direction: Direction, peer: SocketAddr, router_ports: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let table = format!("hole{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let (address, port) = (peer.ip(), peer.port());
        let family = if peer.is_ipv4() { "ip" } else { "ip6" };
        let chain = |hook: &str, interface: &str, far: char, near: char| {
            format!(
                "chain {hook}_hook {{
                    type filter hook {hook} priority 0
                    {interface} eth0 {family} {far}addr {address} meta l4proto {{ tcp, udp }} \
                    th {far}port {port} th {near}port {router_ports} drop
                }}\n"
            )
        };
        let up = chain("input", "iifname", 'd', 's');
        let down = chain("output", "oifname", 's', 'd');
        let chains = match direction {
            Direction::Up => up,
            Direction::Down => down,
            Direction::Both => up + &down,
        };
        host.nft(&format!("table inet {table} {{\n{chains}}}"));
        Self {
            host: host.clone(),
            table,
        }
    }
}

impl Drop for BlackHole {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.host.nft(&format!("delete table inet {}", self.table));
        }
    }
}
