//! What open flows cost, and whether it comes back.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::results::{Measure, Readings, Target};
use super::{Contender, Stage, kernel};
use crate::lab::{Footprint, echo_on};
use crate::publish::real;

const SETTLE: Duration = Duration::from_millis(500);
/// The shortest that sing-box and mihomo accept.
const IDLE_SECONDS: u64 = 6;

pub fn resident(stage: &Stage, who: Contender) -> Result<Readings> {
    let gateway = stage.start(who)?;
    sleep(SETTLE);
    let (rest, maps) = (gateway.rss_mib(), kernel::bpf_mib(&gateway));
    let _flows = stage.open_flows(2000)?;
    sleep(SETTLE);
    let busy = Footprint::of(&stage.lab.router, &gateway);
    let kernel = real(busy.maps + busy.sockets) / real(1 << 20);
    Ok(vec![
        (
            Measure::new("Resident memory at rest, MiB", Target::Ratio(0.25)),
            rest,
        ),
        (
            Measure::new(
                "Resident memory with 2,000 open flows, MiB",
                Target::Ratio(0.12),
            ),
            gateway.rss_mib(),
        ),
        (
            Measure::plain("Kernel memory at rest (BPF maps and programs), MiB"),
            maps,
        ),
        (
            Measure::plain("Kernel memory with 2,000 open flows (BPF and sockets), MiB"),
            kernel,
        ),
    ])
}

pub fn scale(stage: &Stage, who: Contender) -> Result<Readings> {
    let node = (stage.server.node())
        .set("idle-session-timeout", IDLE_SECONDS)
        .set("idle-session-check-interval", IDLE_SECONDS);
    let gateway = stage.start_with(who, node)?;
    let rest = gateway.rss_mib();

    let mut flows = Vec::new();
    let mut grow_to = |count: usize| {
        flows.extend(stage.open_flows(count - flows.len())?);
        let kib = (gateway.rss_mib() - rest) * 1024.0 / real(count);
        let passes = 8000 / count;
        let (cpu, ()) = gateway.cpu_for(|| {
            (0..passes).try_for_each(|_| flows.iter_mut().try_for_each(|flow| echo_on(flow, 64)))
        })?;
        anyhow::Ok((kib, cpu * 1e6 / real(passes * count)))
    };
    let (few, many) = (grow_to(800)?, grow_to(8000)?);
    let peak = gateway.rss_mib();

    drop(flows);
    stage.wait_for_closes();
    sleep(Duration::from_secs(2 * IDLE_SECONDS + 1));
    let readings = [
        ("800 open flows, KiB each", few.0),
        ("8,000 open flows, KiB each", many.0),
        ("800 open flows, CPU µs per exchange", few.1),
        ("8,000 open flows, CPU µs per exchange", many.1),
        ("Resident memory with 8,000 open flows, MiB", peak),
        (
            "Resident memory 13 s after they end, MiB",
            gateway.rss_mib(),
        ),
    ];
    Ok(readings
        .map(|(title, value)| (Measure::plain(title), value))
        .into())
}
