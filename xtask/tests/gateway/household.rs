//! What the datapath's tests share: routers and LANs as people have them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use xtask::lab::*;

/// `ORIGIN_B` is direct, `ORIGIN_C` is rejected, and all else is proxied.
pub const SPLIT_RULES: &str = "rules:
  - IP-CIDR,203.0.113.11/32,DIRECT
  - IP-CIDR6,2001:db8:f::b/128,DIRECT
  - IP-CIDR,203.0.113.12/32,REJECT
  - IP-CIDR6,2001:db8:f::c/128,REJECT
  - MATCH,node";

/// How the programs attach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// tcx, where the kernel has it.
    Preferred,
    Clsact,
}

/// Both, except in emulated guests: those are slow, and have a kernel for each.
pub fn attachments() -> Vec<Attach> {
    match std::env::var_os("LAB_PREFERRED_ATTACH_ONLY") {
        Some(_) => vec![Attach::Preferred],
        None => vec![Attach::Preferred, Attach::Clsact],
    }
}

/// A lab with a server, before any gateway runs.
pub struct Home {
    pub lab: Lab,
    pub server: Server,
    /// The config's `lan.interfaces`.
    pub interfaces: &'static str,
    /// The other keys of `lan`, with commas between them.
    pub lan_keys: &'static str,
    pub on_failure: &'static str,
    pub attach: Attach,
}

impl Home {
    pub fn new(attach: Attach) -> Self {
        let lab = Lab::new();
        let server = lab.server();
        Self {
            lab,
            server,
            interfaces: LAN_INTERFACE,
            lan_keys: "",
            on_failure: "direct",
            attach,
        }
    }

    pub fn config(&self) -> String {
        let rest = format!("on-failure: {}\n{SPLIT_RULES}", self.on_failure);
        let usual = config(&[self.server.node()], &rest);
        let others = &usual[usual.find("proxies:").unwrap()..];
        format!(
            "lan: {{interfaces: [{}], {}}}\n{others}",
            self.interfaces, self.lan_keys
        )
    }

    pub fn spawn(&self) -> Gateway {
        self.lab.spawn_gateway(&self.config(), |command| {
            if self.attach == Attach::Clsact {
                command.env("ANYTLS_GATEWAY_ATTACH", "clsact");
            }
        })
    }

    #[track_caller]
    pub fn start(&self) -> Gateway {
        self.spawn().ready()
    }

    /// A field of `anytls_datapath`, over all CPUs.
    #[track_caller]
    pub fn counter(&self, name: &str) -> u64 {
        let entries = self.lab.router.bpf_map("anytls_datapath");
        let cpus = entries[0]["values"].as_array().unwrap();
        cpus.iter()
            .map(|cpu| cpu["value"][name].as_u64().unwrap())
            .sum()
    }

    /// Gives a link between the router and `device` the subnets `10.0.N.0/24` and
    /// `2001:db8:1:N::/64`, and returns the device's addresses.
    pub fn number(&self, interface: &str, device: &Host, its_interface: &str, subnet: u8) -> Dual {
        let (router, address) = (in_subnet(subnet, 1), in_subnet(subnet, 2));
        self.lab.router.add_address(interface, router);
        device.add_address(its_interface, address);
        device.default_route(router);
        self.lab
            .internet
            .ip(&format!("route replace 10.0.0.0/16 via {}", WAN.v4));
        address
    }

    /// A device on a link of its own to the router's `interface`.
    pub fn plug_in(&self, interface: &str, subnet: u8) -> Host {
        let device = Host::new();
        self.lab.router.link(interface, &device, "eth0");
        self.number(interface, &device, "eth0", subnet);
        device
    }

    /// A `wan0` with no link header, as a PPP link has. The Ethernet one must be gone.
    pub fn dial_up(&self) -> Tun {
        let link = (self.lab.router).tun(WAN_INTERFACE, &self.lab.internet, 1492);
        self.number_dial_up();
        link
    }

