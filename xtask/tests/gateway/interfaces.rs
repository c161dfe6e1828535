//! LAN interfaces of every kind, and a network that changes under the gateway.

use xtask::lab::*;

use crate::household::*;

#[test]
fn an_interface_that_comes_and_goes_is_attached_once_each_time() {
    for attach in attachments() {
        let mut home = Home::new(attach);
        home.interfaces = "late0";
        let gateway = home.start();
        let device = Host::new();
        assert_eq!(gateway.log_lines("late0 does not exist").len(), 1);
        for round in 1..=10 {
            home.lab.router.link("late0", &device, "eth0");
            home.number("late0", &device, "eth0", 1);
            wait_serving(&gateway, "late0", round);
            assert_eq!(device.route(ORIGIN.v4).unwrap(), Route::Tunnel);
            // A second copy of the program would count this flow again.
            assert_eq!(device.route(ORIGIN_B.v4).unwrap(), Route::Direct);
            assert_eq!(home.counter("direct_flows"), round as u64);
            home.lab.router.ip("link delete late0");
        }
    }
}

#[test]
fn two_bridges_are_served_and_what_they_switch_is_left_alone() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "br-lan, docker0";
    let router = &home.lab.router;
    router.ip("link add br-lan up type bridge\nlink add docker0 up type bridge");
    // As Docker leaves a router: bridged packets pass through netfilter.
    router.sh("modprobe -q br_netfilter 2>/dev/null || true");
    router.sysctl("net.bridge.bridge-nf-call-iptables", "1");
    router.sysctl("net.bridge.bridge-nf-call-ip6tables", "1");
    router.nft(
        "table inet t { chain c { type filter hook forward priority 0; ct state new accept; }; }",
    );
    let [laptop, printer, container] = [Host::new(), Host::new(), Host::new()];
    for (port, device, bridge) in [
        ("p0", &laptop, "br-lan"),
        ("p1", &printer, "br-lan"),
        ("p2", &container, "docker0"),
    ] {
        router.link(port, device, "eth0");
        router.ip(&format!("link set {port} master {bridge}"));
    }
    home.number("br-lan", &laptop, "eth0", 1);
    home.number("docker0", &container, "eth0", 2);
    // An address that the rules would proxy, were it routed.
    printer.ip("address add 203.0.113.77/32 dev eth0\nroute add default dev eth0");
    laptop.ip("route add 203.0.113.77 dev eth0");
    let _gateway = home.start();
    // Promiscuous, as under tcpdump, the bridge also hands switched frames to its own interface.
    router.ip("link set br-lan promisc on");

    let listener = printer.listen((far(77).v4, 631));
    laptop.connect(listener.local_addr().unwrap()).unwrap();
    assert_eq!(home.counter("proxied_packets"), 0);
    for device in [&laptop, &container] {
        assert_served(device);
        assert_carries_large_packets(device);
    }
}

#[test]
fn a_tun_device_with_a_small_mtu_is_served_again_when_recreated() {
    for attach in attachments() {
        let mut home = Home::new(attach);
        home.interfaces = "lan0, tun0";
        let gateway = home.start();
        let phone = Host::new();
        for round in 1..=2 {
            let _tun = home.lab.router.tun("tun0", &phone, 1300);
            home.number("tun0", &phone, "tun0", 1);
            wait_serving(&gateway, "tun0", round);
            assert_served(&phone);
            assert_carries_large_packets(&phone);
        }
        assert_served(&home.lab.lan);
    }
}

#[test]
fn replies_shrink_with_the_lans_mtu() {
    let home = Home::new(Attach::Preferred);
    let gateway = home.start();
    assert_carries_large_packets(&home.lab.lan);
    home.lab.router.ip("link set lan0 mtu 1280");
    home.lab.lan.ip("link set eth0 mtu 1280");
    // A reload ends with a look at the network, so there is no change left to wait for.
    gateway.reload(&home.config()).unwrap();
    assert_carries_large_packets(&home.lab.lan);
}

#[test]
fn a_reload_moves_the_programs_between_interfaces() {
    for attach in attachments() {
        let mut home = Home::new(attach);
        let other = home.plug_in("lan1", 1);
        let gateway = home.start();
        assert_route(&other, ORIGIN, Route::Direct);

        home.interfaces = "lan1";
        gateway.reload(&home.config()).unwrap();
        assert_served(&other);
        assert_route(&home.lab.lan, ORIGIN, Route::Direct);
    }
}

#[test]
fn a_new_prefix_is_proxied_outwards_and_local_inwards() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "lan0, lan1";
    let Lab { lan, router, .. } = &home.lab;
    let other = home.plug_in("lan1", 1);
    let _gateway = home.start();
    let is_local = |host: &str| {
        let socket = other.bind_udp((host.parse::<std::net::IpAddr>().unwrap(), 0));
        let proxied = home.counter("proxied_packets");
        let sender = lan.udp_for(CLIENT.v6);
        sender
            .send_to(b"hello", socket.local_addr().unwrap())
            .unwrap();
        let (_, from) = socket.recv_from(&mut [0; 8]).unwrap();
        from.ip() == CLIENT.v6 && home.counter("proxied_packets") == proxied
    };

    router.ip("address delete 2001:db8:1:1::1/64 dev lan1
               address add 2001:db8:1:9::1/64 dev lan1 nodad
               route add 2001:db8:1:80::/60 via 2001:db8:1:9::2");
    other.ip("address delete 2001:db8:1:1::2/64 dev eth0
              address add 2001:db8:1:9::2/64 dev eth0 nodad
              address add 2001:db8:1:81::2/128 dev lo
              route replace ::/0 via 2001:db8:1:9::1");
    wait_until(
        "the routed /60, after the key's 32 bits for the family",
        || {
            let local = router.bpf_map("anytls_local");
            local
                .iter()
                .any(|entry| entry["key"]["prefix_len"] == 32 + 60)
        },
    );

    assert_route(&other, [ORIGIN.v6], Route::Tunnel);
    assert!(is_local("2001:db8:1:9::2"), "the new subnet");
    assert!(
        is_local("2001:db8:1:81::2"),
        "a network behind a second router"
    );
}

#[test]
fn a_network_restart_is_repaired_and_logged_once() {
    let damages = ["link set anytls0 down", "link delete anytls0"];
    for (attach, damage) in attachments().into_iter().zip(damages) {
        let home = Home::new(attach);
        let gateway = home.start();
        let mut flow = home.lab.lan.echo(ORIGIN.v4).unwrap();
        home.lab.router.ip(&format!(
            "rule flush\nrule add priority 32766 table main
             link set lo down\nlink set lo up\n{damage}"
        ));
        home.lab.router.nft("flush ruleset");
        gateway.wait_log("it is back");
        echo_on(&mut flow, 1000).unwrap();
        assert_served(&home.lab.lan);
        assert_eq!(gateway.log_lines("it is back").len(), 1);
    }
}

#[test]
fn a_side_router_with_one_arm_proxies_and_forwards() {
    let home = Home::new(Attach::Preferred);
    let _main = home.move_aside();
    let lan = &home.lab.lan;
    let _gateway = home.start();
    assert_route(lan, ORIGIN, Route::Tunnel);
    assert_route(lan, [ORIGIN_B.v4], Route::Router);
}
