//! The gateway's levels: over time, and at rest.

use std::time::{Duration, Instant};

use super::rig::{Rig, Servers};
use crate::lab::patience;
use crate::publish::real;

pub struct Timeline {
    start: Instant,
    pub samples: Vec<Sample>,
    /// When each fault began.
    pub faults: Vec<f64>,
}

pub struct Sample {
    pub seconds: f64,
    pub rss_mib: f64,
    pub descriptors: f64,
    pub sessions: f64,
}

impl Timeline {
    pub fn start() -> Self {
        Self {
            start: Instant::now(),
            samples: Vec::new(),
            faults: Vec::new(),
        }
    }

    pub fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub fn mark_fault(&mut self) {
        self.faults.push(self.now());
    }

    /// Takes one sample a second at most.
    pub fn sample(&mut self, rig: &Rig) {
        let seconds = self.now();
        if self
            .samples
            .last()
            .is_none_or(|last| seconds >= last.seconds + 1.0)
        {
            self.samples.push(Sample {
                seconds,
                rss_mib: real(rig.gateway.rss_kib()) / 1024.0,
                descriptors: real(rig.gateway.descriptors()),
                sessions: real(rig.lab.router.bpf_stat("sessions")),
            });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rest {
    pub rss_kib: u64,
    pub descriptors: u64,
    pub tasks: u64,
    pub dialers: u64,
    pub sessions: u64,
    /// Established sockets to the servers, by `ss`.
    pub sockets: u64,
    pub close_wait: u64,
    /// Streams, UDP flows and dials.
    pub unfinished: u64,
    pub buffered_bytes: u64,
}

impl Rest {
    /// Waits until only spares are left and nothing moves. If that never happens, the last
    /// reading is returned for the checks to fail on.
    pub fn wait(rig: &Rig, timeline: &mut Timeline) -> Self {
        let deadline = Instant::now() + 3 * patience();
        let mut readings = Vec::new();
        loop {
            timeline.sample(rig);
            let now = Self::read(rig);
            readings.push(now);
            let calm = now.unfinished == 0 && now.sessions == Servers::SPARES * now.dialers;
            if calm && readings.ends_with(&[now; 5]) || Instant::now() > deadline {
                return now;
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    /// Reads the BPF map, as asking `status` would itself take a task and a descriptor.
    fn read(rig: &Rig) -> Self {
        let router = &rig.lab.router;
        let stats = &router.bpf_map("anytls_stats")[0]["value"];
        let stat = |name: &str| stats[name].as_u64().expect("a counter of that name");
        let sockets = rig
            .endpoints
            .map(|server| router.connections_to(server).len() as u64);
        Self {
            rss_kib: rig.gateway.rss_kib(),
            descriptors: rig.gateway.descriptors() as u64,
            tasks: stat("tasks"),
            dialers: stat("dialers"),
            sessions: stat("sessions"),
            sockets: sockets.iter().sum(),
            close_wait: rig.gateway.sockets_in("close-wait").len() as u64,
            unfinished: stat("active_streams") + stat("udp_flows") + stat("dials_in_flight"),
            buffered_bytes: stat("buffered_bytes"),
        }
    }
}
