//! Traffic that a rule sends direct.

use anyhow::{Result, ensure};

use super::bulk::iperf;
use super::kernel::ProgramClock;
use super::results::{Measure, Readings, Target};
use super::stage::{Running, in_parallel};
use super::{Contender, Stage};
use crate::lab::{Route, config, tools};

pub fn against_forwarding(stage: &Stage, who: Contender) -> Result<Readings> {
    // Our difference is smaller than the machine's drift, so it takes several alternations.
    let alternations = if who == Contender::Ours { 3 } else { 1 };
    let (mut plain, mut shares) = (speed(stage)?, Vec::new());
    for _ in 0..alternations {
        let gateway = match who.peer() {
            Some(peer) => Running::Peer(stage.lab.direct_peer_gateway(peer)),
            None => start_ours(stage, &[])?,
        };
        stage.first_route();
        let with_gateway = speed(stage)?;
        drop(gateway);
        let before = std::mem::replace(&mut plain, speed(stage)?);
        shares.push(100.0 * with_gateway / before.midpoint(plain));
    }
    shares.sort_by(f64::total_cmp);
    let share = shares[alternations / 2];

    let title = "Direct download, % of plain forwarding";
    let mut readings = vec![(Measure::new(title, Target::AtLeast(95.0)), share)];
    if who == Contender::Ours {
        let titles = [
            "BPF ns per packet, direct download, few rules",
            "BPF ns per packet, short direct flows, few rules",
            "BPF ns per packet, direct download, full geodata",
            "BPF ns per packet, short direct flows, full geodata",
        ];
        let times = [
            program_times(stage, &[])?,
            program_times(stage, &COUNTRIES)?,
        ];
        readings.extend(titles.map(Measure::plain).into_iter().zip(times.concat()));
    }
    Ok(readings)
}

fn speed(stage: &Stage) -> Result<f64> {
    Ok(iperf(&stage.lab, 1, &["--reverse"])?.gbit_per_second)
}

/// Only a flow's first packet meets the rules, so both long and short flows are timed.
fn program_times(stage: &Stage, countries: &[&str]) -> Result<[f64; 2]> {
    let gateway = start_ours(stage, countries)?;
    let clock = ProgramClock::start()?;
    let short = |origin| stage.lab.lan.download(origin, 64);
    Ok([
        clock.nanoseconds_per_run(&gateway, || speed(stage))?,
        clock.nanoseconds_per_run(&gateway, || in_parallel(1, 1000, short))?,
    ])
}

/// The origins' rule comes after the countries', so every lookup passes those.
fn start_ours(stage: &Stage, countries: &[&str]) -> Result<Running> {
    let mut rules: Vec<String> = countries
        .iter()
        .map(|it| format!("GEOIP,{it},node"))
        .collect();
    rules.push("IP-CIDR,203.0.113.0/24,DIRECT".to_owned());
    let mut geodata = String::new();
    if !countries.is_empty() {
        rules.extend(["GEOSITE,cn,DIRECT", "GEOSITE,geolocation-!cn,node"].map(String::from));
        let files = serde_json::json!({"geoip": tools::geoip(), "geosite": tools::geosite()});
        geodata = format!("geodata: {files}\n");
    }
    rules.push("MATCH,DIRECT".to_owned());
    let rest = format!("{geodata}rules: {rules:?}");
    let gateway = stage.start_ours(&config(&[stage.server.node()], &rest));
    let route = stage.first_route();
    ensure!(route == Route::Direct, "the first flow went {route:?}");
    Ok(gateway)
}

/// The largest lists of `geoip.dat`, and the one that is most used.
const COUNTRIES: [&str; 6] = ["US", "NL", "DE", "FI", "GB", "CN"];
