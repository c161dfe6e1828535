//! What the LAN gets while the daemon is gone, and what the daemon leaves behind.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use xtask::lab::*;

use crate::household::*;

#[test]
fn a_stop_leaves_the_host_as_it_was_found() {
    for attach in attachments() {
        let home = Home::new(attach);
        let before = host_state(&home);
        let gateway = home.start();
        let counters = counters_id(&home);
        assert_served(&home.lab.lan);
        assert_ne!(host_state(&home), before);

        assert!(gateway.stop().success());
        assert_eq!(host_state(&home), before);
        wait_unloaded(&home, counters);
    }
}

#[test]
fn after_a_crash_with_on_failure_direct_everything_is_forwarded() {
    for attach in attachments() {
        let home = Home::new(attach);
        let lan = &home.lab.lan;
        let gateway = home.start();
        let mut direct = lan.echo(ORIGIN_B.v4).unwrap();
        let call = lan.udp_for(ORIGIN.v4);
        assert_eq!(route_of(&call), Route::Tunnel);

        gateway.kill();
        for origin in [ORIGIN, ORIGIN_B, ORIGIN_C] {
            assert_route(lan, origin, Route::Direct);
        }
        assert_carries_large_packets(lan);
        assert_eq!(route_of(&call), Route::Direct);

        let _gateway = home.start();
        assert_served(lan);
        echo_on(&mut direct, 100).unwrap();
    }
}

fn route_of(call: &UdpSocket) -> Route {
    call.send_to(b"?", (ORIGIN.v4, Service::Peer.port()))
        .unwrap();
    let mut line = [0; 64];
    let length = call.recv(&mut line).unwrap();
    let seen: SocketAddr = str::from_utf8(&line[..length])
        .unwrap()
        .trim_end()
        .parse()
        .unwrap();
    Route::of(seen.ip())
}

#[test]
fn on_failure_block_holds_through_a_crash_and_a_stop_until_cleanup() {
    for attach in attachments() {
        let mut home = Home::new(attach);
        home.on_failure = "block";
        let Lab { lan, router, .. } = &home.lab;
        let _ssh = router.listen((ROUTER.v4, 22));
        home.watch_for_leaks();
        let before = host_state(&home);
        let assert_blocked = || {
            knock(lan);
            assert_route(lan, ORIGIN_B, Route::Direct);
            lan.connect((ROUTER.v4, 22)).unwrap();
            assert_eq!(home.leaks(), 0);
        };

        let gateway = home.start();
        let mut orphan = lan.echo(ORIGIN.v4).unwrap();
        // The device sleeps through the crash, and so misses the end of its connection.
        lan.nft("table ip nap { chain c { type filter hook input priority 0; drop; }; }");
        gateway.kill();
        router.sh("ip link delete anytls0 || true");
        lan.nft("delete table ip nap");
        assert_blocked();
        assert!(home.counter("dropped_daemon_gone") >= 4);

        let gateway = home.start();
        orphan.write_all(b"a secret").unwrap();
        let woken = orphan.read(&mut [0]).unwrap_err();
        assert_eq!(woken.kind(), std::io::ErrorKind::ConnectionReset);
        assert_served(lan);
        let counters = counters_id(&home);
        assert!(gateway.stop().success());
        assert_blocked();

        gateway.cli(&["cleanup"]).unwrap();
        assert_eq!(host_state(&home), before);
        wait_unloaded(&home, counters);
        assert_route(lan, ORIGIN, Route::Direct);
        assert!(home.leaks() > 0);
    }
}

#[test]
fn fifty_kills_never_cut_the_lan_off() {
    let mut home = Home::new(Attach::Clsact);
    kill_fifty_times(&mut home, |lan| {
        assert_route(lan, [ORIGIN.v4], Route::Direct);
    });
}

#[test]
fn fifty_kills_never_leak_what_is_blocked() {
    let mut home = Home::new(Attach::Clsact);
    home.on_failure = "block";
    home.watch_for_leaks();
    kill_fifty_times(&mut home, knock);
    assert_eq!(home.leaks(), 0);
}

