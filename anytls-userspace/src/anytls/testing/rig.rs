//! A pool and its server.

use std::sync::Arc;
use std::time::Duration;

use super::client::{Client, Opening};
use super::server::{Server, port};
use crate::anytls::Pool;
use crate::config::{self, Node, PoolOptions};
use crate::stats::Counters;

/// The shortest thing that passes for a ClientHello.
pub const HELLO: &[u8] = b"\x16\x03\x01\x00\x05\x01abcd";

pub fn node(name: &str, pool: PoolOptions) -> Node {
    let yaml = format!("lan: {{interfaces: [lan]}}\nproxies: ['anytls://secret@192.0.2.1#{name}']");
    let loaded = config::parse(&yaml, std::path::Path::new("")).unwrap();
    Node {
        pool,
        ..loaded.config.nodes[0].clone()
    }
}

pub async fn pass(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

pub struct Rig {
    pub pool: Arc<Pool>,
    pub server: Arc<Server>,
    pub counters: Arc<Counters>,
}

impl Rig {
    pub fn new(adjust: impl FnOnce(&mut PoolOptions)) -> Self {
        // The pool's jitter and the wire's loss come from the thread's generator.
        fastrand::seed(13);
        let mut options = PoolOptions::default();
        adjust(&mut options);
        let (server, counters) = (Arc::<Server>::default(), Arc::<Counters>::default());
        let pool = Arc::new(Pool::new(
            Arc::new(node("test", options)),
            server.clone(),
            counters.clone(),
        ));
        Self {
            pool,
            server,
            counters,
        }
    }

    /// With no spares, so that every session is there for a flow.
    pub fn lean(max_sessions: usize) -> Self {
        Self::new(|options| (options.min_idle, options.max_sessions) = (Some(0), max_sessions))
    }

    pub fn open(&self, port: u16) -> Client {
        self.open_as(Opening::to(port))
    }

    pub fn open_as(&self, opening: Opening) -> Client {
        Client::open_as(self.pool.clone(), opening)
    }

    /// With the default options, over a path with this round trip.
    pub fn far(milliseconds: u64) -> Self {
        let rig = Self::new(|_| {});
        rig.server.wire.lock().round_trip = Duration::from_millis(milliseconds);
        rig
    }

    pub async fn outage(&self, milliseconds: u64) {
        self.server.wire.lock().down = true;
        pass(milliseconds).await;
        self.server.wire.lock().down = false;
    }

    pub async fn echoing(&self) -> Client {
        let mut client = self.open(port::ECHO);
        client.echo(b"ping").await;
        client
    }

    /// Uses the node once, and lets things settle.
    pub async fn warm_up(&self) {
        self.echoing().await.close().await.unwrap();
        pass(100).await;
        if self.server.dials() > 1 {
            // The spares come one at a time.
            pass(1100).await;
        }
    }

    /// Sessions, idle sessions and streams.
    pub fn gauges(&self) -> (usize, usize, usize) {
        let counters = &self.counters;
        (
            counters.sessions.get(),
            counters.idle_sessions.get(),
            counters.active_streams.get(),
        )
    }
}
