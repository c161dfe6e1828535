//! Open flows on a path with delay, loss and outages, against the sing-box and mihomo servers.

use std::io::Write;
use std::thread::{scope, sleep};
use std::time::Duration;

use xtask::lab::*;

use crate::support::*;

/// Two of 3 s, or one of `LAB_OUTAGE` seconds.
fn outages() -> Vec<Duration> {
    let seconds = std::env::var("LAB_OUTAGE").map_or(vec![3, 3], |it| vec![it.parse().unwrap()]);
    seconds.into_iter().map(Duration::from_secs).collect()
}

#[test]
fn downloads_and_idle_flows_survive_outages() {
    const LENGTH: u64 = 1 << 20;
    let lab = Lab::new();
    let servers = Peer::ALL.map(|peer| lab.peer_server(peer));
    let wire = lab.delay(Duration::from_millis(200));
    let nodes = [servers[0].node().named("a"), servers[1].node().named("b")];
    let rules = format!("rules: ['IP-CIDR,{}/32,a', 'MATCH,b']", ORIGIN.v4);
    let gateway = lab.gateway(&config(&nodes, &rules));
    let origin = |n: usize| [ORIGIN.v4, ORIGIN_B.v4][n % 2];
    let mut idle = at_once(10, |n| lab.lan.echo(origin(n)).unwrap());
    let outages = outages();
    // TCP's next retransmission may be as far away again.
    let patience = patience() + outages.iter().sum::<Duration>() * 2;

    wire.set(|it| {
        (it.rate, it.queue) = (Some(10_000_000), Duration::from_millis(200));
        it.jitter = Duration::from_millis(5);
    });
    scope(|scope| {
        for (seed, n) in (0..).zip(0..6) {
            let mut download = lab.lan.start_download(origin(n), seed, LENGTH).unwrap();
            download.set_read_timeout(Some(patience)).unwrap();
            scope.spawn(move || receive(&mut download, seed, LENGTH).unwrap());
        }
        let mut talker = idle.pop().unwrap();
        talker.set_read_timeout(Some(patience)).unwrap();
        scope.spawn(move || (0..20).for_each(|_| echo_on(&mut talker, 100).unwrap()));

        for outage in &outages {
            let before = wire.bytes();
            wait_until("the downloads to run", || wire.bytes() > before + 500_000);
            wire.outage(|| {
                // New flows find the sessions silent, which makes them all suspect.
                let _new = [0, 1].map(|n| {
                    let mut flow = lab.lan.connect((origin(n), Service::Echo.port())).unwrap();
                    flow.write_all(&payload::client_hello("site.test")).unwrap();
                    flow
                });
                sleep(*outage);
            });
        }
    });
    assert!(gateway.stat("stream_retries") > 0, "no session was overdue");
    for flow in &mut idle {
        echo_on(flow, 100).unwrap();
    }
}
