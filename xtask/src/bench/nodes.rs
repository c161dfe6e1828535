//! What a large subscription costs, and how long a group takes to fail over. Ours only.

use std::fmt::Write as _;
use std::io::{Read, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::results::{Measure, Readings, Target};
use super::{Contender, Stage};
use crate::lab::{Direction, NODE_NAME, NODE_PORT, ORIGIN, PASSWORD, Service, config, payload};
use crate::publish::real;

const NODES: usize = 1000;
/// At 50 a second.
const FLOWS: u32 = 150;
const SPACING: Duration = Duration::from_millis(20);

pub fn subscription(stage: &Stage, who: Contender) -> Result<Readings> {
    if who != Contender::Ours {
        return Ok(Readings::new());
    }
    let server = stage.server.node().endpoint().ip();
    let ca_file = stage.lab.ca.path().display();
    let providers = format!(
        "proxy-providers: {{sub: {{type: file, path: sub.yaml, override: {{ca-file: '{ca_file}'}}}}}}"
    );
    let measure = |count: usize| {
        let mut list = String::from("proxies:\n");
        for index in 0..count {
            let keys =
                format!("port: {NODE_PORT}, password: {PASSWORD}, sni: {NODE_NAME}, udp: true");
            writeln!(
                list,
                "  - {{name: 🇯🇵 Tokyo {index}, type: anytls, server: {server}, {keys}}}"
            )?;
        }
        stage.lab.write("sub.yaml", list);
        let gateway = stage
            .lab
            .spawn_gateway_from(&stage.binary, &config(&[], &providers), |_| {})
            .ready();
        let start = Instant::now();
        gateway.cli(&["reload"])?;
        let load = start.elapsed();
        // Asking the daemon how far it is would cost it memory.
        loop {
            let before = gateway.cpu_time();
            sleep(Duration::from_secs(3));
            if gateway.cpu_time() < before + Duration::from_millis(50) {
                break;
            }
        }
        let mib = real(usize::try_from(gateway.rss_kib())?) / 1024.0;
        let up = gateway
            .cli(&["nodes"])?
            .lines()
            .filter(|line| line.starts_with('🇯') && line.contains(" up "))
            .count();
        ensure!(
            up == count,
            "only {up} of {count} nodes have passed a check"
        );
        Ok((load, mib))
    };
    let ((_, one), (load, many)) = (measure(1)?, measure(NODES)?);
    Ok(vec![
        (
            Measure::new(
                "Reloading a config with a subscription of 1,000 nodes, ms",
                Target::AtMost(1000.0),
            ),
            load.as_secs_f64() * 1e3,
        ),
        (
            Measure::new(
                "Those nodes once each has been checked, MiB added",
                Target::AtMost(4.0),
            ),
            many - one,
        ),
    ])
}

pub fn failover(stage: &Stage, who: Contender) -> Result<Readings> {
    if who != Contender::Ours {
        return Ok(Readings::new());
    }
    let (mut readings, mut failed) = (Readings::new(), 0);
    for (killed, title) in [
        (
            true,
            "Slowest of 50 flows a second after a group's node is killed, ms",
        ),
        (
            false,
            "Slowest of 50 flows a second after a group's node falls silent, ms",
        ),
    ] {
        let first = stage.lab.server();
        let nodes = [first.node().named("a"), stage.server.node().named("b")];
        let _gateway = stage.start_ours(&config(
            &nodes,
            "proxy-groups: [{name: g, type: fallback, proxies: [a, b]}]",
        ));
        let (waits, _hole) = std::thread::scope(|scope| {
            let open = |count| -> Vec<_> {
                let flow = |_| {
                    sleep(SPACING);
                    scope.spawn(|| exchange_hello(stage))
                };
                (0..count).map(flow).collect()
            };
            open(FLOWS / 3);
            let hole = (!killed).then(|| stage.lab.black_hole(Direction::Both, first.endpoint()));
            if killed {
                first.stop();
            }
            let waits = open(FLOWS).into_iter().map(|flow| flow.join().ok()?.ok());
            (waits.collect::<Vec<_>>(), hole)
        });
        ensure!(!first.targets().is_empty(), "the first node was never used");
        failed += waits.iter().filter(|wait| wait.is_none()).count();
        let slowest = waits.into_iter().flatten().max().unwrap_or_default();
        readings.push((
            Measure::new(title, Target::AtMost(1000.0)),
            slowest.as_secs_f64() * 1e3,
        ));
    }
    readings.push((
        Measure::new("Flows of those 300 that fail", Target::AtMost(0.0)),
        real(failed),
    ));
    Ok(readings)
}

fn exchange_hello(stage: &Stage) -> Result<Duration> {
    let mut hello = payload::client_hello("example.org");
    let start = Instant::now();
    let mut stream = stage.lab.lan.connect((ORIGIN.v4, Service::Echo.port()))?;
    stream.write_all(&hello)?;
    stream.read_exact(&mut hello)?;
    Ok(start.elapsed())
}
