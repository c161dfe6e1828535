//! Which answer a name gets from a `dns` section that was written for mihomo.

use std::net::IpAddr;

use serde_json::{Value, json};
use xtask::lab::*;

/// Home sites are at `ORIGIN_B`. Every other name stands for `ORIGIN`.
fn rules() -> String {
    format!(
        "rules: ['DOMAIN-SUFFIX,blocked.example,node', 'DOMAIN-SUFFIX,direct.example,DIRECT', \
         'DOMAIN,ads.example,REJECT', 'IP-CIDR,{}/32,DIRECT', 'MATCH,node']",
        ORIGIN_B.v4
    )
}

fn yaml(node: Node, mode: &str, keys: &str) -> String {
    let dns = format!(
        "enable: true, enhanced-mode: {mode}, nameserver: [{}]",
        RESOLVER.v4
    );
    config(&[node], &format!("dns: {{{dns}, {keys}}}\n{}\n", rules()))
}

fn is_fake(address: &IpAddr) -> bool {
    ["198.18.", "2001:2:"]
        .iter()
        .any(|it| address.to_string().starts_with(it))
}

fn gets_fake(lab: &Lab, question: &str) -> bool {
    matches!(&lab.lan.resolve(question)[..], [address] if is_fake(address))
}

#[test]
fn only_proxied_names_get_fake_addresses_and_none_is_looked_up_from_home() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    names.set("home.example", ORIGIN_B);
    let _dnsmasq = lab.dnsmasq(&lab.router, "");
    let keys = "listen: ':1053', ipv6: true, fake-ip-range6: '2001:2::/64', fake-ip-ttl: 7";
    let _gateway = lab.gateway(&yaml(server.node(), "fake-ip", keys));

    let own = format!("@{}", ROUTER.v4);
    for asked in [&own, &format!("{own} -p 1053 +tcp"), ""] {
        for question in ["A", "AAAA", "ANY"] {
            assert!(gets_fake(
                &lab,
                &format!("{asked} {question} a.blocked.example")
            ));
        }
        assert!(gets_fake(&lab, &format!("{asked} abroad.example")));
        assert_eq!(
            lab.lan.resolve(&format!("{asked} home.example")),
            [ORIGIN_B.v4]
        );
        assert_eq!(
            lab.lan.resolve(&format!("{asked} AAAA home.example")),
            [ORIGIN_B.v6]
        );
        assert_eq!(
            lab.lan.resolve(&format!("{asked} a.direct.example")),
            [ORIGIN.v4]
        );
    }
    for question in [
        "HTTPS a.blocked",
        "SVCB a.blocked",
        "CNAME a.blocked",
        "ads",
    ] {
        let printed = lab.lan.dig(&format!("{question}.example"));
        assert!(
            printed.contains("NOERROR") && printed.contains("ANSWER: 0"),
            "{printed}"
        );
    }
    assert!(
        lab.lan
            .dig("+noall +answer a.blocked.example")
            .contains("\t7\tIN")
    );
    assert_eq!(
        lab.lan.resolve(&format!("{own} printer.lan")),
        [on_lan(50).v4]
    );
    for address in lab
        .lan
        .resolve("a.blocked.example A a.blocked.example AAAA")
    {
        let name = lab.lan.dig(&format!("+short -x {address}"));
        assert_eq!(name.trim(), "a.blocked.example.");
    }
    assert!(lab.lan.dig("-x 2001:2::7").contains("NXDOMAIN"));
    assert_eq!(names.heard("blocked.example"), []);
    assert_eq!(names.heard("arpa"), []);
    for name in ["home.example", "abroad.example", "direct.example"] {
        let routes = names.routes(name);
        assert!(!routes.is_empty() && routes.iter().all(|it| *it == Route::Router));
    }

    assert!(lab.lan.dig("TXT a.blocked.example").contains("NOERROR"));
    server.stop();
    assert!(gets_fake(&lab, "b.blocked.example"));
    assert!(lab.lan.dig("MX b.blocked.example").contains("SERVFAIL"));
    let routes = names.routes("blocked.example");
    assert!(!routes.is_empty() && routes.iter().all(|it| *it == Route::Tunnel));
}

