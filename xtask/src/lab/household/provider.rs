//! A provider's node, and the subscription that leads to it.

use serde_json::json;

use super::censor::HONEST_RESOLVER;
use crate::lab::peer::wait_listening;
use crate::lab::{Dual, Host, ISP, Lab, PASSWORD, Peer, Process, far};

/// Sites see its IPv4 address. The IPv6 one is in its names' records, and leads nowhere.
pub const NODE_ADDRESS: Dual = far(200);
/// The subscription's name for it, and those in the README and the example configs.
pub const NODE_NAMES: [&str; 7] = [
    "edge.provider.example",
    "backup.example.com",
    "node.example.com",
    "osaka.example.com",
    "seattle.example.com",
    "seoul.example.com",
    "tokyo.example.com",
];
const PORT: u16 = 443;
/// The subscription's, and those in the README and the example configs.
const PASSWORDS: [&str; 4] = [PASSWORD, "PASSWORD", "change-me", "password"];

/// Starts sing-box on a host of its own, which has no IPv6 and asks the honest resolver.
pub fn start_node(lab: &Lab) -> Process {
    let (host, address) = (Host::new(), NODE_ADDRESS.v4);
    lab.internet.link("abroad", &host, "eth0");
    lab.internet.sysctl("net.ipv4.ip_forward", "1");
    // The internet holds every far address as its own, unless this table says otherwise.
    (lab.internet).ip(&format!("route add {address}/32 dev abroad table local"));
    host.sysctl("net.ipv6.conf.eth0.disable_ipv6", "1");
    host.ip(&format!(
        "address add {address}/32 dev eth0\nroute add default via {} dev eth0 onlink",
        ISP.v4
    ));
    let resolver = HONEST_RESOLVER.v4;
    host.sh(&format!("echo nameserver {resolver} > /etc/resolv.conf"));

    let identity = lab.ca.issue(&NODE_NAMES);
    let config = json!({
        "log": {"level": "error"},
        "dns": {"servers": [{"type": "udp", "server": resolver}]},
        "inbounds": [{
            "type": "anytls", "listen": address, "listen_port": PORT,
            "users": PASSWORDS.map(|password| json!({"password": password})),
            "tls": {
                "enabled": true,
                "certificate": identity.certificate_pem(), "key": identity.key_pem(),
            },
        }],
        "outbounds": [{"type": "direct"}],
    });
    let dir = lab.dir().join("node");
    std::fs::create_dir_all(&dir).expect("a writable lab folder");
    let node = Peer::SingBox.start(&host, &dir, &config);
    wait_listening(&node, &host, &format!("-lt sport {PORT}"));
    node
}

/// As panels write them: announcements that pose as nodes, then a mix of protocols.
pub fn subscription() -> String {
    let server = NODE_NAMES[0];
    let ss = |name: &str, server: &str| {
        json!({
            "name": name, "type": "ss", "server": server, "port": 8388,
            "cipher": "aes-128-gcm", "password": PASSWORD, "udp": true,
        })
    };
    let vmess = |name: &str| {
        json!({
            "name": name, "type": "vmess", "server": server, "port": 10086, "alterId": 0,
            "uuid": "00000000-0000-4000-8000-000000000001", "cipher": "auto", "network": "ws",
        })
    };
    let anytls = |name: &str, server: &str| {
        json!({
            "name": name, "type": "anytls", "server": server, "port": PORT, "udp": true,
            "password": PASSWORD, "sni": NODE_NAMES[0], "client-fingerprint": "chrome",
        })
    };
    let entries = [
        anytls("剩余流量：87.5 GB", "127.0.0.1"),
        ss("套餐到期：2031-01-01", "127.0.0.1"),
        ss("🇭🇰 香港 01", server),
        vmess("🇭🇰 香港 02"),
        anytls("🇭🇰 香港 03", server),
        vmess("🇯🇵 日本 01"),
        anytls("🇯🇵 日本 02", server),
        ss("🇺🇸 美国 01", server),
    ];
    let lines = entries.map(|entry| format!("  - {entry}\n"));
    format!("proxies:\n{}", lines.concat())
}
