//! `/metrics`, and its agreement with the other views.

use std::collections::HashMap;
use std::fs::File;

use serde_json::{Value, json};
use xtask::lab::*;
use xtask::shell;

use crate::support::*;

/// Each sample by its name and labels, from a page that promtool accepts.
fn checked_metrics(lab: &Lab) -> HashMap<String, Value> {
    let page = local_api(lab).call("GET", "/metrics", "").body;
    let file = File::open(lab.write("metrics.txt", &page)).unwrap();
    let mut promtool = lab.router.command(tools::promtool());
    let verdict = promtool
        .args(["check", "metrics"])
        .stdin(file)
        .output()
        .unwrap();
    assert!(verdict.status.success(), "{verdict:?}\n{page}");
    samples(&page)
}

fn samples(page: &str) -> HashMap<String, Value> {
    let lines = page.lines().filter(|line| !line.starts_with('#'));
    let pairs = lines.map(|line| line.rsplit_once(' ').unwrap());
    pairs
        .map(|(name, value)| (name.into(), value.parse().unwrap()))
        .collect()
}

#[test]
fn status_metrics_and_bpftool_agree_under_load() {
    const PAIRS: [(&str, &str); 8] = [
        ("streams", "anytls_streams_total"),
        ("bytes_up", "anytls_up_bytes_total"),
        ("bytes_down", "anytls_down_bytes_total"),
        ("dials", "anytls_dials_total"),
        ("dialers", "anytls_dialers"),
        ("sessions", "anytls_sessions"),
        ("idle_sessions", "anytls_idle_sessions"),
        ("active_streams", "anytls_active_streams"),
    ];
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&config(&[server.node()], CONTROLLER));
    let scrape = || samples(&local_api(&lab).call("GET", "/metrics", "").body);
    let mut flows = open_flows(&lab, 40);

    // While bytes move, each view of a total must fall between the views before and after it.
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            for (field, metric) in &PAIRS[..3] {
                let before = gateway.stat(field);
                let mapped = wait_for("the map to catch up", || {
                    Some(lab.router.bpf_stat(field)).filter(|mapped| *mapped >= before)
                });
                let scraped = scrape()[*metric].as_u64().unwrap();
                let views = [mapped, scraped, gateway.stat(field)];
                assert!(
                    views.is_sorted() && before < views[2],
                    "{field}: {before}, {views:?}"
                );
            }
        });
        for round in (0..20_000).take_while(|_| !watcher.is_finished()) {
            echo_on(&mut flows[round % 40], 10_000).unwrap();
            lab.lan.download(ORIGIN.v4, 1000).unwrap();
        }
    });

    wait_until("all three to agree exactly", || {
        let (status, metrics) = (gateway.status(), scrape());
        let map = &lab.router.bpf_map("anytls_stats")[0]["value"];
        let node = &lab.router.bpf_map("anytls_nodes")[0]["value"];
        PAIRS
            .iter()
            .all(|(it, metric)| status[it] == metrics[*metric] && status[it] == map[it])
            && status["active_streams"] == 40
            && node["bytes_down"] == status["bytes_down"]
            && node["bytes_down"] == metrics[r#"anytls_node_down_bytes_total{node="node"}"#]
    });
    let metrics = checked_metrics(&lab);
    assert_eq!(
        metrics["anytls_first_byte_seconds_count"],
        metrics["anytls_streams_total"]
    );
    assert_eq!(metrics["anytls_kernel_firewall_checks_total"], 0);
    assert!(metrics["anytls_dial_seconds_count"].as_u64() >= Some(40));
}

#[test]
fn failures_are_counted_by_cause() {
    let lab = Lab::new();
    let server = lab.server();
    let nodes = [
        server.node(),
        server.node().named("wrong").set("sni", "other.test"),
    ];
    let rules = format!(
        "{CONTROLLER}rules: ['IP-CIDR,{}/32,wrong', 'MATCH,node']",
        ORIGIN_B.v4
    );
    let gateway = lab.gateway(&config(&nodes, &rules));
    assert_turned_away(&lab, (ORIGIN.v4, 1));
    assert!(lab.lan.echo(ORIGIN_B.v4).is_err());
    gateway.wait_stat("stream_failures", 2);
    let metrics = checked_metrics(&lab);
    assert_eq!(
        metrics[r#"anytls_stream_failures_total{cause="refused"}"#],
        1
    );
    assert!(metrics[r#"anytls_dial_failures_total{cause="certificate"}"#].as_u64() > Some(0));
    assert_eq!(metrics[r#"anytls_node_down{node="wrong"}"#], 1);
    assert_eq!(metrics[r#"anytls_node_down{node="node"}"#], 0);
}

#[test]
fn a_hostile_node_name_stays_text_everywhere() {
    const NAME: &str = "a\x1b[2J\"} 1\nERROR forged\r\\n\u{9b}31m\u{202e}/<b>z";
    const IN_YAML: &str = r#""a\e[2J\"} 1\nERROR forged\r\\n\u009b31m\u202e/<b>z""#;
    let lab = Lab::new();
    let server = lab.server();
    let rest = format!("{CONTROLLER}log-level: debug");
    let yaml = config(&[server.node().named("NAME")], &rest).replace("\"NAME\"", IN_YAML);
    let gateway = lab.gateway(&yaml);
    let api = local_api(&lab);
    let mut logs = api.websocket("/logs?level=debug").unwrap();
    let _flow = lab.lan.echo(ORIGIN.v4).unwrap();
    assert_turned_away(&lab, (ORIGIN.v4, 1));
    gateway.wait_log("forged");
    wait_until("the maps", || lab.router.bpf_stat("active_streams") == 1);

    let commands = [
        "status",
        "status --json",
        "flows",
        "flows --json",
        "nodes",
        "nodes --json",
    ];
    let run = |line: &str| shell::read(gateway.command().args(line.split(' '))).unwrap();
    let dump = |map| {
        lab.router
            .sh(&format!("bpftool map dump pinned /sys/fs/bpf/anytls/{map}"))
    };
    let mut views = Vec::from(commands.map(run));
    views.extend(["anytls_nodes", "anytls_sessions"].map(dump));
    views.extend(["/metrics", "/proxies", "/connections"].map(|it| api.call("GET", it, "").body));
    let mut lines = std::iter::from_fn(|| Some(logs.next()?["payload"].as_str()?.to_owned()));
    views.extend([
        gateway.log(),
        lines.find(|line| line.contains("forged")).unwrap(),
    ]);
    for view in views {
        assert!(view.contains("[2J"), "the name is not in {view}");
        assert!(
            !view.contains(['\x1b', '\r', '\u{9b}', '\u{202e}']),
            "{view:?}"
        );
        assert!(!view.contains("\nERROR"), "{view:?}");
    }

    checked_metrics(&lab);
    assert_eq!(gateway.status()["nodes"][0]["name"], NAME);
    assert_eq!(
        api.json("/connections")["connections"][0]["chains"],
        json!([NAME])
    );
    let escaped: Vec<_> = NAME.bytes().map(|byte| format!("%{byte:02x}")).collect();
    assert_eq!(
        api.json(&format!("/proxies/{}", escaped.concat()))["name"],
        NAME
    );
}