#[test]
fn a_name_that_the_home_resolver_drops_still_gets_a_fake_address() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    names.delay(patience());
    let gateway = lab.gateway(&yaml(server.node(), "fake-ip", ""));
    assert!(gets_fake(&lab, "dropped.example"));
    gateway.wait_log("`nameserver` is silent");
}

#[test]
fn real_answers_come_from_home_unless_a_rule_names_them() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let own = lab.name_server_at(far(54));
    names.set("home.example", ORIGIN_B);
    let gateway = lab.gateway(&yaml(server.node(), "redir-host", ""));
    assert_eq!(lab.lan.resolve("home.example"), [ORIGIN_B.v4]);
    assert_eq!(names.routes("home.example").first(), Some(&Route::Router));
    assert_eq!(lab.lan.route(ORIGIN_B.v4).unwrap(), Route::Direct);
    assert_eq!(lab.lan.resolve("a.blocked.example"), [ORIGIN.v4]);
    assert_eq!(
        names.routes("blocked.example").first(),
        Some(&Route::Tunnel)
    );
    assert!(lab.lan.resolve("AAAA home.example").is_empty());

    // The rules send the server's own address to the node.
    let keys = format!("respect-rules: true, direct-nameserver: [{}]", far(54).v4);
    gateway
        .reload(&yaml(server.node(), "redir-host", &keys))
        .unwrap();
    assert_eq!(lab.lan.resolve("other.example a.direct.example").len(), 2);
    assert_eq!(names.routes("other.example").first(), Some(&Route::Tunnel));
    assert_eq!(own.routes("direct.example").first(), Some(&Route::Router));
}

#[test]
fn a_nodes_name_follows_hosts_and_both_policies() {
    let lab = Lab::new();
    let (server, _wrong) = (lab.server(), lab.name_server());
    lab.name_server_at(far(54))
        .set("node.example", server.address());
    let policy = format!("{{'+.node.example': {}}}", far(54).v4);
    let hosts = format!(
        "hosts: {{node.example: real.test, '*.test': {}}}",
        server.address().v4
    );
    let for_nodes = format!("proxy-server-nameserver: [{}]", RESOLVER.v4);
    for (keys, more) in [
        (format!("nameserver-policy: {policy}"), ""),
        (
            format!("{for_nodes}, proxy-server-nameserver-policy: {policy}"),
            "",
        ),
        (for_nodes, &hosts),
    ] {
        let node = server.node().set("server", "node.example");
        let gateway = lab.gateway(&(yaml(node, "fake-ip", &keys) + more));
        assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel, "{keys}");
        gateway.stop();
    }
}

