//! DNS queries that LAN devices send to outside resolvers, and the servers that we ask.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use xtask::lab::*;

use crate::support::*;

/// An outside resolver at which nothing listens, so an answer from it is ours.
const ELSEWHERE: Dual = far(8);

/// A gateway with DNS, that sends `direct.example` direct and rejects `ads.example`.
pub fn with_dns(node: Node, keys: &str) -> String {
    let rules =
        "['DOMAIN-SUFFIX,direct.example,DIRECT', 'DOMAIN,ads.example,REJECT', 'MATCH,node']";
    config(
        &[node],
        &format!("dns: {{enable: true, {keys}}}\nrules: {rules}"),
    )
}

pub fn nameserver() -> String {
    format!("nameserver: [{}]", RESOLVER.v4)
}

fn start(more: &str) -> (Lab, Server, NameServer, Gateway) {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let gateway = lab.gateway(&with_dns(
        server.node(),
        &format!("{}, {more}", nameserver()),
    ));
    (lab, server, names, gateway)
}

/// Checks an answer to [`dns_query`], and returns its id.
fn id_of(answer: &[u8]) -> u16 {
    let address = IpAddr::from(*answer.last_chunk::<4>().unwrap());
    assert_eq!((answer[3] & 0xf, address), (0, ORIGIN.v4));
    u16::from_be_bytes([answer[0], answer[1]])
}

/// Sends every query before reading any answer.
pub fn ask_over_udp(lab: &Lab, resolver: IpAddr, queries: &[Vec<u8>]) -> BTreeSet<u16> {
    let (socket, to) = (lab.lan.udp_for(resolver), SocketAddr::new(resolver, 53));
    for query in queries {
        socket.send_to(query, to).unwrap();
    }
    let receive = |_| {
        let mut answer = [0; 512];
        let (length, from) = socket.recv_from(&mut answer).unwrap();
        assert_eq!(from, to);
        id_of(&answer[..length])
    };
    queries.iter().map(receive).collect()
}

fn ask_over_tcp(lab: &Lab, resolver: IpAddr, queries: &[Vec<u8>]) -> BTreeSet<u16> {
    let mut stream = lab.lan.connect((resolver, 53)).unwrap();
    for query in queries {
        stream
            .write_all(&[0, query.len().try_into().unwrap()])
            .unwrap();
        stream.write_all(query).unwrap();
    }
    let receive = |_| {
        let mut length = [0; 2];
        stream.read_exact(&mut length).unwrap();
        let mut answer = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut answer).unwrap();
        id_of(&answer)
    };
    queries.iter().map(receive).collect()
}

#[test]
fn a_thousand_proxied_names_are_answered_and_none_leaks() {
    let (lab, server, names, gateway) = start("cache-max-size: 64");
    for round in 0..20 {
        let resolver = [ELSEWHERE.v4, ELSEWHERE.v6][round % 2];
        let ask = [ask_over_udp, ask_over_tcp][round / 2 % 2];
        let query = |id| dns_query(id, &format!("{round}-{id}.proxied.example"));
        let queries: Vec<_> = (0..50).map(query).collect();
        assert_eq!(ask(&lab, resolver, &queries), (0..50).collect());
    }
    let heard = names.heard("proxied.example");
    assert!(heard.iter().all(|it| it.route == Route::Tunnel));
    assert_eq!(
        heard
            .iter()
            .map(|it| &it.name)
            .collect::<BTreeSet<_>>()
            .len(),
        1000
    );

    gateway.wait_stat("active_streams", 0);
    assert!(server.sessions().len() < 100, "queries share sessions");
    let report = &gateway.status()["dns"];
    assert_eq!(
        (&report["queries"], &report["cache_limit"]),
        (&1000.into(), &64.into())
    );
    assert!((32..=64).contains(&report["cache_entries"].as_u64().unwrap()));
}

#[test]
fn each_name_goes_to_its_own_servers_by_its_own_exit() {
    let [direct_at, policy_at] = [far(54), far(55)];
    let (lab, _server, general, _gateway) = start(&format!(
        "ipv6: false, direct-nameserver: ['{}'], nameserver-policy: {{\
         '+.work.example,work.direct.example': {policy}, 'clear.work.example': '{policy}#DIRECT', \
         gone.example: 'rcode://name_error'}}",
        direct_at.v6,
        policy = policy_at.v4,
    ));
    let (direct, policy) = (lab.name_server_at(direct_at), lab.name_server_at(policy_at));
    for (name, asked, route) in [
        ("proxied.example", &general, Route::Tunnel),
        ("a.direct.example", &direct, Route::Router),
        ("a.work.example", &policy, Route::Tunnel),
        ("work.direct.example", &policy, Route::Router),
        ("clear.work.example", &policy, Route::Router),
    ] {
        assert_eq!(lab.lan.resolve(&name.to_uppercase()), [ORIGIN.v4]);
        assert_eq!(asked.routes(name).first(), Some(&route), "{name}");
    }
    for (question, status) in [
        ("ads.example", "NOERROR"),
        ("AAAA v6.example", "NOERROR"),
        ("gone.example", "NXDOMAIN"),
        ("+edns=1 +noednsnegotiation new.example", "BADVERS"),
    ] {
        let printed = lab.lan.dig(question);
        assert!(
            printed.contains(status) && printed.contains("ANSWER: 0"),
            "{printed}"
        );
    }
    assert_eq!(general.heard("example"), general.heard("proxied.example"));
}

