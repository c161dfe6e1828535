//! A path with delay, jitter, loss, a rate, a queue and outages, and TCP's way of getting bytes
//! across it: retransmissions that back off, acknowledgements and keepalives.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::mpsc::{Sender, channel};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

/// The bytes that are sent, or lost, together.
const SEGMENT: usize = 16 * 1024;
/// Segments in flight on a path that has a delay.
const WINDOW: usize = 32;
const MIN_RETRANSMISSION: Duration = Duration::from_millis(200);
const MAX_RETRANSMISSION: Duration = Duration::from_mins(2);
const MAX_RETRANSMISSIONS: u32 = 15;
const KEEPALIVE_AFTER: Duration = Duration::from_secs(25);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);
const MAX_KEEPALIVES: u32 = 60;

/// All the connections of a server share one. The default is perfect.
#[derive(Clone, Copy, Default)]
pub struct Wire {
    pub round_trip: Duration,
    /// The most that is added to the delay each way.
    pub jitter: Duration,
    /// The share of segments that is lost each way.
    pub loss: f32,
    /// Bytes a second each way.
    pub rate: Option<u32>,
    /// How far ahead of the rate a sender gets.
    pub queue: Duration,
    pub down: bool,
    /// When each direction will have sent what it holds.
    free_at: [Option<Instant>; 2],
}

/// What a test can see and do of one connection.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "each varies independently")]
pub struct Link {
    /// The path drops everything of this connection, as a NAT does that has forgotten it.
    pub dropped: bool,
    /// The size of each write, which TLS would make a record.
    pub records: Vec<usize>,
    pub closed: bool,
    /// How often the session has looked for bytes, which it does each time that it wakes.
    pub reads: usize,
    pub timed_out: bool,
    /// When the client's side last received anything.
    pub heard: Option<Instant>,
    /// Its retransmissions or keepalives are going unanswered.
    pub ignored: bool,
    acknowledged: u64,
    /// Acknowledgements on their way back: when they arrive, and for how many bytes.
    acknowledgements: VecDeque<(Instant, u64)>,
}

impl Link {
    pub fn acknowledged(&mut self) -> u64 {
        let now = Instant::now();
        while let Some((_, bytes)) = self.acknowledgements.pop_front_if(|(at, _)| *at <= now) {
            self.acknowledged += bytes;
        }
        self.acknowledged
    }

    fn hear(&mut self) {
        (self.heard, self.ignored) = (Some(Instant::now()), false);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Up,
    Down,
}

/// Returns the client's and the server's end of a new connection.
pub fn connect(wire: Arc<Mutex<Wire>>, link: Arc<Mutex<Link>>) -> (DuplexStream, DuplexStream) {
    let ((client, near), (far, server)) = (tokio::io::duplex(SEGMENT), tokio::io::duplex(SEGMENT));
    let ((from_client, to_client), (from_server, to_server)) =
        (tokio::io::split(near), tokio::io::split(far));
    link.lock().hear();
    tokio::spawn(async move {
        let tcp = Tcp { wire, link };
        let down = async {
            tcp.carry(Direction::Down, from_server, to_client).await;
            pending::<()>().await;
        };
        tokio::select! {
            biased;
            () = tcp.carry(Direction::Up, from_client, to_server) => {}
            () = down => {}
        }
    });
    (client, server)
}

struct Tcp {
    wire: Arc<Mutex<Wire>>,
    link: Arc<Mutex<Link>>,
}

impl Tcp {
    async fn carry(
        &self,
        direction: Direction,
        from: ReadHalf<DuplexStream>,
        mut to: WriteHalf<DuplexStream>,
    ) {
        let window = if self.wire.lock().round_trip.is_zero() {
            1
        } else {
            WINDOW
        };
        let (sender, mut in_flight) = channel::<(Instant, Vec<u8>)>(window);
        let deliver = async {
            while let Some((arrival, bytes)) = in_flight.recv().await {
                wait_until(arrival).await;
                // A write to an end that has closed is lost, and the close is on its way back.
                if bytes.is_empty() {
                    let _ = to.shutdown().await;
                } else {
                    let _ = to.write_all(&bytes).await;
                }
                let back = Instant::now() + self.wire.lock().round_trip / 2;
                let link = &mut *self.link.lock();
                if direction == Direction::Up {
                    link.acknowledgements.push_back((back, bytes.len() as u64));
                }
                link.heard = Some(Instant::now());
            }
        };
        tokio::join!(self.send(direction, from, sender), deliver);
    }

    /// Sends segments up to an empty one, which is the end of the stream.
    async fn send(
        &self,
        direction: Direction,
        mut from: ReadHalf<DuplexStream>,
        sender: Sender<(Instant, Vec<u8>)>,
    ) -> Option<()> {
        loop {
            let mut bytes = Vec::with_capacity(SEGMENT);
            if direction == Direction::Up {
                self.keep_alive_until_read(&mut from, &mut bytes).await?;
            } else {
                from.read_buf(&mut bytes).await.ok()?;
            }
            let is_end = bytes.is_empty();
            let arrival = self.transmit(direction, bytes.len()).await?;
            sender.send((arrival, bytes)).await.ok()?;
            if is_end {
                return None;
            }
        }
    }

    async fn keep_alive_until_read(
        &self,
        from: &mut ReadHalf<DuplexStream>,
        bytes: &mut Vec<u8>,
    ) -> Option<usize> {
        let mut unanswered = 0;
        while unanswered < MAX_KEEPALIVES {
            let heard = self.link.lock().heard?;
            let due = (heard + KEEPALIVE_AFTER).max(Instant::now() + KEEPALIVE_INTERVAL);
            if let Ok(read) = timeout_at(due, from.read_buf(bytes)).await {
                return read.ok();
            }
            if self.link.lock().heard != Some(heard) {
                unanswered = 0;
                self.link.lock().ignored = false;
            } else if self.is_cut() {
                unanswered += 1;
                self.link.lock().ignored = true;
            } else {
                unanswered = 0;
                self.link.lock().hear();
            }
        }
        self.link.lock().timed_out = true;
        None
    }

    fn is_cut(&self) -> bool {
        let down = self.wire.lock().down;
        down || self.link.lock().dropped
    }

    /// Repeats a segment until it gets through. Returns when it will arrive.
    async fn transmit(&self, direction: Direction, length: usize) -> Option<Instant> {
        let wire = *self.wire.lock();
        let mut tries = 0;
        while self.is_cut() || fastrand::f32() < wire.loss {
            if direction == Direction::Up {
                let link = &mut *self.link.lock();
                link.ignored |= tries >= 2;
                link.timed_out = tries == MAX_RETRANSMISSIONS;
                if link.closed || link.timed_out {
                    return None;
                }
            }
            let wait = (MIN_RETRANSMISSION + wire.round_trip) * (1 << tries.min(10));
            sleep(wait.min(MAX_RETRANSMISSION)).await;
            tries += 1;
        }
        if direction == Direction::Up {
            self.link.lock().hear();
        }
        let mut leaves = Instant::now();
        if let Some(rate) = wire.rate {
            let free_at = &mut self.wire.lock().free_at[direction as usize];
            leaves =
                leaves.max(free_at.unwrap_or(leaves)) + Duration::from_secs(length as u64) / rate;
            *free_at = Some(leaves);
        }
        let waits = leaves - Instant::now();
        wait_until(Instant::now() + waits.saturating_sub(wire.queue)).await;
        Some(leaves + wire.round_trip / 2 + wire.jitter.mul_f32(fastrand::f32()))
    }
}

/// Even a sleep that is already over takes a tick of the clock.
async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}
