//! The gateway beside a router's firewall, its other software and its own services.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use xtask::lab::*;

use crate::household::*;

#[test]
fn openwrts_firewall_neither_hinders_proxying_nor_is_opened_by_it() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "lan0, guest0";
    let Lab { lan, router, .. } = &home.lab;
    let guest = home.plug_in("guest0", 1);
    home.load_fw4("");
    let _ssh = router.listen((std::net::Ipv6Addr::UNSPECIFIED, 22));
    let _share = lan.listen((std::net::Ipv6Addr::UNSPECIFIED, 445));
    let _gateway = home.start();

    // Three times the SYN limiter's burst, and not one SYN sent twice.
    for _ in 0..150 {
        guest.echo(ORIGIN.v4).unwrap();
    }
    assert_eq!(syn_retransmissions(&guest), 0);
    for device in [lan, &guest] {
        assert_route(device, ORIGIN, Route::Tunnel);
        assert_route(device, [ORIGIN_B.v4], Route::Router);
        assert_route(device, [ORIGIN_B.v6], Route::Direct);
    }
    for (host, port) in [(ROUTER, 22), (WAN, 22), (CLIENT, 445)] {
        for address in host {
            assert_refused(guest.connect((address, port)).map_err(Into::into));
        }
    }
    lan.connect((ROUTER.v4, 22)).unwrap();
}

#[test]
fn reverse_path_filters_and_src_valid_mark_change_nothing() {
    let home = Home::new(Attach::Preferred);
    let set = |filter, mark| {
        home.lab
            .router
            .sysctl("net.ipv4.conf.all.rp_filter", filter);
        home.lab
            .router
            .sysctl("net.ipv4.conf.default.rp_filter", filter);
        home.lab
            .router
            .sysctl("net.ipv4.conf.all.src_valid_mark", mark);
    };
    set("1", "1");
    let _gateway = home.start();
    for filter in ["1", "2", "0"] {
        for mark in ["1", "0"] {
            set(filter, mark);
            assert_route(&home.lab.lan, [ORIGIN.v4], Route::Tunnel);
            assert_route(&home.lab.lan, [ORIGIN_B.v4], Route::Direct);
        }
    }
}

#[test]
fn other_filters_see_what_we_pass_and_outlive_us() {
    for attach in attachments() {
        let home = Home::new(attach);
        let Lab { lan, router, .. } = &home.lab;
        router.ip("link add sink0 up type ifb");
        router.sh("tc qdisc add dev lan0 clsact");
        for (hook, priority, end) in [
            ("ingress", 1, "dst"),
            ("ingress", 50, "dst"),
            ("egress", 50, "src"),
        ] {
            router.sh(&format!(
                "tc filter add dev lan0 {hook} prio {priority} protocol ip u32 match ip {end} {} \
                 action mirred egress mirror dev sink0 continue",
                ORIGIN_B.v4
            ));
        }
        let counts = || {
            let listing =
                router.sh("for h in ingress egress; do tc -s filter show dev lan0 $h; done");
            // Filters of this kind are listed once for each priority on their hook.
            let counts = numbers_after("bytes", &listing);
            assert!(counts.len() >= 3, "{listing}");
            BTreeSet::from_iter(counts)
        };
        let gateway = home.start();
        lan.udp_echo(ORIGIN_B.v4, 100).unwrap();
        assert_eq!(counts(), [1].into());
        assert_route(lan, ORIGIN, Route::Tunnel);

        gateway.stop();
        lan.udp_echo(ORIGIN_B.v4, 100).unwrap();
        assert_eq!(counts(), [2].into());
    }
}

#[test]
fn a_shaper_may_replace_the_qdisc_under_us() {
    for attach in attachments() {
        let home = Home::new(attach);
        let Lab { lan, router, .. } = &home.lab;
        router.ip("link add shaper0 up type ifb");
        let shape = "tc qdisc add dev lan0 ingress
            tc filter add dev lan0 parent ffff: prio 10 protocol all u32 match u32 0 0 \
            action mirred egress redirect dev shaper0";
        router.sh(shape);
        let gateway = home.start();
        assert_served(lan);

        // Paused, or it might put a qdisc of its own in the gap.
        gateway.signal(Signal::SIGSTOP);
        router.sh(&format!("tc qdisc delete dev lan0 ingress\n{shape}"));
        gateway.signal(Signal::SIGCONT);
        wait_until("proxying", || {
            lan.route(ORIGIN.v4)
                .is_ok_and(|route| route == Route::Tunnel)
        });
        assert_served(lan);

        gateway.stop();
        let left = router.sh("tc -s filter show dev lan0 parent ffff:");
        assert!(
            numbers_after("bytes", &left)[0] > 0 && !left.contains("anytls"),
            "{left}"
        );
    }
}

