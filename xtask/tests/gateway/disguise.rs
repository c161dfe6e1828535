//! What an observer sees of a node's connections: browsers' hellos, REALITY and ECH.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use xtask::lab::*;

use crate::support::*;

const PUBLIC_NAME: &str = "public.test";
const REALITY_CAUSES: &str = "`public-key`, `short-id` or this router's clock";

fn capture(name: &str) -> Hello {
    let folder = xtask::shell::root().join(xtask::hellos::CAPTURES);
    Hello::parse(&fs::read(folder.join(format!("{name}.bin"))).unwrap()).unwrap()
}

/// The captures come from a CPU with AES instructions. A unit test has Chromium's other order.
#[track_caller]
fn assert_alike(ours: &Hello, name: &str) {
    #[cfg(target_arch = "x86_64")]
    let has_aes = is_x86_feature_detected!("aes");
    #[cfg(not(target_arch = "x86_64"))]
    let has_aes = false;
    let mut differences = ours.differences(&capture(name));
    differences.retain(|it| has_aes || !(it.starts_with("ciphers") || it.contains("fe0d:")));
    assert_eq!(differences, [""; 0], "{name}");
}

/// Carries traffic through `node` until it has three sessions, and returns how they began.
fn observe(lab: &Lab, node: Node, more: &str) -> Vec<Observed> {
    let observer = lab.observer(node.endpoint());
    let node = observer.before(node.set("min-idle-session", 0));
    let gateway = lab.gateway(&config(&[node], more));
    let mut flows = open_flows(lab, 3);
    echo_on(&mut flows[2], 100_000).unwrap();
    gateway.stop();
    observer.seen()
}

/// What `doctor` says of each node's TLS, and whether that step passed.
fn examine(lab: &Lab, nodes: &[Node]) -> Vec<(bool, String)> {
    let named = |(index, node): (usize, &Node)| node.clone().named(&format!("n{index}"));
    let nodes: Vec<Node> = nodes.iter().enumerate().map(named).collect();
    let mut command = lab.router.command(gateway_binary());
    let path = lab.write("doctor.yaml", config(&nodes, ""));
    let output = command.args(["doctor", "--json", "-c"]).arg(path).output();
    let report: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    let verdict = |index: usize| {
        let mut checks = report["checks"].as_array().unwrap().iter();
        let check = checks.find(|it| it["subject"] == format!("node n{index}, TLS"));
        let check = check.unwrap_or_else(|| panic!("{report:#}"));
        (check["ok"] == true, check["detail"].to_string())
    };
    (0..nodes.len()).map(verdict).collect()
}

#[track_caller]
fn assert_verdicts(lab: &Lab, cases: &[(Node, bool, &str)]) {
    let nodes: Vec<Node> = cases.iter().map(|case| case.0.clone()).collect();
    for ((node, passes, words), (passed, detail)) in cases.iter().zip(examine(lab, &nodes)) {
        assert!(
            passed == *passes && detail.contains(words),
            "{node}: {detail}"
        );
    }
}

#[test]
fn our_hellos_equal_the_browsers_field_by_field() {
    let lab = Lab::new();
    let server = lab.server();
    for (fingerprint, name, orders) in [("chrome", "chromium", 2), ("firefox", "firefox", 1)] {
        let global = format!("global-client-fingerprint: {fingerprint}");
        let seen = observe(&lab, server.node(), &global);
        assert_alike(&seen[0].client, name);
        assert_alike(&seen[1].client, &format!("{name}-resumed"));
        let found: BTreeSet<String> = seen[1..3].iter().map(|it| it.client.order()).collect();
        assert_eq!(found.len(), orders, "{name}");
    }
    let own = observe(&lab, server.node(), "");
    assert!(own[0].client.differences(&capture("chromium")).len() > 10);
}

#[test]
fn each_browser_carries_traffic_through_both_peers_and_resumes() {
    let lab = Lab::new();
    for peer in Peer::ALL {
        let server = lab.peer_server(peer);
        for browser in ["chrome", "firefox"] {
            let seen = observe(&lab, server.node().set("client-fingerprint", browser), "");
            assert_eq!(seen[0].server.group(), Some(X25519_ML_KEM), "{peer:?}");
            assert!(seen[1].server.resumes(), "{peer:?}, {browser}");
        }
    }
}

