//! Groups: failing over, coming back, and being told what to use.

use std::io::{Read, Write};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use xtask::lab::*;

use crate::support::*;

/// A lab with the nodes `a` and `b`, whose flows go to the first of `groups`.
fn pair(groups: &str) -> (Lab, [Server; 2], Gateway) {
    let lab = Lab::new();
    let servers = [lab.server(), lab.server()];
    let gateway = lab.gateway(&yaml(&servers, groups));
    (lab, servers, gateway)
}

fn yaml([a, b]: &[Server; 2], groups: &str) -> String {
    config(
        &[a.node().named("a"), b.node().named("b")],
        &format!("proxy-groups: [{groups}]"),
    )
}

pub fn overview(gateway: &Gateway) -> Value {
    serde_json::from_str(&gateway.cli(&["nodes", "--json"]).unwrap()).unwrap()
}

pub fn goes_through(lab: &Lab, server: &Server) -> bool {
    let seen = lab.lan.seen_by(ORIGIN.v4);
    seen.is_ok_and(|seen| server.address().contains(seen.ip()))
}

fn wait_checked(gateway: &Gateway) {
    wait_until("the first checks", || {
        let nodes = overview(gateway)["nodes"].as_array().unwrap().clone();
        nodes.iter().all(|node| node["history"][0].is_object())
    });
}

fn exchange_hello(lab: &Lab) -> Result<()> {
    let hello = payload::client_hello("example.org");
    let mut stream = lab.lan.connect((ORIGIN.v4, Service::Echo.port()))?;
    stream.write_all(&hello)?;
    let mut back = vec![0; hello.len()];
    stream.read_exact(&mut back)?;
    anyhow::ensure!(back == hello, Corrupt);
    Ok(())
}

/// Opens 50 flows in a second, none of which may fail.
fn rush(lab: &Lab) {
    at_once(50, |index| {
        sleep(Duration::from_millis(20 * index as u64));
        exchange_hello(lab).unwrap();
    });
}

#[test]
fn no_flow_fails_when_a_node_is_killed_and_it_is_taken_back_later() {
    let (lab, [a, b], gateway) = pair("{name: g, type: fallback, proxies: [a, b]}");
    warm_up(&lab, &gateway);
    assert!(goes_through(&lab, &a));
    a.stop();
    rush(&lab);
    assert!(goes_through(&lab, &b));
    gateway.wait_log("group g now uses b instead of a");
    let listed = gateway.cli(&["nodes"]).unwrap();
    assert!(
        listed
            .lines()
            .any(|line| line.starts_with("a ") && line.contains("down") && line.contains(" ago: ")),
        "{listed}"
    );

    let mut open = lab.lan.echo(ORIGIN.v4).unwrap();
    a.start();
    wait_within(patience() * 3, "a to be taken back", || {
        overview(&gateway)["groups"][0]["now"] == "a"
    });
    assert!(goes_through(&lab, &a));
    echo_on(&mut open, 64).unwrap();
}

#[test]
fn no_flow_fails_when_a_node_falls_silent() {
    let (lab, [a, b], gateway) = pair(
        "{name: g, type: select, proxies: [inner]}, {name: inner, type: fallback, proxies: [a, b]}",
    );
    warm_up(&lab, &gateway);
    let _hole = lab.black_hole(Direction::Both, a.endpoint());
    rush(&lab);
    assert!(goes_through(&lab, &b));
    assert_eq!(lab.lan.udp_route(ORIGIN.v4).unwrap(), Route::Tunnel);
}

#[test]
fn with_every_node_down_nothing_goes_direct_and_flows_are_still_tried() {
    let (lab, servers, gateway) = pair("{name: g, type: fallback, proxies: [a, b]}");
    warm_up(&lab, &gateway);
    servers.iter().for_each(Server::stop);
    assert_turned_away(&lab, (ORIGIN.v4, Service::Peer.port()));
    assert!(gateway.cli(&["nodes", "test"]).is_err());

    servers[1].start();
    wait_until("a flow through b", || goes_through(&lab, &servers[1]));

    servers[1].stop();
    gateway
        .reload(&yaml(
            &servers,
            "{name: g, type: fallback, proxies: [a, b, DIRECT]}",
        ))
        .unwrap();
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Router);
}

#[test]
fn checks_leave_no_sessions_and_reach_no_one_but_the_nodes() {
    let (_lab, servers, gateway) = pair("{name: g, type: url-test, proxies: [a, b]}");
    wait_checked(&gateway);
    let results = gateway.cli(&["nodes", "test", "g", "--json"]).unwrap();
    let results: Value = serde_json::from_str(&results).unwrap();
    assert!(
        results[0]["latency_ms"].is_u64() && results[1]["latency_ms"].is_u64(),
        "{results}"
    );
    for server in &servers {
        wait_until("the checks to hang up", || server.open_sessions() == 0);
        assert_eq!((server.sessions().len(), server.targets().len()), (2, 0));
    }
    assert_eq!(gateway.stat("sessions"), 0);
}

