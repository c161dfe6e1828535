//! Flows that the daemon routes by their first bytes, and what it does with the direct ones.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use rustls::ClientConnection;
use xtask::lab::*;

use crate::dns::{nameserver, with_dns};
use crate::support::*;

/// Two datagrams of 1,200 bytes, with a hello for `quic.example`.
pub const QUIC: &[u8] =
    include_bytes!("../../../anytls-userspace/src/sniff/samples/aioquic-v1.bin");

/// With no DNS, so that every web flow is sniffed.
fn by_name(server: &Server, name: &str, target: &str, more: &str) -> String {
    let rules = format!("rules: ['DOMAIN,{name},{target}', 'MATCH,node']\n{more}");
    config(&[server.node()], &rules)
}

/// A real hello in records of 100 bytes.
pub fn hello(lab: &Lab, name: &'static str) -> Vec<u8> {
    let client = ClientConnection::new(lab.ca.client_config(), name.try_into().unwrap());
    let mut whole = Vec::new();
    client.unwrap().write_tls(&mut whole).unwrap();
    let record = |it: &[u8]| [&[22, 3, 1, 0, it.len().try_into().unwrap()], it].concat();
    whole[5..].chunks(100).flat_map(record).collect()
}

/// Sends `first` in three segments and checks that it arrives. Returns both ends.
fn open(lab: &Lab, origin: &TcpListener, to: IpAddr, first: &[u8]) -> (TcpStream, TcpStream) {
    let mut near = lab.lan.connect((to, 443)).unwrap();
    near.set_nodelay(true).unwrap();
    for segment in first.chunks(first.len() / 3 + 1) {
        near.write_all(segment).unwrap();
        std::thread::sleep(Duration::from_millis(5));
    }
    let (mut far, mut arrived) = (accept(origin), vec![0; first.len()]);
    far.read_exact(&mut arrived).unwrap();
    assert_eq!(arrived, first);
    (near, far)
}

fn route(far: &TcpStream) -> Route {
    Route::of(far.peer_addr().unwrap().ip().to_canonical())
}

fn receive_from(socket: &UdpSocket, expected: &[u8]) -> SocketAddr {
    let mut arrived = [0; 2000];
    let (length, from) = socket.recv_from(&mut arrived).unwrap();
    assert_eq!(&arrived[..length], expected);
    from
}

#[test]
fn names_on_one_address_each_follow_their_own_rule() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let _gateway = lab.gateway(&with_dns(server.node(), &nameserver()));
    let origin = lab.internet.listen((Ipv6Addr::UNSPECIFIED, 443));
    let mut sites = [
        ("a.direct.example", "a.example", ORIGIN.v4, "A"),
        ("b.example", "b.direct.example", ORIGIN_B.v6, "AAAA"),
    ];
    names.set("b.example", ORIGIN_B);
    names.set("b.direct.example", ORIGIN_B);
    for (one, other, address, kind) in &mut sites {
        for name in [&one, &other] {
            assert_eq!(lab.lan.resolve(&format!("{kind} {name}")), [*address]);
        }
        for name in [*one, *other, *one] {
            let expected = if name.contains("direct") {
                Route::Router
            } else {
                Route::Tunnel
            };
            let request = format!("GET / HTTP/1.1\r\nHost: {name}\r\n\r\n");
            for first in [hello(&lab, name), request.into()] {
                let (mut near, mut far) = open(&lab, &origin, *address, &first);
                // A site that hangs up without a word looks like one that the node cannot reach.
                far.write_all(b"!").unwrap();
                near.read_exact(&mut [0]).unwrap();
                assert_eq!(route(&far), expected, "{name}");
                assert_eq!(far.local_addr().unwrap().ip().to_canonical(), *address);
            }
        }
    }
    // The name chose the exit, but the node was given the address.
    assert!(!server.targets().concat().contains("example"));

    let mut rejected = lab.lan.connect((ORIGIN.v4, 443)).unwrap();
    rejected.write_all(&hello(&lab, "ads.example")).unwrap();
    assert_reset(&mut rejected);
}

#[test]
fn clients_with_their_own_dns_are_sniffed_only_on_request() {
    let lab = Lab::new();
    let server = lab.server();
    let rules = "rules: ['DOMAIN,a.example,node', 'MATCH,DIRECT']";
    let yaml = config(
        &[server.node()],
        &format!("dns: {{enable: true, {}}}\n{rules}", nameserver()),
    );
    let gateway = lab.gateway(&yaml);
    let origin = lab.internet.listen((Ipv6Addr::UNSPECIFIED, 443));
    let route_of = |name| route(&open(&lab, &origin, ORIGIN.v4, &hello(&lab, name)).1);
    assert_eq!(route_of("a.example"), Route::Direct);
    gateway
        .reload(&format!("{yaml}sniff-unknown: true"))
        .unwrap();
    assert_eq!(route_of("a.example"), Route::Tunnel);
    assert_eq!(route_of("b.example"), Route::Router);
}

#[test]
fn servers_that_speak_first_and_unknown_protocols_get_through() {
    let lab = Lab::new();
    let server = lab.server();
    let _gateway = lab.gateway(&by_name(&server, "a.example", "DIRECT", ""));
    for port in [25, 443, 9000] {
        lab.origins.serve_tcp(Service::Greeter, port);
        let mut stream = lab.lan.connect((ORIGIN.v4, port)).unwrap();
        stream.read_exact(&mut [0; GREETING.len()]).unwrap();
        echo_on(&mut stream, 100).unwrap();
    }
    lab.lan.upload(ORIGIN.v4, 100_000).unwrap();
}

