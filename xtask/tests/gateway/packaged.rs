//! The config that the package ships, beside a dnsmasq that is set as OpenWrt sets it.

use xtask::lab::*;

use crate::dns::{nameserver, with_dns};
use crate::household::*;

const SHIPPED: &str = include_str!("../../../configs/openwrt/config.yaml");
/// The WAN's resolver, as a modem is.
const MODEM: Dual = ISP;
/// dnsmasq takes the lab's addresses, which are reserved for documentation, for private ones.
const DNSMASQ: &str = "stop-dns-rebind\nrebind-domain-ok=/example/test/\ncache-size=0
address=/ads.example/\nhost-record=nas.example,192.0.2.60\nserver=/corp.example/10.9.0.53";

fn shipped(node: &Node) -> String {
    assert!(SHIPPED.contains("[tcp://1.1.1.1, tcp://8.8.8.8]"));
    SHIPPED
        .replace("br-lan", "lan0, iot0")
        .replace(
            "tcp://1.1.1.1, tcp://8.8.8.8",
            &format!("tcp://{}", RESOLVER.v4),
        )
        .replace("proxies:\n", &format!("proxies:\n  - {node}\n"))
}

/// The router asks its dnsmasq, and has the WAN's resolver in a file of its own.
fn resolve_as_openwrt(lab: &Lab) {
    lab.router.sh(&format!(
        "mkdir -p /run/systemd/resolve
         echo nameserver {} > /run/systemd/resolve/resolv.conf
         echo nameserver 127.0.0.1 > /etc/resolv.conf",
        MODEM.v4
    ));
    (lab.lan).sh(&format!("echo nameserver {} > /etc/resolv.conf", ROUTER.v4));
}

#[test]
fn dnsmasq_keeps_its_say_and_proxied_names_do_not_leak() {
    let home = Home::new(Attach::Preferred);
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    home.load_fw4("");
    home.watch_for_leaks();
    let office = Dual {
        v4: [10, 9, 0, 53].into(),
        v6: far(54).v6,
    };
    internet.ip("address add 10.9.0.53/32 dev lo");
    let [abroad, modem, corp] = [RESOLVER, MODEM, office].map(|at| home.lab.name_server_at(at));
    modem.set(NODE_NAME, home.server.address());
    abroad.set("rebind.invalid", in_subnet(1, 1));
    corp.set("wiki.corp.example", far(77));
    resolve_as_openwrt(&home.lab);
    let camera = home.plug_in("iot0", 2);
    let upstream = "resolv-file=/run/systemd/resolve/resolv.conf";
    let _dnsmasq = home.lab.dnsmasq(router, &format!("{DNSMASQ}\n{upstream}"));
    let gateway = home
        .lab
        .gateway(&shipped(&home.server.node().set("server", NODE_NAME)));

    for asker in [lan, router] {
        for transport in ["+notcp", "+tcp"] {
            let resolve = |name| asker.resolve(&format!("{transport} {name}"));
            assert_eq!(resolve("blocked.example"), [ORIGIN.v4]);
            assert_eq!(resolve("nas.example"), [on_lan(60).v4]);
            assert_eq!(resolve("printer.lan"), [on_lan(50).v4]);
            assert_eq!(resolve("wiki.corp.example"), [far(77).v4]);
            assert!(resolve("ads.example").is_empty() && resolve("rebind.invalid").is_empty());
        }
        assert_route(asker, ORIGIN, Route::Tunnel);
    }
    assert_eq!(abroad.routes("blocked.example"), [Route::Tunnel]);
    assert_eq!(abroad.routes("rebind.invalid"), [Route::Tunnel]);
    assert_eq!(
        [modem.heard("example"), abroad.heard("corp.example")],
        [[], []]
    );
    assert_eq!(home.leaks(), 0);
    assert_eq!(gateway.log_lines("WARN"), [""; 0]);

    // A zone that refuses input learns no name of the LAN's.
    let asking = camera.udp_for(ROUTER.v4);
    asking.connect((in_subnet(2, 1).v4, 53)).unwrap();
    asking.send(&dns_query(1, "printer.lan")).unwrap();
    assert_refused(asking.recv(&mut [0]).map_err(Into::into));

    // A network that is not proxied shares dnsmasq, so a fake address would lead it nowhere.
    router.nft("insert rule inet fw4 input iifname guest0 accept");
    let guest = home.plug_in("guest0", 1);
    let answer = guest.resolve(&format!("@{} blocked.example", in_subnet(1, 1).v4));
    assert_eq!(guest.route(answer[0]).unwrap(), Route::Router);

    gateway.kill();
    assert_eq!(lan.resolve("blocked.example"), [ORIGIN.v4]);
    assert_eq!(modem.routes("blocked.example"), [Route::Router]);
}

