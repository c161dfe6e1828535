//! What a country's worth of rules costs, and ten times as many.

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::results::{Measure, Readings, Target};
use super::{Contender, Stage, kernel};
use crate::lab::{Route, config, tools};
use crate::publish::real;

/// About 139,000 domains and 9,600 prefixes.
const RULES: &str = "'GEOSITE,category-ads-all,REJECT', 'GEOSITE,geolocation-!cn,node', \
    'GEOSITE,cn,DIRECT', 'GEOIP,CN,DIRECT'";

pub fn large(stage: &Stage, who: Contender) -> Result<Readings> {
    if who != Contender::Ours {
        return Ok(Vec::new());
    }
    let titles = [
        "Split routing: seconds to start",
        "Split routing: resident memory, MiB",
        "Split routing: peak memory while loading, MiB",
        "Split routing: BPF maps and programs, MiB",
        "Ten times the rules: seconds to start",
        "Ten times the rules: resident memory, MiB",
        "Ten times the rules: peak memory while loading, MiB",
        "Ten times the rules: BPF maps and programs, MiB",
    ];
    let [usual, tenfold] = [1.0, 10.0].map(|times| {
        let [start, rest, peak] = [1.0, 16.0, 32.0].map(|most| Target::AtMost(most * times));
        [start, rest, peak, Target::None]
    });
    let (rules, providers) = nine_times_more(stage);
    let values = [cost(stage, "", "")?, cost(stage, &rules, &providers)?];
    let measures = titles.into_iter().zip([usual, tenfold].concat());
    let measures = measures.map(|(title, target)| Measure::new(title, target));
    Ok(measures.zip(values.concat()).collect())
}

fn cost(stage: &Stage, more_rules: &str, providers: &str) -> Result<[f64; 4]> {
    let (geosite, geoip) = (tools::geosite(), tools::geoip());
    let rest = format!(
        "geodata: {{geosite: '{}', geoip: '{}'}}\nrules: [{RULES}, {more_rules} 'MATCH,node']\n\
         {providers}",
        geosite.display(),
        geoip.display()
    );
    let start = Instant::now();
    let gateway = stage.start_ours(&config(&[stage.server.node()], &rest));
    let seconds = start.elapsed().as_secs_f64();
    ensure!(stage.first_route() == Route::Tunnel, "MATCH does not apply");
    sleep(Duration::from_millis(500));
    let peak = real(gateway.peak_rss_kib()) / 1024.0;
    Ok([seconds, gateway.rss_mib(), peak, kernel::bpf_mib(&gateway)])
}

/// Random lists of the real ones' size, each with a rule of its own.
fn nine_times_more(stage: &Stage) -> (String, String) {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut rules, mut providers) = (String::new(), String::from("rule-providers:\n"));
    for (round, target) in (0..9).zip(["DIRECT", "node", "REJECT"].iter().cycle()) {
        let (mut domains, mut prefixes) = (String::new(), String::new());
        for _ in 0..139_000 {
            let _ = writeln!(domains, "+.{:x}.example", random.u32(..));
        }
        for _ in 0..4800 {
            // Clear of the lab's own addresses.
            let v4 = Ipv4Addr::from(random.u32(1 << 24..190 << 24));
            let v6 = Ipv6Addr::from(u128::from(0x2400 << 48 | random.u64(..1 << 56)) << 64);
            let _ = writeln!(prefixes, "{v4}/24\n{v6}/40");
        }
        for (behavior, list) in [("domain", domains), ("ipcidr", prefixes)] {
            let name = format!("{behavior}{round}");
            stage.lab.write(&name, list);
            let _ = write!(rules, "'RULE-SET,{name},{target}', ");
            let source = format!("type: file, behavior: {behavior}, path: {name}");
            let _ = writeln!(providers, "  {name}: {{{source}}}");
        }
    }
    (rules, providers)
}