    /// Gives both ends of a point-to-point `wan0` their addresses and routes.
    pub fn number_dial_up(&self) {
        let Lab {
            router, internet, ..
        } = &self.lab;
        router.add_address(WAN_INTERFACE, WAN);
        internet.add_address(WAN_INTERFACE, ISP);
        internet.ip(&format!(
            "route replace 192.0.2.0/24 dev wan0
             route replace 2001:db8:1::/48 dev wan0
             route replace local 203.0.113.0/24 dev lo src {}",
            ISP.v4
        ));
        router.ip("route replace 0.0.0.0/0 dev wan0\nroute replace ::/0 dev wan0");
    }

    /// Makes the router a side router with one arm, and returns the main router beside it.
    pub fn move_aside(&self) -> Host {
        let Lab {
            lan,
            router,
            internet,
            ..
        } = &self.lab;
        let main = Host::new();
        router.ip("link delete lan0\nlink delete wan0");
        main.ip("link add br-lan up type bridge");
        for (port, device, name, address) in
            [("p0", router, "lan0", ROUTER), ("p1", lan, "eth0", CLIENT)]
        {
            main.link(port, device, name);
            main.ip(&format!("link set {port} master br-lan"));
            device.add_address(name, address);
        }
        main.link("wan0", internet, "eth0");
        main.add_address("br-lan", on_lan(254));
        main.add_address("wan0", WAN);
        internet.add_address("eth0", ISP);
        main.sysctl("net.ipv4.ip_forward", "1");
        // Its switch is only a switch, as on OpenWrt.
        main.sh("echo 0 > /proc/sys/net/bridge/bridge-nf-call-iptables || true");
        main.nft(
        "table ip stateful {
            chain out { type nat hook postrouting priority srcnat; oifname wan0 masquerade; }
            chain through { type filter hook forward priority 0; oifname wan0 ct state invalid drop; }
        }",
    );
        main.default_route(ISP);
        router.default_route(on_lan(254));
        lan.default_route(ROUTER);
        main
    }

    pub fn watch_for_leaks(&self) {
        self.lab.watch_for_leaks();
    }

    pub fn leaks(&self) -> u64 {
        self.lab.leaks()
    }

    /// OpenWrt's default firewall, with `drop_invalid` and a guest zone on `guest0`.
    pub fn load_fw4(&self, forward_first: &str) {
        self.lab.router.nft(&format!(
            "table inet fw4 {{
                chain input {{
                    type filter hook input priority filter; policy drop
                    iifname lo accept
                    ct state vmap {{ established : accept, related : accept, invalid : drop }}
                    tcp flags syn / fin,syn,rst,ack jump syn_flood
                    meta l4proto ipv6-icmp accept
                    iifname lan0 accept
                    jump refuse
                }}
                chain forward {{
                    type filter hook forward priority filter; policy drop
                    {forward_first}
                    ct state vmap {{ established : accept, related : accept, invalid : drop }}
                    jump user
                    iifname {{ lan0, guest0 }} oifname wan0 accept
                    ct status dnat accept
                    jump refuse
                }}
                chain user {{
                }}
                chain syn_flood {{
                    limit rate 25/second burst 50 packets return
                    drop
                }}
                chain refuse {{
                    meta l4proto tcp reject with tcp reset
                    reject
                }}
                chain srcnat {{
                    type nat hook postrouting priority srcnat
                    meta nfproto ipv4 oifname wan0 masquerade
                }}
            }}"
        ));
    }
}

pub fn in_subnet(subnet: u8, host: u8) -> Dual {
    Dual {
        v4: Ipv4Addr::new(10, 0, subnet, host).into(),
        v6: Ipv6Addr::new(0x2001, 0xdb8, 1, subnet.into(), 0, 0, 0, host.into()).into(),
    }
}

/// TCP and UDP to `origin` both go this way.
#[track_caller]
pub fn assert_route(device: &Host, origin: impl IntoIterator<Item = IpAddr>, route: Route) {
    for origin in origin {
        assert_eq!(device.route(origin).unwrap(), route, "TCP to {origin}");
        assert_eq!(device.udp_route(origin).unwrap(), route, "UDP to {origin}");
    }
}

/// All three verdicts of [`SPLIT_RULES`] hold for this device.
#[track_caller]
pub fn assert_served(device: &Host) {
    assert_route(device, ORIGIN, Route::Tunnel);
    assert_route(device, ORIGIN_B, Route::Direct);
    for origin in ORIGIN_C {
        assert_refused(device.route(origin));
        assert_refused(device.udp_route(origin));
    }
}

