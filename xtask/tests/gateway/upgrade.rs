//! What version 0.1.0 shipped and stored opens whole. Nothing here may be edited to suit a change.

use std::fs;
use std::time::SystemTime;

use serde_json::{Value, json};
use xtask::lab::*;
use xtask::shell;

use crate::groups::goes_through;
use crate::rules::explain;

#[test]
fn its_example_configs_load_without_warnings_and_route_as_they_did() {
    let lab = Lab::new();
    let link = "proxies:\n  - anytls://p@node.example.com#tokyo\n";
    let package = include_str!("v0.1.0/openwrt.yaml").replace("proxies:\n", link);
    let geodata = |name: &str| format!("/usr/share/v2ray/{name}.dat");
    let split = include_str!("v0.1.0/split-routing.yaml")
        .replace(&geodata("geosite"), tools::geosite().to_str().unwrap())
        .replace(&geodata("geoip"), tools::geoip().to_str().unwrap());
    fs::create_dir(lab.dir().join("rules")).unwrap();
    lab.write(
        "rules/4656739db49fb4dc8b5a76b69f3aeac9",
        "+.tracker.example",
    );

    for (yaml, address, target) in [
        (include_str!("v0.1.0/minimal.yaml"), "203.0.113.1", "tokyo"),
        (
            include_str!("v0.1.0/mixed-port.yaml"),
            "203.0.113.1",
            "home",
        ),
        (include_str!("v0.1.0/nodes.yaml"), "2001:db8:1::1", "osaka"),
        (
            include_str!("v0.1.0/subscription.yaml"),
            "203.0.113.1",
            "Proxy",
        ),
        (&package, "203.0.113.1", "tokyo"),
        (&split, "1.2.4.8", "DIRECT"),
    ] {
        let path = lab.write("config.yaml", yaml);
        let run = |arguments: &[&str]| {
            let mut command = lab.router.command(gateway_binary());
            shell::read(command.args(arguments).arg("-c").arg(&path)).unwrap()
        };
        let valid = format!("{} is valid", path.display());
        assert_eq!(run(&["check"]).trim(), valid, "{yaml}");
        let found: Value = serde_json::from_str(&run(&["explain", "--json", address])).unwrap();
        assert_eq!(found["target"], target, "{yaml}");
    }
}

/// No server answers for these URLs. A copy with no `path` is named by its URL's MD5.
const PROVIDERS: &str = "
proxy-providers: {sub: {type: http, url: 'https://provider.example.com/sub?token=t'}}
proxy-groups: [{name: 节点, type: select, proxies: [node], use: [sub]}]
rule-providers:
  yaml: {type: http, behavior: domain, url: 'https://lists.example.com/a.yaml'}
  text: {type: http, behavior: classical, url: 'https://lists.example.com/b', path: b.txt}
  mrs: {type: http, behavior: domain, format: mrs, url: 'https://lists.example.com/c.mrs'}
  placed: {type: http, behavior: ipcidr, format: mrs, url: 'https://lists.example.com/d.mrs',
    path: d.mrs}
rules:
  - RULE-SET,yaml,DIRECT
  - RULE-SET,text,REJECT
  - RULE-SET,mrs,REJECT
  - RULE-SET,placed,REJECT
  - MATCH,节点";

#[test]
fn its_selections_names_subscriptions_and_lists_serve_with_no_download() {
    let lab = Lab::new();
    let (own, provided) = (lab.server(), lab.server());
    for folder in ["proxies", "rules"] {
        fs::create_dir(lab.dir().join(folder)).unwrap();
    }
    let nodes = format!(
        "anytls://{PASSWORD}@{}?insecure=1#東京",
        provided.endpoint()
    );
    for (file, content) in [
        (
            "state.json",
            "{\n  \"version\": 1,\n  \"selections\": {\n    \"节点\": \"東京\"\n  }\n}",
        ),
        ("proxies/569fed828fc1b623dcd66044c6bf5a41", &nodes),
        (
            "rules/e6dd220c5271819005ffc5a13c40c2a6",
            "payload:\n  - '+.near.example'\n",
        ),
        ("b.txt", "DOMAIN,b.example\n"),
        // For an `.mrs` URL it kept the `.list` file beside it.
        ("rules/c6d2e766de1f1414b014529ba1ffa89a", "+.c.example\n"),
        ("d.mrs.list", "203.0.113.64/26\n"),
    ] {
        lab.write(file, content);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let names = json!({
        "version": 1,
        "time": {"secs_since_epoch": now, "nanos_since_epoch": 0},
        "names": [[ORIGIN_B.v4, "www.near.example", 7200], [ORIGIN_C.v4, null, 7200]],
    });
    let (names, folder) = (
        lab.write("names", names.to_string()),
        "/var/run/anytls-gateway",
    );
    lab.router.sh(&format!(
        "mkdir -p -m 700 {folder}; cp {} {folder}/control.names",
        names.display()
    ));

    let dns = format!("dns: {{enable: true, nameserver: [{}]}}", RESOLVER.v4);
    let gateway = lab.gateway(&config(&[own.node()], &(dns + PROVIDERS)));
    assert!(goes_through(&lab, &provided));
    assert_eq!(lab.lan.route(ORIGIN_B.v4).unwrap(), Route::Direct);
    for (name, address, rule) in [
        ("b.example", "203.0.113.1", "RULE-SET,text,REJECT"),
        ("x.c.example", "203.0.113.1", "RULE-SET,mrs,REJECT"),
        ("d.example", "203.0.113.99", "RULE-SET,placed,REJECT"),
    ] {
        assert_eq!(
            explain(&gateway, &[name, "--address", address])["rule"],
            rule
        );
    }
    let status = gateway.status();
    let lists = status["lists"].as_array().unwrap();
    let in_use = lists.iter().filter(|list| list["missing"] == false);
    assert_eq!(in_use.count(), 5, "{lists:#?}");
}
