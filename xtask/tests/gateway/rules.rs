//! Rules, as LAN devices meet them.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use xtask::lab::*;
use xtask::shell;

use crate::support::*;

/// These rules, and the node for the rest.
pub fn with_rules(server: &Server, rules: &[String], more: &str) -> String {
    let rules = [rules, &["MATCH,node".to_owned()]].concat();
    config(
        &[server.node()],
        &format!("rules: {}\n{more}", json!(rules)),
    )
}

fn to_both(origin: Dual, target: &str) -> Vec<String> {
    let rule = |address| format!("IP-CIDR,{address},{target}");
    origin.into_iter().map(rule).collect()
}

/// TCP and UDP, on both families.
#[track_caller]
pub fn assert_route(client: &Host, origin: Dual, expected: Route) {
    for address in origin {
        assert_eq!(client.route(address).unwrap(), expected, "TCP to {address}");
        let udp = client.udp_route(address).unwrap();
        assert_eq!(udp, expected, "UDP to {address}");
    }
}

pub fn explain(gateway: &Gateway, arguments: &[&str]) -> Value {
    let printed = gateway.cli(&[&["explain", "--json"], arguments].concat());
    serde_json::from_str(&printed.unwrap()).unwrap()
}

pub fn counted(gateway: &Gateway, counter: &str) -> u64 {
    gateway.status()["datapath"][counter].as_u64().unwrap()
}

#[test]
fn direct_and_rejected_flows_never_reach_the_daemon() {
    let lab = Lab::new();
    let server = lab.server();
    let targets = [
        (ORIGIN, "DIRECT"),
        (ORIGIN_B, "REJECT"),
        (ORIGIN_C, "REJECT-DROP"),
    ];
    let rules = targets.map(|(origin, target)| to_both(origin, target));
    let gateway = lab.gateway(&with_rules(&server, &rules.concat(), ""));

    // A daemon that is stopped in its tracks can have no part in it.
    gateway.signal(Signal::SIGSTOP);
    let send = |to: IpAddr| {
        let socket = lab.lan.udp_for(to);
        socket.connect((to, Service::Echo.port())).unwrap();
        socket.send(b"hello").unwrap();
        socket
    };
    let dropped = [ORIGIN_C.v4, ORIGIN_C.v6].map(send);
    for address in ORIGIN {
        assert!(CLIENT.contains(lab.lan.seen_by(address).unwrap().ip()));
        assert!(CLIENT.contains(lab.lan.udp_seen_by(address).unwrap().ip()));
    }
    for address in ORIGIN_B {
        let tcp = lab.lan.connect((address, Service::Echo.port()));
        assert_eq!(tcp.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        let udp = send(address).recv(&mut [0; 8]);
        assert_eq!(udp.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    for socket in dropped {
        socket.set_nonblocking(true).unwrap();
        let silence = socket.recv(&mut [0; 8]).unwrap_err();
        assert_eq!(silence.kind(), ErrorKind::WouldBlock);
    }
    gateway.signal(Signal::SIGCONT);
    assert_eq!(counted(&gateway, "dropped_by_rule"), 2);
    assert_eq!(counted(&gateway, "proxied_packets"), 0);
    assert_eq!(lab.lan.route(far(20).v4).unwrap(), Route::Tunnel);
}

#[test]
fn a_device_is_known_by_its_mac_in_the_kernel_and_in_the_daemon() {
    let lab = Lab::new();
    let (usual, special) = (lab.server(), lab.server());
    let rules = "rules: ['SRC-MAC,02:00:5e:00:53:01,DIRECT', 'SRC-MAC,02:00:5e:00:53:02,special', \
        'MATCH,node']";
    let nodes = [usual.node(), special.node().named("special")];
    let gateway = lab.gateway(&config(&nodes, rules));
    let take_mac = |last: u8| {
        (lab.lan).ip(&format!("link set eth0 address 02:00:5e:00:53:0{last}"));
        lab.router.ip("neighbour flush dev lan0");
    };
    let exit = || lab.lan.seen_by(ORIGIN.v4).unwrap().ip();

    assert_eq!(exit(), usual.address().v4);
    take_mac(1);
    assert_route(&lab.lan, ORIGIN, Route::Direct);
    let found = explain(&gateway, &["203.0.113.10", "--from", "192.0.2.2"]);
    assert_eq!(found["rule"], "SRC-MAC,02:00:5e:00:53:01,DIRECT");
    take_mac(2);
    assert_eq!(exit(), special.address().v4);
}

#[test]
fn an_interface_is_known_by_its_name_even_when_it_is_made_anew() {
    let lab = Lab::new();
    let server = lab.server();
    let rules = ["AND,((IN-NAME,guest0),(NETWORK,tcp)),REJECT".to_owned()];
    let yaml = with_rules(&server, &rules, "").replace("[lan0]", "[lan0, guest0]");
    let gateway = lab.gateway(&yaml);
    let guest = Host::new();
    for round in 1..=2 {
        lab.router.link("guest0", &guest, "eth0");
        lab.router.ip("address add 10.9.0.1/24 dev guest0");
        guest.ip("address add 10.9.0.2/24 dev eth0\nroute add default via 10.9.0.1");
        wait_until("the guest interface to be served", || {
            gateway.log_lines("serving guest0").len() >= round
        });
        let refusal = guest.connect((ORIGIN.v4, Service::Echo.port()));
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!(guest.udp_route(ORIGIN.v4).unwrap(), Route::Tunnel);
        assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel);
        lab.router.ip("link delete guest0");
    }
}

#[test]
fn open_flows_keep_their_verdict_when_the_rules_turn_around() {
    let lab = Lab::new();
    let server = lab.server();
    let direct_to = |origin| with_rules(&server, &to_both(origin, "DIRECT"), "");
    let gateway = lab.gateway(&direct_to(ORIGIN));
    let seen = |socket: &std::net::UdpSocket| {
        let mut line = [0; 64];
        socket.send(b"?").unwrap();
        let length = socket.recv(&mut line).unwrap();
        line[..length].to_vec()
    };
    let flows = [ORIGIN.v4, ORIGIN_B.v4].map(|origin| {
        let udp = lab.lan.udp_for(origin);
        udp.connect((origin, Service::Peer.port())).unwrap();
        (lab.lan.echo(origin).unwrap(), seen(&udp), udp)
    });

    gateway.reload(&direct_to(ORIGIN_B)).unwrap();
    assert_route(&lab.lan, ORIGIN, Route::Tunnel);
    assert_route(&lab.lan, ORIGIN_B, Route::Direct);
    for (mut tcp, before, udp) in flows {
        echo_on(&mut tcp, 100).unwrap();
        assert_eq!(seen(&udp), before);
    }
}

/// Checks `routes` without pause while the two configs take turns.
pub fn reload_under_traffic(
    lab: &Lab,
    gateway: &Gateway,
    configs: &[String; 2],
    routes: &[(Dual, Route)],
) {
    let is_done = AtomicBool::new(false);
    at_once(2, |role| {
        if role == 0 {
            let outcome = (0..50).try_for_each(|n| gateway.reload(&configs[n % 2]).map(drop));
            is_done.store(true, Relaxed);
            return outcome.unwrap();
        }
        let mut rounds = 0;
        while !is_done.load(Relaxed) && rounds < 500 {
            for (origin, expected) in routes {
                assert_route(&lab.lan, *origin, *expected);
            }
            rounds += 1;
        }
        assert!(rounds > 1);
    });
}

#[test]
fn fifty_reloads_under_traffic_misroute_nothing() {
    let lab = Lab::new();
    let server = lab.server();
    // The same verdicts by opposite means, so that any mixture of the two would show.
    let inverse = [
        to_both(ORIGIN_B, "node"),
        vec!["DST-PORT,1-65535,DIRECT".into()],
    ];
    let configs = [to_both(ORIGIN, "DIRECT"), inverse.concat()];
    let configs = configs.map(|rules| with_rules(&server, &rules, ""));
    let gateway = lab.gateway(&configs[1]);
    let routes = [(ORIGIN, Route::Direct), (ORIGIN_B, Route::Tunnel)];
    reload_under_traffic(&lab, &gateway, &configs, &routes);
}

#[test]
fn a_rule_that_cannot_be_loaded_leaves_the_old_ones_in_force() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&with_rules(&server, &to_both(ORIGIN, "DIRECT"), ""));
    lab.write("geoip.dat", "<html>");
    let broken = with_rules(&server, &["GEOIP,cn,REJECT".into()], "");
    let error = format!("{:#}", gateway.reload(&broken).unwrap_err());
    assert!(
        error.contains("`GEOIP,cn,REJECT`") && error.contains("damaged"),
        "{error}"
    );
    assert_route(&lab.lan, ORIGIN, Route::Direct);
}

