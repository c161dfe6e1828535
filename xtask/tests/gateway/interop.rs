//! Against the sing-box and mihomo servers, over both families.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv6Addr};

use xtask::lab::*;

use crate::support::*;

macro_rules! against_each_server {
    ($($check:ident),+) => {
        against_each_server!(@ sing_box, SingBox, $($check),+);
        against_each_server!(@ mihomo, Mihomo, $($check),+);
    };
    (@ $module:ident, $peer:ident, $($check:ident),+) => {
        mod $module {
            $(#[test]
            fn $check() {
                super::$check(xtask::lab::Peer::$peer);
            })+
        }
    };
}

against_each_server!(
    bulk_arrives_whole,
    datagrams_echo,
    a_server_that_speaks_first_is_heard,
    bytes_before_a_close_arrive,
    a_refused_dial_is_a_reset,
    an_oversized_datagram_does_not_end_its_flow,
    a_wrong_password_is_one_log_line,
    a_bad_certificate_is_one_log_line
);

/// Runs `check` with the node and the origin on IPv4, then with both on IPv6.
fn on_both_families(peer: Peer, adjust: fn(Node) -> Node, check: fn(&Lab, &Gateway, IpAddr)) {
    let lab = Lab::new();
    let server = lab.peer_server(peer);
    for (node, origin) in [server.node(), server.node().over_ipv6()]
        .into_iter()
        .zip(ORIGIN)
    {
        let gateway = lab.gateway_to(adjust(node));
        check(&lab, &gateway, origin);
        assert!(gateway.stop().success());
    }
}

fn with_a_good_node(peer: Peer, check: fn(&Lab, &Gateway, IpAddr)) {
    on_both_families(peer, |node| node, check);
}

fn bulk_arrives_whole(peer: Peer) {
    with_a_good_node(peer, |lab, gateway, origin| {
        lab.lan.download(origin, 32 << 20).unwrap();
        lab.lan.upload(origin, 32 << 20).unwrap();
        wait_until("the bytes to be counted", || {
            gateway.stat("bytes_down") >= 32 << 20 && gateway.stat("bytes_up") >= 32 << 20
        });
    });
}

fn datagrams_echo(peer: Peer) {
    with_a_good_node(peer, |lab, _, origin| {
        assert_eq!(lab.lan.udp_route(origin).unwrap(), Route::Tunnel);
        let socket = lab.lan.udp_for(origin);
        for length in [0, 1, 1472, 1473, 8000, 16_000] {
            udp_echo_on(&socket, origin, length).unwrap();
        }
    });
}

fn a_server_that_speaks_first_is_heard(peer: Peer) {
    with_a_good_node(peer, |lab, _, origin| {
        assert_eq!(lab.lan.route(origin).unwrap(), Route::Tunnel);
        let mut stream = lab.lan.connect((origin, Service::Greeter.port())).unwrap();
        let mut greeting = [0; GREETING.len()];
        stream.read_exact(&mut greeting).unwrap();
        assert_eq!(greeting, GREETING);
        echo_on(&mut stream, 100).unwrap();
    });
}

fn bytes_before_a_close_arrive(peer: Peer) {
    with_a_good_node(peer, |lab, _, origin| {
        let listener = lab.internet.listen((Ipv6Addr::UNSPECIFIED, 9000));
        for length in [65_535, 65_536, 4 << 20] {
            lab.lan.download(origin, length as u64).unwrap();
            let mut client = lab.lan.connect((origin, 9000)).unwrap();
            let sender = std::thread::spawn(move || client.write_all(&payload::bytes(1, length)));
            let mut far_end = accept(&listener);
            receive(&mut (&far_end).take(length as u64), 1, length as u64).unwrap();
            sender.join().unwrap().unwrap();
            // Only a reply tells the gateway that this was no half-close.
            far_end.write_all(b"bye").unwrap();
            assert_eq!(far_end.read(&mut [0]).unwrap(), 0);
        }
    });
}

fn a_refused_dial_is_a_reset(peer: Peer) {
    with_a_good_node(peer, |lab, _, origin| {
        assert_turned_away(lab, (origin, 9));
        lab.lan.echo(origin).unwrap();
    });
}

fn an_oversized_datagram_does_not_end_its_flow(peer: Peer) {
    with_a_good_node(peer, |lab, _, origin| {
        let socket = lab.lan.udp_for(origin);
        udp_echo_on(&socket, origin, 100).unwrap();
        let unanswered = (origin, Service::Recorder.port());
        socket.send_to(&vec![0; 20_000], unanswered).unwrap();
        udp_echo_on(&socket, origin, 100).unwrap();
    });
}

fn a_wrong_password_is_one_log_line(peer: Peer) {
    let wrong = |node: Node| node.set("password", "hunter2");
    on_both_families(peer, wrong, |lab, gateway, origin| {
        assert_one_complaint(lab, gateway, origin, "wrong password");
        assert_eq!(gateway.log_lines("hunter2"), [""; 0]);
    });
}

fn a_bad_certificate_is_one_log_line(peer: Peer) {
    let wrong = |node: Node| node.set("sni", "other.test");
    on_both_families(peer, wrong, |lab, gateway, origin| {
        assert_one_complaint(lab, gateway, origin, "certificate");
    });
}

fn assert_one_complaint(lab: &Lab, gateway: &Gateway, origin: IpAddr, words: &str) {
    for _ in 0..3 {
        lab.lan.echo(origin).unwrap_err();
    }
    let line = gateway.wait_log(words);
    let log = gateway.log();
    let (_, after_start) = log.split_once("gateway is ready").unwrap();
    let complaints = after_start.lines().skip(1);
    let complaints: Vec<&str> = complaints.filter(|it| !it.contains("INFO")).collect();
    assert_eq!(complaints, [line]);
}
