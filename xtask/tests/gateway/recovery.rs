//! Dead sessions are replaced at no cost to the user, and slow ones are left alone.

use std::io::Write;
use std::time::{Duration, Instant};

use xtask::lab::*;

use crate::support::*;

#[test]
fn spares_that_lose_what_we_send_cost_no_flow() {
    survives_silent_drops(2, Direction::Up);
}

#[test]
fn spares_that_lose_what_the_server_sends_cost_no_flow() {
    survives_silent_drops(2, Direction::Down);
}

#[test]
fn version_1_spares_that_lose_what_we_send_cost_no_flow() {
    survives_silent_drops(1, Direction::Up);
}

#[test]
fn version_1_spares_that_lose_what_the_server_sends_cost_no_flow() {
    survives_silent_drops(1, Direction::Down);
}

fn survives_silent_drops(version: u8, direction: Direction) {
    let (lab, server, gateway) = tunnel_with(|node| node.set("min-idle-session", 8));
    server.set(|it| it.version = version);
    warm_up(&lab, &gateway);
    wait_for_spares(&gateway, 8, 0);
    let dead = lab.router.connections_to(server.endpoint());
    let _hole = lab.black_hole_sessions(direction, server.endpoint());
    // A session that was heard from within the last second may be trusted.
    wait_until("a second of silence on every session", || {
        let sockets = lab
            .router
            .ss(&format!("-ti dst {}", server.endpoint()))
            .concat();
        let silences = sockets
            .split_whitespace()
            .filter_map(|field| field.strip_prefix("lastrcv:")?.parse::<u32>().ok());
        silences.filter(|milliseconds| *milliseconds > 1100).count() >= dead.len()
    });

    let sent: Vec<Vec<u8>> = (0..8).map(|n| format!("POST /{n}").into()).collect();
    for request in &sent {
        ask_recorder(&lab, request);
    }
    wait_until("the dead sessions to go", || {
        let open = lab.router.connections_to(server.endpoint());
        !open.iter().any(|port| dead.contains(port))
    });
    assert_eq!(lab.origins.requests(), sent);
}

