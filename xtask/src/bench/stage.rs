//! The lab that contenders take turns in.

use std::fmt;
use std::net::{IpAddr, TcpStream};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};

use crate::lab::{
    Gateway, Lab, Node, ORIGIN, Peer, PeerGateway, PeerServer, Process, Route, Service, config,
    far, wait_for, wait_until,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Contender {
    Ours,
    SingBox,
    Mihomo,
}

pub struct Stage {
    pub server: PeerServer,
    pub lab: Lab,
    pub binary: PathBuf,
}

/// A contender at work on the router.
pub enum Running {
    Ours(Gateway),
    Peer(PeerGateway),
}

impl Stage {
    pub fn new(binary: &Path) -> Self {
        let lab = Lab::new();
        Self {
            server: lab.peer_server(Peer::SingBox),
            lab,
            binary: binary.to_owned(),
        }
    }

    /// Starts a fresh contender with its default settings.
    pub fn start(&self, who: Contender) -> Result<Running> {
        self.start_with(who, self.server.node())
    }

    /// Returns once it has carried a flow through the server.
    pub fn start_with(&self, who: Contender, node: Node) -> Result<Running> {
        let running = match who.peer() {
            Some(peer) => Running::Peer(self.lab.peer_gateway(peer, &node)),
            None => self.start_ours(&config(&[node], "")),
        };
        let route = self.first_route();
        ensure!(route == Route::Tunnel, "the first flow went {route:?}");
        Ok(running)
    }

    pub fn start_ours(&self, yaml: &str) -> Running {
        let gateway = self.lab.spawn_gateway_from(&self.binary, yaml, |_| {});
        Running::Ours(gateway.ready())
    }

    /// Waits for a flow to pass, as mihomo listens a moment before it serves.
    pub fn first_route(&self) -> Route {
        wait_for("a first flow", || self.lab.lan.route(ORIGIN.v4).ok())
    }

    /// Opens flows to the echo origin, 16 at a time.
    pub fn open_flows(&self, count: usize) -> Result<Vec<TcpStream>> {
        in_parallel(16, count, |origin| self.lab.lan.echo(origin))
    }

    /// Waits until the end of every flow has reached the echo origin, so that no contender
    /// leaves work for after the measurement.
    pub fn wait_for_closes(&self) {
        let filter = format!("-t state established sport {}", Service::Echo.port());
        wait_until("flows to end", || self.lab.internet.ss(&filter).is_empty());
    }
}

/// Does `work` for `count` origins in all. They vary, so that no client runs out of ports.
pub fn in_parallel<T: Send>(
    threads: usize,
    count: usize,
    work: impl Fn(IpAddr) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let taken = AtomicUsize::new(0);
    let worker = || {
        let origins = (10..50).cycle().map(|host| far(host).v4);
        let share = origins.take_while(|_| taken.fetch_add(1, Ordering::Relaxed) < count);
        share.map(&work).collect::<Result<Vec<T>>>()
    };
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        let mut all = Vec::new();
        for worker in workers {
            all.extend(worker.join().expect("a worker that does not panic")?);
        }
        Ok(all)
    })
}

impl Contender {
    pub fn peer(self) -> Option<Peer> {
        match self {
            Self::Ours => None,
            Self::SingBox => Some(Peer::SingBox),
            Self::Mihomo => Some(Peer::Mihomo),
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ours => "anytls-gateway",
            Self::SingBox => "sing-box",
            Self::Mihomo => "mihomo",
        })
    }
}

impl Running {
    /// The CPU seconds that it spends while `work` runs.
    pub fn cpu_for<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
        let before = self.cpu_time();
        let outcome = work()?;
        Ok((
            self.cpu_time().saturating_sub(before).as_secs_f64(),
            outcome,
        ))
    }

    pub fn rss_mib(&self) -> f64 {
        crate::publish::real(self.rss_kib()) / 1024.0
    }
}

impl Deref for Running {
    type Target = Process;

    fn deref(&self) -> &Process {
        match self {
            Self::Ours(gateway) => gateway,
            Self::Peer(gateway) => gateway,
        }
    }
}

impl Drop for Running {
    /// A killed gateway leaves its programs attached, where they would cost the next contender.
    fn drop(&mut self) {
        if let Self::Ours(gateway) = self
            && !std::thread::panicking()
        {
            gateway.stop();
            // Or the next turn would start with this one's last flows in its tables.
            gateway.cli(&["cleanup"]).expect("a stopped gateway");
        }
    }
}
