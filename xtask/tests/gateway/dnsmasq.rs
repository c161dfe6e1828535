//! Real dnsmasq in front of the gateway, behind it, and both at once.

use std::fmt::Write;

use xtask::lab::*;

use crate::dns::{nameserver, with_dns};
use crate::support::warm_up;

const LISTEN: &str = "listen: '127.0.0.1:1053'";
const TO_GATEWAY: &str = "no-resolv\nserver=127.0.0.1#1053";

fn curl(lab: &Lab, name: &str) -> Route {
    let page = lab.lan.sh(&format!(
        "curl -4 -sS --noproxy '*' http://{name}:{}/",
        Service::Http.port()
    ));
    Route::of(page.trim().trim_start_matches("hello, ").parse().unwrap())
}

/// A LAN that asks the router's dnsmasq, which has `settings`.
fn household(keys: &str, more: &str, settings: &str) -> (Lab, Server, Gateway, Process) {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    names.set("www.direct.example", ORIGIN_B);
    let yaml = with_dns(server.node(), &format!("{}, {keys}", nameserver()));
    let gateway = lab.gateway(&(yaml + more));
    let dnsmasq = lab.dnsmasq(&lab.router, settings);
    lab.lan
        .sh(&format!("echo nameserver {} > /etc/resolv.conf", ROUTER.v4));
    warm_up(&lab, &gateway);

    assert_eq!(curl(&lab, "www.direct.example"), Route::Direct);
    assert_eq!(curl(&lab, "proxied.example"), Route::Tunnel);
    for asked in [ROUTER.v4, ROUTER.v6, RESOLVER.v4] {
        for transport in ["+notcp", "+tcp"] {
            let resolve = |name| lab.lan.resolve(&format!("@{asked} {transport} {name}"));
            assert_eq!(resolve("printer.lan"), [on_lan(50).v4]);
            assert_eq!(resolve("AAAA proxied.example"), [ORIGIN.v6]);
            assert!(resolve("ads.example").is_empty());
        }
    }
    assert!(
        names
            .routes("proxied.example")
            .iter()
            .all(|it| *it == Route::Tunnel)
    );
    assert_eq!(names.heard("lan"), []);
    (lab, server, gateway, dnsmasq)
}

#[test]
fn an_untouched_dnsmasq_takes_over_whenever_the_gateway_is_gone() {
    // With `block`, the programs stay on after a stop.
    let (lab, _server, gateway, _dnsmasq) =
        household("intercept-router: true", "on-failure: block", "");
    let yaml = std::fs::read_to_string(gateway.config_path()).unwrap();
    let dnsmasq_answers = |name| lab.lan.resolve(name) == [ORIGIN.v4];
    for transport in ["+notcp", "+tcp"] {
        let answer = lab
            .lan
            .resolve(&format!("{transport} +norecurse printer.lan"));
        assert_eq!(answer, [on_lan(50).v4]);
    }
    gateway.kill();
    assert!(dnsmasq_answers("ads.example"));
    let gateway = lab.gateway(&yaml);
    assert!(!dnsmasq_answers("ads.example"));
    gateway
        .reload(&yaml.replace("router: true", "router: false"))
        .unwrap();
    assert!(dnsmasq_answers("ads.example"));
    gateway.reload(&yaml).unwrap();
    assert!(!dnsmasq_answers("ads.example"));
    gateway.stop();
    assert!(dnsmasq_answers("ads.example"));
}

#[test]
fn dnsmasq_forwards_to_us_as_documented_and_outlives_us() {
    let page = include_str!("../../../docs/dns.md");
    let settings = page.split("```ini\n").nth(1).unwrap().split("```").next();
    let (lab, _server, gateway, _dnsmasq) = household(LISTEN, "", settings.unwrap());
    gateway.stop();
    assert_eq!(lab.lan.resolve("printer.lan"), [on_lan(50).v4]);
    assert_eq!(
        lab.lan.resolve("+timeout=1 +tries=8 later.example"),
        [ORIGIN.v4]
    );
}