#[test]
fn the_node_is_found_though_the_routers_resolver_needs_the_node() {
    let mut home = Home::new(Attach::Preferred);
    home.lan_keys = "router: true";
    home.load_fw4("");
    let modem = home.lab.name_server_at(MODEM);
    modem.set(NODE_NAME, home.server.address());
    resolve_as_openwrt(&home.lab);
    // As with a forwarder for encrypted DNS, its queries are flows like any other.
    let settings = format!("no-resolv\nserver={}#5353", RESOLVER.v4);
    let _dnsmasq = home.lab.dnsmasq(&home.lab.router, &settings);
    let node = home.server.node();
    let named = node.clone().set("server", NODE_NAME);
    let _gateway =
        (home.lab).gateway(&home.config().replace(&node.to_string(), &named.to_string()));
    wait_until("the node", || home.lab.lan.echo(ORIGIN.v4).is_ok());
    assert!(home.counter("router_flows") > 0);
}

#[test]
fn the_router_reaches_a_name_by_its_fake_address() {
    let home = Home::new(Attach::Preferred);
    home.load_fw4("");
    let (names, Lab { lan, router, .. }) = (home.lab.name_server(), &home.lab);
    let keys = format!("{}, enhanced-mode: fake-ip", nameserver());
    let yaml = with_dns(home.server.node(), &keys);
    let gateway =
        (home.lab).gateway(&yaml.replace("lan:\n", "lan:\n  firewall: obey\n  router: true\n"));
    let fake = router.resolve("blocked.example")[0];
    assert!(fake.to_string().starts_with("198.18."), "{fake}");
    let target = format!("blocked.example:{}", Service::Echo.port());
    for (count, host) in [(1, router), (2, lan)] {
        let _flow = host.connect((fake, Service::Echo.port()));
        wait_until("the name", || {
            home.server
                .targets()
                .iter()
                .filter(|it| **it == target)
                .count()
                >= count
        });
    }
    assert!(!names.routes("blocked.example").contains(&Route::Router));
    gateway.kill();
    assert_refused(router.route(fake));
}

#[test]
fn no_resolver_hears_of_an_onion_name_unless_the_config_names_it() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let policy = format!("nameserver-policy: {{+.own.onion: {}}}", RESOLVER.v4);
    let keys = format!("{}, intercept-router: true, {policy}", nameserver());
    let _gateway = lab.gateway(&with_dns(server.node(), &keys));
    let answer = lab.lan.dig(&format!("@{} Hidden.ONION", ROUTER.v4));
    assert!(answer.contains("NXDOMAIN"), "{answer}");
    assert_eq!(names.heard("onion"), []);
    assert_eq!(lab.lan.resolve("www.own.onion"), [ORIGIN.v4]);
}

#[test]
fn rebind_protection_drops_private_addresses_from_outside() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let private = Dual {
        v4: [192, 168, 1, 1].into(),
        v6: "::ffff:192.168.1.1".parse().unwrap(),
    };
    names.set("rebind.example", private);
    let own = "no-resolv\nhost-record=nas.home.example,192.168.1.9";
    let _dnsmasq = lab.dnsmasq(&lab.router, own);
    let keys = format!(
        "{}, nameserver-policy: {{+.home.example: 127.0.0.1}}",
        nameserver()
    );
    let gateway = lab.gateway(&with_dns(server.node(), &keys));
    assert_eq!(lab.lan.resolve("rebind.example"), [private.v4]);

    let protected = with_dns(server.node(), &format!("{keys}, rebind-protection: true"));
    gateway.reload(&protected).unwrap();
    assert!(lab.lan.resolve("rebind.example").is_empty());
    assert!(lab.lan.resolve("AAAA rebind.example").is_empty());
    assert_eq!(lab.lan.resolve("public.example"), [ORIGIN.v4]);
    assert_eq!(lab.lan.resolve("nas.home.example").len(), 1);
    gateway.wait_log("rebind-protection");
}
