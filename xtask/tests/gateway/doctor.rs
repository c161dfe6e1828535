//! `anytls-gateway doctor`.

use serde_json::Value;
use xtask::lab::*;

/// Whether it exited with success, and the checks that it made.
fn doctor(lab: &Lab, yaml: &str) -> (bool, Vec<Value>) {
    let mut command = lab.router.command(gateway_binary());
    command
        .args(["doctor", "--json", "-c"])
        .arg(lab.write("doctor.yaml", yaml));
    let output = command.output().unwrap();
    assert!(!String::from_utf8_lossy(&output.stdout).contains(PASSWORD));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    (
        output.status.success(),
        report["checks"].as_array().unwrap().clone(),
    )
}

fn subjects(checks: &[Value], ok: bool) -> Vec<&str> {
    let chosen = checks.iter().filter(|check| check["ok"] == ok);
    chosen
        .map(|check| check["subject"].as_str().unwrap())
        .collect()
}

#[test]
fn a_sound_router_passes_every_step_and_is_left_as_it_was() {
    let lab = Lab::new();
    let (server, old) = (lab.server(), lab.server());
    old.set(|it| it.version = 1);
    let links = lab.router.sh("ip -o link | cut -d: -f2");
    let (passed, checks) = doctor(&lab, &config(&[server.node(), old.node().named("old")], ""));
    assert!(passed, "{checks:#?}");
    let subjects = subjects(&checks, true);
    for step in ["resolve", "connect", "TLS", "password", "heartbeat"] {
        assert!(
            subjects.contains(&&*format!("node node, {step}")),
            "{subjects:?}"
        );
    }
    assert!(
        ["privileges", "clock", "CA roots"]
            .iter()
            .all(|it| subjects.contains(it))
    );
    assert!(
        checks.last().unwrap()["detail"]
            .as_str()
            .unwrap()
            .contains("version 1")
    );
    assert_eq!(lab.router.sh("ip -o link | cut -d: -f2"), links);
}

#[test]
fn each_node_fails_at_its_own_step_with_a_remedy() {
    let lab = Lab::new();
    let server = lab.server();
    let nodes = [
        server
            .node()
            .named("a")
            .set("server", "no-such-node.invalid"),
        server.node().named("b").set("port", 1),
        server.node().named("c").set("sni", "other.test"),
        server.node().named("d").set("password", "wrong"),
    ];
    let (passed, checks) = doctor(&lab, &config(&nodes, ""));
    assert!(!passed);
    assert_eq!(
        subjects(&checks, false),
        [
            "node a, resolve",
            "node b, connect",
            "node c, TLS",
            "node d, password"
        ]
    );
    let failed = checks.iter().filter(|check| check["ok"] == false);
    for (check, key) in failed.zip(["`server`", "`port`", "`sni`", "`password`"]) {
        assert!(check["remedy"].as_str().unwrap().contains(key), "{check}");
    }
}

#[test]
fn a_missing_interface_and_no_forwarding_are_named() {
    let lab = Lab::new();
    let server = lab.server();
    lab.router.sh("echo 0 > /proc/sys/net/ipv4/ip_forward");
    let yaml = config(&[server.node()], "").replace(&format!("[{LAN_INTERFACE}]"), "[br-absent]");
    let (passed, checks) = doctor(&lab, &yaml);
    let failed = subjects(&checks, false).join(", ");
    assert!(
        !passed && failed.contains("br-absent") && failed.contains("forwarding"),
        "{failed}"
    );
}
