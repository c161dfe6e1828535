//! A SOCKS5 client's UDP, which lasts as long as the TCP connection that asked for it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, MissedTickBehavior, sleep_until};

use super::Connection;
use super::socks::split_address;
use crate::flow::InboundKind;
use crate::inbound::udp::{Replies, UdpFlows};
use crate::net::{Address, HostName};

const SWEEP: Duration = Duration::from_secs(10);
const MAX_NAMES: usize = 256;

thread_local! {
    /// Shared, so that an idle client costs no buffer.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 1 << 16]);
}

#[derive(Clone)]
struct Replier(Arc<UdpSocket>);

struct Relay<'a> {
    connection: &'a Connection,
    flows: UdpFlows<Replier>,
    /// Keeps a flow to a name on one address. Failures are kept too, until the next sweep.
    names: HashMap<HostName, Option<IpAddr>>,
}

/// A datagram whose destination has yet to be looked up.
struct Unresolved {
    client: SocketAddr,
    name: HostName,
    port: u16,
    data: Vec<u8>,
}

pub async fn serve(
    connection: &Connection,
    mut control: TcpStream,
    socket: UdpSocket,
) -> io::Result<()> {
    let socket = Arc::new(socket);
    let mut relay = Relay {
        connection,
        flows: UdpFlows::new(
            connection.inbound.clone(),
            InboundKind::Socks,
            Replier(socket.clone()),
        ),
        names: HashMap::new(),
    };
    let mut sweeps = tokio::time::interval(SWEEP);
    sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut ignored = [0; 64];
    loop {
        let due = relay.flows.next_due();
        tokio::select! {
            _ = sweeps.tick() => {
                relay.flows.sweep();
                relay.names.retain(|_, address| address.is_some());
            }
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => relay.flows.release_due(),
            read = control.read(&mut ignored) => if read? == 0 {
                return Ok(());
            },
            ready = socket.readable() => {
                ready?;
                if let Some(unresolved) = SCRATCH.with_borrow_mut(|scratch| relay.receive(&socket, scratch)) {
                    relay.resolve(unresolved).await;
                }
                tokio::task::consume_budget().await;
            }
        }
    }
}

impl Relay<'_> {
    fn receive(&mut self, socket: &UdpSocket, scratch: &mut [u8]) -> Option<Unresolved> {
        let (length, client) = socket.try_recv_from(scratch).ok()?;
        // Fragments are optional in SOCKS5, and no client sends them.
        let addressed = scratch[..length]
            .strip_prefix(&[0, 0, 0])
            .and_then(split_address);
        match addressed.filter(|_| client.ip() == self.connection.source.ip()) {
            Some((Address::Ip(to), data)) => self.forward(client, Some(to), data),
            Some((Address::Name(name, port), data)) => match self.names.get(&name) {
                Some(ip) => self.forward(client, ip.map(|ip| (ip, port).into()), data),
                None => {
                    return Some(Unresolved {
                        client,
                        name,
                        port,
                        data: data.to_vec(),
                    });
                }
            },
            None => self.forward(client, None, &[]),
        }
        None
    }

    async fn resolve(
        &mut self,
        Unresolved {
            client,
            name,
            port,
            data,
        }: Unresolved,
    ) {
        let found = self
            .connection
            .inbound
            .resolve(name.as_str())
            .await
            .unwrap_or_default();
        let ip = found.into_iter().min_by_key(IpAddr::is_ipv6);
        if self.names.len() == MAX_NAMES {
            self.names.clear();
        }
        self.names.insert(name, ip);
        self.forward(client, ip.map(|ip| (ip, port).into()), &data);
    }

    fn forward(&mut self, client: SocketAddr, to: Option<SocketAddr>, data: &[u8]) {
        match to {
            Some(to) => self.flows.forward(Instant::now(), client, to, data),
            None => self.connection.inbound.counters.udp_dropped.add(1),
        }
    }
}

impl Replies for Replier {
    fn send(&self, from: SocketAddr, to: SocketAddr, datagrams: &[&[u8]]) -> usize {
        let mut header = vec![0, 0, 0];
        Address::Ip(from).encode(&mut header);
        let (socket, to) = (SockRef::from(&*self.0), to.into());
        let send = |data: &&&[u8]| {
            socket
                .send_to_vectored(&[IoSlice::new(&header), IoSlice::new(data)], &to)
                .is_ok()
        };
        datagrams.iter().filter(send).count()
    }
}
