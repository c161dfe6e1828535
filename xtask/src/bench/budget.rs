//! Our gateway alone under `memory-budget: 32`: the most that each overload makes it take, and
//! what the budget costs a fast flow.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::results::{Measure, Readings, Target};
use super::stage::{Contender, Running, Stage};
use crate::lab::{
    Direction, ENDLESS, Footprint, Gateway, ORIGIN, Service, config, lines, wait_within,
};
use crate::publish::real;

const SMALL: &str = "memory-budget: 32";
const LARGE: &str = "memory-budget: 4096";
const MIB: usize = 1 << 20;
/// The largest list that the gateway takes under any budget.
const LIST_BYTES: usize = 32 * MIB;

pub fn overloads(stage: &Stage, who: Contender) -> Result<Readings> {
    if who != Contender::Ours {
        return Ok(Vec::new());
    }
    let cases = [stalled, datagrams, flood, downloads, long_path];
    let readings = cases.map(|case| case(&Stage::new(&stage.binary)));
    Ok(readings.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

fn stalled(stage: &Stage) -> Result<Readings> {
    stage.lab.limit_far_buffers();
    let running = start(stage, SMALL);
    let gateway = ours(&running)?;
    let (peak, _stalled) = Footprint::peak_during(&stage.lab.router, gateway, || {
        let stalled = stage.lab.stall_downloads(300);
        sleep(Duration::from_secs(5));
        stalled
    });
    let kept = real(gateway.stat("open_flows"));
    stage.lab.neighbour().load_page()?;
    Ok(vec![
        bounded("Budget of 32: 300 stalled downloads, MiB in all", peak),
        (Measure::plain("Of those downloads, still open"), kept),
    ])
}

fn datagrams(stage: &Stage) -> Result<Readings> {
    let gateway = start(stage, SMALL);
    let _hole = (stage.lab).black_hole(Direction::Both, stage.server.node().endpoint());
    let (peak, _sockets) = Footprint::peak_during(&stage.lab.router, &gateway, || {
        stage.lab.flood_datagrams(2000, 100)
    });
    ensure!(
        ours(&gateway)?.stat("udp_dropped") > 0,
        "no queue has filled"
    );
    let title = "Budget of 32: 2,000 UDP sockets in an outage, MiB in all";
    Ok(vec![bounded(title, peak)])
}

fn flood(stage: &Stage) -> Result<Readings> {
    let gateway = start(stage, SMALL);
    let (peak, served) = Footprint::peak_during(&stage.lab.router, &gateway, || {
        stage.lab.flood_flows(13_000)
    });
    stage.lab.neighbour().load_page()?;
    Ok(vec![
        bounded("Budget of 32: 13,000 flows, MiB in all", peak),
        (Measure::plain("Of those flows, served"), real(served.len())),
    ])
}

fn downloads(stage: &Stage) -> Result<Readings> {
    let download = |title, behavior: &str, bytes, line, is_taken: bool| {
        let url = stage.lab.serve_list(bytes, line);
        let running = start(stage, SMALL);
        let gateway = ours(&running)?;
        let list = format!("{{type: http, behavior: {behavior}, url: '{url}'}}");
        let rules = "rules: ['RULE-SET,big,REJECT', 'MATCH,node']";
        let rest = format!("{SMALL}\nrule-providers: {{big: {list}}}\n{rules}");
        let (peak, reloaded) = Footprint::peak_during(&stage.lab.router, gateway, || {
            gateway.reload(&config(&[stage.server.node()], &rest))?;
            wait_within(Duration::from_mins(2), "the download to end", || {
                let ends = ["is updated", "is not updated"];
                ends.iter().any(|end| gateway.log().contains(end))
            });
            anyhow::Ok(())
        });
        reloaded?;
        let expected = if is_taken {
            "is updated"
        } else {
            "more memory"
        };
        ensure!(gateway.log().contains(expected), "{}", gateway.log());
        Ok(bounded(title, peak))
    };
    let titles = [
        "Budget of 32: a list of 32 MiB that is taken, MiB in all",
        "Budget of 32: a list of 2.5 million names that is refused, MiB in all",
        "Budget of 32: a list of 100,000 prefixes that is taken, MiB in all",
        "Budget of 32: a list of 500,000 prefixes that is refused, MiB in all",
    ];
    Ok(vec![
        download(titles[0], "domain", LIST_BYTES, lines::long_name, true)?,
        download(titles[1], "domain", LIST_BYTES, lines::short_name, false)?,
        download(titles[2], "ipcidr", 1_500_000, lines::prefix, true)?,
        download(titles[3], "ipcidr", 7_700_000, lines::prefix, false)?,
    ])
}

/// The path holds 1.9 MB, and its queue as much again.
fn long_path(stage: &Stage) -> Result<Readings> {
    let wire = stage.lab.delay(Duration::from_millis(150));
    wire.set(|it| (it.rate, it.queue) = (Some(100_000_000), Duration::from_millis(150)));
    // With the default of 4 MiB, a server with BBR gets under 80 Mbit/s even without a gateway.
    (stage.lab.internet).sysctl("net.ipv4.tcp_wmem", "4096 16384 16777216");
    let speeds = |budget| {
        let _gateway = start(stage, budget);
        let download = stage.lab.lan.start_download(ORIGIN.v4, 0, ENDLESS)?;
        let down = megabits(download, TcpStream::read)?;
        let mut upload = stage.lab.lan.connect((ORIGIN.v4, Service::Sink.port()))?;
        upload.write_all(&ENDLESS.to_be_bytes())?;
        anyhow::Ok([down, megabits(upload, |stream, bytes| stream.write(bytes))?])
    };
    let titles = [
        "100 Mbit/s, 150 ms, budget of 32: download, Mbit/s",
        "100 Mbit/s, 150 ms, budget of 32: upload, Mbit/s",
        "The same with a budget of 4,096: download, Mbit/s",
        "The same with a budget of 4,096: upload, Mbit/s",
    ];
    let measures = titles.map(|title| Measure::new(title, Target::AtLeast(85.0)));
    let speeds = [speeds(SMALL)?, speeds(LARGE)?].concat();
    Ok(measures.into_iter().zip(speeds).collect())
}

/// Over six seconds, after four in which TCP finds its speed.
fn megabits(
    mut stream: TcpStream,
    transfer: impl Fn(&mut TcpStream, &mut [u8]) -> std::io::Result<usize>,
) -> Result<f64> {
    let mut buffer = vec![0; 1 << 16];
    let mut run_for = |seconds| {
        let (began, mut bytes) = (Instant::now(), 0);
        while began.elapsed() < Duration::from_secs(seconds) {
            bytes += transfer(&mut stream, &mut buffer)?;
        }
        anyhow::Ok(real(bytes) * 8e-6 / began.elapsed().as_secs_f64())
    };
    run_for(4)?;
    run_for(6)
}

fn start(stage: &Stage, budget: &str) -> Running {
    let gateway = stage.start_ours(&config(&[stage.server.node()], budget));
    stage.first_route();
    gateway
}

fn ours(running: &Running) -> Result<&Gateway> {
    match running {
        Running::Ours(gateway) => Ok(gateway),
        Running::Peer(_) => bail!("only our gateway has a budget"),
    }
}

fn bounded(title: &'static str, peak: Footprint) -> (Measure, f64) {
    let measure = Measure::new(title, Target::AtMost(40.0));
    (measure, real(peak.total()) / real(MIB))
}
