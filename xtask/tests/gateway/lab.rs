//! The lab itself, with no gateway of ours: other tests are only as good as it is.

use std::time::{Duration, Instant};

use xtask::lab::*;

#[test]
fn a_bare_router_forwards_both_families() {
    let lab = Lab::new();
    for origin in ORIGIN {
        assert_eq!(lab.lan.seen_by(origin).unwrap().ip(), CLIENT.like(origin));
        assert_eq!(lab.lan.udp_route(origin).unwrap(), Route::Direct);
        assert_eq!(lab.router.route(origin).unwrap(), Route::Router);
        lab.lan.download(origin, 3 << 20).unwrap();
        lab.lan.upload(origin, 3 << 20).unwrap();
        lab.lan.udp_echo(origin, 65_507).unwrap();
    }
}

#[test]
fn a_wrong_byte_fails_a_download() {
    let mut bytes = payload::bytes(7, 100_000);
    receive(&mut &bytes[..], 7, 100_000).unwrap();
    receive(&mut &bytes[..], 7, 99_999).unwrap_err();
    bytes[70_000] ^= 1;
    receive(&mut &bytes[..], 7, 100_000).unwrap_err();
}

#[test]
fn black_holes_drop_one_direction_and_heal() {
    let lab = Lab::new();
    let echo = (ORIGIN.v4, Service::Echo.port()).into();
    for direction in [Direction::Up, Direction::Down] {
        let mut old = lab.router.echo(ORIGIN.v4).unwrap();
        let hole = lab.black_hole_sessions(direction, echo);
        old.set_read_timeout(Some(Duration::from_millis(300)))
            .unwrap();
        echo_on(&mut old, 1).unwrap_err();
        lab.router.echo(ORIGIN.v4).unwrap();
        drop(hole);
        old.set_read_timeout(Some(patience())).unwrap();
        assert_eq!(old.peek(&mut [0]).unwrap(), 1);
    }
}

#[test]
fn independent_clients_accept_the_labs_server() {
    let lab = Lab::new();
    for peer in Peer::ALL {
        let server = lab.server();
        let _gateway = lab.peer_gateway(peer, &server.node());
        // mihomo listens a moment before it serves.
        let seen = wait_for("the peer to serve", || lab.lan.seen_by(ORIGIN.v4).ok());
        assert_eq!(seen.ip(), server.address().v4);
        lab.lan.download(ORIGIN.v4, 1 << 20).unwrap();
        lab.lan.upload(ORIGIN.v4, 1 << 20).unwrap();
        assert_eq!(lab.lan.udp_route(ORIGIN.v4).unwrap(), Route::Tunnel);

        let session = &server.sessions()[0];
        assert_eq!(session.sni.as_deref(), Some(NODE_NAME));
        assert_eq!(session.record_sizes[0], 64);
        assert_eq!(session.violations, [""; 0]);
    }
}

#[test]
fn the_independent_servers_carry_traffic() {
    let lab = Lab::new();
    for peer in Peer::ALL {
        let server = lab.peer_server(peer);
        let _gateway = lab.peer_gateway(Peer::SingBox, &server.node().over_ipv6());
        assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel);
    }
}

#[test]
fn the_delay_line_holds_packets_back() {
    let lab = Lab::new();
    lab.delay(Duration::from_millis(80));
    let mut stream = lab.router.echo(ORIGIN.v4).unwrap();
    let start = Instant::now();
    echo_on(&mut stream, 10_000).unwrap();
    assert!(start.elapsed() >= Duration::from_millis(80));
}
