//! The time and memory that faults cost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::results::{Measure, Readings, Target};
use super::stage::in_parallel;
use super::{Contender, Stage};
use crate::lab::{Direction, ORIGIN, Service, echo_on, wait_until};
use crate::publish::real;

/// A flow that takes longer counts as failed.
const GIVE_UP: Duration = Duration::from_secs(1);

pub fn silent_drop(stage: &Stage, who: Contender) -> Result<Readings> {
    let mut waits = Vec::new();
    for direction in [Direction::Up, Direction::Down] {
        let _gateway = stage.start(who)?;
        drop(stage.open_flows(8)?);
        stage.wait_for_closes();
        let _hole = stage
            .lab
            .black_hole_sessions(direction, stage.server.node().endpoint());
        sleep(Duration::from_millis(100));
        waits.extend(in_parallel(8, 8, |origin| {
            let start = Instant::now();
            let mut stream = stage.lab.lan.connect((origin, Service::Echo.port()))?;
            stream.set_read_timeout(Some(GIVE_UP))?;
            Ok(echo_on(&mut stream, 64).map(|()| start.elapsed()).ok())
        })?);
    }
    let title = "After every session is silently dropped, flows of 16 that answer within 1 s";
    let answered = waits.iter().flatten();
    let mut readings = vec![(
        Measure::new(title, Target::AtLeast(16.0)),
        real(answered.clone().count()),
    )];
    if let Some(slowest) = answered.max().filter(|_| !waits.contains(&None)) {
        readings.push((
            Measure::plain("The slowest of those flows, ms"),
            slowest.as_secs_f64() * 1e3,
        ));
    }
    Ok(readings)
}

pub fn stalled_readers(stage: &Stage, who: Contender) -> Result<Readings> {
    let gateway = stage.start(who)?;
    let lan = &stage.lab.lan;
    let before = gateway.rss_mib();
    let stalled = (0..20).map(|seed| lan.start_download(ORIGIN.v4, seed, 1 << 30));
    let _stalled = stalled.collect::<Result<Vec<_>>>()?;
    wait_until("every buffer on the way to fill", || {
        let before = gateway.cpu_time();
        sleep(Duration::from_millis(500));
        gateway.cpu_time() < before + Duration::from_millis(5)
    });

    let start = Instant::now();
    (0..20).try_for_each(|_| lan.download(ORIGIN.v4, 64))?;
    let wait = start.elapsed().as_secs_f64() * 1e3 / 20.0;
    Ok(vec![
        (
            Measure::new("Twenty stalled readers, MiB added", Target::AtMost(16.0)),
            gateway.rss_mib() - before,
        ),
        (Measure::plain("A short flow beside them, ms"), wait),
    ])
}
