//! What a server sees of a node's settings: TLS, identity and padding.

use std::io::{Read, Write};

use serde_json::json;
use xtask::lab::*;

use crate::support::*;

#[test]
fn the_server_sees_the_nodes_settings() {
    let (lab, server, _gateway) = tunnel_with(|node| {
        node.set("alpn", json!(["h2", "http/1.1"]))
            .set("client-metadata", "other/1.2")
    });
    lab.lan.echo(ORIGIN.v4).unwrap();
    let session = used_session(&server);
    assert_eq!(session.sni.as_deref(), Some(NODE_NAME));
    assert_eq!(session.alpn, ["h2", "http/1.1"]);
    assert_eq!(session.settings["client"], "other/1.2");
    assert_eq!(session.settings["v"], "2");
    assert_eq!(session.violations, [""; 0]);
}

#[test]
fn by_default_we_give_our_true_name_and_no_address_as_sni() {
    let (lab, server, _gateway) = tunnel_with(|node| node.without("sni"));
    lab.lan.echo(ORIGIN.v4).unwrap();
    let session = used_session(&server);
    assert_eq!(session.sni, None);
    assert!(session.settings["client"].starts_with("anytls-gateway/"));
}

#[test]
fn the_systems_roots_decide_by_default() {
    let lab = Lab::new();
    let server = lab.server();
    let yaml = config(&[server.node().without("ca-file")], "");
    let stranger = Authority::new(lab.dir());
    for (roots, trusted) in [(&lab.ca, true), (&stranger, false)] {
        let gateway = lab.spawn_gateway(&yaml, |command| {
            command.env("SSL_CERT_FILE", roots.path());
        });
        let gateway = gateway.ready();
        assert_eq!(lab.lan.echo(ORIGIN.v4).is_ok(), trusted);
        gateway.stop();
    }
}

#[test]
fn a_pin_accepts_its_certificate_and_no_other() {
    let lab = Lab::new();
    let server = lab.server();
    let pinned = Authority::new(lab.dir()).issue(&["unrelated.test"]);
    let node = server.node().without("ca-file");
    let gateway = lab.gateway_to(node.set("fingerprint", pinned.fingerprint()));
    lab.lan.echo(ORIGIN.v4).unwrap_err();
    gateway.wait_log("certificate");
    assert!(server.sessions().iter().all(|it| !it.authenticated));

    server.set_identity(&pinned);
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
}

#[test]
fn skipping_verification_works_and_warns() {
    let (lab, _server, gateway) = tunnel_with(|node| {
        node.without("ca-file")
            .set("skip-cert-verify", true)
            .set("client-fingerprint", "safari")
    });
    lab.lan.echo(ORIGIN.v4).unwrap();
    assert!(gateway.wait_log("skip-cert-verify").contains("WARN"));
    assert!(gateway.wait_log("client-fingerprint").contains("WARN"));
}

#[test]
fn a_certificate_from_the_future_points_at_the_clock() {
    let (lab, server, gateway) = tunnel();
    server.set_identity(&lab.ca.issue_with(&[NODE_NAME], |certificate| {
        certificate.not_before = rcgen::date_time_ymd(2200, 1, 1);
    }));
    lab.lan.echo(ORIGIN.v4).unwrap_err();
    gateway.wait_log("clock");
    server.set_identity(&lab.ca.issue(&[NODE_NAME]));
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
}

#[test]
fn later_sessions_resume() {
    let (lab, server, _gateway) = tunnel();
    let _flows = open_flows(&lab, 12);
    assert!(server.sessions().iter().any(|session| session.resumed));
}

#[test]
fn a_pushed_padding_scheme_shapes_that_nodes_later_sessions() {
    let lab = Lab::new();
    let (pushing, other) = (lab.server(), lab.server());
    pushing.set(|it| it.padding = "stop=3\n0=77-77\n1=20-20,900-900\n2=1200-1200".to_owned());
    let nodes = [pushing.node(), other.node().named("other")];
    let rules = format!("rules: ['IP-CIDR,{}/32,other', 'MATCH,node']", ORIGIN_B.v4);
    let _gateway = lab.gateway(&config(&nodes, &rules));

    let mut flows = open_flows(&lab, 1);
    assert_eq!(pushing.sessions()[0].record_sizes[0], 34 + 30);
    let sizes = wait_for("a session on the new scheme to carry a flow", || {
        flows.extend(open_flows(&lab, 1));
        let mut sessions = pushing.sessions().into_iter();
        let shaped = sessions.find(|it| it.streams > 0 && it.record_sizes[0] != 34 + 30);
        Some(shaped?.record_sizes)
    });
    assert_eq!(sizes[..3], [34 + 77, 20, 900]);

    lab.lan.echo(ORIGIN_B.v4).unwrap();
    assert_eq!(used_session(&other).record_sizes[0], 34 + 30);
}