/// mihomo's listener has no settings for either.
#[test]
fn each_browser_takes_a_retry_request_and_tls_12_from_sing_box() {
    let lab = Lab::new();
    let with = |key: &'static str, value: Value| {
        lab.peer_server_with(Peer::SingBox, |it| it["tls"][key] = value.clone())
    };
    let retrying = with("curve_preferences", json!(["P384"]));
    let old = with("max_version", json!("1.2"));
    for browser in ["chrome", "firefox"] {
        let seen = observe(&lab, retrying.node().set("client-fingerprint", browser), "");
        assert!(seen.iter().all(|it| it.server.is_retry_request()));
        assert!(seen[1].client.resumes());
        let seen = observe(&lab, old.node().set("client-fingerprint", browser), "");
        assert!(!seen[0].server.has_tls13());
        assert_eq!(seen[1].server.session_id, seen[1].client.session_id);
    }
}

#[test]
fn a_server_that_refuses_a_browsers_alpn_still_works_and_says_so() {
    let lab = Lab::new();
    let server = lab.peer_server_with(Peer::SingBox, |it| it["tls"]["alpn"] = json!(["h3"]));
    let node = server.node().set("client-fingerprint", "chrome");
    let gateway = lab.gateway_to(node.clone());
    let _flows = open_flows(&lab, 3);
    assert!(
        gateway
            .wait_log("refuses a browser's ALPN")
            .contains("WARN")
    );
    assert_eq!(gateway.log_lines("refuses a browser's ALPN").len(), 1);
    assert_eq!(gateway.stat("dial_failures"), 0);
    gateway.stop();
    let cases = [
        (node.clone(), true, "refuses a browser's ALPN"),
        (node.clone().set("alpn", "h3"), true, "is good\""),
        (node.set("alpn", "h2"), false, "`alpn`"),
    ];
    assert_verdicts(&lab, &cases);
}

#[test]
fn odd_certificates_work_as_far_as_ring_can_and_the_rest_say_why() {
    let lab = Lab::new();
    let serve = |name: &str, key: &str, max_version: &str| {
        let path = lab.dir().join(name).display().to_string();
        // With no extensions, it is X.509 version 1.
        let pin = lab.internet.sh(&format!(
            "openssl req -new -nodes -subj /CN=odd -newkey {key} -keyout {path}.key -out {path}.csr
            openssl x509 -req -in {path}.csr -signkey {path}.key -out {path}.crt
            openssl x509 -in {path}.crt -noout -fingerprint -sha256 | cut -d= -f2"
        ));
        let server = lab.peer_server_with(Peer::SingBox, |it| {
            it["tls"]["certificate_path"] = format!("{path}.crt").into();
            it["tls"]["key_path"] = format!("{path}.key").into();
            it["tls"]["max_version"] = max_version.into();
        });
        let node = server.node().without("ca-file");
        (server, node.set("fingerprint", pin.trim()))
    };
    let (_a, rsa) = serve("rsa", "rsa:2048", "1.2");
    let (_b, ed25519) = serve("ed25519", "ed25519", "1.3");
    let (_c, short) = serve("short", "rsa:1024", "1.3");
    let (_d, p521) = serve("p521", "ec -pkeyopt ec_paramgen_curve:P-521", "1.3");
    let unchecked = |node: &Node| {
        node.clone()
            .without("fingerprint")
            .set("skip-cert-verify", true)
    };
    let posing = |node: &Node, browser: &str| node.clone().set("client-fingerprint", browser);
    let cases = [
        (rsa.clone(), true, "good"),
        (unchecked(&rsa), true, "unchecked"),
        (unchecked(&ed25519), true, "unchecked"),
        (posing(&ed25519, "chrome"), true, "has no effect"),
        (short, false, "an RSA key of 1024 bits"),
        (posing(&p521, "firefox"), false, "it has a P-521 key"),
        (p521, false, "P-521"),
    ];
    assert_verdicts(&lab, &cases);
}

