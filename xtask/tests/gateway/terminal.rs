//! `status`, its audit, `flows` and `devices`, as a person at a terminal meets them.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use xtask::lab::*;

use crate::support::*;

fn json_of(gateway: &Gateway, args: &[&str]) -> Value {
    let output = gateway.command().args(args).arg("--json").output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

/// `status` must exit with 3, and name the one mismatch.
#[track_caller]
fn assert_mismatch(gateway: &Gateway, words: &str) {
    let output = gateway.command().arg("status").output().unwrap();
    let screen = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(3), "{screen}");
    assert!(
        screen.contains("MISMATCH") && screen.contains(words),
        "{screen}"
    );
}

#[test]
fn the_audit_passes_while_sessions_come_and_go() {
    let (lab, _server, gateway) = tunnel_with(|node| node.set("disable-reuse", true));
    let _held = open_flows(&lab, 3);
    std::thread::scope(|scope| {
        let audits = scope.spawn(|| [(); 3].map(|()| json_of(&gateway, &["status"])));
        for _ in (0..2000).take_while(|_| !audits.is_finished()) {
            lab.lan.download(ORIGIN.v4, 100).unwrap();
        }
        for status in audits.join().unwrap() {
            let audit = &status["audit"];
            assert_eq!(audit["mismatches"], json!([]));
            assert!(audit["node_sockets"].as_u64() >= Some(3), "{audit}");
        }
    });
    assert!(gateway.cli(&["status"]).unwrap().contains("Audit    ok"));
}

#[test]
fn the_audit_catches_an_entry_planted_in_the_map() {
    let (lab, _server, gateway) = tunnel();
    let map = "pinned /sys/fs/bpf/anytls/anytls_sessions";
    let key = "key 99 0 0 0 0 0 0 0";
    let value = "0 ".repeat(size_of_values(&lab, map));
    lab.router
        .sh(&format!("bpftool map update {map} {key} value {value}"));
    assert_mismatch(&gateway, "anytls_sessions has a session 99");
    lab.router.sh(&format!("bpftool map delete {map} {key}"));
    gateway.cli(&["status"]).unwrap();
}

fn size_of_values(lab: &Lab, map: &str) -> usize {
    let shown = lab.router.sh(&format!("bpftool --json map show {map}"));
    let shown: Value = serde_json::from_str(&shown).unwrap();
    serde_json::from_value(shown["bytes_value"].clone()).unwrap()
}

#[test]
fn the_audit_catches_a_socket_that_no_session_owns() {
    let lab = Lab::new();
    let node = lab.server().node().set("server", far(200).v4.to_string());
    let listener = lab.internet.listen(node.endpoint());
    let leaked = lab.router.connect(node.endpoint()).unwrap();
    let local = leaked.local_addr().unwrap();
    drop(accept(&listener));

    // The daemon is handed the socket as its standard input, and so holds it for good.
    let mut command = lab.router.command(gateway_binary());
    command
        .args(["run", "-c"])
        .arg(lab.write("config.yaml", config(&[node], "")));
    let daemon = Process::spawn_with_input(command, OwnedFd::from(leaked).into());
    daemon.wait_log("gateway is ready");

    let mut status = lab.router.command(gateway_binary());
    let output = status.args(["status", "--json"]).output().unwrap();
    let audit = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["audit"];
    assert_eq!(output.status.code(), Some(3), "{audit}");
    assert_eq!(audit["mismatches"][0]["kind"], "stray_socket");
    assert_eq!(audit["mismatches"][0]["local"], local.to_string());
    assert_eq!(audit["close_wait"], 1);
}

#[test]
fn pinned_maps_show_each_node_and_give_a_crash_away() {
    let (lab, _server, gateway) = tunnel_with(|node| node.named("tokyo"));
    let _flow = lab.lan.echo(ORIGIN.v4).unwrap();
    wait_until("the node's entry", || {
        let entry = &json!(lab.router.bpf_map("anytls_nodes"))[0]["value"];
        entry["name"] == "tokyo" && entry["state"] == "up" && entry["active_streams"] == 1
    });
    let written = lab.router.bpf_stat("updated_at");
    wait_until("an update", || lab.router.bpf_stat("updated_at") > written);
    gateway.kill();
    assert_eq!(lab.router.bpf_stat("pid"), u64::from(gateway.pid()));
    assert!(
        gateway
            .cli(&["status"])
            .unwrap_err()
            .to_string()
            .contains("not running")
    );
}

