//! A page load after a pause, on a long path, with every gateway giving out fake addresses.

use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::results::{Measure, Readings, Target};
use super::stage::{Running, in_parallel};
use super::{Contender, Stage};
use crate::lab::{ORIGIN, RESOLVER, ROUTER, Service, config, dns_query, echo_on, payload};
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

        stage.lab.name_server();
        let node = stage.server.node();
        let dns = format!(
            "dns: {{enable: true, enhanced-mode: fake-ip, nameserver: [{}]}}",
            RESOLVER.v4
        );
        let gateway = match who.peer() {
            Some(peer) => Running::Peer(stage.lab.fake_ip_peer_gateway(peer, &node)),
            None => stage.start_ours(&config(&[node], &dns)),
        };
        stage.first_route();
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
        let title = "From asking for a name to the first byte, 80 ms path, round trips";
        Ok(vec![
            (Measure::new(title, Target::Ratio(0.35)), mean),
            (
                Measure::plain("The slowest of six such flows at once, round trips"),
                trips.fold(0.0, f64::max),
            ),
        ])
    }
}

/// Each flow's wait, from its query to the first byte of the answer to its ClientHello.
fn page_load(stage: &Stage) -> Result<Vec<Duration>> {
    let together = Barrier::new(FLOWS);
    in_parallel(FLOWS, FLOWS, |_| {
        let name = format!("host-{:08x}.site.test", fastrand::u32(..));
        let (hello, socket) = (
            payload::client_hello(&name),
            stage.lab.lan.udp_for(ROUTER.v4),
        );
        let mut answer = [0; 512];
        together.wait();
        let start = Instant::now();
        socket.send_to(&dns_query(1, &name), (ROUTER.v4, 53))?;
        let length = socket.recv(&mut answer)?;
        let fake = Ipv4Addr::from(*answer[..length].last_chunk::<4>().context("no answer")?);
        ensure!(fake.octets()[..2] == [198, 18], "{fake} is no fake address");
        let mut stream = stage.lab.lan.connect((fake, Service::Echo.port()))?;
        stream.write_all(&hello)?;
        stream.read_exact(&mut [0])?;
        let wait = start.elapsed();
        stream.read_exact(&mut vec![0; hello.len() - 1])?;
        Ok(wait)
    })
}