/// Bulk and large datagrams, which a wrong MTU would stop.
#[track_caller]
pub fn assert_carries_large_packets(device: &Host) {
    for origin in ORIGIN {
        device.download(origin, 300_000).unwrap();
        device.upload(origin, 300_000).unwrap();
        for length in [1400, 8000] {
            device.udp_echo(origin, length).unwrap();
        }
    }
}

#[track_caller]
pub fn assert_refused<T: std::fmt::Debug>(outcome: anyhow::Result<T>) {
    let error = outcome.unwrap_err();
    let kind = error.downcast_ref().map(std::io::Error::kind);
    assert_eq!(
        kind,
        Some(std::io::ErrorKind::ConnectionRefused),
        "{error:#}"
    );
}

/// Waits until the gateway has attached to `interface` this many times.
#[track_caller]
pub fn wait_serving(gateway: &Gateway, interface: &str, times: usize) {
    let line = format!("serving {interface} through");
    wait_until(&line, || gateway.log_lines(&line).len() >= times);
}

/// Tries TCP and UDP to the proxied origin, and expects no answer.
pub fn knock(lan: &Host) {
    for origin in ORIGIN {
        let to = SocketAddr::new(origin, Service::Echo.port());
        lan.udp_for(origin).send_to(b"a secret", to).unwrap();
        let attempt = lan.run(|| TcpStream::connect_timeout(&to, Duration::from_millis(10)));
        assert_eq!(attempt.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
    }
}

/// All that the gateway might change on the router, tcx aside.
pub fn host_state(home: &Home) -> String {
    home.lab.router.sh(
        "ip -o link; ip -o address; ip rule; ip -6 rule; ip route show table all
         tc qdisc; tc filter show dev lan0 ingress; tc filter show dev lan0 egress
         nft list ruleset; ls /sys/fs/bpf
         cd /proc/sys/net; grep -rs . ipv4/ip_forward ipv4/conf ipv6/conf || true",
    )
}

/// Waits until the gateway has attached to the routed `interface` this many times.
#[track_caller]
pub fn wait_watching(gateway: &Gateway, interface: &str, times: usize) {
    let line = format!("watching what leaves by {interface}");
    wait_until(&line, || gateway.log_lines(&line).len() >= times);
    // It is answered once the gateway has finished with the network.
    gateway.cli(&["reload"]).unwrap();
}

/// Waits until this many addresses of nodes are direct.
#[track_caller]
pub fn wait_exempt(lab: &Lab, count: usize) {
    wait_until("the nodes' exemptions", || {
        let dump = lab
            .router
            .sh("bpftool -j map dump pinned /sys/fs/bpf/anytls/anytls_servers");
        serde_json::from_str::<Vec<serde_json::Value>>(&dump)
            .unwrap()
            .len()
            == count
    });
}

/// The id of one of this gateway's maps. Its name alone would match those of other labs too.
#[track_caller]
pub fn map_id(lab: &Lab, gateway: &Gateway, name: &str) -> u64 {
    let infos = (lab.router).sh(&format!("cat /proc/{}/fdinfo/* || true", gateway.pid()));
    let is_named = |id: &u64| {
        let shown = lab.router.sh(&format!("bpftool map show id {id}"));
        shown.split_whitespace().any(|word| word == name)
    };
    let ids = numbers_after("map_id:", &infos);
    ids.into_iter().find(is_named).unwrap()
}

pub fn syn_retransmissions(host: &Host) -> u64 {
    kernel_counter(host, "TcpExtTCPSynRetrans")
}

pub fn kernel_counter(host: &Host, name: &str) -> u64 {
    numbers_after(name, &host.sh(&format!("nstat -asz {name}")))[0]
}

/// The number that follows each `label` in a tool's output.
pub fn numbers_after(label: &str, text: &str) -> Vec<u64> {
    let words: Vec<_> = text.split_whitespace().collect();
    let pairs = words.windows(2).filter(|pair| pair[0] == label);
    pairs.filter_map(|pair| pair[1].parse().ok()).collect()
}