#[test]
fn many_nodes_fit_one_screen_with_trouble_on_top() {
    let lab = Lab::new();
    let server = lab.server();
    let name = |index| format!("a node with a needlessly long name, number {index}");
    let mut nodes: Vec<_> = (0..60).map(|it| server.node().named(&name(it))).collect();
    nodes.push(server.node().named("wrong").set("sni", "other.test"));
    let gateway = lab.gateway(&config(&nodes, "rules: ['MATCH,wrong']"));
    assert!(lab.lan.echo(ORIGIN.v4).is_err());

    let screen = gateway.cli(&["status"]).unwrap();
    assert!(screen.lines().count() < 24, "{screen}");
    assert!(screen.lines().all(|line| line.len() <= 80), "{screen}");
    for words in [
        "lan0",
        "dialers 61",
        "certificate is not acceptable",
        "more nodes",
        "192.0.2.2",
    ] {
        assert!(screen.contains(words), "{words} in {screen}");
    }
    assert!(gateway.cli(&["status", "--all"]).unwrap().lines().count() > 61);
}

#[test]
fn flows_are_listed_filtered_and_closed() {
    let lab = Lab::new();
    let server = lab.server();
    let nodes = [server.node().named("a"), server.node().named("b")];
    let rules = format!("rules: ['IP-CIDR,{}/32,b', 'MATCH,a']", ORIGIN_B.v4);
    let gateway = lab.gateway(&config(&nodes, &rules));
    let mut kept = lab.lan.echo(ORIGIN.v6).unwrap();
    let mut doomed = lab.lan.echo(ORIGIN_B.v4).unwrap();
    echo_on(&mut doomed, 1000).unwrap();
    let socket = lab.lan.udp_for(ORIGIN.v4);
    udp_echo_on(&socket, ORIGIN.v4, 100).unwrap();

    let list = |filter: &[&str]| json_of(&gateway, &[&["flows"], filter].concat());
    let flow = &list(&["--node", "b"])[0];
    assert_eq!(flow["source"], doomed.local_addr().unwrap().to_string());
    assert_eq!(flow["rule"], format!("IP-CIDR,{}/32", ORIGIN_B.v4));
    assert_eq!([&flow["bytes_up"], &flow["bytes_down"]], [1032, 1032]);
    let status = gateway.status();
    let mut sessions = status["session_list"].as_array().unwrap().iter();
    assert!(sessions.any(|it| it["id"] == flow["session"] && it["node"] == "b"));
    let mac = lab.lan.sh("cat /sys/class/net/eth0/address");
    for (filter, count) in [
        (["--network", "udp"], 1),
        (["--device", "192.0.2.0/24"], 2),
        (["--device", mac.trim()], 3),
        (["--destination", "2001:db8::/32"], 1),
        (["--rule", "match"], 2),
        (["--port", "1"], 0),
    ] {
        assert_eq!(list(&filter).as_array().unwrap().len(), count, "{filter:?}");
    }
    assert_eq!(gateway.cli(&["flows"]).unwrap().lines().count(), 4);

    assert!(gateway.cli(&["flows", "close"]).is_err());
    assert!(gateway.cli(&["flows", "close", "999"]).is_err());
    gateway
        .cli(&["flows", "close", &flow["id"].to_string()])
        .unwrap();
    assert_reset(&mut doomed);
    gateway
        .cli(&["flows", "close", "--network", "udp"])
        .unwrap();
    gateway.wait_stat("udp_flows", 0);
    udp_echo_on(&socket, ORIGIN.v4, 100).unwrap();
    echo_on(&mut kept, 10).unwrap();
    gateway.cli(&["flows", "close", "--all"]).unwrap();
    assert_reset(&mut kept);
    gateway.wait_stat("open_flows", 0);
    gateway.wait_stat("active_streams", 0);
}

#[test]
fn a_flow_shows_its_name_even_if_no_rule_wanted_one() {
    let (lab, _server, gateway) = tunnel();
    let mut flow = lab.lan.connect((ORIGIN.v4, Service::Echo.port())).unwrap();
    gateway.wait_stat("active_streams", 1);
    flow.write_all(b"GET / HTTP/1.1\r\nHost: www.example.org\r\n\r\n")
        .unwrap();
    wait_until("the name", || {
        json_of(&gateway, &["flows", "--name", "Example"])[0]["name"] == "www.example.org"
    });
}