#[test]
fn every_protocol_works_directly_and_through_the_node() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    server.set(|it| it.hosts = [(NAME_SERVER_NAME.into(), RESOLVER)].into());
    let yaml = |url: &str| {
        let keys = format!(
            "nameserver: ['{url}'], default-nameserver: [{}]",
            RESOLVER.v4
        );
        with_dns(server.node(), &keys)
    };
    let gateway = lab.spawn_gateway(&yaml("system"), |command| {
        command.env("SSL_CERT_FILE", lab.ca.path());
    });
    let gateway = gateway.ready();
    for (index, (protocol, url)) in [
        ("udp", "system".into()),
        ("tcp", format!("tcp://[{}]", RESOLVER.v6)),
        ("tls", format!("tls://{}", RESOLVER.v4)),
        ("tls", format!("tls://{NAME_SERVER_NAME}")),
        (
            "https",
            format!("https://{NAME_SERVER_NAME}:8443/dns-query"),
        ),
        (
            "tls",
            format!("tls://[{}]#skip-cert-verify=true", RESOLVER.v6),
        ),
    ]
    .into_iter()
    .enumerate()
    {
        gateway.reload(&yaml(&url)).unwrap();
        for (zone, route) in [("direct", Route::Router), ("proxied", Route::Tunnel)] {
            let name = format!("{index}.{zone}.example");
            let both = format!("a.{name} A b.{name} AAAA");
            assert_eq!(lab.lan.resolve(&both), [ORIGIN.v4, ORIGIN.v6], "{url}");
            let heard = names.heard(&name);
            assert!(heard.iter().all(|it| it.route == route), "{heard:?}");
            assert_eq!(heard[0].protocol, protocol);
        }
    }

    // The certificate is not for this address.
    gateway
        .reload(&yaml(&format!("tls://[{}]", RESOLVER.v6)))
        .unwrap();
    assert!(lab.lan.dig("forged.example").contains("SERVFAIL"));
    assert!(gateway.wait_log("DNS queries fail").contains("certificate"));
    assert_eq!(names.heard("forged.example"), []);
}

#[test]
fn a_dead_server_and_a_node_without_udp_are_worked_around() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    lab.origins.serve_udp(Service::Recorder, (ORIGIN.v4, 53));
    let keys = format!(
        "nameserver: [{}, {}, {}]",
        ELSEWHERE.v4, ORIGIN.v4, RESOLVER.v4
    );
    let _gateway = lab.gateway(&with_dns(server.node().set("udp", false), &keys));
    assert_eq!(lab.lan.resolve("a.direct.example"), [ORIGIN.v4]);
    assert!(
        !lab.origins.requests().is_empty(),
        "the silent server was tried"
    );
    assert_eq!(lab.lan.resolve("proxied.example"), [ORIGIN.v4]);
    let heard = &names.heard("proxied.example")[0];
    assert_eq!((heard.route, heard.protocol), (Route::Tunnel, "tcp"));
}

#[test]
fn a_modem_gets_proxied_names_only_as_the_last_resort_and_with_a_warning() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    lab.internet.ip("route add local 192.168.8.1 dev lo");
    let modem = lab.name_server_at(Dual {
        v4: [192, 168, 8, 1].into(),
        ..far(54)
    });
    let yaml = |list: &str| with_dns(server.node(), &format!("nameserver: [{list}]"));
    let gateway = lab.gateway(&yaml(&format!("192.168.8.1, {}", RESOLVER.v4)));
    assert_eq!(lab.lan.resolve("a.example"), [ORIGIN.v4]);
    assert_eq!(names.routes("a.example").first(), Some(&Route::Tunnel));
    assert_eq!(modem.heard("example"), []);

    gateway.reload(&yaml("192.168.8.1")).unwrap();
    assert_eq!(lab.lan.resolve("b.example"), [ORIGIN.v4]);
    gateway.wait_log("proxied names go in the clear to udp://192.168.8.1:53");
}

