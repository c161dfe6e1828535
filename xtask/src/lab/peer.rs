//! sing-box and mihomo: as independent servers, and as gateways to compare with.

use std::fs;
use std::ops::Deref;
use std::path::Path;

use serde_json::{Value, json};

use super::{
    Dual, Host, LAN_INTERFACE, Lab, NODE_NAME, NODE_PORT, Node, PASSWORD, Process, RESOLVER,
    ROUTER, tools, wait_until,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    SingBox,
    Mihomo,
}

/// Environment variables, by name and value.
type Variables = &'static [(&'static str, &'static str)];

/// An AnyTLS server on the internet, on both families.
pub struct PeerServer {
    process: Process,
    node: Node,
    start: Box<dyn Fn() -> Process + Send + Sync>,
}

/// A tproxy gateway on the router. Its rules go when it is dropped.
pub struct PeerGateway {
    process: Process,
    router: Host,
}

impl Lab {
    pub fn peer_server(&self, peer: Peer) -> PeerServer {
        self.peer_server_with(peer, |_| {})
    }

    /// Like [`Self::peer_server`], after `adjust` has changed each listener's settings.
    pub fn peer_server_with(&self, peer: Peer, adjust: impl Fn(&mut Value)) -> PeerServer {
        self.start_server(peer, &[], adjust)
    }

    /// A server that sees no AES instructions in its processor, and so chooses ChaCha20.
    pub fn chacha_server(&self, peer: Peer) -> PeerServer {
        self.start_server(peer, &[("GODEBUG", "cpu.aes=off")], |_| {})
    }

    fn start_server(
        &self,
        peer: Peer,
        variables: Variables,
        adjust: impl Fn(&mut Value),
    ) -> PeerServer {
        let address = self.next_server_address();
        let dir = self.dir().join(format!("server-{}", address.v4));
        let identity = self.ca.issue(&[NODE_NAME]);
        let (certificate, key) = (dir.join("certificate.pem"), dir.join("key.pem"));
        fs::create_dir_all(&dir)
            .and_then(|()| fs::write(&certificate, identity.certificate_pem()))
            .and_then(|()| fs::write(&key, identity.key_pem()))
            .expect("a writable lab folder");

        let config = peer.server_config(address, &certificate, &key, adjust);
        let host = self.internet.clone();
        let start = move || {
            let process = peer.start_with(variables, &host, &dir, &config);
            for address in address {
                let filter = format!("-lt src '[{address}]:{NODE_PORT}'");
                wait_listening(&process, &host, &filter);
            }
            process
        };
        PeerServer {
            process: start(),
            node: Node::new(address, self.ca.path()),
            start: Box::new(start),
        }
    }

    /// Sends the LAN's TCP and UDP for far IPv4 addresses through `node`.
    pub fn peer_gateway(&self, peer: Peer, node: &Node) -> PeerGateway {
        self.capture_for(peer, &peer.gateway_config(Some(node), self))
    }

    /// Also answers the LAN's queries to the router with fake addresses.
    pub fn fake_ip_peer_gateway(&self, peer: Peer, node: &Node) -> PeerGateway {
        let mut config = peer.gateway_config(Some(node), self);
        match peer {
            Peer::SingBox => {
                let dns = json!({"type": "direct", "listen": ROUTER.v4, "listen_port": 53});
                config["inbounds"] = json!([config["inbounds"][0], dns]);
                config["route"] = json!({
                    "rules": [{"port": 53, "action": "hijack-dns"}],
                    "default_domain_resolver": "real",
                });
                config["dns"] = json!({
                    "servers": [
                        {"tag": "real", "type": "udp", "server": RESOLVER.v4},
                        {"tag": "fake", "type": "fakeip", "inet4_range": FAKE_RANGE},
                    ],
                    "rules": [{"query_type": ["A"], "server": "fake"}],
                });
            }
            Peer::Mihomo => {
                config["dns"] = json!({
                    "enable": true, "listen": format!("{}:53", ROUTER.v4),
                    "enhanced-mode": "fake-ip", "fake-ip-range": FAKE_RANGE,
                    "nameserver": [RESOLVER.v4],
                });
            }
        }
        let gateway = self.capture_for(peer, &config);
        wait_listening(&gateway, &self.router, "-lu sport 53");
        gateway
    }

    /// mihomo on a config of the caller's, which must have it give out fake addresses.
    pub fn mihomo_gateway_on(&self, mut config: Value) -> PeerGateway {
        config["tproxy-port"] = json!(TPROXY_PORT);
        config["dns"]["listen"] = json!(format!("{}:53", ROUTER.v4));
        let gateway = self.capture_for(Peer::Mihomo, &config);
        wait_listening(&gateway, &self.router, "-lu sport 53");
        gateway
    }

    /// Takes the same traffic, and dials its destinations itself.
    pub fn direct_peer_gateway(&self, peer: Peer) -> PeerGateway {
        self.capture_for(peer, &peer.gateway_config(None, self))
    }

