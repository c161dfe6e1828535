//! `lan.router`: the router's own traffic, under OpenWrt's ruleset with NAT.

use std::io::{Read, Write};
use std::net::SocketAddr;

use xtask::lab::*;

use crate::household::*;
use crate::support::accept;

fn home_with(attach: Attach, lan_keys: &'static str) -> Home {
    let mut home = Home::new(attach);
    home.lan_keys = lan_keys;
    home.load_fw4("");
    home.watch_for_leaks();
    home
}

#[track_caller]
fn assert_follows_rules(router: &Host) {
    assert_route(router, ORIGIN, Route::Tunnel);
    assert_route(router, ORIGIN_B, Route::Router);
    for origin in ORIGIN_C {
        assert_refused(router.route(origin));
        assert_refused(router.udp_route(origin));
    }
    assert_carries_large_packets(router);
}

#[test]
fn it_follows_the_rules_on_ethernet_and_on_a_wan_that_comes_and_goes() {
    for attach in attachments() {
        let home = home_with(attach, "router: true");
        let router = &home.lab.router;
        router.sysctl("net.ipv4.conf.all.rp_filter", "1");
        let gateway = home.start();
        assert_follows_rules(router);
        assert_route(&home.lab.lan, ORIGIN, Route::Tunnel);
        assert_route(&home.lab.lan, [ORIGIN_B.v4], Route::Router);

        router.ip("link delete wan0");
        for round in 1..=2 {
            let _wan = home.dial_up();
            wait_watching(&gateway, "wan0", 1 + round);
            wait_until("the node", || router.echo(ORIGIN.v4).is_ok());
            assert_follows_rules(router);
            assert_eq!(home.leaks(), 0);
            // A connection that is still closing would outlive its link.
            wait_until("the flows to end", || {
                router.bpf_map("anytls_tcp").is_empty()
            });
        }
    }
}

#[test]
fn what_the_daemon_sends_is_never_taken() {
    let home = home_with(Attach::Preferred, "router: true");
    let Lab {
        router, internet, ..
    } = &home.lab;
    // The kernel hands every web flow to the daemon, which then finds it direct.
    let rules =
        "rules:\n  - DOMAIN,blocked.example,node\n  - DOMAIN,open.example,DIRECT\n  - MATCH,node";
    let gateway = home.lab.gateway(&home.config().replace(SPLIT_RULES, rules));
    let site = internet.listen((ORIGIN.v4, 80));
    let mut stream = router.connect((ORIGIN.v4, 80)).unwrap();
    stream
        .write_all(b"GET / HTTP/1.1\r\nHost: open.example\r\n\r\n")
        .unwrap();
    assert_eq!(accept(&site).peer_addr().unwrap().ip(), WAN.v4);
    assert_eq!(router.route(ORIGIN.v4).unwrap(), Route::Tunnel);
    let config = gateway.config_path().to_str().unwrap();
    gateway.cli(&["doctor", "-c", config]).unwrap();
    assert_eq!(home.counter("router_flows"), 2);
}

#[test]
fn dhcp_ntp_and_flows_opened_from_outside_are_left_alone() {
    let home = home_with(Attach::Preferred, "router: true");
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    router.nft(
        "insert rule inet fw4 input meta l4proto { tcp, udp } th dport 40000 accept
         add chain inet fw4 dstnat { type nat hook prerouting priority dstnat; }
         add rule inet fw4 dstnat udp dport 40001 redirect to 40000",
    );
    let config = home.config().replace("MATCH,node", "MATCH,REJECT");
    let _gateway = home.lab.gateway(&config);
    assert_refused(router.route(ORIGIN.v4));

    for (origin, port) in [
        (ORIGIN.v4, 67),
        (ORIGIN.v6, 547),
        (ORIGIN.v4, 123),
        (ORIGIN.v6, 123),
    ] {
        let server = internet.bind_udp((origin, port));
        router
            .udp_for(origin)
            .send_to(b"?", (origin, port))
            .unwrap();
        assert!(WAN.contains(server.recv_from(&mut [0]).unwrap().1.ip()));
    }
    for own in WAN {
        let visitor = SocketAddr::new(ORIGIN.like(own), 5000);
        let ssh = router.listen((own, 40000));
        let outside = internet.run(|| {
            let domain = socket2::Domain::for_address(visitor);
            socket2::Socket::new(domain, socket2::Type::STREAM, None).unwrap()
        });
        outside.bind(&visitor.into()).unwrap();
        (outside.connect_timeout(&ssh.local_addr().unwrap().into(), patience())).unwrap();
        accept(&ssh).write_all(b"!").unwrap();
        (&outside).read_exact(&mut [0]).unwrap();
        lan.connect((own, 40000)).unwrap();

        let vpn = router.bind_udp((own, 40000));
        for port in [40000, 40001] {
            let phone = internet.bind_udp((visitor.ip(), 0));
            for length in [3000, 10] {
                phone.send_to(&vec![7; length], (own, port)).unwrap();
                let (_, from) = vpn.recv_from(&mut [0]).unwrap();
                vpn.send_to(&vec![7; length], from).unwrap();
                assert_eq!(phone.recv(&mut [0; 4000]).unwrap(), length);
            }
        }
    }
    assert_eq!(home.counter("rejected_packets"), 1);
}

#[test]
fn it_goes_direct_without_the_daemon_even_under_a_block() {
    let mut home = home_with(Attach::Preferred, "router: true");
    home.on_failure = "block";
    let router = &home.lab.router;
    home.start().kill();
    for origin in [ORIGIN, ORIGIN_C] {
        assert_route(router, origin, Route::Router);
    }
    let gateway = home.start();
    assert_route(router, ORIGIN, Route::Tunnel);
    assert!(gateway.stop().success());
    assert_route(router, ORIGIN, Route::Router);
}

#[test]
fn it_is_on_by_default_only_in_a_file_that_enables_tun() {
    let mut home = home_with(Attach::Preferred, "");
    let gateway = home.start();
    let call = home.lab.router.udp_for(ORIGIN.v4);
    udp_echo_on(&call, ORIGIN.v4, 100).unwrap();
    for (lan_keys, tun, route) in [
        ("", "false", Route::Router),
        ("", "true", Route::Tunnel),
        ("router: false", "true", Route::Router),
    ] {
        home.lan_keys = lan_keys;
        gateway
            .reload(&format!("tun: {{enable: {tun}}}\n{}", home.config()))
            .unwrap();
        assert_route(&home.lab.router, ORIGIN, route);
        // A flow that was open before keeps its way.
        let proxied = home.counter("router_flows");
        udp_echo_on(&call, ORIGIN.v4, 100).unwrap();
        assert_eq!(home.counter("router_flows"), proxied);
    }
}