/// With everything proxied, we and mihomo have no reason to differ.
#[test]
fn filters_hosts_and_fallback_answer_as_in_mihomo() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let (fallback, policy) = (lab.name_server_at(far(54)), lab.name_server_at(far(55)));
    names.set("lie.real.example", far(99));
    for name in ["lie", "true", "abroad"] {
        fallback.set(&format!("{name}.real.example"), ORIGIN_B);
    }
    policy.set("policy.real.example", far(99));
    let hosts = json!({
        "one.hosts.example": far(1).v4, "+.hosts.example": [far(2).v4, far(3).v4, far(2).v6],
        "*.hosts.example": far(4).v4, "alias.example": "one.hosts.example",
        "away.example": "true.real.example", "hidden.example": "x.example",
    });
    let providers =
        json!({"list": {"type": "inline", "behavior": "domain", "payload": ["+.set.example"]}});
    let listed = json!([
        "+.real.example",
        "rule-set:list",
        "+.stun.*.*",
        "*.one.example"
    ]);
    let ruled = json!([
        "DOMAIN,true.real.example,fake-ip",
        "DOMAIN-SUFFIX,real.example,real-ip",
        "RULE-SET,list,real-ip",
        "MATCH,fake-ip",
    ]);
    let questions = "x a.set a.stun.b stun.b.c a.one b.a.one lie.real true.real abroad.real \
                     policy.real one.hosts two.hosts a.b.hosts hosts alias away hidden";
    let questions: Vec<_> = questions
        .split(' ')
        .map(|it| format!("{it}.example"))
        .collect();
    let answers = |port: u16| {
        let answer = |name: &String| {
            let mut found = lab.router.resolve(&format!("@127.0.0.1 -p {port} {name}"));
            found.sort();
            let fakes = found.extract_if(.., |it| is_fake(it)).count();
            format!("{name}: {fakes} fake, {found:?}")
        };
        questions.iter().map(answer).collect::<Vec<_>>()
    };

    let gateway = lab.gateway_to(server.node());
    for (mode, filter) in [
        ("blacklist", &listed),
        ("whitelist", &listed),
        ("rule", &ruled),
    ] {
        let dns = |port: u16| {
            json!({
                "enable": true, "listen": format!("127.0.0.1:{port}"), "enhanced-mode": "fake-ip",
                "fake-ip-filter-mode": mode, "fake-ip-filter": filter,
                "nameserver": [RESOLVER.v4], "fallback": [far(54).v4],
                "nameserver-policy": {"policy.real.example": far(55).v4},
                "fallback-filter": {
                    "geoip": false, "ipcidr": [format!("{}/32", far(99).v4)],
                    "domain": ["abroad.real.example"],
                },
            })
        };
        let theirs = json!({"dns": dns(1054), "hosts": hosts, "rule-providers": providers});
        let mihomo = start_mihomo(&lab, &lab.router, &theirs, 1054);
        let ours = format!(
            "dns: {}\nhosts: {hosts}\nrule-providers: {providers}",
            dns(1053)
        );
        gateway.reload(&config(&[server.node()], &ours)).unwrap();
        let (ours, theirs) = (answers(1053), answers(1054));
        assert_eq!(ours, theirs, "{mode}");
        assert!(ours.concat().contains("1 fake") && ours.concat().contains("0 fake, [203"));
        mihomo.kill();
    }
}

/// mihomo's server is Go's, which shares no code with our client.
#[test]
fn an_independent_http2_server_gets_a_burst_on_one_connection() {
    let lab = Lab::new();
    let (server, names) = (lab.server(), lab.name_server());
    let (address, identity) = (far(54).v4, lab.ca.issue(&[NAME_SERVER_NAME]));
    let theirs = json!({
        "external-controller-tls": format!("{address}:443"), "external-doh-server": "/dns-query",
        "tls": {"certificate": identity.certificate_pem(), "private-key": identity.key_pem()},
        "dns": {"enable": true, "nameserver": [RESOLVER.v4]},
    });
    let _mihomo = start_mihomo(&lab, &lab.internet, &theirs, 443);
    let keys = format!("direct-nameserver: ['https://{NAME_SERVER_NAME}/dns-query']");
    let hosts = format!("hosts: {{{NAME_SERVER_NAME}: {address}}}");
    let gateway = lab.spawn_gateway(
        &(yaml(server.node(), "fake-ip", &keys) + &hosts),
        |command| {
            command.env("SSL_CERT_FILE", lab.ca.path());
        },
    );
    let _gateway = gateway.ready();
    names.delay(std::time::Duration::from_millis(100));
    let queries: Vec<_> = (0..60)
        .map(|id| dns_query(id, &format!("{id}.direct.example")))
        .collect();
    assert_eq!(
        crate::dns::ask_over_udp(&lab, RESOLVER.v4, &queries),
        (0..60).collect()
    );
    // Over HTTP/1.1 there would be sixty. A loaded machine may be slow enough for a spare or two.
    let connections = lab
        .router
        .ss(&format!("-t state established dst {address}"));
    assert!((1..=5).contains(&connections.len()), "{connections:?}");
}

fn start_mihomo(lab: &Lab, host: &Host, config: &Value, port: u16) -> Process {
    let dir = lab.dir().join(format!("mihomo-{}", fastrand::u32(..)));
    std::fs::create_dir(&dir).unwrap();
    let mihomo = Peer::Mihomo.start(host, &dir, config);
    wait_until("mihomo to listen", || {
        !host.ss(&format!("-lt sport {port}")).is_empty()
    });
    if config.get("rule-providers").is_some() {
        mihomo.wait_log("Start initial compatible provider");
    }
    mihomo
}
