//! `dns.listen`: UDP and TCP on one address of the host.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage};
use nix::sys::socket::{recvmsg, sendmsg, setsockopt, sockopt};
use socket2::Type;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::MAX_QUERY_BYTES;
use crate::config::Config;
use crate::dns::{self, Carrier, Entrance, Query};
use crate::inbound::Inbound;
use crate::inbound::acceptor::{Accepted, Acceptor};
use crate::inbound::client::ClientSocket;
use crate::memory::budget;
use crate::net::listen::{Absent, bind, until_open};

const PAUSE: Duration = Duration::from_millis(50);
const BACKLOG: i32 = 256;
/// Holds a burst of a thousand queries.
const RECEIVE_BUFFER: usize = 1 << 20;

/// Dropping it stops listening.
#[derive(Default)]
pub struct DnsListener {
    address: Option<SocketAddr>,
    task: JoinSet<()>,
}

struct Sockets {
    udp: Arc<UdpSocket>,
    tcp: Acceptor,
}

/// Where a datagram came from, and which of our addresses it came to.
#[derive(Clone, Copy)]
struct Envelope {
    client: SocketAddr,
    ours: Option<libc::in6_pktinfo>,
}

impl DnsListener {
    /// An address that is taken is tried until it is free, since all else works without it.
    pub async fn apply(&mut self, config: &Config, inbound: &Arc<Inbound>) {
        let wanted = config
            .dns
            .service
            .as_ref()
            .and_then(|service| service.listen);
        if std::mem::replace(&mut self.address, wanted) == wanted {
            return;
        }
        self.task.shutdown().await;
        let Some(address) = wanted else { return };
        let (opened, inbound) = (Sockets::open(address), inbound.clone());
        if let Err(cause) = &opened {
            error!("cannot listen for DNS on {address}, and will keep trying: {cause}");
        }
        self.task.spawn(async move {
            let Sockets { udp, tcp } = until_open(opened.ok(), || Sockets::open(address)).await;
            info!("listening for DNS on {address}");
            tokio::join!(serve_udp(&inbound, udp), serve_tcp(&inbound, tcp));
        });
    }
}

impl Sockets {
    fn open(mut address: SocketAddr) -> io::Result<Self> {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv6Addr::UNSPECIFIED.into());
        }
        let bound = |kind: Type| bind(address, kind, Absent::Bind);
        let (udp, tcp) = (bound(Type::DGRAM)?, bound(Type::STREAM)?);
        if udp.local_addr()?.is_ipv6() {
            setsockopt(&udp, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        // Refused without privileges, where the default size must do.
        let _ = setsockopt(
            &udp,
            sockopt::RcvBufForce,
            &RECEIVE_BUFFER.min(budget().limits().udp_buffer_bytes()),
        );
        tcp.set_tcp_nodelay(true)?;
        tcp.listen(BACKLOG)?;
        Ok(Self {
            udp: UdpSocket::from_std(udp.into())?.into(),
            tcp: Acceptor::new(tcp.into())?,
        })
    }
}

async fn serve_udp(inbound: &Arc<Inbound>, socket: Arc<UdpSocket>) {
    let mut space = vec![0; MAX_QUERY_BYTES.into()];
    loop {
        let received = socket.async_io(Interest::READABLE, || receive(&socket, &mut space));
        let (length, envelope) = match received.await {
            Ok(received) => received,
            Err(cause) => {
                warn!("cannot receive DNS queries: {cause}");
                sleep(PAUSE).await;
                continue;
            }
        };
        let (message, client) = (&space[..length], envelope.client.ip().to_canonical());
        if !inbound.dns.serves(client) {
            continue;
        }
        // A reply to a closed listener is not worth keeping its port for.
        let socket = Arc::downgrade(&socket);
        let send = move |reply: Vec<u8>| {
            if let Some(socket) = socket.upgrade() {
                send(&socket, &reply, envelope);
            }
        };
        match Query::parse(message) {
            Some(query) => {
                inbound.answer(query, (client, Entrance::Listener, Carrier::Datagram), send);
            }
            None => dns::refusal(message).map_or((), send),
        }
    }
}

async fn serve_tcp(inbound: &Arc<Inbound>, mut acceptor: Acceptor) {
    loop {
        let Accepted {
            stream,
            source,
            permit,
        } = acceptor.next(inbound).await;
        if inbound.dns.serves(source.ip())
            && let Ok(stream) = tokio::net::TcpStream::from_std(stream)
        {
            let shared = inbound.clone();
            inbound.spawn(async move {
                let (_permit, client) = (permit, ClientSocket::new(stream, source.ip()));
                shared
                    .converse(client, source.ip(), &[], Entrance::Listener)
                    .await;
            });
        }
    }
}

fn receive(socket: &UdpSocket, space: &mut [u8]) -> io::Result<(usize, Envelope)> {
    let mut control = nix::cmsg_space!(libc::in6_pktinfo);
    let (fd, mut space) = (socket.as_raw_fd(), [IoSliceMut::new(space)]);
    let message =
        recvmsg::<SockaddrStorage>(fd, &mut space, Some(&mut control), MsgFlags::empty())?;
    let client = message.address.and_then(|address| {
        let v4 = address.as_sockaddr_in().map(|it| (*it).into());
        v4.or_else(|| address.as_sockaddr_in6().map(|it| (*it).into()))
    });
    let ours = message.cmsgs()?.find_map(|control| match control {
        ControlMessageOwned::Ipv6PacketInfo(ours) => Some(libc::in6_pktinfo {
            // The reply takes the usual route.
            ipi6_ifindex: 0,
            ..ours
        }),
        _ => None,
    });
    let client = client.ok_or(io::ErrorKind::InvalidData)?;
    Ok((message.bytes, Envelope { client, ours }))
}

/// From the address that was asked. A reply that finds no room is lost, as on any UDP path.
fn send(socket: &UdpSocket, reply: &[u8], Envelope { client, ours }: Envelope) {
    let control = ours.as_ref().map(ControlMessage::Ipv6PacketInfo);
    let (fd, to) = (socket.as_raw_fd(), SockaddrStorage::from(client));
    let _ = sendmsg(
        fd,
        &[IoSlice::new(reply)],
        control.as_slice(),
        MsgFlags::empty(),
        Some(&to),
    );
}
