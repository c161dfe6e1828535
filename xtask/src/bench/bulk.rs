//! Large transfers, by iperf3.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustls::{CipherSuite, ClientConnection};
use serde_json::Value;

use super::results::{Measure, Readings, Target};
use super::{Contender, Stage, kernel};
use crate::lab::{Lab, NODE_NAME, ORIGIN, Peer, echo_on, wait_until};
use crate::shell;

pub fn download(stage: &Stage, who: Contender) -> Result<Readings> {
    let measures = [
        Measure::new("Download, one flow, CPU s/GiB", Target::Ratio(0.45)),
        Measure::plain("Download, whole machine, CPU s/GiB"),
        Measure::plain("Download, one flow, Gbit/s"),
    ];
    one_flow(stage, who, &["--reverse"], measures)
}

pub fn upload(stage: &Stage, who: Contender) -> Result<Readings> {
    let measures = [
        Measure::new("Upload, one flow, CPU s/GiB", Target::Ratio(0.45)),
        Measure::plain("Upload, whole machine, CPU s/GiB"),
        Measure::plain("Upload, one flow, Gbit/s"),
    ];
    one_flow(stage, who, &[], measures)
}

/// The cipher of routers without AES instructions.
pub fn chacha(stage: &Stage, who: Contender) -> Result<Readings> {
    let server = stage.lab.chacha_server(Peer::SingBox);
    let mut socket = stage.lab.router.connect(server.node().endpoint())?;
    let mut tls = ClientConnection::new(stage.lab.ca.client_config(), NODE_NAME.try_into()?)?;
    tls.complete_io(&mut socket)?;
    let suite = tls.negotiated_cipher_suite().map(|it| it.suite());
    ensure!(
        suite == Some(CipherSuite::TLS13_CHACHA20_POLY1305_SHA256),
        "the server chose {suite:?}"
    );

    let gateway = stage.start_with(who, server.node())?;
    let cost = |title, options| {
        let (cpu, moved) = gateway.cpu_for(|| iperf(&stage.lab, 2, options))?;
        anyhow::Ok((Measure::plain(title), cpu / moved.gib))
    };
    Ok(vec![
        cost("Download with ChaCha20, CPU s/GiB", &["--reverse"])?,
        cost("Upload with ChaCha20, CPU s/GiB", &[])?,
    ])
}

fn one_flow(
    stage: &Stage,
    who: Contender,
    options: &[&str],
    measures: [Measure; 3],
) -> Result<Readings> {
    let gateway = stage.start(who)?;
    let before = kernel::machine_cpu_seconds()?;
    let (cpu, moved) = gateway.cpu_for(|| iperf(&stage.lab, 3, options))?;
    let machine = kernel::machine_cpu_seconds()? - before;
    let values = [cpu / moved.gib, machine / moved.gib, moved.gbit_per_second];
    Ok(measures.into_iter().zip(values).collect())
}

pub fn parallel(stage: &Stage, who: Contender) -> Result<Readings> {
    let _gateway = stage.start(who)?;
    let download = |flows| iperf(&stage.lab, 2, &["--reverse", "--parallel", flows]);
    let mut small = stage.lab.lan.echo(ORIGIN.v4)?;
    let mut delays = Vec::new();
    let eight = std::thread::scope(|scope| {
        let bulk = scope.spawn(|| download("8"));
        while !bulk.is_finished() {
            let start = Instant::now();
            echo_on(&mut small, 64)?;
            delays.push(start.elapsed());
            std::thread::sleep(Duration::from_millis(2));
        }
        bulk.join().expect("iperf3 to start")
    })?;
    delays.sort();
    let p99 = delays
        .get(delays.len() * 99 / 100)
        .context("no request ran")?;
    Ok(vec![
        (
            Measure::plain("Download, 8 flows, Gbit/s"),
            eight.gbit_per_second,
        ),
        (
            Measure::plain("Download, 64 flows, Gbit/s"),
            download("64")?.gbit_per_second,
        ),
        (
            Measure::new(
                "Small requests beside 8 downloads, p99 ms",
                Target::Ratio(0.5),
            ),
            p99.as_secs_f64() * 1e3,
        ),
    ])
}

/// What the receiving end got.
pub struct Moved {
    pub gib: f64,
    pub gbit_per_second: f64,
}

pub fn iperf(lab: &Lab, seconds: u8, options: &[&str]) -> Result<Moved> {
    let _server = lab.internet.spawn("iperf3", &["--server", "--one-off"]);
    wait_until("iperf3 to listen", || {
        !lab.internet.ss("-lt sport 5201").is_empty()
    });
    let mut client = lab.lan.command("timeout");
    client.args(["60", "iperf3", "--json", "--time", &seconds.to_string()]);
    client
        .args(["--client", &ORIGIN.v4.to_string()])
        .args(options);
    let report: Value = serde_json::from_str(&shell::read(&mut client)?)?;
    let received = |name: &str| {
        let value = report["end"]["sum_received"][name].as_f64();
        let value = value.filter(|&value| value > 0.0);
        value.with_context(|| format!("iperf3 moved nothing: {}", report["error"]))
    };
    Ok(Moved {
        gib: received("bytes")? / f64::from(1 << 30),
        gbit_per_second: received("bits_per_second")? / 1e9,
    })
}
