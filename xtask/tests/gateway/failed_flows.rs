//! `flows --failed`, and the failures that `explain` adds.

use std::io::{Read, Write};
use std::time::Duration;

use serde_json::{Value, json};
use socket2::SockRef;
use xtask::lab::*;

use crate::rules::explain;
use crate::support::*;

/// Nothing listens on it.
const CLOSED_PORT: u16 = 7999;

const ROUTING: &str = "udp-timeout: 1
proxy-groups: [{name: group, type: select, proxies: [locked]}]
rules:
  - DOMAIN-SUFFIX,ads.example,REJECT
  - DOMAIN-SUFFIX,locked.example,group
  - IP-CIDR,203.0.113.11/32,group
  - MATCH,node";

fn failed(gateway: &Gateway, filter: &[&str]) -> Vec<Value> {
    let printed = gateway.cli(&[&["flows", "--failed", "--json"], filter].concat());
    serde_json::from_str(&printed.unwrap()).unwrap()
}

/// Waits for the newest entry that passes `filter` to have these fields.
#[track_caller]
fn wait_failed(gateway: &Gateway, filter: &[&str], expected: &Value) -> Value {
    let fields = expected.as_object().unwrap();
    wait_for(&expected.to_string(), || {
        let newest = failed(gateway, filter).into_iter().next()?;
        let matches = fields.iter().all(|(key, value)| newest[key] == *value);
        matches.then_some(newest)
    })
}

fn request(lab: &Lab, name: &str, port: u16) -> std::net::TcpStream {
    let mut stream = lab.lan.connect((ORIGIN.v4, port)).unwrap();
    let head = format!("GET / HTTP/1.1\r\nHost: {name}\r\n\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    stream
}

#[test]
fn each_kind_of_failure_is_kept_with_its_name_rule_node_and_cause() {
    let lab = Lab::new();
    let server = lab.server();
    let locked = server.node().named("locked").set("password", "wrong");
    let gateway = lab.gateway(&config(&[server.node(), locked], ROUTING));
    lab.lan.download(ORIGIN.v4, 1000).unwrap();
    lab.lan.udp_echo(ORIGIN.v4, 100).unwrap();
    wait_until("both to end", || {
        gateway.cli(&["flows"]).unwrap() == "no flows\n"
    });
    assert_eq!(
        gateway.cli(&["flows", "--failed"]).unwrap(),
        "no failed flows\n"
    );

    // The web's port, on which the gateway waits for a name.
    for name in ["ads.example", "www.locked.example"] {
        assert_reset(&mut request(&lab, name, 80));
    }
    let expected = json!({"rule": "DOMAIN-SUFFIX,ads.example", "cause": "rejected"});
    wait_failed(&gateway, &["--name", "ads"], &expected);
    let expected = json!({
        "name": "www.locked.example", "exit": "group", "node": "locked", "cause": "password",
        "address": ORIGIN.v4, "port": 80, "network": "tcp",
    });
    wait_failed(&gateway, &["--node", "group"], &expected);

    for _ in 0..3 {
        assert_reset(&mut request(&lab, "down.example", 80));
    }
    let expected = json!({"rule": "MATCH", "node": "node", "cause": "refused", "count": 3});
    wait_failed(&gateway, &["--name", "down"], &expected);

    let listener = lab.internet.listen((ORIGIN.v4, 443));
    let client = request(&lab, "hung.example", 443);
    let _silent = accept(&listener);
    abort(client);
    wait_failed(&gateway, &["--name", "hung"], &json!({"cause": "no_reply"}));

    for to in [
        (ORIGIN.v4, Service::Recorder.port()),
        (ORIGIN_B.v4, CLOSED_PORT),
    ] {
        lab.lan.udp_for(to.0).send_to(b"anyone?", to).unwrap();
    }
    let udp_by = |node| ["--network", "udp", "--node", node];
    let expired = wait_failed(&gateway, &udp_by("node"), &json!({"cause": "no_reply"}));
    assert!(expired["duration_ms"].as_u64() >= Some(900), "{expired}");
    wait_failed(&gateway, &udp_by("group"), &json!({"port": CLOSED_PORT}));
    assert_eq!(failed(&gateway, &[]).len(), 6);

    let table = gateway.cli(&["flows", "--failed"]).unwrap();
    println!("{table}");
    let mut lines = table
        .lines()
        .skip_while(|it| !it.contains("www.locked.example:80"));
    assert!(lines.nth(1).unwrap().contains("wrong password"), "{table}");
    let text = gateway.cli(&["explain", "Locked.example"]).unwrap();
    println!("{text}");
    assert!(text.contains("www.locked.example:80 via locked"), "{text}");
    for (arguments, count) in [
        (&["down.example"][..], 1),
        (&["down.example", "--from", "192.0.2.77"], 0),
        (&["own.example", "--address", "203.0.113.12"], 0),
        (&["203.0.113.11"], 1),
    ] {
        let found = explain(&gateway, arguments);
        assert_eq!(
            found["failures"].as_array().unwrap().len(),
            count,
            "{found}"
        );
    }
}

#[test]
fn a_relayed_direct_flow_has_failed_only_if_the_site_cut_its_reply() {
    let lab = Lab::new();
    let rules = "rules: ['DOMAIN-SUFFIX,near.example,DIRECT', 'MATCH,node']";
    let server = lab.server();
    let gateway = lab.gateway(&config(&[server.node()], rules));
    let listener = lab.internet.listen((ORIGIN.v4, 80));
    let answered = |name: &str| {
        let mut client = request(&lab, name, 80);
        let mut site = accept(&listener);
        assert!(site.read(&mut [0; 1000]).unwrap() > 0);
        site.write_all(b"reply").unwrap();
        client.read_exact(&mut [0; 5]).unwrap();
        (client, site)
    };
    let reset = |end: std::net::TcpStream| SockRef::from(&end).set_linger(Some(Duration::ZERO));

    let (client, _site) = answered("left.near.example");
    reset(client).unwrap();
    let (mut client, site) = answered("closed.near.example");
    drop(site);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
    wait_until("the site's reset", || client.write_all(b"goodbye").is_err());
    let (client, mut site) = answered("abrupt.near.example");
    drop(client);
    assert_eq!(site.read(&mut [0]).unwrap(), 0);
    reset(site).unwrap();
    let (_client, site) = answered("cut.near.example");
    reset(site).unwrap();
    gateway.wait_stat("open_flows", 0);
    let all = failed(&gateway, &[]);
    assert!(
        all.len() == 1 && all[0].to_string().contains("cut.near"),
        "{all:?}"
    );
}
