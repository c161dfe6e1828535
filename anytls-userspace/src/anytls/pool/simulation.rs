//! Random opens, closes, cancellations, faults and reloads, with every count checked at each step.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use super::queues::Kind;
use super::state::{Charge, MAX_STREAMS, PoolState, Stage};
use super::{Patience, Pool};
use crate::anytls::testing::{Client, Connection, Mood, Opening, Server, node, pass, port};
use crate::anytls::transport::Path;
use crate::config::PoolOptions;
use crate::flow::Sharing;
use crate::stats::Counters;

const SEEDS: u64 = 40;
const STEPS: usize = 400;

struct World {
    rng: Rng,
    server: Arc<Server>,
    counters: Arc<Counters>,
    /// The last is current; the others are retired.
    pools: Vec<Arc<Pool>>,
    clients: Vec<Client>,
    requests: Vec<Vec<u8>>,
    echoes: usize,
    /// Steps at which some TCP or UDP streams shared a session.
    shared: [usize; 2],
}

impl World {
    fn reload(&mut self) {
        let options = PoolOptions {
            max_sessions: self.rng.choice([1, 3, 8, 512]).unwrap(),
            min_idle: self.rng.choice([None, Some(0), Some(2)]).unwrap(),
            reuse: self.rng.u8(..5) > 0,
            ..PoolOptions::default()
        };
        self.pools.iter().for_each(|pool| pool.retire());
        self.pools.push(Arc::new(Pool::new(
            Arc::new(node("simulated", options)),
            self.server.clone(),
            self.counters.clone(),
        )));
    }

    fn pool(&self) -> &Arc<Pool> {
        self.pools.last().unwrap()
    }

    async fn open(&mut self, port: u16) {
        let patience = self.rng.choice([Patience::Full, Patience::Brief]).unwrap();
        let kinds = [None, None, Some(Sharing::Alone), Some(Sharing::Small)];
        let opening = Opening {
            port,
            patience,
            device: self.rng.u8(..3),
            udp: self.rng.choice(kinds).unwrap(),
        };
        let mut client = Client::open_as(self.pool().clone(), opening);
        let request = format!("request {:05}", self.requests.len()).into_bytes();
        client.send(&request).await;
        let mut reply = vec![0; request.len()];
        if port == port::ECHO
            && matches!(
                timeout(Duration::from_millis(50), client.io.read_exact(&mut reply)).await,
                Ok(Ok(_))
            )
        {
            assert_eq!(reply, request, "bytes crossed between streams");
            self.echoes += 1;
        }
        self.requests.push(request);
        self.clients.push(client);
    }

    fn spoil_wire(&mut self) {
        let wire = &mut *self.server.wire.lock();
        wire.round_trip = Duration::from_millis(self.rng.choice([0, 10, 300]).unwrap());
        wire.jitter = wire.round_trip / 4;
        wire.loss = self.rng.choice([0.0, 0.02, 0.1]).unwrap();
        wire.rate = self.rng.choice([None, Some(1_000_000)]).unwrap();
        wire.down = self.rng.u8(..3) == 0;
    }

    fn mend(&self) {
        self.server.set(Mood::Well);
        self.server.script.lock().limit = None;
        let wire = &mut *self.server.wire.lock();
        (wire.down, wire.loss, wire.round_trip, wire.jitter) =
            (false, 0.0, Duration::ZERO, Duration::ZERO);
    }

    async fn step(&mut self) {
        let client = self.rng.choice(0..self.clients.len());
        let connection = self
            .rng
            .choice(0..self.server.script.lock().connections.len());
        match (self.rng.u8(..100), client, connection) {
            (0..25, ..) => self.open(port::ECHO).await,
            (25..40, ..) => {
                let port = self.rng.u16(port::SLOW_DIAL..=port::DEAD_PEER);
                self.open(port).await;
            }
            (40..55, Some(index), _) => drop(self.clients.swap_remove(index)),
            (55..63, Some(index), _) => self.clients.swap_remove(index).task.abort(),
            (63..67, Some(index), _) => drop(self.clients[index].io.shutdown().await),
            (67..71, _, Some(index)) => self.server.script.lock().connections[index].hang_up(),
            (71..75, _, Some(index)) => {
                self.server.script.lock().connections[index].drop_silently();
            }
            (75, ..) => self.server.each(Connection::hang_up),
            (76, ..) => self.server.each(Connection::drop_silently),
            (77..79, ..) => {
                let moods = [
                    Mood::V1,
                    Mood::Unreachable,
                    Mood::BlackHole,
                    Mood::WrongPassword,
                    Mood::Alerting,
                    Mood::Frozen,
                    Mood::EchoesIdZero,
                    Mood::NeverEchoes,
                ];
                self.server.set(self.rng.choice(moods).unwrap());
            }
            (79..85, ..) => self.mend(),
            (89..91, ..) => self.spoil_wire(),
            (91, ..) => self.server.script.lock().limit = Some(self.rng.usize(1..8)),
            (85..87, ..) => self.reload(),
            (87, ..) => {
                self.server.script.lock().path =
                    self.rng.choice([Path::Same, Path::Moved, Path::Lost]);
                self.pools.iter().for_each(|pool| pool.network_changed());
            }
            (88, ..) if self.pools.len() > 1 => self.pools[0].close().await,
            _ => pass(self.rng.choice([1, 30, 400, 3000, 20_000]).unwrap()).await,
        }
        pass(1).await;
    }

