//! Long paths with loss and outages, and a busy home. Each turn has a lab and a wire of its own.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::thread::{ScopedJoinHandle, scope, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::results::{Measure, Readings, Target};
use super::stage::{Contender, Running, Stage, in_parallel};
use crate::lab::{ORIGIN, Service, Wire, echo_on, on_lan, payload};
use crate::publish::real;

/// In seconds.
const OUTAGES: [(u64, &str); 4] = [
    (5, "Of 50 connections, lost in an outage of 5 s"),
    (15, "Lost in an outage of 15 s"),
    (30, "Lost in an outage of 30 s"),
    (120, "Lost in an outage of 120 s"),
];
const LOSSES: [(f64, [&str; 2]); 3] = [
    (
        0.0,
        [
            "250 ms, no loss: first byte, ms",
            "250 ms, no loss: goodput, Mbit/s",
        ],
    ),
    (
        0.02,
        ["2% loss: first byte, ms", "2% loss: goodput, Mbit/s"],
    ),
    (
        0.1,
        ["10% loss: first byte, ms", "10% loss: goodput, Mbit/s"],
    ),
];
/// A port of the origin that drops every packet.
const DEAD_PORT: u16 = 9;

/// Outages and idle connections only wait, so they all run beside the other cases. Of those, the
/// ones that need the CPU take turns.
pub fn run(
    binary: &Path,
    contenders: &[Contender],
    rounds: u8,
    note: &mut dyn FnMut(Contender, Result<Readings>),
) {
    let turns = |rounds| (0..rounds).flat_map(|_| contenders.iter().copied());
    let fewer = rounds.div_ceil(3);
    scope(|scope| {
        let (setting_up, all_set_up) = channel();
        let mut waiting = Vec::new();
        for who in turns(fewer) {
            for case in OUTAGES {
                let setting_up = setting_up.clone();
                waiting.push((
                    who,
                    scope.spawn(move || outage(binary, who, case, setting_up)),
                ));
            }
            let setting_up = setting_up.clone();
            waiting.push((who, scope.spawn(move || idle(binary, who, setting_up))));
        }
        drop(setting_up);
        // Nothing is sent, so this returns when every turn has dropped its sender.
        let _ = all_set_up.recv();

        for case in (0..fewer).flat_map(|_| LOSSES) {
            let start = |who| (who, scope.spawn(move || loss(binary, who, case)));
            for (who, turn) in turns(1).map(start).collect::<Vec<_>>() {
                note(who, finish(turn));
            }
        }
        turns(rounds).for_each(|who| note(who, burst(binary, who)));
        turns(fewer).for_each(|who| note(who, noisy_neighbour(binary, who)));
        for (who, turn) in waiting {
            note(who, finish(turn));
        }
    });
}

/// A contender at work over a wire.
struct Far {
    gateway: Running,
    wire: Wire,
    stage: Stage,
}

impl Far {
    fn start(binary: &Path, who: Contender, milliseconds: u64) -> Result<Self> {
        let stage = Stage::new(binary);
        let wire = stage.lab.delay(Duration::from_millis(milliseconds));
        let gateway = stage.start(who)?;
        // Lets the first flow's session become free, and any spares be dialled.
        sleep(Duration::from_secs(2));
        Ok(Self {
            gateway,
            wire,
            stage,
        })
    }

    /// Opens flows at once. Returns when the last had the answer to its ClientHello, in ms.
    fn page(&self, flows: usize) -> f64 {
        let together = Barrier::new(flows);
        let waits = in_parallel(flows, flows, |origin| {
            let hello = payload::client_hello("site.test");
            together.wait();
            Ok(milliseconds(|| {
                let mut stream = self.stage.lab.lan.connect((origin, Service::Echo.port()))?;
                stream.write_all(&hello)?;
                Ok(stream.read_exact(&mut vec![0; hello.len()])?)
            }))
        });
        waits.map_or(f64::INFINITY, |waits| percentile(waits, 100))
    }
}

