//! `lan.firewall`, under OpenWrt's ruleset with NAT.

use std::io::{Read, Write};
use std::net::SocketAddr;

use xtask::lab::*;

use crate::doctor::detail;
use crate::household::*;
use crate::support::accept;

fn obeying(attach: Attach) -> Home {
    let mut home = Home::new(attach);
    home.lan_keys = "firewall: obey";
    home.load_fw4("");
    home.watch_for_leaks();
    home
}

#[track_caller]
fn assert_barred(device: &Host) {
    for origin in ORIGIN {
        assert_refused(device.route(origin));
        assert_refused(device.udp_route(origin));
    }
}

/// Puts a rule where fw4 has the user's: after the one that accepts established flows.
fn add_rule(home: &Home, rule: &str) {
    (home.lab.router).nft(&format!(
        "flush chain inet fw4 user\nadd rule inet fw4 user {rule}"
    ));
}

#[test]
fn mac_time_and_zone_rules_hold_from_the_next_flow() {
    for attach in attachments() {
        let mut home = obeying(attach);
        home.interfaces = "lan0, guest0, iot0";
        let (guest, iot) = (home.plug_in("guest0", 1), home.plug_in("iot0", 2));
        let lan = &home.lab.lan;
        let mac = lan.sh("cat /sys/class/net/eth0/address");
        let child = format!("ether saddr {}", mac.trim());
        let _gateway = home.start();
        assert_route(lan, ORIGIN, Route::Tunnel);
        assert_barred(&iot);
        let mut open = lan.echo(ORIGIN.v4).unwrap();

        add_rule(&home, &format!("{child} jump refuse"));
        assert_barred(lan);
        assert_route(&guest, ORIGIN, Route::Tunnel);
        echo_on(&mut open, 100).unwrap();

        add_rule(
            &home,
            &format!("{child} meta time < \"2001-01-01\" jump refuse"),
        );
        assert_route(lan, ORIGIN, Route::Tunnel);
        add_rule(
            &home,
            &format!("{child} meta time > \"2001-01-01\" jump refuse"),
        );
        assert_barred(lan);

        // A rule that only marks, as mwan3's do.
        add_rule(&home, "meta mark set 0xffffffff");
        assert_route(lan, ORIGIN, Route::Tunnel);
        assert_route(lan, [ORIGIN_B.v4], Route::Router);
        assert_eq!(home.leaks(), 0);
        assert_eq!(home.counter("dropped_unchecked"), 0);
    }
}

#[test]
fn a_flow_that_the_daemon_would_relay_directly_is_barred_too() {
    let home = obeying(Attach::Preferred);
    let lan = &home.lab.lan;
    let rules = "rules:\n  - DOMAIN,blocked.example,node\n  - MATCH,DIRECT";
    let _gateway = home.lab.gateway(&home.config().replace(SPLIT_RULES, rules));
    let site = home.lab.internet.listen((ORIGIN.v4, 80));
    let mut stream = lan.connect((ORIGIN.v4, 80)).unwrap();
    stream
        .write_all(b"GET / HTTP/1.1\r\nHost: open.example\r\n\r\n")
        .unwrap();
    assert_eq!(accept(&site).peer_addr().unwrap().ip(), WAN.v4);
    assert_eq!(home.counter("firewall_passes"), 1);

    add_rule(&home, "jump refuse");
    assert_refused(lan.connect((ORIGIN.v4, 80)).map_err(Into::into));
}

#[test]
fn port_redirects_lead_where_the_firewall_says() {
    let mut home = obeying(Attach::Preferred);
    home.interfaces = "lan0, guest0";
    let filter = home.plug_in("guest0", 1);
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    let (near, far) = (in_subnet(1, 2), ORIGIN_B);
    router.nft(&format!(
        "add chain inet fw4 dstnat {{ type nat hook prerouting priority dstnat; }}
         add rule inet fw4 dstnat meta l4proto {{ tcp, udp }} th dport 53 redirect
         add rule inet fw4 dstnat meta l4proto {{ tcp, udp }} th dport 54 dnat ip to {}
         add rule inet fw4 dstnat meta l4proto {{ tcp, udp }} th dport 54 dnat ip6 to {}
         add rule inet fw4 dstnat meta l4proto {{ tcp, udp }} th dport 55 dnat ip to {}
         add rule inet fw4 dstnat meta l4proto {{ tcp, udp }} th dport 55 dnat ip6 to {}",
        near.v4, near.v6, far.v4, far.v6
    ));
    let _gateway = home.start();
    for (port, host, address) in [
        (53, router, ROUTER),
        (54, &filter, near),
        (55, internet, far),
    ] {
        for origin in ORIGIN {
            let (asked, real) = (SocketAddr::new(origin, port), (address.like(origin), port));
            let listener = host.listen(real);
            let mut stream = lan.connect(asked).unwrap();
            accept(&listener).write_all(b"!").unwrap();
            stream.read_exact(&mut [0]).unwrap();

            let (client, server) = (lan.udp_for(origin), host.bind_udp(real));
            for length in [3000, 10] {
                client.send_to(&vec![7; length], asked).unwrap();
                let (count, from) = server.recv_from(&mut [0; 4000]).unwrap();
                assert_eq!(count, length);
                server.send_to(b"!", from).unwrap();
                assert_eq!(client.recv_from(&mut [0]).unwrap().1, asked);
            }
        }
    }
    assert_eq!((home.counter("proxied_packets"), home.leaks()), (0, 0));
}

