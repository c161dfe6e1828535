//! `anytls-gateway doctor`.

use serde_json::Value;
use xtask::lab::*;

use crate::dns::nameserver;
use crate::household::{Attach, Home};
use crate::support::open_flows;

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
fn before_the_first_start_what_has_yet_to_be_downloaded_is_only_a_warning() {
    let lab = Lab::new();
    let server = lab.server();
    let rest = "external-controller: 127.0.0.1:9090\nexternal-ui: ui\n\
        rule-providers: {l: {type: http, behavior: domain, url: 'https://lists.example/l'}}\n\
        rules: ['RULE-SET,l,REJECT', 'IP-ASN,64496,DIRECT', 'MATCH,node']";
    let (passed, mut checks) = doctor(&lab, &config(&[server.node()], rest));
    assert!(passed, "{checks:#?}");
    checks.retain(|check| check["warning"] == true);
    let warned = subjects(&checks, true);
    for subject in ["asn", "rule provider l", "dashboard"] {
        assert!(warned.contains(&subject), "{warned:?}");
    }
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

#[test]
fn dns_that_is_off_or_never_asked_is_named_there_and_in_the_log() {
    let lab = Lab::new();
    let (server, _names) = (lab.server(), lab.name_server());
    let yaml = |dns: &str| {
        let rules = "rules: ['DOMAIN,far.example,node', 'MATCH,DIRECT']";
        config(&[server.node()], &format!("{rules}\n{dns}"))
    };
    // Whether doctor passes, and whether it warns.
    let assert_finds = |yaml: &str, text: &str, expected: (bool, bool)| {
        let (passed, checks) = doctor(&lab, yaml);
        let check = checks.iter().find(|it| it["subject"] == "DNS").unwrap();
        assert!(check["detail"].as_str().unwrap().contains(text), "{check}");
        assert_eq!((passed, check["warning"] == true), expected, "{check}");
    };
    let gateway = lab.gateway(&yaml(""));
    gateway.wait_log("`dns` is off");
    assert_finds(&yaml(""), "`dns` is off", (true, true));

    let on = yaml(&format!("dns: {{enable: true, {}}}", nameserver()));
    gateway.reload(&on).unwrap();
    gateway.wait_log("the router's own address");
    assert_finds(&on, "the router's own address", (true, true));

    drop(open_flows(&lab, 20));
    gateway.wait_log("sent us no query");
    assert_finds(&on, "sent us no query", (false, false));
    assert!(gateway.cli(&["status"]).unwrap().contains("No DNS"));

    let mended = on.replace("enable: true", "enable: true, intercept-router: true");
    gateway.reload(&mended).unwrap();
    lab.lan.resolve(&format!("@{} a.example", ROUTER.v4));
    gateway.wait_log("the lack of DNS queries is over");
    assert_finds(&mended, "1 queries", (true, false));
}

/// What `doctor` says about one subject, with its remedy.
pub fn detail(home: &Home, subject: &str) -> String {
    let (_, checks) = doctor(&home.lab, &home.config());
    let check = checks.iter().find(|check| check["subject"] == subject);
    let check = check.unwrap_or_else(|| panic!("no {subject} in {checks:#?}"));
    let [detail, remedy] =
        ["detail", "remedy"].map(|part| check[part].as_str().unwrap_or_default());
    format!("{detail}; {remedy}")
}

#[test]
fn an_interface_that_cannot_be_meant_is_named_with_the_right_one() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "lan0, wan0, home, br-home";
    home.lab.router.ip("link add br-home up type bridge
         link add br-home.1 up type bridge
         address add 10.0.1.1/24 dev br-home.1");
    let status = home.start().status();
    let (passed, checks) = doctor(&home.lab, &home.config());
    assert!(!passed && status["interfaces"][0]["problem"].is_null());
    let expected = [
        ("wan0", "remove it from `lan.interfaces`"),
        ("home", "list br-home instead"),
        ("br-home", "list br-home.1 instead"),
    ];
    for (index, (name, remedy)) in expected.into_iter().enumerate() {
        let subject = format!("interface {name}");
        let check = checks.iter().find(|check| check["subject"] == subject);
        assert_eq!(check.unwrap()["remedy"], remedy);
        let problem = status["interfaces"][index + 1]["problem"].as_str();
        assert!(problem.unwrap().ends_with(remedy), "{problem:?}");
    }
}
