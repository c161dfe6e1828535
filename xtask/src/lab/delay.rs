//! A real path to the internet, for kernels with or without netem: delay, jitter, loss, a rate
//! with its queue, outages, and a middlebox that forgets.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::{Host, Lab, WAN};

/// The same in each direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub round_trip: Duration,
    /// The most that is added to a packet's delay. Packets stay in order.
    pub jitter: Duration,
    /// The share of packets that is lost.
    pub loss: f64,
    /// Bits a second.
    pub rate: Option<u32>,
    /// A packet that would wait longer than this for the rate is dropped.
    pub queue: Duration,
    pub down: bool,
    /// A TCP connection that has been silent for this long is dropped from then on.
    pub forgets_after: Option<Duration>,
}

/// The path that [`Lab::delay`] has laid. It stays until [`Self::remove`].
pub struct Wire {
    state: Arc<Mutex<State>>,
    ends: [Host; 2],
}

#[derive(Default)]
struct State {
    conditions: Conditions,
    bytes: u64,
    /// The last packet of each TCP connection, by its two ports.
    last_seen: HashMap<[u16; 2], Instant>,
}

impl Lab {
    /// From now on, IPv4 between the router and far addresses takes `round_trip`.
    pub fn delay(&self, round_trip: Duration) -> Wire {
        let wire = Wire {
            state: Arc::default(),
            ends: [self.router.clone(), self.internet.clone()],
        };
        wire.set(|it| it.round_trip = round_trip);
        let [near, far] = wire.ends.each_ref().map(open_tun);
        for ends in [[&near, &far], [&far, &near]] {
            let [from, to] = ends.map(|end| end.try_clone().expect("a spare descriptor"));
            self.runtime.spawn(carry(from, to, Arc::clone(&wire.state)));
        }
        let wan = WAN.v4;
        self.internet.ip(&format!(
            "link set {DEVICE} txqueuelen {PACKETS_IN_FLIGHT} up\nroute add {wan}/32 dev {DEVICE}"
        ));
        self.router.ip(&format!(
            "link set {DEVICE} txqueuelen {PACKETS_IN_FLIGHT} up
             route add 203.0.113.0/24 dev {DEVICE} src {wan} congctl cubic"
        ));
        wire
    }
}

impl Wire {
    /// Changes how it behaves from now on.
    pub fn set(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut lock(&self.state).conditions);
    }

    /// Loses every packet while `meanwhile` runs.
    pub fn outage(&self, meanwhile: impl FnOnce()) {
        self.set(|it| it.down = true);
        meanwhile();
        self.set(|it| it.down = false);
    }

    /// The bytes of all IP packets so far, in both directions.
    pub fn bytes(&self) -> u64 {
        lock(&self.state).bytes
    }

    /// Brings the perfect path back.
    pub fn remove(self) {
        for end in &self.ends {
            end.ip(&format!("link delete {DEVICE}"));
        }
    }
}

impl State {
    fn has_forgotten(&mut self, now: Instant, packet: &[u8]) -> bool {
        let (Some(limit), Some((ports, is_syn))) = (self.conditions.forgets_after, tcp(packet))
        else {
            return false;
        };
        let seen = self.last_seen.entry(ports).or_insert(now);
        let is_known = is_syn || now - *seen < limit;
        if is_known {
            *seen = now;
        }
        !is_known
    }
}

/// The ports of a TCP packet over IPv4, the lower one first, and whether it is a SYN.
fn tcp(packet: &[u8]) -> Option<([u16; 2], bool)> {
    let is_tcp = packet.first() == Some(&0x45) && packet.get(9) == Some(&6);
    let header = packet.get(20..34).filter(|_| is_tcp)?;
    let mut ports = [0, 2].map(|at| u16::from_be_bytes([header[at], header[at + 1]]));
    ports.sort_unstable();
    Some((ports, header[13] & 2 != 0))
}

impl Conditions {
    /// When a packet will arrive, unless it is lost. `free_at` is when the queue will be empty.
    fn arrival(&self, now: Instant, length: usize, free_at: &mut Instant) -> Option<Instant> {
        if self.down || fastrand::f64() < self.loss {
            return None;
        }
        let mut leaves = now;
        if let Some(rate) = self.rate {
            if *free_at > now + self.queue {
                return None;
            }
            leaves = now.max(*free_at) + Duration::from_secs(8 * length as u64) / rate;
            *free_at = leaves;
        }
        Some(leaves + self.round_trip / 2 + self.jitter.mul_f64(fastrand::f64()))
    }
}

#[expect(unsafe_code, reason = "tokio has no safe way to poll a device")]
async fn carry(from: File, mut to: File, state: Arc<Mutex<State>>) -> io::Result<()> {
    let (line, mut in_flight) = mpsc::channel::<(Instant, Vec<u8>)>(PACKETS_IN_FLIGHT);
    tokio::spawn(async move {
        while let Some((due, packet)) = in_flight.recv().await {
            sleep_until(due).await;
            // A packet that the other end has no room for is lost, as on any network.
            let _ = to.write(&packet);
        }
    });
    // SAFETY: a `File` keeps its one descriptor open until it is dropped.
    let from = unsafe { AsyncFd::register(from) }?;
    let (mut packet, mut free_at) = ([0; 2048], Instant::now());
    loop {
        let reading = from.async_io(Interest::READABLE, |mut tun| tun.read(&mut packet));
        let length = reading.await?;
        let mut state = lock(&state);
        state.bytes += length as u64;
        let now = Instant::now();
        if !state.has_forgotten(now, &packet[..length])
            && let Some(due) = state.conditions.arrival(now, length, &mut free_at)
        {
            let _ = line.try_send((due, packet[..length].to_vec()));
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

#[expect(unsafe_code, reason = "a tun device is made by an ioctl")]
fn open_tun(host: &Host) -> File {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let tun = host.run(|| options.open("/dev/net/tun"));
    let tun = tun.expect("a kernel with tun devices");

    // A `struct ifreq`: the name, then the flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    let flags = i16::try_from(libc::IFF_TUN | libc::IFF_NO_PI).expect("short flags");
    request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, which is the size of `request`.
    let result = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    nix::errno::Errno::result(result).expect("a new tun device");
    tun
}

const DEVICE: &str = "far0";
const PACKETS_IN_FLIGHT: usize = 16_384;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_are_paced_queued_delayed_and_lost() {
        let mut conditions = Conditions {
            round_trip: Duration::from_millis(100),
            rate: Some(1_000_000),
            queue: Duration::from_millis(25),
            ..Conditions::default()
        };
        let now = Instant::now();
        let send = |conditions: Conditions, count| {
            let mut free_at = now;
            let arrivals = (0..count).filter_map(|_| conditions.arrival(now, 1250, &mut free_at));
            arrivals
                .map(|at| (at - now).as_millis())
                .collect::<Vec<_>>()
        };
        assert_eq!(send(conditions, 10), [60, 70, 80]);

        fastrand::seed(1);
        (conditions.rate, conditions.loss, conditions.jitter) =
            (None, 0.1, Duration::from_millis(10));
        let delays = send(conditions, 1000);
        assert!((870..930).contains(&delays.len()));
        assert_eq!(
            (delays.iter().min(), delays.iter().max()),
            (Some(&50), Some(&59))
        );
        conditions.down = true;
        assert_eq!(send(conditions, 10).len(), 0);
    }
}
