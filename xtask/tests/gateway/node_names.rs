//! When a node is given a name in place of a real address: `redir-host`, `sniffer` and SOCKS5.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use xtask::lab::*;

use crate::dns::nameserver;
use crate::sniffing::{QUIC, hello};
use crate::support::at_once;

/// What the resolver says of a blocked name.
const FALSE: Dual = far(99);

fn redir_host(server: &Server, rest: &str) -> String {
    let dns = format!("enable: true, enhanced-mode: redir-host, {}", nameserver());
    config(&[server.node()], &format!("dns: {{{dns}}}\n{rest}"))
}

fn get(host: &str) -> Vec<u8> {
    format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").into()
}

/// The host that the node is given for a flow that starts with `first`.
fn given(lab: &Lab, server: &Server, to: (IpAddr, u16), first: &[u8]) -> String {
    let before = server.targets();
    let mut stream = lab.lan.connect(to).unwrap();
    stream.write_all(first).unwrap();
    stream.read_exact(&mut [0]).unwrap();
    let mut new = server.targets();
    for old in before {
        new.swap_remove(new.iter().position(|it| *it == old).unwrap());
    }
    let port = format!(":{}", to.1);
    let found = new.iter().find_map(|it| it.strip_suffix(&port));
    found.unwrap().into()
}

#[test]
fn redir_host_gives_the_node_the_name_that_was_resolved_to_a_false_address() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let _gateway = lab.gateway(&redir_host(&server, "rules: ['MATCH,node']"));
    let to = (FALSE.v4, Service::Echo.port());
    let given = |first: &[u8]| given(&lab, &server, to, first);
    assert_eq!(given(&get("a.example")), FALSE.v4.to_string());

    for name in ["a.example", "quic.example", "b.example"] {
        names.set(name, FALSE);
        assert_eq!(lab.lan.resolve(name), [FALSE.v4]);
        assert_eq!(given(b"\0 no name here"), name);
    }
    // Liars answer many names with one address. The first bytes tell them apart.
    assert_eq!(given(&hello(&lab, "a.example")), "a.example");
    assert_eq!(given(&get("never-asked.example")), "b.example");

    // Nothing listens for UDP at the false address.
    let socket = lab.lan.udp_for(FALSE.v4);
    socket.connect(to).unwrap();
    for datagram in QUIC.chunks(1200) {
        socket.send(datagram).unwrap();
    }
    assert_eq!(socket.recv(&mut [0; 2000]).unwrap(), 1200);
}

#[test]
fn a_sniffed_name_replaces_the_destination_only_where_the_section_says() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    for port in [80, 443, 8080, 9000] {
        lab.origins.serve_tcp(Service::Echo, port);
    }
    let sniffer = |keys: &str| {
        let sniff = "{HTTP: {ports: [80, 8080-8880], override-destination: true}, TLS: }";
        let section = format!("sniffer: {{enable: true, sniff: {sniff}, {keys}}}");
        redir_host(&server, &format!("rules: ['MATCH,node']\n{section}"))
    };
    let skip = "skip-domain: [Mijia Cloud, +.push.example], skip-dst-address: [203.0.113.12/32]";
    let gateway = lab.gateway(&sniffer(skip));
    let (address, tls) = (ORIGIN.v4.to_string(), hello(&lab, "a.example"));
    let at = |port, first: &[u8]| given(&lab, &server, (ORIGIN.v4, port), first);
    assert_eq!(at(443, &tls), "a.example");
    assert_eq!(at(8080, &get("a.example")), "a.example");
    assert_eq!(at(8080, &tls), address);
    assert_eq!(at(9000, &get("a.example")), address);
    for host in ["Mijia Cloud", "gadget", "a..example", "1.push.example"] {
        assert_eq!(at(80, &get(host)), address, "{host}");
    }
    let skipped = given(&lab, &server, (ORIGIN_C.v4, 443), &tls);
    assert_eq!(skipped, ORIGIN_C.v4.to_string());

    gateway
        .reload(&sniffer("override-destination: false"))
        .unwrap();
    assert_eq!(at(443, &tls), address);
    assert_eq!(at(80, &get("a.example")), "a.example");

    let keys = "force-dns-mapping: false, force-domain: [+.forced.example]";
    gateway.reload(&sniffer(keys)).unwrap();
    for (asked, expected) in [("b.example", "b.example"), ("forced.example", "a.example")] {
        assert_eq!(lab.lan.resolve(asked), [ORIGIN.v4]);
        assert_eq!(at(443, &tls), expected);
    }

    let released = "sniffer: {enable: true, sniff: {TLS: }}";
    gateway.reload(&config(&[server.node()], released)).unwrap();
    assert_eq!(at(443, &tls), address);
}