#[test]
fn a_url_finds_the_faster_node_and_a_blocked_one_stops_no_flow() {
    let lab = Lab::new();
    let servers = [lab.server(), lab.server()];
    let port = Service::Http.port();
    servers[0].set(|it| it.slow_ports = [(port, stretch(Duration::from_secs(1)))].into());
    let group = |port| {
        format!(
            "{{name: g, type: url-test, proxies: [a, b], url: 'http://{}:{port}/'}}",
            ORIGIN.v4
        )
    };
    let gateway = lab.gateway(&yaml(&servers, &group(port)));
    wait_checked(&gateway);
    for server in &servers {
        assert_eq!(server.targets(), [format!("{}:{port}", ORIGIN.v4)]);
        wait_until("the check to hang up", || server.open_sessions() == 0);
    }
    assert!(goes_through(&lab, &servers[1]));

    let blocked = format!(
        "{{name: g, type: fallback, proxies: [a, b, DIRECT], url: 'http://{}:9/'}}",
        ORIGIN.v4
    );
    gateway.reload(&yaml(&servers, &blocked)).unwrap();
    wait_until("both pages to fail", || {
        gateway
            .cli(&["nodes"])
            .unwrap()
            .matches("the test URL failed")
            .count()
            == 2
    });
    assert!(goes_through(&lab, &servers[0]));
}

#[test]
fn round_robin_takes_turns() {
    let (lab, [a, _b], _gateway) =
        pair("{name: g, type: load-balance, strategy: round-robin, proxies: [a, b]}");
    assert_eq!(
        [(); 4].map(|()| goes_through(&lab, &a)),
        [true, false, true, false]
    );
}

#[test]
fn a_selection_applies_to_new_flows_and_survives_a_kill() {
    let groups = "{name: g, type: select, proxies: [a, b, DIRECT]}";
    let (lab, servers, gateway) = pair(groups);
    let mut open = lab.lan.echo(ORIGIN.v4).unwrap();
    let members: String = gateway.cli(&["nodes", "list", "g"]).unwrap();
    let built_in: Vec<&str> = members
        .lines()
        .filter(|it| it.contains("built in"))
        .collect();
    assert!(
        matches!(built_in[..], [row] if row.starts_with("DIRECT")),
        "{members}"
    );
    gateway.cli(&["nodes", "select", "g", "DIRECT"]).unwrap();
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Direct);
    assert_eq!(
        gateway.cli(&["nodes", "select", "g", "b"]).unwrap().trim(),
        "g now uses b"
    );
    assert!(goes_through(&lab, &servers[1]));
    echo_on(&mut open, 64).unwrap();
    let refusal = gateway.cli(&["nodes", "select", "g", "dir"]).unwrap_err();
    assert!(
        format!("{refusal:#}").contains("did you mean `DIRECT`?"),
        "{refusal:#}"
    );

    gateway.kill();
    let gateway = lab.gateway(&yaml(&servers, groups));
    assert!(goes_through(&lab, &servers[1]));
    gateway.cli(&["nodes", "select", "g", "--clear"]).unwrap();
    assert!(goes_through(&lab, &servers[0]));
}

#[test]
fn a_blip_of_the_whole_wan_moves_no_group() {
    let lab = Lab::new();
    let servers = [lab.server(), lab.server()];
    let wire = lab.delay(Duration::from_millis(20));
    let gateway = lab.gateway(&yaml(
        &servers,
        "{name: g, type: fallback, proxies: [a, b]}",
    ));
    wait_checked(&gateway);
    warm_up(&lab, &gateway);
    std::thread::scope(|scope| {
        wire.outage(|| {
            scope.spawn(|| rush(&lab));
            sleep(Duration::from_secs(3));
        });
    });
    assert!(gateway.stat("stream_failures") > 0, "no flow gave up on a");
    gateway.cli(&["nodes", "test"]).unwrap();
    assert!(goes_through(&lab, &servers[0]));
    assert_eq!(gateway.log_lines("now uses b"), [""; 0]);
}

#[test]
fn a_node_that_stays_silent_while_another_answers_is_left() {
    let (lab, [a, _b], gateway) = pair("{name: g, type: fallback, proxies: [a, b]}");
    warm_up(&lab, &gateway);
    let _hole = lab.black_hole(Direction::Both, a.endpoint());
    wait_until("the group to move", || {
        exchange_hello(&lab).unwrap();
        overview(&gateway)["groups"][0]["now"] == "b"
    });
}

#[test]
fn a_servers_connection_limit_moves_no_group() {
    let (lab, [a, b], gateway) = pair("{name: g, type: fallback, proxies: [a, b]}");
    wait_checked(&gateway);
    a.set(|it| it.max_sessions = 12);
    let _needed = open_flows(&lab, 9);
    wait_until("the spares to give way", || {
        gateway.cli(&["nodes", "test"]).is_ok() && gateway.stat("dial_failures") > 0
    });
    let _more = at_once(30, |_| lab.lan.echo(ORIGIN.v4).unwrap());
    assert_eq!(b.targets(), [""; 0]);
    assert_eq!(gateway.log_lines("now uses b"), [""; 0]);
}
