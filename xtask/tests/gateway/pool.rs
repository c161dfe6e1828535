//! A node's pool, as its server sees it.

use std::io::Write;
use std::time::Duration;

use xtask::lab::*;

use crate::support::*;

#[test]
fn an_unused_node_costs_nothing_and_a_used_one_keeps_spares() {
    let lab = Lab::new();
    let (used, unused) = (lab.server(), lab.server());
    let nodes = [used.node(), unused.node().named("unused")];
    let gateway = lab.gateway(&config(&nodes, "rules: ['MATCH,node']"));
    warm_up(&lab, &gateway);
    let _flows = open_flows(&lab, 6);
    wait_until("the spares to be replaced", || {
        used.open_sessions() >= 6 + 4
    });
    assert_eq!(unused.sessions().len(), 0);
}

#[test]
fn flows_in_turn_reuse_a_session() {
    let (lab, server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    for _ in 0..40 {
        lab.lan.download(ORIGIN.v4, 1000).unwrap();
    }
    let sessions = server.sessions();
    assert!(sessions.len() < 20, "{} dials", sessions.len());
    assert!(sessions.iter().all(|it| it.violations.is_empty()));
}

#[test]
fn idle_sessions_expire_down_to_the_minimum() {
    let (lab, server, gateway) = tunnel_with(|node| {
        node.set("idle-session-timeout", 1)
            .set("idle-session-check-interval", 1)
            .set("min-idle-session", 2)
    });
    let flows = open_flows(&lab, 10);
    assert!(server.open_sessions() >= 10);
    drop(flows);
    gateway.wait_stat("active_streams", 0);
    wait_within(Duration::from_secs(20), "two sessions", || {
        server.open_sessions() == 2
    });
}

#[test]
fn past_max_sessions_streams_share() {
    let (lab, server, gateway) = tunnel_with(|node| node.set("max-sessions", 3));
    let _flows = at_once(30, |n| {
        let flow = lab.lan.echo(ORIGIN.v4).unwrap();
        let transfer = [Host::download, Host::upload][n % 2];
        transfer(&lab.lan, ORIGIN.v4, 1 << 20).unwrap();
        flow
    });
    assert_eq!(server.sessions().len(), 3);
    gateway.wait_stat("active_streams", 30);
}

#[test]
fn a_stalled_reader_does_not_block_the_neighbours_on_its_session() {
    let (lab, _server, gateway) = tunnel_with(|node| node.set("max-sessions", 1));
    let mut neighbour = lab.lan.echo(ORIGIN.v4).unwrap();
    let _stalled = lab.lan.start_download(ORIGIN.v4, 1, 1 << 40).unwrap();
    wait_until("the download to start", || {
        gateway.stat("bytes_down") > 100_000
    });
    lab.lan.download(ORIGIN.v4, 16 << 20).unwrap();
    echo_on(&mut neighbour, 1000).unwrap();
}

#[test]
fn with_reuse_off_a_server_that_breaks_it_works() {
    let (lab, server, _gateway) = tunnel_with(|node| node.set("disable-reuse", true));
    server.set(|it| it.break_reuse = true);
    for _ in 0..20 {
        lab.lan.download(ORIGIN.v4, 1000).unwrap();
    }
    assert!(server.sessions().iter().all(|it| it.streams <= 1));
}

#[test]
fn with_reuse_on_the_log_points_at_it() {
    let (lab, server, gateway) = tunnel();
    server.set(|it| it.break_reuse = true);
    wait_until("a hint", || {
        let _ = lab.lan.download(ORIGIN.v4, 1000);
        !gateway.log_lines("disable-reuse").is_empty()
    });
}

#[test]
fn late_frames_never_reach_another_flow() {
    let (lab, server, _gateway) = tunnel();
    server.set(|it| it.late_frames = true);
    for _ in 0..20 {
        lab.lan.download(ORIGIN.v4, 1000).unwrap();
    }
    assert!(server.sessions().iter().any(|it| it.streams > 1));
}

#[test]
fn a_flaky_server_leaves_no_waiter_and_no_dial_behind() {
    use Greeting::{CloseAfterAuth, Serve, StallHandshake};
    let (lab, server, gateway) = tunnel();
    server.set(|it| it.greetings = vec![Serve, CloseAfterAuth, StallHandshake, CloseAfterAuth]);
    let outcomes = at_once(200, |n| {
        let mut stream = lab.lan.connect((ORIGIN.v4, Service::Echo.port())).ok()?;
        if n % 4 == 0 {
            let _ = stream.write_all(b"never mind");
            abort(stream);
            return None;
        }
        let Err(error) = echo_on(&mut stream, 32) else {
            return Some(());
        };
        let kind = error.downcast_ref().map(std::io::Error::kind);
        assert_ne!(kind, Some(std::io::ErrorKind::WouldBlock), "no answer came");
        None
    });
    assert!(outcomes.contains(&Some(())));
    server.set(|it| it.greetings = vec![Serve]);
    gateway.wait_stat("dials_in_flight", 0);
    gateway.wait_stat("active_streams", 0);
}