#[test]
fn socks_udp_to_a_name_reaches_the_node_as_that_name() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let rules = "rules: ['DOMAIN,direct.example,DIRECT', 'MATCH,node']";
    let _gateway = lab.gateway(&config(
        &[server.node()],
        &format!("mixed-port: 7890\n{rules}"),
    ));
    let mut control = lab.router.connect((Ipv4Addr::LOCALHOST, 7890)).unwrap();
    let greeting = [5, 1, 0, 5, 3, 0, 1, 0, 0, 0, 0, 0, 0];
    control.write_all(&greeting).unwrap();
    let mut answer = [0; 12];
    control.read_exact(&mut answer).unwrap();
    let socket = lab.router.bind_udp((Ipv4Addr::LOCALHOST, 0));
    let port = u16::from_be_bytes([answer[10], answer[11]]);
    socket.connect((Ipv4Addr::LOCALHOST, port)).unwrap();

    for (name, seen) in [("far.example", server.address()), ("direct.example", WAN)] {
        let start = [0, 0, 0, 3, name.len().try_into().unwrap()];
        let header = [&start, name.as_bytes(), &Service::Peer.port().to_be_bytes()].concat();
        socket.send(&[&header[..], b"who am I?"].concat()).unwrap();
        let mut reply = [0; 100];
        let length = socket.recv(&mut reply).unwrap();
        let line = reply[..length].strip_prefix(&header[..]).unwrap();
        assert!(line.starts_with(seen.v4.to_string().as_bytes()), "{name}");
    }
    assert_eq!(names.heard("far.example"), []);
}

#[test]
fn a_node_without_ipv6_is_given_names_and_its_other_clients_fall_back() {
    let lab = Lab::new();
    let (capable, _names) = (lab.server(), lab.name_server());
    lab.origins.serve_tcp(Service::Http, 80);
    for peer in Peer::ALL {
        let server = lab.peer_server(peer);
        // The servers share a host with the origins, and only the real ones use its own address.
        lab.internet.nft(&format!(
            "flush ruleset
            table ip6 none {{ chain out {{
                type filter hook output priority 0
                ip6 saddr != {} ip6 daddr 2001:db8:f::/64 tcp flags == syn reject with icmpv6 no-route
            }}; }}",
            capable.address().v6
        ));
        let rest = format!(
            "dns: {{enable: true, {}}}\nrules: ['MATCH,way']\n\
            proxy-groups: [{{name: way, type: select, proxies: [node, capable]}}]",
            nameserver()
        );
        let yaml = config(&[server.node(), capable.node().named("capable")], &rest);
        let gateway = lab.gateway(&yaml);
        gateway.cli(&["nodes", "select", "way", "node"]).unwrap();
        let is_refused = || {
            let connected = lab.lan.connect((ORIGIN_B.v6, 80));
            connected.is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
        };
        // A browser's unused connection ends without an error, and is no sign of IPv6.
        drop(lab.lan.connect((ORIGIN_B.v6, 80)).unwrap());
        wait_until("the unused flow to end", || {
            gateway.stat("streams") > 0 && gateway.stat("open_flows") == 0
        });
        at_once(2, |_| assert!(lab.lan.echo(ORIGIN_B.v6).is_err()));
        wait_until("the kernel to refuse IPv6", is_refused);
        assert_eq!(gateway.status()["nodes_without_ipv6"][0], "node");
        assert!(gateway.cli(&["status"]).unwrap().contains("No IPv6"));

        gateway.reload(&yaml).unwrap();
        let own_dns = format!("--resolve own.example:80:[{}],{}", ORIGIN_B.v6, ORIGIN_B.v4);
        for arguments in [format!("{own_dns} own.example"), "-6 site.example".into()] {
            let page = lab.lan.sh(&format!("curl -qsS --noproxy '*' {arguments}"));
            assert!(page.starts_with("hello"), "{peer:?}");
        }

        gateway.cli(&["nodes", "select", "way", "capable"]).unwrap();
        wait_until("IPv6 to pass", || lab.lan.echo(ORIGIN_B.v6).is_ok());
        gateway.stop();
    }
}