#[test]
fn a_direct_flow_keeps_its_bytes_its_half_close_and_its_reset() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&by_name(&server, "a.example", "DIRECT", ""));
    let origin = lab.internet.listen((Ipv6Addr::UNSPECIFIED, 443));
    let (first, length) = (hello(&lab, "a.example"), 8 << 20);
    let (near, far) = open(&lab, &origin, ORIGIN.v4, &first);
    assert_eq!(route(&far), Route::Router);
    for (mut from, mut to) in [(&near, &far), (&far, &near)] {
        std::thread::scope(|scope| {
            scope.spawn(move || receive(&mut to, 7, length).unwrap());
            payload::chunks(7, length).for_each(|chunk| from.write_all(chunk).unwrap());
            from.shutdown(Shutdown::Write).unwrap();
        });
    }
    gateway.wait_stat("open_flows", 0);

    let (near, mut far) = open(&lab, &origin, ORIGIN.v6, &first);
    abort(near);
    assert_reset(&mut far);
    let (mut near, far) = open(&lab, &origin, ORIGIN.v6, &first);
    abort(far);
    assert_reset(&mut near);

    drop(origin);
    let mut refused = lab.lan.connect((ORIGIN.v4, 443)).unwrap();
    refused.write_all(&first).unwrap();
    assert_reset(&mut refused);
}

#[test]
fn direct_flows_and_queries_leave_with_the_mark_by_the_interface() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    let more = format!(
        "dns: {{enable: true, {}}}\nsniff-unknown: true\nrouting-mark: 7",
        nameserver()
    );
    let yaml = by_name(&server, "quic.example", "DIRECT", &more);
    lab.router.nft(&format!(
        "table inet t {{ chain out {{ type filter hook output priority 0; \
         oifname {WAN_INTERFACE} meta l4proto {{ tcp, udp }} meta mark != 7 drop; }}; }}"
    ));
    let gateway = lab.gateway(&format!("{yaml}interface-name: {WAN_INTERFACE}"));
    let dead_end = Host::new();
    lab.router.link("wan1", &dead_end, "eth0");
    lab.router
        .ip("route add 203.0.113.0/25 via 10.0.0.1 dev wan1 onlink");
    let origin = lab.internet.listen((ORIGIN_B.v4, 443));
    let (_near, far) = open(&lab, &origin, ORIGIN_B.v4, &hello(&lab, "quic.example"));
    assert_eq!(route(&far), Route::Router);
    assert_eq!(lab.lan.resolve("quic.example"), [ORIGIN.v4]);

    let (client, origin) = (
        lab.lan.udp_for(ORIGIN_B.v4),
        lab.internet.bind_udp((ORIGIN_B.v4, 443)),
    );
    for datagram in QUIC.chunks(1200) {
        client.send_to(datagram, (ORIGIN_B.v4, 443)).unwrap();
    }
    assert_eq!(receive_from(&origin, &QUIC[..1200]).ip(), WAN.v4);
    assert!(gateway.stop().success());
}

#[test]
fn quic_follows_its_name_and_loses_no_datagram() {
    let lab = Lab::new();
    let server = lab.server();
    let _gateway = lab.gateway(&by_name(&server, "quic.example", "DIRECT", ""));
    let (start, end) = QUIC.split_at(1200);
    for address in ORIGIN {
        let origin = lab.internet.bind_udp((address, 443));
        let send = |datagrams: &[&[u8]]| {
            let client = lab.lan.udp_for(address);
            for datagram in datagrams {
                client.send_to(datagram, (address, 443)).unwrap();
            }
            let sources: Vec<_> = datagrams
                .iter()
                .map(|it| receive_from(&origin, it))
                .collect();
            assert!(sources.iter().all(|source| *source == sources[0]));
            (client, sources[0])
        };
        assert_eq!(Route::of(send(&[b"no hello"]).1.ip()), Route::Tunnel);
        assert_eq!(Route::of(send(&[end]).1.ip()), Route::Tunnel);
        let (client, seen) = send(&[end, start, b"\x40 later"]);
        assert_eq!(Route::of(seen.ip()), Route::Router);

        // A full cone: anyone may answer, under their own address.
        for speaker in [origin, lab.internet.bind_udp((STRANGER.like(address), 0))] {
            speaker.send_to(b"reply", seen).unwrap();
            assert_eq!(
                receive_from(&client, b"reply"),
                speaker.local_addr().unwrap()
            );
        }
    }
}

#[test]
fn a_rejected_name_is_refused_and_a_dropped_one_ignored() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&by_name(&server, "quic.example", "REJECT", ""));
    let send = |address| {
        let client = lab.lan.udp_for(address);
        client.connect((address, 443)).unwrap();
        for datagram in QUIC.chunks(1200) {
            client.send(datagram).unwrap();
        }
        client
    };
    for address in ORIGIN {
        let error = send(address).recv(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }

    gateway
        .reload(&by_name(&server, "quic.example", "REJECT-DROP", ""))
        .unwrap();
    let (udp, mut tcp) = (send(ORIGIN.v4), lab.lan.connect((ORIGIN.v4, 443)).unwrap());
    tcp.write_all(&hello(&lab, "quic.example")).unwrap();
    gateway.wait_stat("open_flows", 1);
    udp.set_nonblocking(true).unwrap();
    tcp.set_nonblocking(true).unwrap();
    for outcome in [udp.recv(&mut [0]), tcp.read(&mut [0])] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::WouldBlock);
    }
    assert_eq!(server.targets(), [""; 0]);
    drop(tcp);
    gateway.wait_stat("open_flows", 0);
}