#[test]
fn a_first_payloads_records_lie_within_the_scheme_as_mihomos_do() {
    let lab = Lab::new();
    let mut hello = payload::client_hello("example.org");
    hello.resize(1800, 0);
    let exchange = || {
        let mut stream = lab.lan.connect((ORIGIN.v4, Service::Echo.port())).unwrap();
        stream.write_all(&hello).unwrap();
        stream.read_exact(&mut [0; 1800]).unwrap();
        stream
    };
    let check = |server: &Server, flows: usize| {
        let mut sessions = server.sessions();
        sessions.retain(|session| session.streams > 0);
        assert_eq!(sessions.len(), flows);
        for sizes in sessions.into_iter().map(|it| it.record_sizes) {
            // Line 1 stays under 400. A record that would end within 7 bytes of its size is left so.
            let first = sizes.iter().position(|size| *size >= 400).unwrap();
            assert!(first >= 2 && sizes[first] < 500, "{sizes:?}");
            let (rest, fits) = (&sizes[first + 1..], |size| (493..1000).contains(size));
            assert!(rest.len() >= 2 && rest.iter().all(fits), "{sizes:?}");
        }
    };

    let server = lab.server();
    let mihomo = lab.peer_gateway(Peer::Mihomo, &server.node());
    let flow = exchange();
    check(&server, 1);
    drop((flow, mihomo));

    let server = lab.server();
    let gateway = lab.gateway_to(server.node());
    let _on_a_new_session = exchange();
    wait_until("a spare", || gateway.stat("idle_sessions") > 0);
    let _on_a_spare = exchange();
    check(&server, 2);
}

#[test]
fn health_checks_use_the_scheme_that_the_server_sent() {
    let (_lab, server, gateway) = tunnel();
    server.set(|it| it.padding = "stop=2\n0=77-77\n1=900-900".to_owned());
    for _ in 0..2 {
        gateway.cli(&["nodes", "test", "node"]).unwrap();
    }
    let sessions = server.sessions();
    assert_eq!(sessions[0].record_sizes[0], 34 + 30);
    assert_eq!(sessions.last().unwrap().record_sizes[..2], [34 + 77, 900]);
}

#[test]
fn a_refused_identity_is_reported_and_never_changed() {
    for (refusal, words) in [
        (Refusal::Alert("go \x1b[2Jaway".to_owned()), "away"),
        (Refusal::Close, "client-metadata"),
    ] {
        let (lab, server, gateway) = tunnel_with(|node| node.set("client-metadata", "mine/1"));
        server.set(|it| drop(it.refused_clients.insert("mine/1".to_owned(), refusal)));
        at_once(40, |_| lab.lan.echo(ORIGIN.v4).unwrap_err());
        assert!(!gateway.wait_log(words).contains('\x1b'));
        assert!(gateway.status()["nodes"].to_string().contains(words));

        let sessions = server.sessions();
        assert!(
            sessions.len() <= 60,
            "{} dials for 40 flows",
            sessions.len()
        );
        let mut names = sessions.iter().filter_map(|it| it.settings.get("client"));
        assert!(names.all(|name| name == "mine/1"));
    }
}

fn used_session(server: &Server) -> SessionRecord {
    let mut sessions = server.sessions().into_iter();
    sessions.find(|session| session.streams > 0).unwrap()
}

/// Needs a debug build, which renews its key after 1,024 records and asks the server to do so too.
#[test]
fn keys_are_renewed_in_both_directions_with_each_server_and_cipher() {
    let lab = Lab::new();
    for peer in Peer::ALL {
        for server in [lab.peer_server(peer), lab.chacha_server(peer)] {
            let gateway = lab.gateway(&config(&[server.node()], "log-level: debug"));
            let mut flow = lab.lan.echo(ORIGIN.v4).unwrap();
            for _ in 0..2100 {
                echo_on(&mut flow, 100).unwrap();
            }
            gateway.wait_log("renewed its TLS key");
            assert!(gateway.stop().success());
        }
    }
}