    fn capture_for(&self, peer: Peer, config: &Value) -> PeerGateway {
        let dir = self.dir().join(format!("gateway-{peer:?}"));
        fs::create_dir_all(&dir).expect("a writable lab folder");
        let process = peer.start(&self.router, &dir, config);
        for protocol in ['t', 'u'] {
            let filter = format!("-l{protocol} sport {TPROXY_PORT}");
            wait_listening(&process, &self.router, &filter);
        }
        let router = self.router.clone();
        router.ip("rule add fwmark 1 table 100\nroute add local 0.0.0.0/0 dev lo table 100");
        router.nft(&format!(
            "table ip peer {{
                chain capture {{
                    type filter hook prerouting priority mangle
                    iifname {LAN_INTERFACE} ip daddr {{ 203.0.113.0/24, {FAKE_RANGE} }} \
                    meta l4proto {{ tcp, udp }} tproxy to :{TPROXY_PORT} meta mark set 1 accept
                }}
            }}"
        ));
        PeerGateway { process, router }
    }
}

impl Peer {
    pub const ALL: [Self; 2] = [Self::SingBox, Self::Mihomo];

    /// Runs it with any config; JSON is YAML too. `dir` is its working folder.
    pub fn start(self, host: &Host, dir: &Path, config: &Value) -> Process {
        self.start_with(&[], host, dir, config)
    }

    fn start_with(self, variables: Variables, host: &Host, dir: &Path, config: &Value) -> Process {
        let path = dir.join("config.json");
        fs::write(&path, config.to_string()).expect("a writable folder");
        let (dir, path) = (dir.to_string_lossy(), path.to_string_lossy());
        let (program, args): (_, &[&str]) = match self {
            Self::SingBox => (tools::sing_box(), &["run", "-D", &dir, "-c", &path]),
            Self::Mihomo => (tools::mihomo(), &["-d", &dir, "-f", &path]),
        };
        let mut command = host.command(program);
        command.args(args).envs(variables.iter().copied());
        Process::spawn(command)
    }

    fn server_config(
        self,
        address: Dual,
        certificate: &Path,
        key: &Path,
        adjust: impl Fn(&mut Value),
    ) -> Value {
        let listeners = address.into_iter().map(|address| match self {
            Self::SingBox => json!({
                "type": "anytls", "listen": address, "listen_port": NODE_PORT,
                "users": [{"password": PASSWORD}],
                "tls": {"enabled": true, "certificate_path": certificate, "key_path": key},
            }),
            Self::Mihomo => json!({
                "name": address, "type": "anytls", "listen": address, "port": NODE_PORT,
                "users": {"lab": PASSWORD}, "certificate": certificate, "private-key": key,
            }),
        });
        let mut listeners: Vec<Value> = listeners.collect();
        listeners.iter_mut().for_each(adjust);
        match self {
            Self::SingBox => json!({
                "log": {"level": "error"},
                "inbounds": listeners,
                // By default it refuses to send a datagram that needs fragments.
                "outbounds": [{"type": "direct", "udp_fragment": true}],
            }),
            Self::Mihomo => json!({
                "log-level": "error", "ipv6": true, "mode": "direct", "listeners": listeners,
            }),
        }
    }

    fn gateway_config(self, node: Option<&Node>, lab: &Lab) -> Value {
        let outbound = node.map(|node| self.outbound(node, lab));
        match self {
            Self::SingBox => json!({
                "log": {"level": "error"},
                "inbounds": [{"type": "tproxy", "listen": "0.0.0.0", "listen_port": TPROXY_PORT}],
                "outbounds": [outbound.unwrap_or(json!({"type": "direct"}))],
            }),
            Self::Mihomo => json!({
                "log-level": "error", "tproxy-port": TPROXY_PORT, "allow-lan": true,
                "find-process-mode": "off",
                "tls": {"custom-certifactes": [fs::read_to_string(lab.ca.path()).ok()]},
                "proxies": outbound.as_slice(),
                "rules": [node.map_or("MATCH,DIRECT", |_| "MATCH,node")],
            }),
        }
    }

    fn outbound(self, node: &Node, lab: &Lab) -> Value {
        let (server, ca) = (node.endpoint(), lab.ca.path());
        let mut outbound = match self {
            Self::SingBox => json!({
                "type": "anytls", "server": server.ip(), "server_port": server.port(),
                "password": PASSWORD,
                "tls": {"enabled": true, "server_name": NODE_NAME, "certificate_path": ca},
            }),
            Self::Mihomo => json!({
                "name": "node", "type": "anytls", "server": server.ip(), "port": server.port(),
                "password": PASSWORD, "sni": NODE_NAME, "udp": true,
            }),
        };
        for key in ["idle-session-timeout", "idle-session-check-interval"] {
            match (self, node.get(key)) {
                (Self::SingBox, Some(it)) => {
                    outbound[key.replace('-', "_")] = json!(format!("{it}s"));
                }
                (Self::Mihomo, Some(it)) => outbound[key] = it.clone(),
                (_, None) => {}
            }
        }
        outbound
    }
}

impl PeerServer {
    pub fn node(&self) -> Node {
        self.node.clone()
    }

    /// Kills it, and starts it again.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = (self.start)();
    }
}

impl Deref for PeerServer {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Deref for PeerGateway {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for PeerGateway {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.router.nft("delete table ip peer");
            self.router
                .ip("rule del fwmark 1 table 100\nroute flush table 100");
        }
    }
}

pub(super) fn wait_listening(process: &Process, host: &Host, filter: &str) {
    wait_until("a peer to listen", || {
        assert_eq!(process.exit_status(), None, "the peer ended");
        !host.ss(filter).is_empty()
    });
}

const TPROXY_PORT: u16 = 7893;
const FAKE_RANGE: &str = "198.18.0.0/16";