#[test]
fn a_mark_or_an_interface_name_picks_the_wan() {
    let second_wan: IpAddr = Ipv4Addr::new(10, 9, 0, 2).into();
    for option in ["routing-mark: 256", "interface-name: wan1"] {
        let lab = Lab::new();
        let server = lab.server();
        lab.router.link("wan1", &lab.internet, "eth1");
        lab.internet.ip("address add 10.9.0.1/24 dev eth1");
        lab.router.ip("address add 10.9.0.2/24 dev wan1
             route add default via 10.9.0.1 metric 200
             route add default via 10.9.0.1 table 1
             rule add priority 2001 fwmark 0x100/0x3f00 table 1");
        let _gateway = lab.gateway(&config(&[server.node()], option));
        lab.lan.echo(ORIGIN.v4).unwrap();
        let sources = || {
            server
                .sessions()
                .into_iter()
                .filter_map(|session| session.peer)
        };
        assert!(
            sources().all(|peer| peer.ip().to_canonical() == second_wan),
            "{option}"
        );

        if option.starts_with("routing-mark") {
            lab.router.ip("link delete wan1");
            wait_until("a flow over the first WAN", || {
                lab.lan.echo(ORIGIN.v4).is_ok()
            });
            assert!(sources().any(|peer| peer.ip().to_canonical() == WAN.v4));
        }
    }
}

#[test]
fn flows_opened_from_outside_are_answered_directly() {
    for attach in attachments() {
        let home = Home::new(attach);
        let Lab {
            lan,
            router,
            internet,
            ..
        } = &home.lab;
        home.load_fw4("meta nfproto ipv6 th dport 4000 accept");
        router.nft(&format!(
            "add chain inet fw4 dstnat {{ type nat hook prerouting priority dstnat; }}
             add rule inet fw4 dstnat iifname wan0 th dport 4000 dnat ip to {}",
            CLIENT.v4
        ));
        let _gateway = home.start();

        for (public, private) in [(WAN.v4, CLIENT.v4), (CLIENT.v6, CLIENT.v6)] {
            let visitor = SocketAddr::new(ORIGIN.like(public), 5000);
            let listener = lan.listen((private, 4000));
            let outside = internet.run(|| {
                let domain = socket2::Domain::for_address(visitor);
                socket2::Socket::new(domain, socket2::Type::STREAM, None).unwrap()
            });
            outside.bind(&visitor.into()).unwrap();
            outside
                .connect_timeout(&SocketAddr::new(public, 4000).into(), patience())
                .unwrap();
            listener.accept().unwrap().0.write_all(b"hello").unwrap();

            let (game, player) = (lan.bind_udp((private, 4000)), internet.bind_udp(visitor));
            for length in [10, 3000, 10] {
                pass(&player, (public, 4000).into(), &game, length);
                assert_eq!(pass(&game, visitor, &player, length), (public, 4000).into());
            }
        }
        assert_eq!(home.counter("proxied_packets"), 0);
        assert_eq!(home.counter("inbound_flows"), 2);
    }
}

/// Sends one datagram, and returns the source that its receiver saw.
fn pass(sender: &UdpSocket, to: SocketAddr, receiver: &UdpSocket, length: usize) -> SocketAddr {
    sender.send_to(&vec![7; length], to).unwrap();
    let (count, from) = receiver.recv_from(&mut [0; 4000]).unwrap();
    assert_eq!(count, length);
    from
}

#[test]
fn flows_that_were_open_before_the_start_stay_direct() {
    let home = Home::new(Attach::Preferred);
    let lan = &home.lab.lan;
    home.load_fw4("");
    let open = |origin| {
        let call = lan.udp_for(origin);
        udp_echo_on(&call, origin, 100).unwrap();
        (origin, lan.echo(origin).unwrap(), call)
    };
    let flows = [ORIGIN.v4, ORIGIN.v6].map(open);

    let _gateway = home.start();
    for (origin, mut stream, call) in flows {
        echo_on(&mut stream, 10_000).unwrap();
        udp_echo_on(&call, origin, 100).unwrap();
    }
    assert_eq!(home.counter("proxied_packets"), 0);
    assert_route(lan, ORIGIN, Route::Tunnel);
}

#[test]
fn what_is_not_for_the_internet_never_meets_the_rules() {
    let home = Home::new(Attach::Preferred);
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    let _gateway = home.start();
    let sender = lan.udp_for(CLIENT.v4);
    sender.set_broadcast(true).unwrap();

    // DHCP's discovery and renewal, and mDNS.
    let service = router.bind_udp((Ipv4Addr::UNSPECIFIED, 67));
    let group = Ipv4Addr::new(224, 0, 0, 251);
    service
        .join_multicast_v4(&group, &Ipv4Addr::new(192, 0, 2, 1))
        .unwrap();
    for to in [
        Ipv4Addr::BROADCAST.into(),
        [192, 0, 2, 255].into(),
        ROUTER.v4,
        group.into(),
    ] {
        pass(&sender, (to, 67).into(), &service, 300);
    }
    let _ssh = router.listen((std::net::Ipv6Addr::UNSPECIFIED, 22));
    for own in ROUTER.into_iter().chain(WAN) {
        lan.connect((own, 22)).unwrap();
    }
    // The WAN's own subnet, and a modem with a private address beyond it.
    internet.ip("address add 192.168.100.1/32 dev lo");
    for near in ISP.into_iter().chain([[192, 168, 100, 1].into()]) {
        assert_eq!(lan.route(near).unwrap(), Route::Direct);
    }
    assert_eq!(home.counter("proxied_packets"), 0);

    // A device with its own client for the node is not tunnelled twice; other ports are.
    lan.echo(ORIGIN.v4).unwrap();
    wait_exempt(&home.lab, 1);
    let _direct = lan.connect(home.server.endpoint()).unwrap();
    let is_client = |peer: SocketAddr| peer.ip().to_canonical() == CLIENT.v4;
    wait_until("the device's own session", || {
        home.server
            .sessions()
            .iter()
            .any(|session| session.peer.is_some_and(is_client))
    });
    assert_eq!(lan.route(home.server.address().v4).unwrap(), Route::Tunnel);
}
