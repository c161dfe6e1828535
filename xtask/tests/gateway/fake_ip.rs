//! Fake addresses: the node gets the name, and no stale address leads anywhere else.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use xtask::lab::*;

use crate::dns::nameserver;
use crate::rules::{counted, explain};
use crate::support::*;

const RANGES: &str = "fake-ip-range: 198.18.0.1/16, fake-ip-range6: 'fc00::/18'";
const RULES: &str = "rules: ['DOMAIN-SUFFIX,direct.example,DIRECT', 'MATCH,node']";
const FILE: &str = "/var/run/anytls-gateway/control.fake";

fn yaml(node: Node, keys: &str, rest: &str) -> String {
    let dns = format!("enable: true, ipv6: true, {}", nameserver());
    let dns = format!("dns: {{{dns}, enhanced-mode: fake-ip, {keys}}}");
    config(&[node], &format!("ipv6: true\n{dns}\n{rest}"))
}

fn both(lab: &Lab, name: &str) -> Dual {
    let found = lab.lan.resolve(&format!("{name} A {name} AAAA"));
    assert!(found.len() == 2 && !ORIGIN.contains(found[0]), "{found:?}");
    let (v4, v6) = (found[0], found[1]);
    Dual { v4, v6 }
}

#[track_caller]
fn assert_stands_for(lab: &Lab, server: &Server, address: IpAddr, name: &str) {
    let target = format!("{name}:{}", Service::Echo.port());
    let count = || server.targets().iter().filter(|it| **it == target).count();
    let before = count();
    lab.lan.echo(address).unwrap();
    assert_eq!(count(), before + 1, "{:?}", server.targets());
    lab.lan.udp_echo(address, 100).unwrap();
}

#[track_caller]
fn assert_refused(lab: &Lab, address: IpAddr) {
    let refused = lab.lan.connect((address, 443)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    let socket = lab.lan.udp_for(address);
    socket.connect((address, 443)).unwrap();
    socket.send(b"anyone?").unwrap();
    let refused = socket.recv(&mut [0]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
}

/// Counts what the router is about to forward to the ranges that these tests use.
fn watch_for_leaks(lab: &Lab) {
    lab.router.nft(
        "table inet leaks {
            counter fake {}
            chain out {
                type filter hook forward priority 0
                ip daddr { 10.0.0.0/8, 28.0.0.0/8, 198.18.0.0/15 } counter name fake
                ip6 daddr fc00::/7 counter name fake
            }
        }",
    );
}

fn has_leaked(lab: &Lab) -> bool {
    let counter = lab.router.sh("nft list counter inet leaks fake");
    !counter.contains("packets 0 ")
}

/// Sends a request for `host`, and returns whether an answer came and not a reset.
fn browse(lab: &Lab, address: IpAddr, host: &str) -> bool {
    let mut stream = lab.lan.connect((address, 80)).unwrap();
    let request = format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let read = stream.read_exact(&mut [0; 12]).map_err(|it| it.kind());
    assert!(matches!(read, Ok(()) | Err(ErrorKind::ConnectionReset)));
    read.is_ok()
}

#[test]
fn only_proxied_names_are_fake_and_only_the_node_looks_them_up() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let keys = format!("{RANGES}, listen: '0.0.0.0:1053', fake-ip-filter: [+.real.example]");
    let gateway = lab.gateway(&yaml(server.node(), &keys, RULES));
    let fake = both(&lab, "far.example");
    for address in fake {
        assert_stands_for(&lab, &server, address, "far.example");
    }
    let by_listener = lab
        .lan
        .resolve(&format!("-p 1053 @{} far.example", ROUTER.v4));
    assert_eq!(by_listener, [fake.v4]);
    assert_eq!(names.heard("far.example"), []);

    assert_eq!(lab.lan.resolve("www.direct.example"), [ORIGIN.v4]);
    let before = counted(&gateway, "proxied_flows");
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Direct);
    assert_eq!(counted(&gateway, "proxied_flows"), before);

    // The client is told a lie about a filtered name, and the node still gets the name.
    names.set("a.real.example", far(99));
    assert_eq!(lab.lan.resolve("a.real.example"), [far(99).v4]);
    lab.lan.echo(far(99).v4).unwrap();
    assert!(server.targets().contains(&"a.real.example:7001".into()));
}

