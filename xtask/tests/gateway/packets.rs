//! Packets of awkward shapes: fragments, merged datagrams, ICMP errors and broken headers.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};
use xtask::lab::*;

use crate::household::*;

const UDP: u8 = 17;
const FRAGMENT_BYTES: usize = 1200;

#[test]
fn fragments_in_any_order_keep_their_datagrams_verdict() {
    let home = Home::new(Attach::Preferred);
    let lan = &home.lab.lan;
    home.watch_for_leaks();
    let _gateway = home.start();
    let mut random = fastrand::Rng::with_seed(25);
    for (id, origin) in (1..=12).zip(ORIGIN.into_iter().chain(ORIGIN_B).cycle()) {
        let socket = lan.bind_udp((CLIENT.like(origin), 0));
        let data = payload::bytes(id.into(), if id % 2 == 0 { 3000 } else { 8000 });
        let mut packets = fragments(&socket, origin, id, &data);
        match (id - 1) / 4 {
            0 => {}
            1 => packets.reverse(),
            _ => random.shuffle(&mut packets),
        }
        send_raw(lan, origin, &packets);
        let mut echo = vec![0; 9000];
        let length = socket.recv(&mut echo).unwrap();
        assert!(echo[..length] == data, "datagram {id} to {origin}");
    }
    assert!(home.counter("held_fragments") > 0);
    assert_eq!((home.counter("direct_flows"), home.leaks()), (6, 0));
}

#[test]
fn orphan_fragments_and_cut_headers_are_dropped_and_counted() {
    let home = Home::new(Attach::Preferred);
    let lan = &home.lab.lan;
    home.watch_for_leaks();
    let _gateway = home.start();
    for origin in ORIGIN {
        let socket = lan.bind_udp((CLIENT.like(origin), 0));
        send_raw(lan, origin, &fragments(&socket, origin, 1, &[0; 2000])[1..]);
        send_raw(lan, origin, &[ip_packet(origin, 2, 0, false, &[0; 3])]);
    }
    wait_until("both orphans to be dropped", || {
        home.counter("dropped_orphan_fragment") == 2
    });
    assert_eq!((home.counter("dropped_malformed"), home.leaks()), (2, 0));
    assert_served(lan);
}

