//! UDP flows: sizes, the full cone, lifetimes and limits.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use xtask::lab::*;

use crate::support::*;

#[test]
fn datagrams_up_to_the_largest_stay_whole() {
    let (lab, _server, _gateway) = tunnel();
    for origin in ORIGIN {
        let socket = lab.lan.udp_for(origin);
        for length in [0, 1, 1472, 16_384, 16_385, 65_507, 0, 1] {
            udp_echo_on(&socket, origin, length).unwrap();
        }
    }
}

#[test]
fn the_first_datagrams_of_cold_flows_are_never_lost() {
    let (lab, _server, _gateway) = tunnel();
    let echo = (ORIGIN.v4, Service::Echo.port());
    at_once(30, |_| {
        let socket = lab.lan.udp_for(ORIGIN.v4);
        for n in 0..8 {
            socket.send_to(&[n; 1000], echo).unwrap();
        }
        let mut back: Vec<_> = (0..8).map(|_| next_datagram(&socket).0).collect();
        back.sort();
        assert!(back.into_iter().eq((0..8).map(|n| [n; 1000])));
    });
}

#[test]
fn one_socket_keeps_one_exit_and_hears_strangers() {
    let (lab, _server, _gateway) = tunnel();
    for origin in ORIGIN {
        let socket = lab.lan.udp_for(origin);
        let ask = |to: Dual, service: Service| {
            socket
                .send_to(b"?", (to.like(origin), service.port()))
                .unwrap();
            next_datagram(&socket)
        };
        assert_eq!(ask(ORIGIN, Service::Peer).0, ask(ORIGIN_B, Service::Peer).0);
        let (_, from) = ask(ORIGIN, Service::ThirdParty);
        assert_eq!(from.ip(), STRANGER.like(origin));
    }
}

#[test]
fn traffic_in_either_direction_keeps_a_flow_alive() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&config(&[server.node()], "udp-timeout: 3"));
    let origin = lab.internet.bind_udp((ORIGIN.v4, 9000));
    let to = origin.local_addr().unwrap();
    let [talker, listener] = [(); 2].map(|()| lab.lan.udp_for(ORIGIN.v4));
    let exit_of = |socket: &UdpSocket| {
        socket.send_to(b"up", to).unwrap();
        next_datagram(&origin).1
    };
    let exits = [&talker, &listener].map(exit_of);
    // Each silent flow is younger than those two, and expires while they live.
    for _ in 0..2 {
        let silent = lab.lan.udp_for(ORIGIN.v4);
        exit_of(&silent);
        wait_until("the silent flow to expire", || {
            assert_eq!(exit_of(&talker), exits[0]);
            origin.send_to(b"down", exits[1]).unwrap();
            assert_eq!(next_datagram(&listener), (b"down".to_vec(), to));
            gateway.stat("udp_flows") == 2
        });
    }

    gateway.wait_stat("udp_flows", 0);
    gateway.wait_stat("active_streams", 0);
    udp_echo_on(&talker, ORIGIN.v4, 100).unwrap();
}

#[test]
fn a_flow_outlives_its_streams() {
    let (lab, server, gateway) = tunnel();
    server.set(|it| {
        it.udp_idle = Duration::from_secs(2);
        it.udp_limit = 16_384;
    });
    let socket = lab.lan.udp_for(ORIGIN.v4);
    let oversize = || {
        let echo = (ORIGIN.v4, Service::Echo.port());
        socket.send_to(&vec![0; 16_385], echo).unwrap();
    };
    let (idle, cut) = (|| {}, || server.cut_sessions());
    for end_the_stream in [&idle as &dyn Fn(), &oversize, &cut] {
        udp_echo_on(&socket, ORIGIN.v4, 16_384).unwrap();
        end_the_stream();
        gateway.wait_stat("active_streams", 0);
    }
    udp_echo_on(&socket, ORIGIN.v4, 100).unwrap();
}

#[test]
fn overload_drops_whole_datagrams_and_counts_them() {
    let (lab, server, gateway) = tunnel();
    let socket = lab.lan.udp_for(ORIGIN.v4);
    udp_echo_on(&socket, ORIGIN.v4, 100).unwrap();
    let datagram = payload::bytes(1, 1400);
    let recorder = (ORIGIN.v4, Service::Recorder.port());

    let hole = lab.black_hole(Direction::Up, server.endpoint());
    wait_until("drops", || {
        for _ in 0..200 {
            socket.send_to(&datagram, recorder).unwrap();
        }
        gateway.stat("udp_dropped") > 0
    });
    drop(hole);

    socket
        .set_read_timeout(Some(Duration::from_secs(1)))
        .unwrap();
    wait_until("an echo", || udp_echo_on(&socket, ORIGIN.v4, 0).is_ok());
    let arrived = lab.origins.requests();
    assert!(!arrived.is_empty() && arrived.iter().all(|it| *it == datagram));
    lab.lan.echo(ORIGIN.v4).unwrap();
}

#[test]
fn one_device_cannot_take_every_flow() {
    let (lab, _server, gateway) = tunnel_with(|node| node.set("max-sessions", 64));
    let neighbour = on_lan(3);
    lab.lan.add_address("eth0", neighbour);
    let refused = (10_000..20_000).step_by(250).any(|first| {
        for port in first..first + 250 {
            let socket = lab.lan.bind_udp((CLIENT.v4, port));
            socket.send_to(b"!", (ORIGIN.v4, 9)).unwrap();
        }
        let refused = gateway.stat("flows_shed") > 0;
        udp_echo_on(&lab.lan.bind_udp((neighbour.v4, first)), ORIGIN.v4, 100).unwrap();
        refused
    });
    assert!(refused, "one device holds 10,000 flows");
}

#[test]
fn a_node_without_udp_carries_none() {
    let (lab, server, gateway) = tunnel_with(|node| node.set("udp", false));
    let recorder = (ORIGIN.v4, Service::Recorder.port());
    lab.lan.udp_for(ORIGIN.v4).send_to(b"!", recorder).unwrap();
    gateway.wait_stat("udp_dropped", 1);
    lab.lan.echo(ORIGIN.v4).unwrap();
    assert_eq!(server.targets().len(), 1);
    assert_eq!(lab.origins.requests().len(), 0);
}

fn next_datagram(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = [0; 2048];
    let (length, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..length].to_vec(), from)
}

#[test]
fn a_group_that_ends_in_reject_drops_the_datagram_and_nothing_else() {
    let lab = Lab::new();
    let server = lab.server();
    let group = "proxy-groups: [{name: auto, type: fallback, proxies: [node, REJECT]}]";
    let gateway = lab.gateway(&config(&[server.node().set("udp", false)], group));
    let socket = lab.lan.udp_for(ORIGIN.v4);
    socket
        .send_to(b"ping", (ORIGIN.v4, Service::Echo.port()))
        .unwrap();
    gateway.wait_stat("udp_dropped", 1);
    gateway.wait_stat("udp_flows", 0);
    lab.lan.echo(ORIGIN.v4).unwrap();
}
