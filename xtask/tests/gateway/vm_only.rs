//! Cases that need modules which build machines lack. `cargo xtask vm` runs them.

use xtask::lab::*;

use crate::household::*;

#[test]
#[ignore = "needs the 8021q module: run `cargo xtask vm`"]
fn a_vlan_is_served_only_if_it_is_listed_itself() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "lan0, lan0.10";
    let Lab { lan, router, .. } = &home.lab;
    let [listed, unlisted] = [10, 20].map(|id| {
        let device = Host::new();
        router.ip(&format!(
            "link add link lan0 name lan0.{id} up type vlan id {id}"
        ));
        lan.ip(&format!(
            "link add link eth0 name vlan0 type vlan id {id}\nlink set vlan0 netns {}",
            device.net_path()
        ));
        device.ip("link set vlan0 up");
        home.number(&format!("lan0.{id}"), &device, "vlan0", id);
        device
    });
    let _gateway = home.start();
    assert_served(&listed);
    assert_carries_large_packets(&listed);
    assert_served(lan);
    assert_route(&unlisted, ORIGIN, Route::Direct);
}

#[test]
#[ignore = "needs the wireguard module: run `cargo xtask vm`"]
fn wireguard_peers_are_served_again_when_the_device_is_recreated() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "wg0";
    let (router, phone) = (&home.lab.router, Host::new());
    router.link("cell0", &phone, "eth0");
    router.ip("address add 10.9.0.1/24 dev cell0");
    phone.ip("address add 10.9.0.2/24 dev eth0");
    let [router_key, phone_key] = [router, &phone].map(|host| {
        host.sh("umask 077; wg genkey | tee /run/key | wg pubkey")
            .trim()
            .to_owned()
    });
    let gateway = home.start();
    for round in 1..=2 {
        for (host, peer, endpoint) in [
            (router, &phone_key, "10.9.0.2"),
            (&phone, &router_key, "10.9.0.1"),
        ] {
            host.sh(&format!(
                "ip link add wg0 type wireguard
                 wg set wg0 listen-port 51820 private-key /run/key \
                    peer {peer} endpoint {endpoint}:51820 allowed-ips 0.0.0.0/0,::/0
                 ip link set wg0 up"
            ));
        }
        home.number("wg0", &phone, "wg0", 1);
        wait_serving(&gateway, "wg0", round);
        assert_served(&phone);
        assert_carries_large_packets(&phone);
        router.ip("link delete wg0");
        phone.ip("link delete wg0");
    }
}

#[test]
#[ignore = "needs the nft_flow_offload module: run `cargo xtask vm`"]
fn direct_flows_are_offloaded_and_proxied_ones_stay_proxied() {
    let home = Home::new(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    router.nft(
        "table inet fw4 { flowtable ft { hook ingress priority 0; devices = { lan0, wan0 }; }; }",
    );
    home.load_fw4("meta l4proto { tcp, udp } flow add @ft");
    home.watch_for_leaks();
    let _gateway = home.start();

    let mut direct = lan.echo(ORIGIN_B.v4).unwrap();
    wait_until("the direct flow to be offloaded", || {
        echo_on(&mut direct, 100).unwrap();
        router
            .sh("cat /proc/net/nf_conntrack")
            .contains("[OFFLOAD]")
    });
    // TC runs before a flowtable on the same device, so we still count its packets.
    let counted = home.counter("direct_packets");
    echo_on(&mut direct, 100).unwrap();
    assert!(home.counter("direct_packets") > counted);

    assert_route(lan, ORIGIN, Route::Tunnel);
    assert_carries_large_packets(lan);
    assert_eq!(home.leaks(), 0);
}

/// Dials `wan0` over `eth1`. The session ends when the two ends are dropped.
fn dial_pppoe(home: &Home) -> [Process; 2] {
    let Lab {
        router, internet, ..
    } = &home.lab;
    let ends = [(router, internet, WAN, ISP), (internet, router, ISP, WAN)];
    let ends = ends.map(|(host, peer, own, other)| {
        let mac = peer.sh("cat /sys/class/net/eth1/address");
        // With the session's number given, no access concentrator is needed.
        let options = format!(
            "plugin pppoe.so nic-eth1 rp_pppoe_sess 1:{} ifname wan0 {}:{} +ipv6 \
             noauth nodetach noccp lcp-restart 1 lcp-max-configure 100 logfd 1",
            mac.trim(),
            own.v4,
            other.v4
        );
        host.spawn("pppd", &options.split(' ').collect::<Vec<_>>())
    });
    for end in &ends {
        end.wait_log("remote IP address");
        end.wait_log("remote LL address");
    }
    home.number_dial_up();
    ends
}

#[test]
#[ignore = "needs the pppoe, nft_flow_offload and wireguard modules: run `cargo xtask vm`"]
fn the_firewall_and_the_routers_traffic_work_on_pppoe_beside_a_flowtable_and_a_kernel_tunnel() {
    let mut home = Home::new(Attach::Preferred);
    home.lan_keys = "firewall: obey, router: true";
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    router.ip("link delete wan0");
    router.link("eth1", internet, "eth1");
    router.nft(
        "table inet fw4 { flowtable ft { hook ingress priority 0; devices = { lan0, eth1 }; }; }",
    );
    home.load_fw4("meta l4proto { tcp, udp } flow add @ft");
    home.watch_for_leaks();
    let gateway = home.start();
    let _pppoe = dial_pppoe(&home);
    wait_watching(&gateway, "wan0", 1);
    wait_until("the node", || lan.echo(ORIGIN.v4).is_ok());
    for host in [lan, router] {
        assert_route(host, ORIGIN, Route::Tunnel);
        assert_route(host, [ORIGIN_B.v4], Route::Router);
    }
    assert_carries_large_packets(router);
    // The kernel would not have forwarded these fragments, and tells the client what fits.
    lan.udp_for(ORIGIN.v6)
        .send_to(&[0; 8000], (ORIGIN.v6, Service::Echo.port()))
        .unwrap();
    wait_until("the client to learn the WAN's MTU", || {
        (lan.sh(&format!("ip route get {}", ORIGIN.v6))).contains("mtu 1492")
    });
    assert_carries_large_packets(lan);
    assert_refused(router.route(ORIGIN_C.v4));
    let mut direct = lan.echo(ORIGIN_B.v4).unwrap();
    wait_until("the direct flow to be offloaded", || {
        echo_on(&mut direct, 100).unwrap();
        (router.sh("cat /proc/net/nf_conntrack")).contains("[OFFLOAD]")
    });
    router.nft("add rule inet fw4 user jump refuse");
    for origin in ORIGIN {
        assert_refused(lan.route(origin));
    }
    assert_eq!(home.leaks(), 0);

    // The rules would proxy the peer's address.
    let peer = internet.bind_udp((STRANGER.v4, 51820));
    router.sh(&format!(
        "umask 077; wg genkey > /run/key
         ip link add wg0 up type wireguard
         wg set wg0 private-key /run/key peer $(wg genkey | wg pubkey) endpoint {}:51820 \
            allowed-ips 10.7.0.0/24 persistent-keepalive 1",
        STRANGER.v4
    ));
    assert_eq!(peer.recv_from(&mut [0]).unwrap().1.ip(), WAN.v4);
}
