//! A SOCKS5 client's UDP, which lasts as long as the TCP connection that asked for it.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::address::split_address;
use super::connection::Connection;
use crate::flow::InboundKind;
use crate::inbound::udp::{Replies, UdpFlows};
use crate::net::Address;

const SWEEP: Duration = Duration::from_secs(10);

thread_local! {
    /// Shared, so that an idle client costs no buffer.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 1 << 16]);
}

#[derive(Clone)]
struct Replier(Arc<UdpSocket>);

pub async fn serve(
    connection: &Connection,
    mut control: TcpStream,
    socket: UdpSocket,
) -> io::Result<()> {
    let socket = Arc::new(socket);
    let replier = Replier(socket.clone());
    let (mut flows, mut unsent) =
        UdpFlows::new(connection.inbound.clone(), InboundKind::Socks, replier);
    let mut sweeps = tokio::time::interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut ignored = [0; 64];
    loop {
        let due = flows.next_due();
        tokio::select! {
            _ = sweeps.tick() => flows.sweep(),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => flows.release_due(),
            Some(unsent) = unsent.recv() => flows.reroute(unsent),
            read = control.read(&mut ignored) => if read? == 0 {
                return Ok(());
            },
            ready = socket.readable() => {
                ready?;
                SCRATCH.with_borrow_mut(|scratch| receive(connection, &socket, &mut flows, scratch));
                tokio::task::consume_budget().await;
            }
        }
    }
}

fn receive(
    connection: &Connection,
    socket: &UdpSocket,
    flows: &mut UdpFlows<Replier>,
    scratch: &mut [u8],
) {
    let Ok((length, client)) = socket.try_recv_from(scratch) else {
        return;
    };
    // Fragments are optional in SOCKS5, and no client sends them.
    let addressed = scratch[..length]
        .strip_prefix(&[0, 0, 0])
        .and_then(split_address);
    match addressed.filter(|_| client.ip() == connection.source.ip()) {
        Some((to, data)) => flows.forward(Instant::now(), client, to, data),
        None => connection.inbound.counters.udp_dropped.add(1),
    }
}

impl Replies for Replier {
    fn send(&self, from: &Address, to: SocketAddr, datagrams: &[&[u8]]) -> usize {
        let mut header = vec![0, 0, 0];
        from.encode(&mut header);
        let (socket, to) = (SockRef::from(&*self.0), to.into());
        let send = |data: &&&[u8]| {
            socket
                .send_to_vectored(&[IoSlice::new(&header), IoSlice::new(data)], &to)
                .is_ok()
        };
        datagrams.iter().filter(send).count()
    }
}