#[test]
fn a_pin_in_a_link_outranks_insecure() {
    let lab = Lab::new();
    let server = lab.server();
    let pinned = lab.ca.issue(&[NODE_NAME]);
    let (at, pin) = (server.endpoint(), pinned.fingerprint());
    let link = format!("anytls://{PASSWORD}@{at}?insecure=1&pcs={pin}");
    let gateway = lab.gateway(&config(&[], &format!("  - {link}")));
    lab.lan.echo(ORIGIN.v4).unwrap_err();
    gateway.wait_log("does not match");
    server.set_identity(&pinned);
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
}

fn reality_node(node: Node) -> Node {
    // Which must not make a cover site's certificate acceptable.
    let node = node.without("ca-file").set("skip-cert-verify", true);
    node.set("reality-opts", Reality::options())
}

/// With a wrong key, and with a wrong short id.
fn misconfigured(node: &Node) -> [(Node, bool, &'static str); 2] {
    let wrong = [("public-key", "Q".repeat(43)), ("short-id", "99".into())];
    wrong.map(|(key, value)| {
        let mut options = Reality::options();
        options[key] = value.into();
        (
            node.clone().set("reality-opts", options),
            false,
            REALITY_CAUSES,
        )
    })
}

#[test]
fn reality_carries_traffic_in_a_browsers_hello() {
    let lab = Lab::new();
    let server = lab.server();
    server.set(|it| it.reality = Some(Reality::default()));
    let node = reality_node(server.node());
    for (fingerprint, name) in [("", "chromium"), ("firefox", "firefox")] {
        for seen in observe(
            &lab,
            node.clone().set("client-fingerprint", fingerprint),
            "",
        ) {
            assert_alike(&seen.client, name);
        }
    }
}

#[test]
fn reality_refuses_a_cover_site_and_a_forged_signature() {
    let lab = Lab::new();
    let [good, early, forging] = [(0, false), (1, false), (0, true)].map(|(hours, forges)| {
        let server = lab.server();
        server.set(|it| {
            it.reality = Some(Reality {
                clock_ahead: Duration::from_hours(hours),
                forges_signature: forges,
            });
        });
        server
    });
    let mut cases = misconfigured(&reality_node(good.node())).to_vec();
    cases.push((reality_node(early.node()), false, REALITY_CAUSES));
    cases.push((
        reality_node(forging.node()),
        false,
        "not signed with its key",
    ));
    assert_verdicts(&lab, &cases);
    let sessions = [good, early, forging].map(|it| it.sessions()).concat();
    assert!(sessions.iter().all(|it| !it.authenticated));
}

/// Its AnyTLS listener has no REALITY, so this one speaks VLESS once the handshake is over.
#[test]
fn the_reality_handshake_passes_against_mihomo() {
    let lab = Lab::new();
    let covers = (lab.server(), lab.peer_server(Peer::SingBox));
    let listen = |cover: Node, microseconds: u64| {
        lab.peer_server_with(Peer::Mihomo, |it| {
            *it = json!({
                "name": it["name"], "type": "vless", "listen": it["listen"], "port": it["port"],
                "users": [{"username": "lab", "uuid": "11111111-1111-1111-1111-111111111111"}],
                "reality-config": {
                    "dest": cover.endpoint(), "private-key": Reality::private_key(),
                    "short-id": [Reality::short_id()], "server-names": [NODE_NAME],
                    "max-time-difference": microseconds,
                },
            });
        })
    };
    // The cover picks the group: rustls takes X25519, and Go X25519MLKEM768.
    let servers = [
        listen(covers.0.node(), 600_000_000),
        listen(covers.1.node(), 600_000_000),
        listen(covers.1.node(), 1),
    ];
    let [classic, hybrid, strict] = servers.each_ref().map(|it| reality_node(it.node()));
    let mut cases = misconfigured(&hybrid).to_vec();
    cases.push((strict, false, REALITY_CAUSES));
    cases.push((
        hybrid.clone().set("sni", "other.test"),
        false,
        REALITY_CAUSES,
    ));
    for node in [classic, hybrid] {
        for browser in ["chrome", "firefox"] {
            cases.push((
                node.clone().set("client-fingerprint", browser),
                true,
                "REALITY",
            ));
        }
    }
    assert_verdicts(&lab, &cases);
}

/// A server's ECH keys in PEM, and the client's list in base64.
fn ech_keys(lab: &Lab) -> (String, String) {
    let sing_box = tools::sing_box();
    let script = format!("{} generate ech-keypair {PUBLIC_NAME}", sing_box.display());
    let pem = lab.internet.sh(&script);
    let (list, keys) = pem.split_at(pem.find("-----BEGIN ECH KEYS").unwrap());
    let list = list.lines().filter(|line| !line.starts_with("-----"));
    (keys.to_owned(), list.collect())
}

fn ech_server(lab: &Lab, peer: Peer, keys: &str, curves: &[&str]) -> PeerServer {
    lab.peer_server_with(peer, |it| match peer {
        Peer::SingBox => {
            it["tls"]["ech"] = json!({"enabled": true, "key": keys});
            it["tls"]["curve_preferences"] = json!(curves);
        }
        Peer::Mihomo => it["ech-key"] = keys.into(),
    })
}

#[track_caller]
fn assert_name_hidden(seen: &[Observed]) {
    assert!(!seen.is_empty());
    for connection in seen {
        assert_eq!(connection.client.server_name().unwrap(), PUBLIC_NAME);
        let mut pieces = connection.client_bytes.windows(NODE_NAME.len());
        assert!(pieces.all(|it| it != NODE_NAME.as_bytes()));
    }
}

#[test]
fn ech_hides_the_name_from_the_path_to_both_peers() {
    let lab = Lab::new();
    let (keys, list) = ech_keys(&lab);
    for (peer, curves) in [
        (Peer::SingBox, &[][..]),
        (Peer::SingBox, &["P384"]),
        (Peer::Mihomo, &[]),
    ] {
        let server = ech_server(&lab, peer, &keys, curves);
        let node = server
            .node()
            .set("ech-opts", json!({"enable": true, "config": list}));
        for browser in ["none", "chrome", "firefox"] {
            let seen = observe(&lab, node.clone().set("client-fingerprint", browser), "");
            assert_name_hidden(&seen);
            assert_eq!(seen[0].server.is_retry_request(), !curves.is_empty());
            if browser == "chrome" {
                assert_alike(&seen[0].client, "chromium-ech");
            }
        }
        // A server that has ECH keys must also take the decoy.
        let decoy = server.node().set("client-fingerprint", "chrome");
        assert_verdicts(&lab, &[(decoy, true, "is good\"")]);
    }
}

#[test]
fn ech_follows_the_https_record_and_never_falls_back() {
    let lab = Lab::new();
    let names = lab.name_server();
    let ((keys, list), (_, stale)) = (ech_keys(&lab), ech_keys(&lab));
    let server = ech_server(&lab, Peer::SingBox, &keys, &[]);
    let observer = lab.observer(server.node().endpoint());
    let node = server.node().set("client-fingerprint", "chrome");
    let gateway = lab.gateway_to(observer.before(node.set("ech-opts", json!({"enable": true}))));
    lab.lan.echo(ORIGIN.v4).unwrap_err();
    gateway.wait_log("no ECH config");
    assert!(observer.seen().is_empty());

    names.set_ech(NODE_NAME, &BASE64_STANDARD.decode(stale).unwrap());
    wait_until("the stale config to be refused", || {
        lab.lan.echo(ORIGIN.v4).unwrap_err();
        gateway
            .status()
            .to_string()
            .contains("refused our Encrypted")
    });
    names.set_ech(NODE_NAME, &BASE64_STANDARD.decode(list).unwrap());
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
    assert_name_hidden(&observer.seen());
}

/// Such a second try could be forced by anyone who can block an encrypted `nameserver`.
#[test]
fn an_ech_config_is_never_asked_of_the_default_nameserver_instead() {
    let lab = Lab::new();
    let (general, default) = (lab.name_server(), lab.name_server_at(far(54)));
    let node = lab.server().node().set("ech-opts", json!({"enable": true}));
    let dns = format!(
        "dns: {{enable: true, enhanced-mode: redir-host, nameserver: [{}], default-nameserver: [{}]}}",
        RESOLVER.v4,
        far(54).v4
    );
    let gateway = lab.gateway(&config(&[node], &dns));
    lab.lan.echo(ORIGIN.v4).unwrap_err();
    gateway.wait_log("no ECH config");
    assert_ne!(general.heard(NODE_NAME), []);
    assert_eq!(default.heard(NODE_NAME), []);
}
