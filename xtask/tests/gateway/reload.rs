//! Changing the config under traffic, and stopping.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use xtask::lab::*;

use crate::support::*;

#[test]
fn open_flows_go_on_and_new_ones_take_the_new_node() {
    let (lab, old, gateway) = tunnel();
    let new = lab.server();
    let mut download = lab.lan.start_download(ORIGIN.v4, 1, 32 << 20).unwrap();
    download.peek(&mut [0]).unwrap();
    let socket = lab.lan.udp_for(ORIGIN.v4);
    udp_echo_on(&socket, ORIGIN.v4, 100).unwrap();

    let yaml = config(&[new.node()], "udp-timeout: 300");
    gateway.reload(&yaml).unwrap();
    assert_eq!(lab.lan.seen_by(ORIGIN.v4).unwrap().ip(), new.address().v4);
    assert_eq!(gateway.stat("dialers"), 2);
    receive(&mut download, 1, 32 << 20).unwrap();
    udp_echo_on(&socket, ORIGIN.v4, 100).unwrap();
    assert_eq!(old.targets().len(), 2);
}

#[test]
fn retired_pools_drain_and_do_not_pile_up() {
    let (lab, server, gateway) = tunnel();
    let mut flow = lab.lan.echo(ORIGIN.v4).unwrap();
    for generation in 0..10 {
        let node = server
            .node()
            .set("client-metadata", format!("lab/{generation}"));
        gateway.reload(&config(&[node], "")).unwrap();
        lab.lan.download(ORIGIN.v4, 1).unwrap();
    }
    gateway.wait_stat("dialers", 2);
    echo_on(&mut flow, 100).unwrap();
    drop(flow);
    gateway.wait_stat("dialers", 1);
    wait_until("only the last generation's sessions", || {
        let mut open = server.sessions().into_iter().filter(|it| it.open);
        open.all(|it| {
            it.settings
                .get("client")
                .is_some_and(|name| name == "lab/9")
        })
    });
}

#[test]
fn an_unchanged_node_keeps_its_pool_across_sighup() {
    let (lab, server, gateway) = tunnel_with(|node| node.set("min-idle-session", 4));
    warm_up(&lab, &gateway);
    let before = lab.router.connections_to(server.endpoint());

    let node = server.node().set("min-idle-session", 4);
    let rules = format!("rules: ['IP-CIDR,{}/32,DIRECT', 'MATCH,node']", ORIGIN_B.v4);
    std::fs::write(gateway.config_path(), config(&[node], &rules)).unwrap();
    gateway.signal(Signal::SIGHUP);
    wait_until("the new rule", || {
        lab.lan.route(ORIGIN_B.v4).unwrap() == Route::Direct
    });
    let after = lab.router.connections_to(server.endpoint());
    assert!(before.iter().all(|port| after.contains(port)));
}

#[test]
fn a_bad_file_leaves_the_old_config_running() {
    let (lab, server, gateway) = tunnel();
    let mut flow = lab.lan.echo(ORIGIN.v4).unwrap();
    let misspelt = config(&[server.node().set("routing-mrak", "x")], "");
    for (yaml, words) in [("lan: [", "line"), (misspelt.as_str(), "routing-mrak")] {
        let complaint = format!("{:#}", gateway.reload(yaml).unwrap_err());
        assert!(complaint.contains(words), "{complaint}");
    }
    std::fs::remove_file(gateway.config_path()).unwrap();
    gateway.cli(&["reload"]).unwrap_err();
    echo_on(&mut flow, 100).unwrap();
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel);
}

#[test]
fn no_flow_fails_while_nodes_are_swapped() {
    let (lab, first, gateway) = tunnel();
    let second = lab.server();
    let done = AtomicBool::new(false);
    at_once(4, |n| {
        if n == 0 {
            let mut servers = [&second, &first].into_iter().cycle().take(20);
            let swaps = servers.try_for_each(|server| {
                std::thread::sleep(Duration::from_millis(50));
                gateway.reload(&config(&[server.node()], "")).map(drop)
            });
            done.store(true, Relaxed);
            swaps.unwrap();
        }
        while !done.load(Relaxed) {
            assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Tunnel);
            assert_eq!(lab.lan.udp_route(ORIGIN.v4).unwrap(), Route::Tunnel);
        }
    });
    assert_ne!(second.targets().len(), 0);
}

#[test]
fn what_waits_for_an_exit_that_a_reload_removes_follows_the_new_rules() {
    let lab = Lab::new();
    let (old, new) = (lab.server(), lab.server());
    old.set(|it| it.greetings = vec![Greeting::StallHandshake]);
    let gateway = lab.gateway_to(old.node().named("old"));
    let mut stream = lab.lan.connect((ORIGIN.v4, Service::Echo.port())).unwrap();
    // One stream would have carried both, and the new rules part them.
    let socket = lab.lan.udp_for(ORIGIN.v4);
    for peer in [ORIGIN.v4, ORIGIN_B.v4] {
        socket.send_to(b"?", (peer, Service::Peer.port())).unwrap();
    }
    wait_until("both flows to wait", || {
        gateway.status()["nodes"][0]["waiting_flows"] == 2
    });

    let rules = format!("rules: ['IP-CIDR,{}/32,DIRECT', 'MATCH,new']", ORIGIN_B.v4);
    let yaml = config(&[new.node().named("new")], &rules);
    gateway.reload(&yaml).unwrap();
    echo_on(&mut stream, 100).unwrap();
    let mut seen = [(); 2].map(|()| {
        let mut reply = [0; 100];
        let (length, peer) = socket.recv_from(&mut reply).unwrap();
        let line = str::from_utf8(&reply[..length]).unwrap();
        (peer.ip(), line.split(':').next().unwrap().parse().unwrap())
    });
    seen.sort();
    assert_eq!(seen, [(ORIGIN.v4, new.address().v4), (ORIGIN_B.v4, WAN.v4)]);
    assert_eq!(gateway.stat("udp_dropped"), 0);
}

#[test]
fn sigterm_waits_for_no_flow_and_no_server() {
    let (lab, server, gateway) = tunnel();
    let _idle = lab.lan.echo(ORIGIN.v4).unwrap();
    let stalled = lab.lan.start_download(ORIGIN.v4, 1, 1 << 40).unwrap();
    stalled.peek(&mut [0]).unwrap();
    lab.lan.udp_echo(ORIGIN.v4, 100).unwrap();
    server.freeze();
    let echo = (ORIGIN.v4, Service::Echo.port());
    let _waiting: Vec<_> = (0..20).map(|_| lab.lan.connect(echo).unwrap()).collect();

    gateway.signal(Signal::SIGTERM);
    for _ in 0..200 {
        lab.lan.udp_for(ORIGIN.v4).send_to(b"!", echo).unwrap();
    }
    // The promise is 3 s, which the soak measures. This bound holds on a loaded machine.
    wait_within(Duration::from_secs(8), "the gateway to end", || {
        gateway.exit_status().is_some()
    });
    assert!(gateway.wait_exit().success());
    assert_eq!(gateway.log_lines("panic"), [""; 0]);
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Direct);
}