#[test]
fn identical_queries_are_merged_and_cached_for_each_exit() {
    let (lab, server, names, gateway) = start("");
    warm_up(&lab, &gateway);
    names.delay(Duration::from_millis(100));
    let queries: Vec<_> = (0..30).map(|id| dns_query(id, "same.example")).collect();
    assert_eq!(
        ask_over_udp(&lab, ELSEWHERE.v4, &queries),
        (0..30).collect()
    );
    let yaml = with_dns(server.node(), &nameserver());
    gateway.reload(&yaml).unwrap();
    assert_eq!(
        ask_over_tcp(&lab, ELSEWHERE.v4, &queries),
        (0..30).collect()
    );
    // A loaded machine may be slow enough for one retry.
    assert!((1..=2).contains(&names.heard("same.example").len()));

    gateway
        .reload(&yaml.replace("direct.example", "same.example"))
        .unwrap();
    assert_eq!(lab.lan.resolve("same.example"), [ORIGIN.v4]);
    assert_eq!(names.routes("same.example").last(), Some(&Route::Router));
}

#[test]
fn without_the_tunnel_only_time_servers_resolve_in_the_clear() {
    let (lab, server, names, _gateway) = start("");
    server.stop();
    assert_eq!(lab.lan.resolve("0.openwrt.pool.ntp.org"), [ORIGIN.v4]);
    assert_eq!(names.routes("ntp.org").first(), Some(&Route::Router));
    assert!(lab.lan.dig("proxied.example").contains("SERVFAIL"));
    assert_eq!(names.heard("proxied.example"), []);
    server.start();
    wait_until("an answer", || {
        lab.lan.resolve("proxied.example") == [ORIGIN.v4]
    });
}

#[test]
fn what_is_no_recursive_query_passes_on_port_53() {
    let (lab, _server, names, gateway) = start("");
    lab.origins.serve_udp(Service::Echo, (ORIGIN.v4, 53));
    let socket = lab.lan.udp_for(ORIGIN.v4);
    socket
        .send_to(b"a tunnel of the device's own", (ORIGIN.v4, 53))
        .unwrap();
    assert_eq!(socket.recv(&mut [0; 64]).unwrap(), 28);
    for transport in ["+notcp", "+tcp"] {
        let answer = lab
            .lan
            .resolve(&format!("{transport} +norecurse ads.example"));
        assert_eq!(answer, [ORIGIN.v4]);
    }
    assert_eq!(names.routes("ads.example"), [Route::Tunnel; 2]);
    assert_eq!(gateway.status()["dns"]["queries"], 0);
}

#[test]
fn the_listener_answers_neighbours_from_the_address_asked() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    let second = on_lan(9);
    lab.router.add_address(LAN_INTERFACE, second);
    let squatter = lab.router.bind_udp((ROUTER.v4, 1053));
    let listen = |on| with_dns(server.node(), &format!("{}, listen: '{on}'", nameserver()));
    let gateway = lab.gateway(&listen("0.0.0.0:1053"));
    gateway.wait_log("cannot listen for DNS on 0.0.0.0:1053");
    assert_eq!(lab.lan.resolve("a.example"), [ORIGIN.v4]);
    drop(squatter);
    gateway.wait_log("listening for DNS");

    let stranger = lab.internet.bind_udp((STRANGER.v4, 0));
    stranger
        .send_to(&dns_query(1, "a.example"), (WAN.v4, 1053))
        .unwrap();
    for address in [ROUTER, second].into_iter().flatten() {
        for transport in ["+notcp", "+tcp"] {
            let answer = lab
                .lan
                .resolve(&format!("@{address} -p 1053 {transport} a.example"));
            assert_eq!(answer, [ORIGIN.v4]);
        }
    }
    stranger.set_nonblocking(true).unwrap();
    assert!(stranger.recv(&mut [0; 512]).is_err());

    gateway.reload(&listen("127.0.0.1:1053")).unwrap();
    assert_eq!(
        lab.router.resolve("@127.0.0.1 -p 1053 a.example"),
        [ORIGIN.v4]
    );
    assert!(lab.lan.connect((ROUTER.v4, 1053)).is_err());
}

#[test]
fn a_nodes_name_goes_to_the_default_server_and_is_followed() {
    let lab = Lab::new();
    let (old, new, general) = (lab.server(), lab.server(), lab.name_server());
    let default = lab.name_server_at(far(54));
    default.set("node.example", old.address());
    let keys = format!("{}, default-nameserver: [{}]", nameserver(), far(54).v4);
    let gateway = lab.gateway(&with_dns(old.node().set("server", "node.example"), &keys));
    assert_eq!(lab.lan.resolve("proxied.example"), [ORIGIN.v4]);

    let mut doctor = gateway.command();
    let doctor = doctor.args(["doctor", "-c"]).arg(gateway.config_path());
    let printed = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    assert!(printed.contains(&old.address().v4.to_string()), "{printed}");

    default.set("node.example", new.address());
    old.stop();
    wait_within(stretch(Duration::from_secs(40)), "the new address", || {
        lab.lan.echo(ORIGIN.v4).is_ok()
    });
    assert_eq!(general.heard("node.example"), []);
}