/// Kills it at random moments of its start and of its work, under traffic, and with a random way
/// to attach. `while_dead` runs after each kill.
fn kill_fifty_times(home: &mut Home, while_dead: fn(&Host)) {
    let before = host_state(home);
    let began = Instant::now();
    let first = home.start();
    let start_up = began.elapsed();
    first.kill();

    let (lan, done) = (home.lab.lan.clone(), AtomicBool::new(false));
    let mut random = fastrand::Rng::with_seed(30);
    std::thread::scope(|scope| {
        scope.spawn(|| keep_busy(&lan, &done));
        let _done = SetOnDrop(&done);
        for round in 0..50 {
            home.attach = random.choice(attachments()).unwrap();
            let mut gateway = home.spawn();
            // However slow the machine becomes, some runs get to serve.
            if round % 5 == 0 {
                gateway = gateway.ready();
                assert_route(&lan, [ORIGIN.v4], Route::Tunnel);
            }
            std::thread::sleep(start_up.mul_f64(random.f64() * 1.2));
            assert_eq!(gateway.exit_status(), None, "start {round} failed");
            gateway.kill();
            while_dead(&lan);
            assert_route(&lan, [ORIGIN_B.v4], Route::Direct);
        }
    });

    let last = home.start();
    assert_served(&lan);
    last.kill();
    // Connections that are still closing would count as leaks once the block is lifted.
    lan.ip("route delete default\nroute delete ::/0");
    last.cli(&["cleanup"]).unwrap();
    // A kill between adding a qdisc and its first filter leaves it empty, and nobody's.
    home.lab
        .router
        .sh("tc filter show dev lan0 ingress | grep -q . || tc qdisc del dev lan0 clsact || true");
    assert_eq!(host_state(home), before);
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Opens proxied flows and writes to the recent ones, whatever becomes of them.
fn keep_busy(lan: &Host, done: &AtomicBool) {
    let to = SocketAddr::new(ORIGIN.v4, Service::Echo.port());
    let call = lan.udp_for(ORIGIN.v4);
    let mut flows = std::collections::VecDeque::new();
    while !done.load(Ordering::Relaxed) {
        let _ = call.send_to(b"voice", to);
        flows.extend(lan.run(|| TcpStream::connect_timeout(&to, Duration::from_millis(10))));
        if flows.len() > 8 {
            flows.pop_front();
        }
        for flow in &mut flows {
            let _ = flow.write_all(b"more");
        }
        std::thread::sleep(stretch(Duration::from_millis(30)));
    }
}

#[test]
fn a_start_removes_what_a_crash_left_on_other_interfaces() {
    for attach in attachments() {
        let mut home = Home::new(attach);
        home.on_failure = "block";
        home.start().kill();
        let counters = counters_id(&home);

        home.interfaces = "lan1";
        let _gateway = home.start();
        assert_route(&home.lab.lan, ORIGIN, Route::Direct);
        wait_unloaded(&home, counters);
    }
}

#[test]
fn a_second_instance_and_cleanup_are_refused_while_one_runs() {
    let home = Home::new(Attach::Preferred);
    let gateway = home.start();
    let mut flow = home.lab.lan.echo(ORIGIN.v4).unwrap();

    let second = home.spawn();
    assert!(!second.wait_exit().success());
    assert!(second.log().contains("already running"), "{}", second.log());
    let refusal = gateway.cli(&["cleanup"]).unwrap_err().to_string();
    assert!(refusal.contains("running"), "{refusal}");
    echo_on(&mut flow, 100).unwrap();
    assert_served(&home.lab.lan);
}

fn counters_id(home: &Home) -> u64 {
    let map = home
        .lab
        .router
        .sh("bpftool -j map show pinned /sys/fs/bpf/anytls/anytls_datapath");
    serde_json::from_str::<serde_json::Value>(&map).unwrap()["id"]
        .as_u64()
        .unwrap()
}

/// The map lives for as long as any program of that run is attached anywhere.
fn wait_unloaded(home: &Home, counters: u64) {
    let show = format!("bpftool map show id {counters}");
    wait_until("the programs to be unloaded", || {
        home.lab.router.try_sh(&show).is_err()
    });
}