#[test]
fn a_client_hello_is_retried_when_its_session_has_just_died() {
    let (lab, server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    let _hole = lab.black_hole_sessions(Direction::Both, server.endpoint());
    at_once(8, |_| {
        ask_recorder(&lab, &payload::client_hello("site.test"));
    });
    assert_eq!(lab.origins.requests().len(), 8);
}

#[test]
fn a_version_1_server_carries_everything() {
    let (lab, server, gateway) = tunnel();
    server.set(|it| it.version = 1);
    for origin in ORIGIN {
        lab.lan.download(origin, 1 << 20).unwrap();
        lab.lan.upload(origin, 1 << 20).unwrap();
        lab.lan.udp_echo(origin, 2000).unwrap();
        assert_eq!(lab.lan.route(origin).unwrap(), Route::Tunnel);
    }
    assert_eq!(gateway.stat("dead_sessions"), 0);
}

#[test]
fn the_kernel_keeps_quiet_sessions_alive_within_thirty_seconds() {
    let (lab, server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    let _flow = lab.lan.echo(ORIGIN.v4).unwrap();
    wait_until("a keepalive timer on every session", || {
        let sockets = lab
            .router
            .ss(&format!("-to state established dst {}", server.endpoint()));
        let is_set = |socket: &String| {
            let timer = socket
                .split_once("timer:(keepalive,")
                .and_then(|(_, rest)| rest.split_once("sec"));
            timer
                .is_some_and(|(seconds, _)| seconds.parse().is_ok_and(|seconds: u32| seconds <= 26))
        };
        sockets.len() > 4 && sockets.iter().all(is_set)
    });
}

#[test]
fn a_wan_address_that_comes_back_keeps_its_flows() {
    let (lab, _server, gateway) = tunnel();
    let mut flow = lab.lan.echo(ORIGIN.v4).unwrap();
    wait_until("spares", || gateway.stat("idle_sessions") > 0);
    let address = format!("{}/24 dev {WAN_INTERFACE}", WAN.v4);
    lab.router.ip(&format!("address del {address}"));
    // They fail the heartbeat that the change brings.
    gateway.wait_stat("idle_sessions", 0);
    lab.router.ip(&format!(
        "address add {address}\nroute replace default via {}",
        ISP.v4
    ));
    echo_on(&mut flow, 100).unwrap();
}

#[test]
fn a_restarted_server_is_used_again() {
    let (lab, server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    server.stop();
    gateway.wait_stat("sessions", 0);
    assert_turned_away(&lab, (ORIGIN.v4, Service::Echo.port()));
    server.start();
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
}

#[test]
fn a_server_that_freezes_under_load_is_used_again() {
    let (lab, server, gateway) = tunnel();
    let mut busy = open_flows(&lab, 4);
    server.freeze();
    for stream in &mut busy {
        stream.set_nonblocking(true).unwrap();
        while stream.write(&[0; 8192]).is_ok() {}
    }
    lab.lan.echo(ORIGIN.v4).unwrap_err();
    assert!(gateway.stat("buffered_bytes") < 4 << 20);
    server.thaw();
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
    drop(open_flows(&lab, 8));
}

#[test]
fn a_new_wan_address_retires_the_old_sessions() {
    let (lab, server, gateway) = tunnel();
    let mut old = lab.lan.echo(ORIGIN.v4).unwrap();
    wait_for_spares(&gateway, USUAL_SPARES, 1);
    lab.router.ip(&format!(
        "address del {}/24 dev {WAN_INTERFACE}
         address add 198.51.100.3/24 dev {WAN_INTERFACE}
         route replace default via {}",
        WAN.v4, ISP.v4
    ));
    assert_reset(&mut old);
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
    let stale = format!(
        "-t state established src {} dst {}",
        WAN.v4,
        server.endpoint()
    );
    assert_eq!(lab.router.ss(&stale), [""; 0]);
}

#[test]
fn a_new_route_moves_new_flows_to_it() {
    let (lab, server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    lab.router.link("wan1", &lab.internet, "eth1");
    lab.internet.ip("address add 198.51.100.129/25 dev eth1");
    lab.router.ip("address add 198.51.100.130/25 dev wan1
         route replace default via 198.51.100.129");
    let stale = format!("-t state established src {}", WAN.v4);
    // Sooner than an idle session would expire.
    wait_within(Duration::from_secs(15), "the old spares to go", || {
        lab.router.ss(&stale).is_empty()
    });
    lab.lan.echo(ORIGIN.v4).unwrap();
    let newest = server.sessions().pop().unwrap().peer.unwrap();
    assert_eq!(newest.ip().to_string(), "198.51.100.130");
}

#[test]
fn dials_to_a_dead_server_back_off() {
    let (lab, server, gateway) = tunnel();
    server.stop();
    let start = Instant::now();
    at_once(10, |_| {
        for _ in 0..20 {
            lab.lan.echo(ORIGIN.v4).unwrap_err();
            if start.elapsed() > Duration::from_secs(4) {
                break;
            }
        }
    });
    // One dial for each of the first flows, then a few in each round.
    let allowed = 25 + 4 * start.elapsed().as_secs();
    let dials = gateway.stat("dials");
    assert!((1..=allowed).contains(&dials), "{dials} dials");
}

#[test]
fn a_server_that_never_finishes_its_handshake_holds_no_flow() {
    let (lab, server, gateway) = tunnel();
    server.set(|it| it.greetings = vec![Greeting::StallHandshake]);
    assert_turned_away(&lab, (ORIGIN.v4, Service::Echo.port()));
    gateway.wait_stat("dials_in_flight", 0);
    wait_until("its connections to close", || {
        server.sessions().iter().all(|session| !session.open)
    });
}

#[test]
fn a_slow_target_is_waited_for() {
    let (lab, server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    let delay = Duration::from_secs(4);
    server.set(|it| it.slow_ports = [(Service::Recorder.port(), delay)].into());
    let requests = [b"POST /".to_vec(), payload::client_hello("site.test")];
    at_once(2, |n| ask_recorder(&lab, &requests[n]));
    assert_eq!(lab.origins.requests().len(), 2);
    assert_eq!(gateway.stat("dead_sessions"), 0);
}

#[test]
fn a_stuck_destination_harms_no_other_flow() {
    let (lab, server, gateway) = tunnel();
    server.set(|it| it.slow_ports = [(9, Duration::from_hours(1))].into());
    let start = |seed| lab.lan.start_download(ORIGIN.v4, seed, 4 << 20).unwrap();
    let downloads: Vec<_> = (0..12).map(start).collect();
    let mut stuck = lab.lan.connect((ORIGIN.v4, 9)).unwrap();
    stuck.write_all(b"anyone there?").unwrap();
    wait_until("the stuck dial", || {
        server.targets().iter().any(|target| target.ends_with(":9"))
    });
    for (seed, mut download) in (0..).zip(downloads) {
        receive(&mut download, seed, 4 << 20).unwrap();
    }
    abort(stuck);
    gateway.wait_stat("active_streams", 0);
    drop(open_flows(&lab, 16));
}

#[test]
fn a_thin_uplink_leaves_sessions_alone() {
    let (lab, _server, gateway) = tunnel();
    warm_up(&lab, &gateway);
    lab.router.sh(&format!(
        "tc qdisc add dev {WAN_INTERFACE} root tbf rate 1mbit burst 10k latency 2s"
    ));
    // Heartbeats queue for seconds behind the upload.
    at_once(3, |n| {
        if n == 0 {
            return lab.lan.upload(ORIGIN.v4, 800_000).unwrap();
        }
        wait_until("the uplink's queue to fill", || {
            let queues = lab
                .router
                .sh(&format!("tc -s -j qdisc show dev {WAN_INTERFACE}"));
            let queues: serde_json::Value = serde_json::from_str(&queues).unwrap();
            queues[0]["backlog"].as_u64() > Some(40_000 * n as u64)
        });
        ask_recorder(&lab, b"POST /");
    });
    assert_eq!(lab.origins.requests().len(), 2);
    assert_eq!(gateway.stat("dead_sessions"), 0);
}