#[test]
fn a_nodes_name_resolves_when_the_system_forwards_to_us() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    names.set("node.example", server.address());
    let _dnsmasq = lab.dnsmasq(&lab.router, TO_GATEWAY);
    lab.router
        .sh("echo nameserver 127.0.0.1 > /etc/resolv.conf");
    let node = server.node().set("server", "node.example");
    let _gateway = lab.gateway(&with_dns(node, &format!("{}, {LISTEN}", nameserver())));
    assert_eq!(
        lab.lan.resolve(&format!("@{} a.example", ROUTER.v4)),
        [ORIGIN.v4]
    );
    assert_eq!(names.routes("node.example").first(), Some(&Route::Router));
    assert_eq!(names.routes("a.example").first(), Some(&Route::Tunnel));
}

#[test]
fn a_forwarder_on_the_lan_can_be_our_server() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let _dnsmasq = lab.dnsmasq(&lab.lan, "");
    let gateway = lab.gateway(&with_dns(
        server.node(),
        &format!("nameserver: {}, {LISTEN}", CLIENT.v4),
    ));
    let resolve = |name| lab.router.resolve(&format!("@127.0.0.1 -p 1053 {name}"));
    assert_eq!(resolve("printer.lan"), [on_lan(50).v4]);
    // Its own queries follow the rules, like any other flow.
    assert_eq!(resolve("proxied.example"), [ORIGIN.v4]);
    assert_eq!(
        names.routes("proxied.example").first(),
        Some(&Route::Tunnel)
    );
    assert_eq!(gateway.log_lines("loop"), [""; 0]);
}

#[test]
fn a_forwarding_loop_fails_at_once_and_is_named() {
    let lab = Lab::new();
    let server = lab.server();
    let _dnsmasq = lab.dnsmasq(&lab.router, TO_GATEWAY);
    let to = |upstream| {
        with_dns(
            server.node(),
            &format!("nameserver: '{upstream}', {LISTEN}"),
        )
    };
    let gateway = lab.gateway(&to("127.0.0.1:53"));
    // A lookup that merely ran out of time would be logged as having no answer.
    for asked in [ROUTER.v4, RESOLVER.v4] {
        assert!(
            lab.lan
                .dig(&format!("@{asked} a.example"))
                .contains("SERVFAIL")
        );
    }
    gateway.wait_log("forwarding loop: udp://127.0.0.1:53");
    assert_eq!(lab.lan.resolve("printer.lan"), [on_lan(50).v4]);

    gateway.reload(&to("tcp://127.0.0.1:1053")).unwrap();
    assert!(lab.lan.dig("b.example").contains("SERVFAIL"));
    gateway.wait_log("forwarding loop: tcp://127.0.0.1:1053");
    assert_eq!(gateway.log_lines("no answer"), [""; 0]);
}

#[test]
fn large_answers_come_whole_or_marked_as_truncated() {
    let lab = Lab::new();
    let server = lab.server();
    let mut settings = "no-resolv\n".to_owned();
    lab.internet
        .ip(&format!("address add {}/32 dev eth0", RESOLVER.v4));
    for (label, count) in [("medium", 50), ("large", 200)] {
        for host in 0..count {
            let names = format!("{label}.direct.example,{label}.proxied.example");
            writeln!(settings, "host-record={names},{},60", far(host).v4).unwrap();
        }
    }
    let _dnsmasq = lab.dnsmasq(&lab.internet, &settings);
    let _gateway = lab.gateway(&with_dns(server.node(), &nameserver()));
    for zone in ["direct", "proxied"] {
        for (label, options, expected) in [
            ("medium", "+noedns +ignore", " tc "),
            ("medium", "+bufsize=1232 +ignore", "ANSWER: 50,"),
            ("large", "+bufsize=1232 +ignore", " tc "),
            ("large", "+bufsize=4096 +ignore", "ANSWER: 200,"),
            ("large", "+noedns", "ANSWER: 200,"),
        ] {
            let printed = lab.lan.dig(&format!("{options} {label}.{zone}.example"));
            assert!(printed.contains(expected), "{printed}");
        }
    }
}
