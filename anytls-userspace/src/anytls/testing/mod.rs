//! A pool, its server and its clients, all in memory, for tests on a paused clock.

mod mirror;
mod pipe;
mod server;

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub use mirror::Mirror;
pub use server::{Connection, DIAL_TIME, FLOOD_BYTES, Mood, Server, flood_byte, port};

use super::{Patience, Pool};
use crate::config::{self, Node, PoolOptions};
use crate::flow::{Error, Flow};
use crate::net::Address;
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
        Client::open(self.pool.clone(), port, Patience::Full)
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

pub struct Client {
    pub io: DuplexStream,
    /// On failure, also whether the flow could have gone elsewhere.
    pub task: JoinHandle<Result<(), (Error, bool)>>,
}

impl Client {
    pub fn open(pool: Arc<Pool>, port: u16, patience: Patience) -> Self {
        let (io, endpoint) = tokio::io::duplex(16 * 1024);
        let flow = Flow::tcp(
            endpoint,
            Address::Ip(([203, 0, 113, 1], port).into()),
            Vec::new(),
        );
        let relay = async move {
            pool.relay(flow, patience)
                .await
                .map_err(|failure| (failure.error, failure.undelivered.is_some()))
        };
        Self {
            io,
            task: tokio::spawn(relay),
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) {
        self.io.write_all(bytes).await.unwrap();
    }

    pub async fn expect(&mut self, bytes: &[u8]) {
        let mut received = vec![0; bytes.len()];
        timeout(Duration::from_mins(5), self.io.read_exact(&mut received))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(received, bytes);
    }

    pub async fn echo(&mut self, bytes: &[u8]) {
        self.send(bytes).await;
        self.expect(bytes).await;
    }

    pub async fn expect_flood(mut self) {
        let mut received = Vec::new();
        self.io.read_to_end(&mut received).await.unwrap();
        assert_eq!(received.len(), FLOOD_BYTES);
        assert!(
            received
                .chunks(1 << 14)
                .enumerate()
                .all(|(index, chunk)| chunk == vec![flood_byte(index << 14); 1 << 14])
        );
        self.close().await.unwrap();
    }

    pub async fn close(self) -> Result<(), Error> {
        drop(self.io);
        self.task.await.unwrap().map_err(|(error, _)| error)
    }

    /// Waits, with the client still open, for the flow to fail.
    pub async fn failure(self) -> (Error, bool) {
        timeout(Duration::from_hours(1), self.task)
            .await
            .unwrap()
            .unwrap()
            .unwrap_err()
    }
}
