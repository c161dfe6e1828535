//! What `lan.firewall: obey` adds to a short flow.

use anyhow::Result;

use super::kernel::machine_cpu_seconds;
use super::results::{Measure, Readings, Target};
use super::stage::in_parallel;
use super::{Contender, Stage};
use crate::lab::{Service, config, echo_on};
use crate::publish::real;

const FLOWS: usize = 3000;
/// The difference is smaller than the machine's drift, so it takes several.
const ALTERNATIONS: usize = 5;
/// What OpenWrt's own ruleset does to a new flow from the LAN.
const RULESET: &str = "table inet fw4 {
    chain forward {
        type filter hook forward priority filter; policy drop
        ct state vmap { established : accept, related : accept }
        iifname lan0 jump forward_lan
    }
    chain forward_lan {
        oifname wan0 ct state invalid counter drop
        oifname wan0 counter accept
    }
    chain srcnat {
        type nat hook postrouting priority srcnat
        meta nfproto ipv4 oifname wan0 masquerade
    }
}";

pub fn obey_against_skip(model: &Stage, who: Contender) -> Result<Readings> {
    if who != Contender::Ours {
        return Ok(Vec::new());
    }
    // A lab of its own, so that no other row pays for connection tracking.
    let stage = Stage::new(&model.binary);
    stage.lab.router.nft(RULESET);
    let (mut skip, mut pairs) = (cost(&stage, "skip")?, Vec::new());
    for _ in 0..ALTERNATIONS {
        let obey = cost(&stage, "obey")?;
        let before = std::mem::replace(&mut skip, cost(&stage, "skip")?);
        pairs.push((obey, before.midpoint(skip)));
    }
    pairs.sort_by(|one, other| (one.0 / one.1).total_cmp(&(other.0 / other.1)));
    let (obey, skip) = pairs[ALTERNATIONS / 2];
    let title = "Short flows under `firewall: obey`, whole machine, % of the CPU under `skip`";
    Ok(vec![
        (
            Measure::new(title, Target::AtMost(110.0)),
            100.0 * obey / skip,
        ),
        (
            Measure::plain("Those under `skip`, whole machine, CPU µs each"),
            skip,
        ),
    ])
}

/// Microseconds for each flow. The check runs in the kernel, on the time of whoever sent the packet.
fn cost(stage: &Stage, firewall: &str) -> Result<f64> {
    let yaml = config(&[stage.server.node()], "");
    let lan = format!("lan:\n  firewall: {firewall}\n");
    let _gateway = stage.start_ours(&yaml.replace("lan:\n", &lan));
    let lan = &stage.lab.lan;
    let flow = |origin| echo_on(&mut lan.connect((origin, Service::Echo.port()))?, 64);
    in_parallel(16, FLOWS / 10, flow)?;
    let before = machine_cpu_seconds()?;
    in_parallel(16, FLOWS, flow)?;
    stage.wait_for_closes();
    Ok((machine_cpu_seconds()? - before) * 1e6 / real(FLOWS))
}
