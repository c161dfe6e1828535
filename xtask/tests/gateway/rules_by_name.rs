//! Domain rules in the kernel, which goes by the answers of our DNS.

use std::net::Ipv4Addr;

use xtask::lab::*;

use crate::rules::{assert_route, counted, explain, reload_under_traffic, with_rules};

fn yaml(server: &Server, rules: &[&str], more: &str) -> String {
    let rules: Vec<_> = rules.iter().map(ToString::to_string).collect();
    let dns = format!("dns: {{enable: true, nameserver: [{}]}}", RESOLVER.v4);
    with_rules(server, &rules, &format!("{dns}\n{more}"))
}

fn look_up(lab: &Lab, name: &str) {
    assert_eq!(lab.lan.resolve(&format!("{name} A {name} AAAA")).len(), 2);
}

#[test]
fn a_direct_name_stays_in_the_kernel_through_new_rules_and_a_restart() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    let direct = yaml(&server, &["DOMAIN-SUFFIX,near.example,DIRECT"], "");
    let gateway = lab.gateway(&direct);
    assert_route(&lab.lan, ORIGIN, Route::Tunnel);

    look_up(&lab, "www.near.example");
    let before = counted(&gateway, "proxied_flows");
    assert_route(&lab.lan, ORIGIN, Route::Direct);
    assert_eq!(counted(&gateway, "proxied_flows"), before);
    let found = explain(&gateway, &["203.0.113.10"]);
    assert_eq!(found["name"], "www.near.example");
    assert_eq!(found["decided_by"], "kernel");

    gateway.reload(&yaml(&server, &[], "")).unwrap();
    assert_route(&lab.lan, ORIGIN, Route::Tunnel);
    gateway.stop();
    let _gateway = lab.gateway(&direct);
    assert_route(&lab.lan, ORIGIN, Route::Direct);
}

#[test]
fn fifty_reloads_with_a_thousand_names_misroute_nothing() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let configs = [
        yaml(&server, &["DOMAIN,near.example,DIRECT"], ""),
        yaml(
            &server,
            &["DOMAIN,far.example,node", "DST-PORT,7000-7999,DIRECT"],
            "",
        ),
    ];
    let gateway = lab.gateway(&configs[1]);
    names.set("far.example", ORIGIN_B);
    look_up(&lab, "near.example");
    look_up(&lab, "far.example");
    let socket = lab.lan.udp_for(RESOLVER.v4);
    for n in 0..1000 {
        let name = format!("{n}.example");
        let v4 = Ipv4Addr::from(0xc612_0000 + u32::from(n)).into();
        names.set(&name, Dual { v4, ..ORIGIN_C });
        let query = dns_query(n, &name);
        socket.send_to(&query, (RESOLVER.v4, 53)).unwrap();
        assert!(socket.recv(&mut [0; 512]).unwrap() > query.len());
    }
    let routes = [(ORIGIN, Route::Direct), (ORIGIN_B, Route::Tunnel)];
    reload_under_traffic(&lab, &gateway, &configs, &routes);
    assert_eq!(explain(&gateway, &["198.18.3.231"])["name"], "999.example");
}

#[test]
fn a_group_that_is_set_to_direct_is_served_by_the_kernel() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    let more = "external-controller: 127.0.0.1:9090\n\
        proxy-groups: [{name: home, type: select, proxies: [DIRECT, node]}]";
    let rules = ["IP-CIDR,203.0.113.10,home", "IP-CIDR,2001:db8:f::a,home"];
    let gateway = lab.gateway(&yaml(&server, &rules, more));
    let api = Api::new(&lab.router, (Ipv4Addr::LOCALHOST, 9090));
    assert_route(&lab.lan, ORIGIN, Route::Direct);
    for (member, route, decider) in [
        ("node", Route::Tunnel, "daemon"),
        ("DIRECT", Route::Direct, "kernel"),
    ] {
        let choice = format!(r#"{{"name": "{member}"}}"#);
        assert_eq!(api.status("PUT", "/proxies/home", &choice), 204);
        assert_route(&lab.lan, ORIGIN, route);
        // The rule needs an address, so the gateway looks the name up.
        let found = explain(&gateway, &["any.example"]);
        let summary = ["address", "target", "exit", "decided_by"].map(|key| &found[key]);
        assert_eq!(summary, ["203.0.113.10", "home", member, decider]);
    }
}