#[test]
fn the_first_packet_itself_reaches_the_daemon_whatever_nat_does_to_it() {
    let mut home = obeying(Attach::Preferred);
    home.interfaces = "lan0, tun0";
    let Lab { lan, router, .. } = &home.lab;
    // Unlike a veth, a tun device has its packets' checksums verified.
    let phone = Host::new();
    let _tun = router.tun("tun0", &phone, 1400);
    home.number("tun0", &phone, "tun0", 1);
    add_rule(&home, "iifname tun0 accept");
    let _gateway = home.start();
    for nat in ["masquerade fully-random", "accept"] {
        router.nft(&format!("insert rule inet fw4 srcnat {nat}"));
        for device in [lan, &phone] {
            // The packet waits for the next hop's address.
            router.ip("neighbour flush dev wan0");
            assert_carries_large_packets(device);
            assert_route(device, ORIGIN, Route::Tunnel);
        }
    }
    // With no connection tracking, fragments are forwarded one by one.
    router.nft("flush ruleset");
    assert_carries_large_packets(lan);
    assert_eq!(syn_retransmissions(lan) + syn_retransmissions(&phone), 0);
    assert_eq!(
        home.counter("firewall_checks"),
        home.counter("proxied_flows")
    );
    assert_eq!(home.leaks(), 0);
}

#[test]
fn nothing_leaves_by_a_wan_that_has_only_just_appeared() {
    for attach in attachments() {
        let home = obeying(attach);
        let lan = &home.lab.lan;
        let gateway = home.start();
        home.lab.router.ip("link delete wan0");
        for round in 1..=2 {
            gateway.signal(Signal::SIGSTOP);
            let _wan = home.dial_up();
            let before = home.counter("dropped_unchecked");
            knock(lan);
            assert_eq!(home.counter("dropped_unchecked"), before + 4);
            gateway.signal(Signal::SIGCONT);
            wait_watching(&gateway, "wan0", 1 + round);
            wait_until("the node", || lan.echo(ORIGIN.v4).is_ok());
            assert_route(lan, ORIGIN, Route::Tunnel);
            lan.udp_echo(ORIGIN.v4, 8000).unwrap();
            assert_eq!(home.leaks(), 0);
        }
    }
}

#[test]
fn a_flow_that_a_mark_sends_to_a_second_wan_is_caught_there() {
    let home = obeying(Attach::Preferred);
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    router.link("wan1", internet, "eth1");
    internet.ip("address add 10.9.0.1/24 dev eth1");
    router.ip("address add 10.9.0.2/24 dev wan1
         route add default via 10.9.0.1 table 1
         rule add priority 2001 fwmark 0x100/0x3f00 table 1");
    router.nft(
        "add chain inet fw4 mangle { type filter hook prerouting priority mangle; }
         add rule inet fw4 mangle iifname lan0 meta mark set 0x100",
    );
    let _gateway = home.start();
    assert_refused(lan.route(ORIGIN.v4));
    add_rule(&home, "oifname wan1 accept");
    assert_route(lan, [ORIGIN.v4], Route::Tunnel);
    assert_eq!(home.leaks(), 0);
}

#[test]
fn a_reload_switches_it_and_a_stop_leaves_no_trace() {
    for attach in attachments() {
        let mut home = obeying(attach);
        let before = host_state(&home);
        let gateway = home.start();
        let call = home.lab.lan.udp_for(ORIGIN.v4);
        udp_echo_on(&call, ORIGIN.v4, 100).unwrap();
        add_rule(&home, "jump refuse");

        home.lan_keys = "firewall: skip";
        gateway.reload(&home.config()).unwrap();
        assert_route(&home.lab.lan, ORIGIN, Route::Tunnel);
        assert_eq!(gateway.status()["routed_interfaces"], serde_json::json!([]));
        assert!(detail(&home, "firewall").contains("bypass its MAC, time and zone rules"));

        home.lan_keys = "firewall: obey";
        gateway.reload(&home.config()).unwrap();
        assert_barred(&home.lab.lan);
        assert!(detail(&home, "firewall").starts_with("obeyed"));

        assert!(gateway.stop().success());
        home.lab.router.nft("flush chain inet fw4 user");
        assert_eq!(host_state(&home), before);

        // The check's entry in the connection tracker does not pass for a direct flow.
        let _gateway = home.start();
        udp_echo_on(&call, ORIGIN.v4, 100).unwrap();
        assert_eq!(home.leaks(), 0);
    }
}

#[test]
fn a_wan_with_no_egress_hook_lets_nothing_out_and_is_named() {
    let home = obeying(Attach::Clsact);
    home.lab.router.sh("tc qdisc add dev wan0 ingress");
    let gateway = home.start();
    knock(&home.lab.lan);
    assert_eq!(home.leaks(), 0);
    let status = gateway.cli(&["status", "--no-audit"]).unwrap();
    assert!(status.contains("wan0: an `ingress` qdisc"), "{status}");

    home.lab.router.sh("tc qdisc delete dev wan0 ingress");
    wait_watching(&gateway, "wan0", 1);
    assert_route(&home.lab.lan, ORIGIN, Route::Tunnel);
}

#[test]
fn a_side_router_does_not_send_its_clients_to_the_main_one() {
    let mut home = Home::new(Attach::Preferred);
    home.lan_keys = "firewall: obey, router: true";
    let _main = home.move_aside();
    home.watch_for_leaks();
    let Lab { lan, router, .. } = &home.lab;
    router.sysctl("net.ipv4.conf.all.send_redirects", "1");
    let _gateway = home.start();
    for _ in 0..3 {
        assert_route(lan, [ORIGIN.v4], Route::Tunnel);
        assert_route(router, [ORIGIN.v4], Route::Tunnel);
    }
    assert!(kernel_counter(router, "IcmpOutRedirects") > 0);
    assert_eq!(
        (kernel_counter(lan, "IcmpInRedirects"), home.leaks()),
        (0, 0)
    );
}
