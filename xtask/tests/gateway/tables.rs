//! The kernel's tables of flows and devices.

use std::fmt::Write as _;
use std::io::{Read, Write};
use std::net::TcpStream;

use xtask::lab::*;

use crate::household::*;
use crate::support::{abort, accept};

#[test]
fn each_devices_traffic_is_counted_by_the_way_it_went() {
    let home = Home::new(Attach::Preferred);
    let lan = &home.lab.lan;
    let _gateway = home.start();
    lan.udp_echo(ORIGIN.v4, 100).unwrap();
    lan.udp_echo(ORIGIN_B.v4, 1000).unwrap();
    let devices = home.lab.router.bpf_map("anytls_traffic");
    let [device] = &devices[..] else {
        panic!("{devices:?}")
    };
    let total = |name: &str| -> u64 {
        let cpus = device["values"].as_array().unwrap().iter();
        cpus.map(|cpu| cpu["value"][name].as_u64().unwrap()).sum()
    };
    let totals = ["proxied_up", "proxied_down", "direct_up", "direct_down"].map(total);
    assert_eq!(totals, [142, 142, 1042, 1042]);
}

#[test]
fn a_full_flow_table_refuses_new_connections_and_keeps_the_old() {
    let home = Home::new(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    let gateway = home.start();
    let mut old = lan.echo(ORIGIN.v4).unwrap();
    let mut batch = String::new();
    let zeros = |count| " 0".repeat(count);
    // It follows from the machine's memory.
    let table = router.sh("bpftool map show pinned /sys/fs/bpf/anytls/anytls_tcp");
    let size = u16::try_from(numbers_after("max_entries", &table)[0]).unwrap();
    for [high, low] in (1..size).map(u16::to_be_bytes) {
        let entry = format!("key {high} {low}{} value{}", zeros(38), zeros(28));
        writeln!(
            batch,
            "map update pinned /sys/fs/bpf/anytls/anytls_tcp {entry}"
        )
        .unwrap();
    }
    router.sh(&format!(
        "bpftool batch file {}",
        home.lab.write("batch", batch).display()
    ));

    assert!(lan.echo(ORIGIN.v4).is_err());
    assert!(
        gateway
            .wait_log("table of TCP flows is full")
            .starts_with("WARN")
    );
    echo_on(&mut old, 1000).unwrap();
    assert_route(lan, ORIGIN_B, Route::Direct);
}

#[test]
fn a_connection_leaves_the_table_however_it_ends() {
    let home = Home::new(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    let _gateway = home.start();
    let [closed, aborted, mut cut] =
        [ORIGIN.v4, ORIGIN.v6, ORIGIN.v4].map(|origin| lan.echo(origin).unwrap());
    assert_eq!(router.bpf_map("anytls_tcp").len(), 3);

    lan.download(ORIGIN.v4, 100).unwrap();
    drop(closed);
    abort(aborted);
    echo_on(&mut cut, 1).unwrap();
    home.server.cut_sessions();
    assert!(echo_on(&mut cut, 1).is_err());
    drop(cut);
    wait_until("an empty table", || router.bpf_map("anytls_tcp").is_empty());
}

#[test]
fn after_a_restart_closed_connections_are_known_but_take_no_lasting_room() {
    let home: Home = Home::new(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    let gateway: Gateway = home.start();
    let _open: TcpStream = lan.echo(ORIGIN.v4).unwrap();
    for _ in 0..20 {
        lan.download(ORIGIN.v4, 100).unwrap();
    }
    wait_until("one connection", || router.bpf_map("anytls_tcp").len() == 1);
    assert!(gateway.stop().success());
    let gateway: Gateway = home.start();
    assert_eq!(router.bpf_map("anytls_tcp").len(), 1);
    let brief: u64 = map_id(&home.lab, &gateway, "anytls_brief");
    let dump: String = router.sh(&format!("bpftool --json map dump id {brief}"));
    let download: String = format!(r#""remote_port":{}"#, Service::Source.port());
    assert!(dump.contains(&download), "{dump}");
}

#[test]
fn a_long_silent_connection_stays_in_the_table_in_case_its_reset_was_missed() {
    const TABLE: &str = "pinned /sys/fs/bpf/anytls/anytls_tcp";
    let home = Home::new(Attach::Preferred);
    let Lab {
        lan,
        router,
        internet,
        ..
    } = &home.lab;
    let _gateway = home.start();
    let listener = internet.listen((ORIGIN.v4, 4000));
    let mut sleeper = lan.connect((ORIGIN.v4, 4000)).unwrap();
    sleeper.write_all(b"!").unwrap();
    let mut origin = accept(&listener);
    origin.read_exact(&mut [0]).unwrap();
    wait_until("the last acknowledgement", || {
        !lan.ss("-ti").concat().contains("unacked")
    });
    lan.nft("table ip nap { chain c { type filter hook input priority 0; tcp flags rst counter drop; }; }");

    // The flow's `seen` goes back to when the machine booted, which a guest has only just done.
    wait_until("a long enough uptime", || {
        router
            .try_sh("[ $(cut -d. -f1 /proc/uptime) -gt 25 ]")
            .is_ok()
    });
    let dump = router.sh(&format!("bpftool -j map dump {TABLE}"));
    let dump: serde_json::Value = serde_json::from_str(&dump).unwrap();
    let [key, mut value] = ["key", "value"]
        .map(|part| -> Vec<String> { serde_json::from_value(dump[0][part].clone()).unwrap() });
    value[16..20].fill("0".into());
    let (key, value) = (key.join(" "), value.join(" "));
    router.sh(&format!(
        "bpftool map update {TABLE} key {key} value {value}"
    ));

    home.server.cut_sessions();
    wait_until("the reset", || {
        numbers_after("packets", &lan.sh("nft list ruleset")) != [0]
    });
    assert_eq!(router.bpf_map("anytls_tcp").len(), 1);
}
