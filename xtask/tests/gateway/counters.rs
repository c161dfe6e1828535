//! The counters, as bpftool and `status` show them, against what `ss` sees.

use std::os::unix::fs::MetadataExt;

use xtask::lab::*;

use crate::support::*;

#[test]
fn streams_and_sessions_match_the_sockets() {
    let (lab, server, gateway) = tunnel();
    let flows = open_flows(&lab, 25);
    let agree = |streams: u64| {
        wait_until("bpftool, status and ss to agree", || {
            let sockets = lab.router.connections_to(server.endpoint()).len() as u64;
            let status = gateway.status();
            let is =
                |name: &str, value| lab.router.bpf_stat(name) == value && status[name] == value;
            is("active_streams", streams)
                && is("sessions", sockets)
                && is("idle_sessions", sockets.saturating_sub(streams))
                && is("dialers", 1)
                && is("streams", 25)
        });
    };
    agree(25);
    drop(flows);
    agree(0);
}

#[test]
fn bpftool_finds_the_counters_by_name() {
    let (lab, _server, _gateway) = tunnel();
    let dump = lab
        .router
        .sh("bpftool map dump pinned /sys/fs/bpf/anytls/anytls_stats");
    let place = |name| dump.find(&format!("\"{name}\"")).unwrap();
    let first = [
        "dialers",
        "sessions",
        "idle_sessions",
        "active_streams",
        "dials",
    ];
    assert!(first.map(place).is_sorted(), "{dump}");
    let listing = lab
        .router
        .sh("bpftool map show pinned /sys/fs/bpf/anytls/anytls_stats");
    assert!(listing.contains("name anytls_stats "), "{listing}");
}

#[test]
fn a_session_entry_names_its_line_of_ss() {
    let (lab, server, _gateway) = tunnel_with(|node| node.named("tokyo"));
    let mut flow = lab.lan.echo(ORIGIN.v4).unwrap();
    echo_on(&mut flow, 50_000).unwrap();
    let entry = wait_for("the session's entry", || {
        let entries = lab.router.bpf_map("anytls_sessions").into_iter();
        let mut values = entries.map(|entry| entry["value"].clone());
        values.find(|value| value["bytes_down"].as_u64() >= Some(50_000))
    });
    assert_eq!(entry["node"], "tokyo");
    assert_eq!(entry["state"], "active");
    assert_eq!(entry["streams"], 1);
    assert_eq!(entry["local_address"], WAN.v4.to_string());
    assert_eq!(entry["remote_address"], server.address().v4.to_string());
    assert_eq!(entry["remote_port"], NODE_PORT);

    let line = lab.router.ss(&format!("-te sport {}", entry["local_port"]));
    let cookie = format!("sk:{:x}", entry["cookie"].as_u64().unwrap());
    let mut words = line[0].split_whitespace();
    assert!(words.any(|word| word == cookie), "{cookie} in {line:?}");

    server.stop();
    wait_until("the entries to go", || {
        lab.router.bpf_map("anytls_sessions").is_empty()
    });
}

#[test]
fn a_direct_flow_keeps_its_address_and_never_meets_the_daemon() {
    let lab = Lab::new();
    let server = lab.server();
    let Dual { v4, v6 } = ORIGIN_B;
    let rules =
        format!("rules: ['IP-CIDR,{v4}/32,DIRECT', 'IP-CIDR6,{v6}/128,DIRECT', 'MATCH,node']");
    let gateway = lab.gateway(&config(&[server.node()], &rules));
    for origin in ORIGIN_B {
        assert_eq!(lab.lan.seen_by(origin).unwrap().ip(), CLIENT.like(origin));
        assert_eq!(
            lab.lan.udp_seen_by(origin).unwrap().ip(),
            CLIENT.like(origin)
        );
    }
    assert_eq!(gateway.stat("streams"), 0);
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel);
}

#[test]
fn only_root_reaches_the_control_socket() {
    let (lab, _server, _gateway) = tunnel();
    let path = "/var/run/anytls-gateway/control.sock";
    let socket = lab
        .router
        .run_with_files(|| std::fs::metadata(path))
        .unwrap();
    assert_eq!((socket.uid(), socket.mode() & 0o077), (0, 0));
}
