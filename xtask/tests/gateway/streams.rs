//! How TCP flows end, and what a slow reader costs.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use xtask::lab::*;

use crate::support::*;

#[test]
fn a_client_that_half_closes_gets_its_whole_reply() {
    let (lab, _server, _gateway) = tunnel();
    let mut stream = lab.lan.start_download(ORIGIN.v4, 1, 16 << 20).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    receive(&mut stream, 1, 16 << 20).unwrap();
}

#[test]
fn after_a_half_close_a_slow_reply_arrives_and_one_that_we_cut_is_a_reset() {
    let (lab, _server, _gateway) = tunnel();
    let listener = lab.internet.listen((ORIGIN.v4, 9000));
    let mut client = lab.lan.connect((ORIGIN.v4, 9000)).unwrap();
    client.write_all(b"?").unwrap();
    client.shutdown(Shutdown::Write).unwrap();

    let mut origin = accept(&listener);
    origin.read_exact(&mut [0]).unwrap();
    // A later flow that has had an answer is given up first. Its reply may have been cut short.
    let mut answered = lab.lan.echo(ORIGIN.v4).unwrap();
    answered.shutdown(Shutdown::Write).unwrap();
    assert_reset(&mut answered);

    origin.write_all(&payload::bytes(1, 10_000)).unwrap();
    drop(origin);
    receive(&mut client, 1, 10_000).unwrap();
}

#[test]
fn an_ftp_upload_ends_when_its_client_closes() {
    let (lab, _server, _gateway) = tunnel();
    let [commands, transfers] = [21, 50_000].map(|port| lab.internet.listen((ORIGIN.v4, port)));
    let (mut client, mut server) = (lab.lan.connect((ORIGIN.v4, 21)).unwrap(), accept(&commands));
    for reply in [
        "220 ready\r\n",
        "227 Entering Passive Mode (203,0,113,10,195,80)\r\n",
    ] {
        server.write_all(reply.as_bytes()).unwrap();
        client.read_exact(&mut vec![0; reply.len()]).unwrap();
    }
    let mut upload = lab.lan.connect((ORIGIN.v4, 50_000)).unwrap();
    upload.write_all(&payload::bytes(1, 20_000)).unwrap();
    upload.shutdown(Shutdown::Write).unwrap();
    receive(&mut accept(&transfers), 1, 20_000).unwrap();
    // Had the gateway waited for a reply, it would have ended with a reset.
    assert_eq!(upload.read(&mut [0]).unwrap(), 0);
}

#[test]
fn closes_and_resets_free_their_streams_and_sockets() {
    let (lab, _server, gateway) = tunnel();
    let mut flows = open_flows(&lab, 20);
    flows.drain(..10).for_each(abort);
    drop(flows);
    drop(lab.lan.start_download(ORIGIN.v4, 1, 1 << 40).unwrap());
    wait_within(Duration::from_secs(10), "the streams to end", || {
        gateway.stat("active_streams") == 0
    });
    wait_until("the origins to hear of it", || {
        let filter = "-t state established '( sport 7001 or sport 7002 )'";
        lab.internet.ss(filter).is_empty()
    });
    assert_eq!(gateway.sockets_in("close-wait"), [""; 0]);
}

#[test]
fn a_cut_session_is_a_reset() {
    let (lab, server, _gateway) = tunnel();
    let mut idle = lab.lan.echo(ORIGIN.v4).unwrap();
    let mut busy = lab.lan.start_download(ORIGIN.v4, 1, 1 << 40).unwrap();
    busy.read_exact(&mut [0; 1000]).unwrap();
    server.cut_sessions();
    assert_reset(&mut idle);
    assert_reset(&mut busy);
}

#[test]
fn a_refused_dial_is_a_reset_and_spares_its_session() {
    let (lab, server, gateway) = tunnel_with(|node| node.set("max-sessions", 1));
    let mut neighbour = lab.lan.echo(ORIGIN.v4).unwrap();
    assert_turned_away(&lab, (ORIGIN.v4, 9));
    echo_on(&mut neighbour, 100).unwrap();
    assert_eq!(server.sessions().len(), 1);
    gateway.wait_stat("stream_failures", 1);
}