    fn check(&mut self) {
        let (mut total, mut idle, mut streams, mut dials, mut waiting) = (0, 0, 0, 0, 0);
        for pool in &self.pools {
            let state = &pool.driver.state.lock();
            check_shares(state, pool.node().pool.max_sessions);
            for (id, session) in &state.sessions {
                let listed = state.idle.iter().filter(|idle| *idle == id).count();
                match session.stage {
                    Stage::Idle { .. } => {
                        assert_eq!((session.streams, listed, state.retired), (0, 1, false));
                    }
                    Stage::Active => assert!(
                        (1..=MAX_STREAMS).contains(&session.streams)
                            && listed == 0
                            && !state.retired
                    ),
                    Stage::Closing => assert_eq!(listed, 0),
                }
                streams += session.streams;
                if session.streams > 1 {
                    self.shared[usize::from(state.queues[session.queue].kind != Kind::Tcp)] += 1;
                }
            }
            total += state.sessions.len();
            idle += state.idle.len();
            dials += state.dialing;
            waiting += state.queues.waiting();
        }
        let counted = self.counters.snapshot();
        let expected = [self.pools.len(), total, idle, streams, dials].map(|count| count as u64);
        assert_eq!(
            [
                counted.dialers,
                counted.sessions,
                counted.idle_sessions,
                counted.active_streams,
                counted.dials_in_flight
            ],
            expected
        );
        assert_eq!(total, self.server.open());
        // Each flow's task holds its pool.
        let flows: usize = self
            .pools
            .iter()
            .map(|pool| Arc::strong_count(pool) - 1)
            .sum();
        assert!(streams + waiting <= flows);
    }
}

/// The books of the queues, and the rule that no flow waits while a session could take it.
fn check_shares(state: &PoolState, max_sessions: usize) {
    let count = |charge| {
        state
            .sessions
            .values()
            .filter(|it| it.charge == charge)
            .count()
    };
    assert_eq!(
        (count(Charge::Queue), count(Charge::Surplus)),
        (state.queues.sessions(), state.surplus)
    );
    assert!(state.sessions.len() - state.surplus + state.dialing <= max_sessions);
    assert!(state.surplus <= max_sessions);
    assert!(
        state
            .sessions
            .values()
            .all(|it| it.streams == 0 || it.charge != Charge::Pool)
    );

    let now = Instant::now();
    for id in state.queues.with_waiters() {
        let queue = &state.queues[id];
        let own = || {
            state
                .sessions
                .values()
                .filter(|it| it.charge == Charge::Queue && it.queue == id)
        };
        assert_eq!(own().count(), queue.sessions);
        assert!(
            queue
                .waiters
                .iter()
                .all(|waiter| waiter.deadline + Duration::from_millis(2) > now)
        );
        if state.queues.allowance(id, state.capacity()) > 0 {
            assert!(
                !state
                    .idle
                    .iter()
                    .any(|idle| state.sessions[idle].state.takes_flows())
            );
        } else {
            assert!(!own().any(|it| it.stage == Stage::Active
                && !it.state.is_late()
                && it.streams < MAX_STREAMS));
        }
    }
}

/// Returns how many flows worked, and how often TCP and UDP streams shared a session.
async fn simulate(seed: u64) -> [usize; 3] {
    // The pool's own jitter comes from the thread's generator.
    fastrand::seed(seed);
    let (server, counters) = (Arc::default(), Arc::default());
    let mut world = World {
        rng: Rng::with_seed(seed),
        server,
        counters,
        pools: Vec::new(),
        clients: Vec::new(),
        requests: Vec::new(),
        echoes: 0,
        shared: [0; 2],
    };
    world.reload();
    for _ in 0..STEPS {
        world.step().await;
        world.check();
    }

    // Whatever has happened, it must all come right with no help.
    world.mend();
    world.clients.clear();
    pass(45 * 60_000).await;
    world.check();
    let left = world.counters.snapshot();
    assert_eq!(
        (
            left.sessions,
            left.active_streams,
            left.dials_in_flight,
            left.buffered_bytes
        ),
        (0, 0, 0, 0)
    );
    assert!(
        world
            .pools
            .iter()
            .all(|pool| pool.driver.tasks.is_empty() && Arc::strong_count(pool) == 1)
    );
    Client::open(world.pool().clone(), port::ECHO, Patience::Full)
        .echo(b"and it still works")
        .await;

    let mut received = world
        .server
        .map(|connection| connection.frames.lock().clone())
        .concat();
    // A datagram has its address in front.
    received.retain(|frame| frame.payload.windows(7).any(|part| part == b"request"));
    received.sort_by(|a, b| a.payload.cmp(&b.payload));
    assert!(
        received
            .windows(2)
            .all(|pair| pair[0].payload != pair[1].payload),
        "a request was sent twice"
    );
    [world.echoes, world.shared[0], world.shared[1]]
}

#[test]
fn counts_hold_at_every_step_and_end_at_zero() {
    let mut totals = [0; 3];
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let counts = runtime.block_on(simulate(seed));
        totals = [0, 1, 2].map(|index| totals[index] + counts[index]);
    }
    assert!(
        totals.iter().all(|total| *total > 1000),
        "little was tested: {totals:?}"
    );
}