#[test]
fn an_alias_goes_where_its_name_goes() {
    let lab = Lab::new();
    let server = lab.server();
    lab.internet
        .ip(&format!("address add {}/32 dev eth0", RESOLVER.v4));
    let records = format!(
        "host-record=edge.cdn.example,{}\ncname=www.far.example,edge.cdn.example",
        ORIGIN.v4
    );
    let _dnsmasq = lab.dnsmasq(&lab.internet, &format!("no-resolv\n{records}"));
    let rules = "rules: ['DOMAIN-SUFFIX,far.example,node', 'MATCH,DIRECT']";
    let dns = format!("dns: {{enable: true, {}}}", nameserver());
    let _gateway = lab.gateway(&config(&[server.node()], &format!("{dns}\n{rules}")));
    for name in ["www.far.example", "edge.cdn.example"] {
        assert_eq!(lab.lan.resolve(name), [ORIGIN.v4]);
        assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel, "{name}");
    }
}

#[test]
fn selecting_another_node_switches_answers_and_connections() {
    let lab = Lab::new();
    let (a, b, names) = (lab.server(), lab.server(), lab.name_server());
    let rest = format!(
        "proxy-groups: [{{name: g, type: select, proxies: [a, b]}}]\nrules: ['MATCH,g']\n\
         dns: {{enable: true, nameserver: ['tcp://{}']}}",
        RESOLVER.v4
    );
    let gateway = lab.gateway(&config(&[a.node().named("a"), b.node().named("b")], &rest));
    assert_eq!(lab.lan.resolve("site.example"), [ORIGIN.v4]);
    names.set("site.example", ORIGIN_B);
    assert_eq!(lab.lan.resolve("site.example"), [ORIGIN.v4]);
    gateway.cli(&["nodes", "select", "g", "b"]).unwrap();
    assert_eq!(lab.lan.resolve("site.example"), [ORIGIN_B.v4]);
    assert!(b.targets().contains(&format!("{}:53", RESOLVER.v4)));
    gateway.wait_stat("active_streams", 1);
}

#[test]
fn without_ipv6_no_record_holds_such_an_address() {
    let lab = Lab::new();
    let server = lab.server();
    lab.internet
        .ip(&format!("address add {}/32 dev eth0", RESOLVER.v4));
    let hints = "00010000000002000600040004cb00710a0006001020010db8000f0000000000000000000a";
    let records = format!(
        "no-resolv\nhost-record=direct.example,{},{}\nsrv-host=_x._tcp.direct.example,direct.example,1\n\
         dns-rr=direct.example,65,{hints}\ndns-rr=direct.example,64,{hints}",
        ORIGIN.v4, ORIGIN.v6
    );
    let _dnsmasq = lab.dnsmasq(&lab.internet, &records);
    let yaml = |ipv6: bool| with_dns(server.node(), &format!("{}, ipv6: {ipv6}", nameserver()));
    let gateway = lab.gateway(&yaml(true));
    for ipv6 in [true, false] {
        gateway.reload(&yaml(ipv6)).unwrap();
        for question in ["HTTPS ", "SVCB ", "ANY ", "SRV _x._tcp."] {
            let printed = lab.lan.dig(&format!("{question}direct.example"));
            let has = |address: IpAddr| printed.contains(&address.to_string());
            assert_eq!((has(ORIGIN.v4), has(ORIGIN.v6)), (true, ipv6), "{printed}");
        }
    }
}

#[test]
fn a_device_that_floods_dead_names_costs_another_no_answer() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    let silent = lab.name_server_at(far(54));
    silent.delay(patience());
    let policy = format!(
        "nameserver-policy: {{'+.dead.direct.example,+.dead.example': {}}}",
        far(54).v4
    );
    let _gateway = lab.gateway(&with_dns(
        server.node(),
        &format!("{}, {policy}", nameserver()),
    ));
    lab.lan.add_address("eth0", on_lan(3));
    let flooder = lab.lan.bind_udp((on_lan(3).v4, 0));
    for round in 0..20 {
        for id in 0..100 {
            let zone = ["dead.direct", "dead"][usize::from(id % 2)];
            let query = dns_query(id, &format!("{round}-{id}.{zone}.example"));
            flooder.send_to(&query, (RESOLVER.v4, 53)).unwrap();
        }
        let both = format!("-b {} {round}.direct.example {round}.example", CLIENT.v4);
        assert_eq!(lab.lan.resolve(&both), [ORIGIN.v4; 2]);
    }
    assert!(silent.heard("example").len() > 500);
}