#[test]
fn twenty_stalled_readers_hold_up_nobody_and_resume_intact() {
    const LENGTH: u64 = 24 << 20;
    let (lab, _server, gateway) = tunnel();
    let start = |seed| lab.lan.start_download(ORIGIN.v4, seed, LENGTH).unwrap();
    let stalled: Vec<_> = (0..20).map(start).collect();
    let mut last = 0;
    wait_until("the downloads to stall", || {
        std::thread::sleep(Duration::from_secs(1));
        let now = gateway.stat("bytes_down");
        now > 0 && std::mem::replace(&mut last, now) == now
    });
    assert!(last < 10 * LENGTH, "the gateway took in {last} bytes");

    lab.lan.download(ORIGIN.v4, 1 << 20).unwrap();
    for (seed, mut download) in (0..).zip(stalled) {
        receive(&mut download, seed, LENGTH).unwrap();
    }
    assert_eq!(gateway.stat("dead_sessions"), 0);
}

#[test]
fn running_out_of_descriptors_sheds_load() {
    let (lab, _server, gateway) = tunnel();
    let mut survivor = lab.lan.echo(ORIGIN.v4).unwrap();
    let limit = gateway.descriptors() + 30;
    lab.router
        .sh(&format!("prlimit --pid {} --nofile={limit}", gateway.pid()));

    let echo = (ORIGIN.v4, Service::Echo.port());
    let flows: Vec<_> = (0..80).filter_map(|_| lab.lan.connect(echo).ok()).collect();
    wait_until("flows to be shed", || lab.router.bpf_stat("flows_shed") > 0);
    echo_on(&mut survivor, 100).unwrap();

    // A thread that spins is runnable at every look, however busy the machine is.
    wait_until("every thread to sleep", || {
        (0..10).all(|_| {
            threads(&gateway)
                .iter()
                .all(|status| status.contains("State:\tS"))
        })
    });

    flows.into_iter().for_each(abort);
    wait_until("a flow to pass", || lab.lan.echo(ORIGIN.v4).is_ok());
}

#[test]
fn bulk_transfers_spread_over_the_cores_and_their_flows_live_on() {
    let (lab, _server, gateway) = tunnel();
    let bulk_sleeps = || {
        let bulk = threads(&gateway)
            .into_iter()
            .filter(|status| status.contains("anytls-bulk"));
        let sleeps = bulk.filter_map(|status| {
            let mut lines = status.lines();
            lines.find_map(|line| {
                line.strip_prefix("voluntary_ctxt_switches:\t")?
                    .parse()
                    .ok()
            })
        });
        sleeps.collect::<Vec<u64>>()
    };
    let busy_threads = || {
        bulk_sleeps()
            .into_iter()
            .filter(|sleeps| *sleeps > 10)
            .count()
    };
    let mut flows = open_flows(&lab, 2);
    assert_eq!(busy_threads(), 0);
    let cores = std::thread::available_parallelism().unwrap().get();
    wait_until("two threads to have relayed", || {
        for flow in &mut flows {
            (0..20).for_each(|_| echo_on(flow, 60_000).unwrap());
        }
        busy_threads() == if cores > 1 { 2 } else { 0 }
    });
    wait_until("the sessions to go home", || {
        let before = bulk_sleeps();
        for flow in &mut flows {
            (0..10).for_each(|_| echo_on(flow, 1).unwrap());
        }
        bulk_sleeps() == before
    });
    for flow in &mut flows {
        echo_on(flow, 60_000).unwrap();
    }
}

/// The `status` file of each thread.
fn threads(gateway: &Gateway) -> Vec<String> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", gateway.pid())).unwrap();
    let read =
        |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("status")).ok();
    threads.flatten().filter_map(read).collect()
}

#[test]
fn keepalive_toward_the_lan_follows_mihomos_keys() {
    let (lab, server, gateway) = tunnel();
    for (keys, timer) in [
        ("keep-alive-idle: 630", Some("10min")),
        ("disable-keep-alive: true", None),
        ("keep-alive-idle: 0", Some("1min")),
    ] {
        gateway.reload(&config(&[server.node()], keys)).unwrap();
        // The first is told by the daemon, and the second by the listener.
        for flow in open_flows(&lab, 2) {
            let filter = format!("-to dst {}", flow.local_addr().unwrap());
            wait_until(keys, || {
                let line = lab.router.ss_around(&gateway, &filter).concat();
                match timer {
                    Some(timer) => line.contains(&format!("timer:(keepalive,{timer}")),
                    None => line.contains("ESTAB") && !line.contains("timer"),
                }
            });
        }
    }
}
