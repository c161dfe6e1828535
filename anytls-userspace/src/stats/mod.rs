//! The daemon's counters. Every view (BPF maps, `status`) is a snapshot of these.

mod histogram;
mod rates;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use anytls_common::stats::Stats;
use parking_lot::Mutex;
use portable_atomic::AtomicU64;

pub use histogram::Histogram;
pub use rates::{Rate, Rates};

#[derive(Debug, Default)]
pub struct Counters {
    pub pools: Gauge,
    pub sessions: Gauge,
    pub idle_sessions: Gauge,
    pub active_streams: Gauge,
    pub dials_in_flight: Gauge,
    pub buffered_bytes: Gauge,
    pub udp_flows: Gauge,
    pub dials: Total,
    pub dial_failures: Failures,
    pub streams: Total,
    pub stream_failures: Failures,
    pub stream_retries: Total,
    pub dead_sessions: Failures,
    pub bytes_up: Total,
    pub bytes_down: Total,
    pub udp_dropped: Total,
    pub flows_shed: Total,
    /// From the start of a dial to the end of its TLS handshake.
    pub dial_time: Histogram,
    /// From a client's first byte to the first one that a node brings back.
    pub first_byte_time: Histogram,
    /// Of `bytes_up` and `bytes_down`.
    pub rates: Rates,
}

impl Counters {
    pub fn snapshot(&self) -> Stats {
        let runtime = tokio::runtime::Handle::try_current();
        Stats {
            dialers: self.pools.get() as u64,
            sessions: self.sessions.get() as u64,
            idle_sessions: self.idle_sessions.get() as u64,
            active_streams: self.active_streams.get() as u64,
            dials: self.dials.get(),
            dial_failures: self.dial_failures.get(),
            streams: self.streams.get(),
            stream_failures: self.stream_failures.get(),
            bytes_up: self.bytes_up.get(),
            bytes_down: self.bytes_down.get(),
            dials_in_flight: self.dials_in_flight.get() as u64,
            dead_sessions: self.dead_sessions.get(),
            stream_retries: self.stream_retries.get(),
            buffered_bytes: self.buffered_bytes.get() as u64,
            udp_flows: self.udp_flows.get() as u64,
            udp_dropped: self.udp_dropped.get(),
            flows_shed: self.flows_shed.get(),
            tasks: runtime.map_or(0, |runtime| runtime.metrics().num_alive_tasks() as u64),
            pid: std::process::id().into(),
            updated_at: SystemTime::UNIX_EPOCH
                .elapsed()
                .map_or(0, |time| time.as_secs()),
        }
    }
}

/// A count that only grows.
#[derive(Debug, Default)]
pub struct Total(AtomicU64);

impl Total {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A count that only grows, kept by cause. Causes are the program's own words, so they are few.
#[derive(Debug, Default)]
pub struct Failures(Mutex<BTreeMap<&'static str, u64>>);

impl Failures {
    pub fn count(&self, cause: &'static str) {
        *self.0.lock().entry(cause).or_default() += 1;
    }

    pub fn get(&self) -> u64 {
        self.0.lock().values().sum()
    }

    pub fn by_cause(&self) -> BTreeMap<&'static str, u64> {
        self.0.lock().clone()
    }
}

/// A level that can be raised only by holding a [`Share`], so it cannot leak.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    pub fn hold(&self, amount: usize) -> Share {
        let mut share = Share {
            gauge: self.clone(),
            amount: 0,
        };
        share.set(amount);
        share
    }

    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// Part of a [`Gauge`], given back on drop.
#[derive(Debug)]
pub struct Share {
    gauge: Gauge,
    amount: usize,
}

impl Share {
    pub fn set(&mut self, amount: usize) {
        if amount != self.amount {
            // Wrapping addition also subtracts.
            self.gauge
                .0
                .fetch_add(amount.wrapping_sub(self.amount), Relaxed);
            self.amount = amount;
        }
    }

    pub fn gauge(&self) -> &Gauge {
        &self.gauge
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}