#[test]
fn addresses_outlive_reloads_of_their_range_and_mode() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    watch_for_leaks(&lab);
    let gateway = lab.gateway(&yaml(server.node(), RANGES, RULES));
    let mut given: Vec<_> = both(&lab, "far.example").into_iter().collect();
    for (range, start) in [("28.0.0.1/8", "28."), ("10.0.0.0/8", "10.")] {
        let keys = format!("fake-ip-range: {range}");
        gateway.reload(&yaml(server.node(), &keys, RULES)).unwrap();
        given.extend(lab.lan.resolve("far.example"));
        assert!(given.last().unwrap().to_string().starts_with(start));
    }
    // Half of this range is the LAN itself.
    let wide = yaml(server.node(), "fake-ip-range: 192.0.2.0/23", RULES);
    gateway.reload(&wide).unwrap();
    let queries: Vec<_> = (0..12).map(|n| format!("{n}.example")).collect();
    let found = lab.lan.resolve(&queries.join(" "));
    assert_eq!(found.len(), 12);
    assert!(
        found
            .iter()
            .all(|it| it.to_string().starts_with("192.0.3."))
    );
    let _ssh = lab.router.listen((ROUTER.v4, 22));
    lab.lan.connect((ROUTER.v4, 22)).unwrap();

    gateway.reload(&config(&[server.node()], RULES)).unwrap();
    for address in given {
        assert_stands_for(&lab, &server, address, "far.example");
    }
    assert!(!has_leaked(&lab));
}

#[test]
fn addresses_survive_the_daemon_and_are_refused_while_it_is_gone() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    watch_for_leaks(&lab);
    let yaml = yaml(server.node(), RANGES, RULES);
    let mut gateway = lab.gateway(&yaml);
    let mut last = ORIGIN;
    for (name, signal) in [
        ("a.example", Signal::SIGKILL),
        ("b.example", Signal::SIGTERM),
    ] {
        last = both(&lab, name);
        let mut open = lab.lan.echo(last.v4).unwrap();
        wait_within(Duration::from_secs(1), "the addresses to be saved", || {
            let saved = lab.router.try_sh(&format!("grep -c {name} {FILE}"));
            saved.is_ok_and(|count| count.trim() == "2")
        });
        gateway.signal(signal);
        gateway.wait_exit();

        assert!(echo_on(&mut open, 10).is_err());
        last.into_iter().for_each(|it| assert_refused(&lab, it));
        assert_eq!(lab.lan.resolve(name), [ORIGIN.v4]);
        assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Direct);
        gateway = lab.gateway(&yaml);
        for address in last {
            assert_stands_for(&lab, &server, address, name);
        }
    }
    assert!(!has_leaked(&lab));

    gateway.stop();
    gateway.cli(&["cleanup"]).unwrap();
    let socket = lab.lan.udp_for(last.v4);
    socket.send_to(b"now it leaves", (last.v4, 9)).unwrap();
    wait_until("the counter to count", || has_leaked(&lab));
}

#[test]
fn after_a_reboot_a_stale_address_goes_by_its_sniffed_name_or_nowhere() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    lab.origins.serve_tcp(Service::Http, 80);
    watch_for_leaks(&lab);
    let forgetful = yaml(server.node(), "fake-ip-range: 198.18.0.0/24", RULES);
    let reboot = |gateway: Gateway, yaml: &str| {
        gateway.stop();
        lab.router.sh(&format!("rm {FILE}"));
        lab.gateway(yaml)
    };
    let gateway = lab.gateway(&forgetful);
    let stale = lab.lan.resolve("site21.example")[0];
    let gateway = reboot(gateway, &forgetful);

    assert_turned_away(&lab, (stale, 22));
    assert!(!browse(&lab, stale, "gadget"));
    let socket = lab.lan.udp_for(stale);
    socket.connect((stale, Service::Echo.port())).unwrap();
    socket.send(b"anyone?").unwrap();
    let refused = socket.recv(&mut [0]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    assert!(browse(&lab, stale, "site21.example"));
    // These two names would like the same address, and now the other is first to ask.
    assert_eq!(lab.lan.resolve("site30.example"), [stale]);
    assert!(browse(&lab, stale, "site21.example"));
    assert_eq!(server.targets(), ["site21.example:80"; 2]);

    let keeping = format!("{forgetful}profile: {{store-fake-ip: true}}");
    gateway.reload(&keeping).unwrap();
    let _gateway = reboot(gateway, &keeping);
    assert_stands_for(&lab, &server, stale, "site30.example");
    assert!(!has_leaked(&lab));
}