fn outage(
    binary: &Path,
    who: Contender,
    (seconds, title): (u64, &'static str),
    setting_up: Sender<()>,
) -> Result<Readings> {
    let far = Far::start(binary, who, 200)?;
    let (idle, active) = (far.stage.open_flows(40)?, far.stage.open_flows(10)?);
    drop(setting_up);
    // TCP's next retransmission may be as far away again as the outage was long.
    let patience = Duration::from_secs(2 * seconds + 30);
    let lost = scope(|scope| {
        let talks = scope.spawn(|| count_lost(active, 20, patience));
        sleep(Duration::from_secs(1));
        far.wire.outage(|| sleep(Duration::from_secs(seconds)));
        count_lost(idle, 1, patience) + finish(talks)
    });
    Ok(vec![(lowest(title), real(lost))])
}

/// Has all flows echo at once, each `echoes` times. Returns how many of them fail.
fn count_lost(flows: Vec<TcpStream>, echoes: usize, patience: Duration) -> usize {
    let talk = |mut flow: TcpStream| {
        flow.set_read_timeout(Some(patience))?;
        (0..echoes).try_for_each(|_| echo_on(&mut flow, 100))
    };
    scope(|scope| {
        let talks = flows
            .into_iter()
            .map(|flow| scope.spawn(move || talk(flow)));
        let talks: Vec<_> = talks.collect();
        talks.into_iter().map(finish).filter(Result::is_err).count()
    })
}

fn loss(
    binary: &Path,
    who: Contender,
    (loss, [first_byte, goodput]): (f64, [&'static str; 2]),
) -> Result<Readings> {
    const FLOWS: usize = 8;
    const LASTS: Duration = Duration::from_secs(25);
    let far = Far::start(binary, who, 250)?;
    far.wire
        .set(|it| (it.loss, it.rate, it.queue) = (loss, Some(20_000_000), it.round_trip));
    let waits = (0..21).map(|_| {
        // Every contender gets the time to free the last flow's session.
        sleep(Duration::from_millis(100));
        far.page(1)
    });
    let wait = percentile(waits.collect(), 50);

    let (start, lan) = (Instant::now(), &far.stage.lab.lan);
    let received = in_parallel(FLOWS, FLOWS, |origin| {
        let mut download = lan.start_download(origin, 1, 1 << 40)?;
        let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
        while let Some(left) = LASTS.checked_sub(start.elapsed())
            && download.set_read_timeout(Some(left)).is_ok()
            && let Ok(length @ 1..) = download.read(&mut buffer)
        {
            total += length;
        }
        Ok(total)
    })?;
    let megabits = real(received.iter().sum::<usize>()) * 8e-6;
    Ok(vec![
        (lowest(first_byte), wait),
        (
            Measure::new(goodput, Target::NearHighestPeer),
            megabits / LASTS.as_secs_f64(),
        ),
    ])
}

fn burst(binary: &Path, who: Contender) -> Result<Readings> {
    let title = "300 ms, 100 connections at once: the last answer, ms";
    Ok(vec![(
        lowest(title),
        Far::start(binary, who, 300)?.page(100),
    )])
}

fn noisy_neighbour(binary: &Path, who: Contender) -> Result<Readings> {
    let far = Far::start(binary, who, 200)?;
    let (lab, stop) = (&far.stage.lab, AtomicBool::new(false));
    lab.internet.nft(&format!(
        "table ip dead {{ chain c {{ type filter hook input priority 0; tcp dport {DEAD_PORT} drop; }}; }}"
    ));
    lab.lan.add_address("eth0", on_lan(3));
    let mut terminal = lab.lan.echo(ORIGIN.v4)?;
    let dial_dead_peers = || -> Result<()> {
        let (mut dials, start) = (VecDeque::new(), Instant::now());
        for count in (0..).take_while(|_| !stop.load(Relaxed)) {
            sleep((Duration::from_millis(10) * count).saturating_sub(start.elapsed()));
            let socket = lab
                .lan
                .run(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
            socket.bind(&SocketAddr::new(on_lan(3).v4, 0).into())?;
            let peer = SocketAddr::new(ORIGIN.v4, DEAD_PORT).into();
            if socket
                .connect_timeout(&peer, Duration::from_secs(1))
                .is_ok()
            {
                let _ = socket.send(b"\x13BitTorrent protocol");
            }
            dials.push_front(socket);
            dials.truncate(1000);
        }
        Ok(())
    };
    let (pages, keys) = scope(|scope| {
        let noise = scope.spawn(dial_dead_peers);
        sleep(Duration::from_secs(5));
        let delays = (0..20).map(|_| (far.page(6), milliseconds(|| echo_on(&mut terminal, 1))));
        let delays: (Vec<f64>, Vec<f64>) = delays.unzip();
        stop.store(true, Relaxed);
        finish(noise).map(|()| delays)
    })?;
    let title = "200 ms, a neighbour dials 100 dead peers a second: a page at p95, ms";
    Ok(vec![
        (lowest(title), percentile(pages, 95)),
        (
            lowest("A keystroke beside it at p95, ms"),
            percentile(keys, 95),
        ),
    ])
}

fn idle(binary: &Path, who: Contender, setting_up: Sender<()>) -> Result<Readings> {
    const LASTS: Duration = Duration::from_secs(150);
    const FLOWS: usize = 300;
    let far = Far::start(binary, who, 20)?;
    far.wire
        .set(|it| it.forgets_after = Some(Duration::from_secs(30)));
    let flows = far.stage.open_flows(FLOWS)?;
    drop(setting_up);
    // By then, sessions that only the opening needed have expired.
    sleep(Duration::from_secs(65));
    let (bytes, woken) = (far.wire.bytes(), wake_ups(&far.gateway));
    sleep(LASTS);
    let rate = |count: u64| real(count) / LASTS.as_secs_f64();
    let costs = [
        rate(far.wire.bytes() - bytes) * 0.0864,
        rate(wake_ups(&far.gateway).saturating_sub(woken)),
    ];
    let lost = count_lost(flows, 1, Duration::from_secs(10));
    // Letting them all die costs nothing, and is no yardstick for keeping them.
    let measures = if lost < FLOWS {
        [
            lowest("Keeping them: MB a day"),
            lowest("Keeping them: wake-ups a second"),
        ]
    } else {
        [
            Measure::plain("Losing them all: MB a day"),
            Measure::plain("Losing them all: wake-ups a second"),
        ]
    };
    let title = "300 silent connections, lost to a middlebox that forgets after 30 s";
    let costs = measures.into_iter().zip(costs);
    Ok([(lowest(title), real(lost))]
        .into_iter()
        .chain(costs)
        .collect())
}

fn wake_ups(gateway: &Running) -> u64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", gateway.pid()))
        .into_iter()
        .flatten();
    let counts = threads.filter_map(|thread| {
        let status = std::fs::read_to_string(thread.ok()?.path().join("status")).ok()?;
        let mut lines = status.lines();
        lines.find_map(|line| {
            line.strip_prefix("voluntary_ctxt_switches:\t")?
                .parse::<u64>()
                .ok()
        })
    });
    counts.sum()
}

fn finish<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().expect("a thread that does not panic")
}

fn lowest(title: &'static str) -> Measure {
    Measure::new(title, Target::NearLowestPeer)
}

/// Work that fails counts as slower than any other.
fn milliseconds(work: impl FnOnce() -> Result<()>) -> f64 {
    let start = Instant::now();
    work().map_or(f64::INFINITY, |()| start.elapsed().as_secs_f64() * 1e3)
}

fn percentile(mut values: Vec<f64>, percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * percent).div_ceil(100) - 1]
}
