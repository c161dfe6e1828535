//! A page load after a pause, on a long path.

use std::io::{Read, Write};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::results::{Measure, Readings, Target};
use super::stage::{Running, in_parallel};
use super::{Contender, Stage};
use crate::lab::{ORIGIN, Service, echo_on, payload};
use crate::publish::real;

const ROUND_TRIP: Duration = Duration::from_millis(80);
/// Past every contender's default idle timeout and the sweep after it.
const QUIET: Duration = Duration::from_secs(65);
const FLOWS: usize = 6;

/// Each turn has a lab of its own, so that all of them sit out the same quiet spell.
pub fn after_quiet(
    model: &Stage,
    turns: impl Iterator<Item = Contender>,
    note: &mut dyn FnMut(Contender, Result<Readings>),
) {
    let turns: Vec<_> = turns.map(|who| (who, Waiting::start(model, who))).collect();
    for (who, waiting) in turns {
        note(who, waiting.and_then(|waiting| waiting.finish()));
    }
}

struct Waiting {
    _gateway: Running,
    stage: Stage,
    round_trip: f64,
    since: Instant,
}

impl Waiting {
    fn start(model: &Stage, who: Contender) -> Result<Self> {
        let stage = Stage::new(&model.binary);
        stage.lab.delay(ROUND_TRIP);
        let mut probe = stage.lab.router.echo(ORIGIN.v4)?;
        let start = Instant::now();
        (0..4).try_for_each(|_| echo_on(&mut probe, 1))?;
        let round_trip = start.elapsed().as_secs_f64() / 4.0;

        let gateway = stage.start(who)?;
        page_load(&stage)?;
        Ok(Self {
            _gateway: gateway,
            stage,
            round_trip,
            since: Instant::now(),
        })
    }

    fn finish(&self) -> Result<Readings> {
        std::thread::sleep(QUIET.saturating_sub(self.since.elapsed()));
        let waits = page_load(&self.stage)?.into_iter();
        let trips = waits.map(|wait| wait.as_secs_f64() / self.round_trip);
        let mean = trips.clone().sum::<f64>() / real(FLOWS);
        let title = "Six TLS flows after a quiet spell, 80 ms path, round trips to first byte";
        Ok(vec![
            (Measure::new(title, Target::Ratio(0.35)), mean),
            (
                Measure::plain("The slowest of the six TLS flows, round trips"),
                trips.fold(0.0, f64::max),
            ),
        ])
    }
}

/// Each flow's wait, from its `connect` to the first byte of the answer to its ClientHello.
fn page_load(stage: &Stage) -> Result<Vec<Duration>> {
    let together = Barrier::new(FLOWS);
    in_parallel(FLOWS, FLOWS, |origin| {
        let hello = payload::client_hello("site.test");
        together.wait();
        let start = Instant::now();
        let mut stream = stage.lab.lan.connect((origin, Service::Echo.port()))?;
        stream.write_all(&hello)?;
        stream.read_exact(&mut [0])?;
        let wait = start.elapsed();
        stream.read_exact(&mut vec![0; hello.len() - 1])?;
        Ok(wait)
    })
}