#[test]
fn a_fake_address_follows_its_group_and_the_address_rules() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let groups = "proxy-groups: [{name: way, type: select, proxies: [node, DIRECT]}]";
    let with = |rules| {
        yaml(
            server.node(),
            RANGES,
            &format!("{groups}\nrules: [{rules}]"),
        )
    };
    let gateway = lab.gateway(&with("'MATCH,way'"));
    names.set("home.example", ORIGIN_B);
    let [away, home] = ["far.example", "home.example"].map(|name| both(&lab, name).v4);
    let routes = |to| [lab.lan.route(to).unwrap(), lab.lan.udp_route(to).unwrap()];
    assert_eq!(routes(home), [Route::Tunnel; 2]);

    let rules = "'IP-CIDR,203.0.113.11/32,DIRECT', 'MATCH,way'";
    gateway.reload(&with(rules)).unwrap();
    assert_eq!(routes(home), [Route::Router; 2]);
    assert_eq!(routes(away), [Route::Tunnel; 2]);
    assert!(!names.routes("example").contains(&Route::Tunnel));
    assert!(!server.targets().concat().contains("203.0.113"));

    gateway.cli(&["nodes", "select", "way", "DIRECT"]).unwrap();
    assert_eq!(routes(away), [Route::Router; 2]);
}

#[test]
fn a_lie_matches_no_rule_that_its_name_has_passed_and_hosts_replace_the_name() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let rest = format!(
        "hosts: {{own.example: {}}}\nrules: ['IP-CIDR,{}/32,DIRECT,no-resolve', \
         'DOMAIN,own.example,node', 'IP-CIDR,{}/32,DIRECT', 'MATCH,node']",
        ORIGIN_C.v4,
        far(99).v4,
        ORIGIN_B.v4
    );
    let gateway = lab.gateway(&yaml(server.node(), RANGES, &rest));
    names.set("lie.example", far(99));
    let fake = both(&lab, "lie.example").v4;
    assert_stands_for(&lab, &server, fake, "lie.example");
    for asked in ["lie.example", &fake.to_string()] {
        let found = explain(&gateway, &[asked]);
        assert_eq!([&found["name"], &found["exit"]], ["lie.example", "node"]);
    }

    assert_eq!(lab.lan.resolve("own.example"), [ORIGIN_C.v4]);
    lab.lan.echo(ORIGIN_C.v4).unwrap();
    assert!(server.targets().contains(&format!("{}:7001", ORIGIN_C.v4)));
}

#[test]
fn one_socket_reaches_two_names_through_either_real_server() {
    let lab = Lab::new();
    let names = lab.name_server();
    names.set("b.example", ORIGIN_B);
    for address in ORIGIN {
        lab.origins.serve_udp(Service::Echo, (address, 5000));
    }
    for address in ORIGIN_B {
        lab.origins.serve_udp(Service::Peer, (address, 5000));
    }
    for peer in Peer::ALL {
        let server = lab.peer_server(peer);
        let gateway = lab.gateway(&yaml(server.node(), RANGES, RULES));
        let [a, b] = ["a.example", "b.example"].map(|name| both(&lab, name));
        for (a, b) in a.into_iter().zip(b) {
            let socket = lab.lan.udp_for(a);
            for (to, is_echo) in [(a, true), (b, false), (a, true)] {
                let (to, mut reply) = (SocketAddr::new(to, 5000), [0; 100]);
                socket.send_to(b"hello", to).unwrap();
                let (length, from) = socket.recv_from(&mut reply).unwrap();
                assert_eq!(
                    (from, &reply[..length] == b"hello"),
                    (to, is_echo),
                    "{peer:?}"
                );
            }
            udp_echo_on(&socket, b, 3000).unwrap();
            lab.lan.download(a, 100_000).unwrap();
        }
        gateway.stop();
    }
    let routes = names.routes("example");
    assert!(!routes.is_empty() && routes.iter().all(|it| *it == Route::Tunnel));
}