#[test]
fn datagrams_that_travel_merged_keep_their_boundaries() {
    let home = Home::new(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    let _gateway = home.start();
    for (client, gateway) in [
        ("tx-udp-segmentation on", "gro off"),
        (
            "tx-udp-segmentation off tso off",
            "gro on rx-udp-gro-forwarding on",
        ),
        (
            "tx-udp-segmentation off tso off",
            "gro on rx-udp-gro-forwarding off rx-gro-list on tx off",
        ),
    ] {
        lan.sh(&format!("ethtool -K eth0 {client}"));
        router.sh(&format!("ethtool -K lan0 {gateway}"));
        for origin in ORIGIN {
            let socket = lan.udp_for(origin);
            setsockopt(&socket, sockopt::UdpGsoSegment, &1000).unwrap();
            let data = payload::bytes(26, 12_345);
            socket
                .send_to(&data, (origin, Service::Echo.port()))
                .unwrap();
            for expected in data.chunks(1000) {
                let mut echo = [0; 2000];
                let length = socket.recv(&mut echo).unwrap();
                assert!(&echo[..length] == expected, "{client}; {gateway}");
            }
        }
        assert_served(lan);
        assert_carries_large_packets(lan);
    }
    // Last, because older kernels merge no datagrams for a device that computes no checksums.
    lan.sh("ethtool -K eth0 tx off");
    assert_served(lan);
    assert_carries_large_packets(lan);
}

#[test]
fn a_narrow_link_inside_the_lan_is_learned_from_its_icmp_errors() {
    let home = Home::new(Attach::Preferred);
    let Lab {
        lan: inner_router,
        router,
        ..
    } = &home.lab;
    let device = Host::new();
    inner_router.sysctl("net.ipv4.ip_forward", "1");
    inner_router.sysctl("net.ipv6.conf.all.forwarding", "1");
    inner_router.link("down0", &device, "eth0");
    inner_router.add_address("down0", in_subnet(5, 1));
    device.add_address("eth0", in_subnet(5, 2));
    device.default_route(in_subnet(5, 1));
    // Only the route is narrow, so the device's MSS gives nothing away.
    inner_router.ip("route add 10.0.5.2 dev down0 mtu lock 1280
         route add 2001:db8:1:5::2 dev down0 mtu lock 1280");
    router.ip(&format!(
        "route add 10.0.5.0/24 via {}\nroute add 2001:db8:1:5::/64 via {}",
        CLIENT.v4, CLIENT.v6
    ));
    home.watch_for_leaks();
    let _gateway = home.start();
    for origin in ORIGIN {
        device.download(origin, 300_000).unwrap();
    }
    let errors = inner_router.sh("nstat -asz IcmpOutDestUnreachs Icmp6OutPktTooBigs");
    assert!(
        numbers_after("IcmpOutDestUnreachs", &errors)[0] > 0,
        "{errors}"
    );
    assert!(
        numbers_after("Icmp6OutPktTooBigs", &errors)[0] > 0,
        "{errors}"
    );
    assert_eq!(home.leaks(), 0);
}

#[test]
fn the_plain_redirect_carries_the_same_traffic() {
    let home = Home::new(Attach::Preferred);
    let gateway = home.lab.spawn_gateway(&home.config(), |command| {
        command.env("ANYTLS_GATEWAY_REDIRECT", "plain");
    });
    let _gateway = gateway.ready();
    assert_served(&home.lab.lan);
    assert_carries_large_packets(&home.lab.lan);
    // `bpf_redirect_peer` would have gone past this counter.
    let sent = home.lab.router.sh("ip -j -s link show anytls0");
    let sent: serde_json::Value = serde_json::from_str(&sent).unwrap();
    assert!(
        sent[0]["stats64"]["tx"]["bytes"].as_u64() > Some(600_000),
        "{sent}"
    );
}

fn send_raw(host: &Host, to: IpAddr, packets: &[Vec<u8>]) {
    let to = SocketAddr::new(to, 0);
    let raw = Protocol::from(libc::IPPROTO_RAW);
    let socket = host
        .run(|| Socket::new(Domain::for_address(to), Type::RAW, Some(raw)))
        .unwrap();
    for packet in packets {
        socket.send_to(packet, &to.into()).unwrap();
    }
}

/// A datagram from `socket` to the echo origin, in order.
fn fragments(socket: &UdpSocket, origin: IpAddr, id: u16, data: &[u8]) -> Vec<Vec<u8>> {
    let length = u16::try_from(8 + data.len()).unwrap();
    let header = [
        socket.local_addr().unwrap().port(),
        Service::Echo.port(),
        length,
        0,
    ];
    let mut datagram = [header.map(u16::to_be_bytes).as_flattened(), data].concat();
    let pseudo = [addresses(origin), vec![0, UDP], length.to_be_bytes().into()].concat();
    let checksum = checksum(&[pseudo, datagram.clone()].concat());
    datagram[6..8].copy_from_slice(&checksum.to_be_bytes());

    let offsets = (0..).step_by(FRAGMENT_BYTES);
    let parts = offsets.zip(datagram.chunks(FRAGMENT_BYTES));
    let is_followed = |offset: u16, part: &[u8]| usize::from(offset) + part.len() < datagram.len();
    parts
        .map(|(offset, part)| ip_packet(origin, id, offset, is_followed(offset, part), part))
        .collect()
}

/// The kernel fills in IPv4's length and checksum.
fn ip_packet(to: IpAddr, id: u16, offset: u16, more: bool, part: &[u8]) -> Vec<u8> {
    let words = |words: &[u16]| {
        words
            .iter()
            .flat_map(|word| word.to_be_bytes())
            .collect::<Vec<_>>()
    };
    let more = u16::from(more);
    if to.is_ipv4() {
        let header = words(&[
            0x4500,
            0,
            id,
            (more << 13) | (offset / 8),
            64 << 8 | u16::from(UDP),
            0,
        ]);
        return [header, addresses(to), part.into()].concat();
    }
    let header = words(&[
        0x6000,
        0,
        u16::try_from(8 + part.len()).unwrap(),
        44 << 8 | 64,
    ]);
    let fragment = words(&[u16::from(UDP) << 8, offset | more, 0, id]);
    [header, addresses(to), fragment, part.into()].concat()
}

fn addresses(to: IpAddr) -> Vec<u8> {
    let octets = |address| match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    [CLIENT.like(to), to].map(octets).concat()
}

/// Of an even number of bytes.
fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from(u16::from_be_bytes(*word)));
    !u16::try_from(words.sum::<u32>() % 0xffff).unwrap()
}
