//! Counts the allocations of the relay, from a client's socket to the TLS library and back.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;
use tokio::time::Instant;

use super::client::ClientSocket;
use super::udp::Replies;
use super::udp::association::{Association, Pushed};
use crate::config::{Network, PoolOptions};
use crate::flow::{Flow, InboundKind, Metadata, Sharing};
use crate::flows::{Flows, Listed};
use crate::net::Address;
use crate::outbound::testing::{Mirror, node};
use crate::outbound::{Patience, Pool};
use crate::stats::Counters;

const ROUNDS: u64 = 3000;
const PEER: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9);

async fn relay(counters: &Arc<Counters>, flow: impl FnOnce(&Listed) -> Flow) {
    let options = PoolOptions {
        min_idle: Some(0),
        ..PoolOptions::default()
    };
    let pool = Pool::new(
        Arc::new(node("mirror", options)),
        Arc::new(Mirror),
        counters.clone(),
    );
    let metadata = Metadata::new(InboundKind::Lan, Network::Tcp, PEER, &Address::Ip(PEER));
    let listed = Arc::new(Flows::new(counters.clone())).open(metadata, None, "mirror".into());
    let flow = flow(&listed);
    tokio::spawn(async move { pool.relay(flow, Patience::Full, None).await.is_ok() });
    // The opening goes out alone, since the mirror keeps it.
    while counters.active_streams.get() == 0 {
        tokio::task::yield_now().await;
    }
}

/// Buffers are given back every second and taken again, so a few allocations go by the clock.
fn assert_none_per_round<F: AsyncFnMut()>(set_up: impl Future<Output = F>) {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let mut round = runtime.block_on(set_up);
    let mut count = |rounds| {
        let work = async {
            for _ in 0..rounds {
                round().await;
            }
        };
        allocation_counter::measure(|| runtime.block_on(work)).count_total
    };
    count(100);
    assert_eq!(
        allocation_counter::measure(|| drop(std::hint::black_box(Box::new(0)))).count_total,
        1
    );
    let began = std::time::Instant::now();
    let allocations = count(ROUNDS);
    let allowed = (8 * (began.elapsed().as_secs() + 1)).min(ROUNDS / 10);
    assert!(
        allocations <= allowed,
        "{allocations} allocations in {ROUNDS} rounds"
    );
}

#[test]
fn tcp_allocates_nothing_for_a_frame() {
    assert_none_per_round(async {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        accepted.set_nodelay(true).unwrap();
        relay(&Arc::default(), |listed| {
            let endpoint = listed.meter(ClientSocket::new(accepted, PEER.ip()), &[]);
            Flow::tcp(endpoint, Address::Ip(PEER), Vec::new())
        })
        .await;
        let mut bytes = vec![7; 30_000];
        async move || {
            client.write_all(&bytes).await.unwrap();
            client.read_exact(&mut bytes).await.unwrap();
        }
    });
}

#[derive(Clone, Default)]
struct Tally(Arc<AtomicUsize>);

impl Replies for Tally {
    fn send(&self, _: &Address, _: SocketAddr, datagrams: &[&[u8]]) -> usize {
        self.0.fetch_add(
            datagrams.iter().filter(|data| data.len() == 1200).count(),
            Relaxed,
        );
        datagrams.len()
    }
}

#[test]
fn udp_allocates_nothing_for_a_datagram() {
    assert_none_per_round(async {
        let (counters, tally) = (Arc::default(), Tally::default());
        let association = Arc::new(Association::new(PEER, Instant::now(), &counters));
        relay(&counters, |listed| {
            let peer = Address::Ip(PEER);
            let endpoint = association.endpoint(&peer, &peer, tally.clone(), &counters);
            Flow::udp(
                listed.meter(endpoint, &[]),
                Address::Ip(PEER),
                Sharing::Alone,
            )
        })
        .await;
        async move || {
            for _ in 0..16 {
                assert_eq!(
                    association.push(Instant::now(), &Address::Ip(PEER), &[7; 1200]),
                    Pushed::Queued
                );
            }
            while tally.0.load(Relaxed) < 16 {
                tokio::task::yield_now().await;
            }
            tally.0.store(0, Relaxed);
        }
    });
}