#[test]
fn with_enhanced_mode_dnsmasqs_clients_never_lead_the_node_to_a_false_address() {
    let home = Household::new();
    for mode in ["fake-ip", "redir-host"] {
        let gateway = home.start_gateway(&format!(
            "lan: {{interfaces: [{LAN_INTERFACE}]}}\n\
            proxies: ['anytls://password@node.example.com:443#node']\n\
            dns: {{enable: true, enhanced-mode: {mode}, {}}}\n\
            rules: ['DOMAIN-SUFFIX,home.example,DIRECT', 'MATCH,node']",
            nameserver()
        ));
        assert_eq!(home.curl(BLOCKED_SITE, &[]).unwrap(), NODE_ADDRESS.v4);
        assert_eq!(home.curl(HOME_SITE, &[]).unwrap(), CLIENT.v4);
        assert_eq!(home.censored_packets(), 0, "{mode}");
        gateway.stop();
    }
}

#[test]
fn a_file_without_dns_opens_a_blocked_site_at_the_second_try() {
    let home = Household::new();
    let node = "anytls://password@node.example.com:443#node";
    let rules = "rules: ['DOMAIN-SUFFIX,home.example,DIRECT', 'MATCH,node']";
    let _gateway = home.start_gateway(&format!(
        "lan: {{interfaces: [{LAN_INTERFACE}]}}\nproxies: ['{node}']\n{rules}"
    ));
    for family in ["-6", "-4"] {
        assert_eq!(home.curl(BLOCKED_SITE, &[family]).unwrap(), NODE_ADDRESS.v4);
    }
    // The node is not sent to the false address again, for any name.
    let dropped = home.censored_packets();
    let _other = home.blocked_site("news.example");
    assert_eq!(home.curl("news.example", &["-4"]).unwrap(), NODE_ADDRESS.v4);
    assert!(dropped > 0 && home.censored_packets() == dropped);
}

#[test]
fn a_second_try_by_name_repeats_no_request_and_overrides_no_answering_host() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    lab.origins.serve_tcp(Service::Echo, 80);
    lab.internet.nft(&format!(
        "table ip holes {{ chain out {{
            type filter hook output priority 0
            ip daddr {}/30 reject with icmp host-unreachable
            ip daddr {} tcp dport 80 reject with tcp reset
        }}; }}",
        far(96).v4,
        ORIGIN_B.v4
    ));
    let gateway = lab.gateway_to(server.node());
    let request = get("a.example");
    let is_served = |to: Dual, request: &[u8]| {
        let mut stream = lab.lan.connect((to.v4, 80)).unwrap();
        stream.write_all(request).unwrap();
        let mut echo = vec![0; request.len()];
        let read = stream.read_exact(&mut echo).map_err(|it| it.kind());
        assert!(
            read == Err(ErrorKind::ConnectionReset) || echo == request,
            "{to:?}: {read:?}"
        );
        read.is_ok()
    };
    assert!(is_served(far(96), &request));
    assert!(!is_served(far(97), &get("gadget")));
    // The node has failed before the client speaks.
    let mut late = lab.lan.connect((far(99).v4, 80)).unwrap();
    wait_until("the first try to fail", || {
        let failed = gateway.cli(&["flows", "--failed"]).unwrap();
        failed.contains(&far(99).v4.to_string())
    });
    late.write_all(&request).unwrap();
    late.read_exact(&mut vec![0; request.len()]).unwrap();
    // This host is there, and refuses.
    assert!(!is_served(ORIGIN_B, &request));

    // This server does not say whether it has dialled, so only the client may ask again.
    let old = lab.server();
    old.set(|it| it.version = 1);
    gateway.reload(&config(&[old.node()], "")).unwrap();
    old.set(|it| it.slow_ports = [(80, Duration::from_secs(2))].into());
    assert!(!is_served(far(98), &request));
    old.set(|it| it.slow_ports.clear());
    assert!(is_served(far(98), &request));

    let sniffer = "sniffer: {enable: true, sniff: {HTTP: }}";
    gateway.reload(&config(&[server.node()], sniffer)).unwrap();
    assert!(!is_served(far(96), &request));
}