#[test]
fn the_example_runs_on_the_real_data_and_explains_itself() {
    let lab = Lab::new();
    let example = std::fs::read_to_string(shell::root().join("configs/split-routing.yaml"));
    let example = (example.unwrap().replace("br-lan", LAN_INTERFACE))
        .replace("1.1.1.1", &RESOLVER.v4.to_string())
        .replace("223.5.5.5", &RESOLVER.v4.to_string())
        .replace(
            "/usr/share/v2ray/geosite.dat",
            tools::geosite().to_str().unwrap(),
        )
        .replace(
            "/usr/share/v2ray/geoip.dat",
            tools::geoip().to_str().unwrap(),
        );
    let gateway = lab.gateway(&example);
    let file = gateway.config_path().to_str().unwrap();
    #[rustfmt::skip]
    let cases: [(&[&str], _, _); 7] = [
        (&["doubleclick.net"], json!("GEOSITE,category-ads-all,REJECT"), "REJECT"),
        (&["www.baidu.com", "--address", "198.18.0.1"], json!("GEOSITE,cn,DIRECT"), "DIRECT"),
        (&["https://WWW.google.com/x", "--address", "1.0.1.1"], json!("GEOSITE,geolocation-!cn,abroad"), "abroad"),
        (&["[2400:3200::1]:22", "--udp"], json!("GEOIP,CN,DIRECT"), "DIRECT"),
        (&["198.18.0.1:22"], json!("MATCH,abroad"), "abroad"),
        (&["198.18.0.1", "--interface", "br-guest"], json!("IN-NAME,br-guest,DIRECT"), "DIRECT"),
        (&["192.168.7.1"], Value::Null, "DIRECT"),
    ];
    for (arguments, rule, target) in cases {
        let found = explain(&gateway, arguments);
        assert_eq!((&found["rule"], &found["target"]), (&rule, &json!(target)));
    }
    let text = gateway.cli(&["explain", "1.0.1.1:22", "-c", file]).unwrap();
    assert!(text.contains("GEOIP,CN,DIRECT (number 11)"), "{text}");
    assert!(text.contains("decided by: kernel"), "{text}");
}