#[test]
fn a_slow_health_check_is_no_leak() {
    let lab = Lab::new();
    let node = lab.server().node().set("server", far(200).v4.to_string());
    let listener = lab.internet.listen(node.endpoint());
    let gateway = lab.gateway(&config(&[node], CONTROLLER));
    let mut request = lab.router.connect(([127, 0, 0, 1], 9090)).unwrap();
    request
        .write_all(b"GET /proxies/node/delay?timeout=30000 HTTP/1.1\r\n\r\n")
        .unwrap();
    let _unanswered = accept(&listener);
    let audit = &json_of(&gateway, &["status"])["audit"];
    assert_eq!(audit["mismatches"], json!([]));
}

#[test]
fn a_device_is_counted_across_families_and_paths() {
    let lab = Lab::new();
    let server = lab.server();
    let rules = format!("rules: ['IP-CIDR6,{}/128,DIRECT', 'MATCH,node']", ORIGIN.v6);
    let gateway = lab.gateway(&config(&[server.node()], &rules));
    lab.lan.download(ORIGIN.v6, 2_000_000).unwrap();
    lab.lan.upload(ORIGIN.v4, 500_000).unwrap();
    let device = &json_of(&gateway, &["devices"])[0];
    assert_eq!(device["addresses"], json!([CLIENT.v4, CLIENT.v6]));
    let bytes = |field: &str| device[field].as_u64().unwrap();
    assert!(
        (2_000_000..4_000_000).contains(&bytes("direct_down")),
        "{device}"
    );
    assert!(
        (500_000..1_000_000).contains(&bytes("proxied_up")),
        "{device}"
    );
}

#[test]
fn ordinary_closes_and_resets_are_not_logged() {
    let (lab, _server, gateway) = tunnel();
    let quiet = gateway.log();
    lab.lan.download(ORIGIN.v4, 1000).unwrap();
    abort(lab.lan.echo(ORIGIN.v4).unwrap());
    abort(lab.lan.start_download(ORIGIN.v4, 1, 1 << 24).unwrap());
    assert_turned_away(&lab, (ORIGIN.v4, 1));
    gateway.wait_stat("open_flows", 0);
    assert_eq!(gateway.log(), quiet);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (_lab, _server, gateway) = tunnel();
    let commands = [
        "status",
        "status --json",
        "status -w",
        "flows",
        "completions bash",
        "--help",
    ];
    for command in commands {
        let (_, closed) = std::io::pipe().unwrap();
        let output = gateway
            .command()
            .args(command.split(' '))
            .stdout(closed)
            .output();
        let output = output.unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{command}: {output:?}"
        );
    }
}

#[test]
fn watch_follows_the_traffic_and_colours_obey_no_color() {
    let (lab, _server, gateway) = tunnel();
    // `script` lends the command a terminal.
    let on_terminal = |arguments: &str| {
        let line = format!(
            "stty rows 24 cols 80; exec {} {arguments}",
            gateway_binary().display()
        );
        let mut script = lab.router.command("script");
        script
            .args(["-qec", &line, "/dev/null"])
            .stdin(Stdio::null());
        script
            .env("TERM", "xterm")
            .env("LC_ALL", "C.UTF-8")
            .env_remove("NO_COLOR");
        script
    };
    let has_escapes = |command: &mut Command| command.output().unwrap().stdout.contains(&0x1b);
    assert!(has_escapes(&mut on_terminal("status")));
    assert!(!has_escapes(on_terminal("status").env("NO_COLOR", "1")));
    assert!(!has_escapes(gateway.command().arg("status")));

    let mut watch = on_terminal("status --watch")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let graphed = lines.take(500).map(Result::unwrap).any(|line| {
        lab.lan.download(ORIGIN.v4, 10_000).unwrap();
        line.contains("Down") && line.contains('█')
    });
    watch.kill().and_then(|()| watch.wait()).unwrap();
    assert!(graphed);
}

#[test]
fn bash_completes_subcommands() {
    let script = format!(
        "source <({} completions bash); COMP_WORDS=(anytls-gateway fl); COMP_CWORD=1
         $(complete -p anytls-gateway | grep -o '_anytls[^ ]*') anytls-gateway fl anytls-gateway
         echo ${{COMPREPLY[*]}}",
        gateway_binary().display()
    );
    let output = Command::new("bash").args(["-c", &script]).output().unwrap();
    assert_eq!(output.stdout, b"flows\n", "{output:?}");
}
