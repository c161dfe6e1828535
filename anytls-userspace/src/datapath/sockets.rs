//! The daemon's sockets in the private namespace.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use anytls_common::datapath::slot;
use aya::maps::{MapData, SockMap};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, TcpKeepalive, Type};

use super::fragments;
use super::namespace::Namespace;
use super::programs::Object;
use super::udp::{Replier, ReplySockets, UdpIngress};
use crate::memory::budget;

/// Finds devices that have left, and keeps an idle flow's entry in the kernel fresh.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_mins(2))
    .with_interval(Duration::from_secs(30))
    .with_retries(4);

/// Where proxied flows arrive. Every socket is non-blocking and serves one address family.
pub struct Listeners {
    /// An accepted socket's local address is the original destination. It inherits `TCP_NODELAY`
    /// and keepalive.
    pub tcp: Vec<TcpListener>,
    pub udp: Vec<UdpIngress>,
    pub replier: Replier,
}

pub struct Sockets {
    pub listeners: Listeners,
    pub alive: Socket,
    pub held_fragments: Socket,
}

struct Family {
    tcp: Socket,
    udp: Socket,
    replies: ReplySockets,
}

impl Sockets {
    pub fn open(namespace: &Namespace, object: &mut Object) -> Result<Self> {
        let opened = namespace.enter(|| {
            let v4 = Family::open(Domain::IPV4)?;
            let v6 = has_ipv6().then(|| Family::open(Domain::IPV6)).transpose()?;
            Ok((
                v4,
                v6,
                bound(Domain::IPV4, Type::DGRAM)?,
                fragments::socket()?,
            ))
        });
        let (v4, v6, alive, held_fragments) = opened.context("cannot open the listeners")?;

        let mut map: SockMap<&mut MapData> = object.map_mut("anytls_sockets")?.try_into()?;
        map.set(slot::ALIVE, &alive, 0)?;
        let (mut tcp, mut udp) = (Vec::new(), Vec::new());
        let mut register = |family: Family, offset| -> Result<ReplySockets> {
            map.set(slot::TCP + offset, &family.tcp, 0)?;
            map.set(slot::UDP + offset, &family.udp, 0)?;
            tcp.push(family.tcp.into());
            udp.push(UdpIngress::new(family.udp)?);
            Ok(family.replies)
        };
        let replier = Replier::new(
            register(v4, 0)?,
            v6.map(|v6| register(v6, slot::IPV6)).transpose()?,
        );
        let listeners = Listeners { tcp, udp, replier };
        Ok(Self {
            listeners,
            alive,
            held_fragments,
        })
    }
}

impl Family {
    fn open(domain: Domain) -> io::Result<Self> {
        let tcp = bound(domain, Type::STREAM)?;
        tcp.set_tcp_nodelay(true)?;
        tcp.set_tcp_keepalive(&KEEPALIVE)?;
        tcp.listen(budget().limits().backlog())?;

        let udp = bound(domain, Type::DGRAM)?;
        if domain == Domain::IPV4 {
            setsockopt(&udp, sockopt::Ipv4OrigDstAddr, &true)?;
        } else {
            setsockopt(&udp, sockopt::Ipv6OrigDstAddr, &true)?;
        }
        setsockopt(&udp, sockopt::UdpGroSegment, &true)?;
        let replies = bound(domain, Type::DGRAM)?;
        // A limit, not a cost. All the LAN's datagrams share one socket each way.
        let buffer = budget().limits().udp_buffer_bytes();
        // Refused in some containers, where the default size must do.
        let _ = setsockopt(&udp, sockopt::RcvBufForce, &buffer);
        let _ = setsockopt(&replies, sockopt::SndBufForce, &buffer);
        let replies = ReplySockets {
            udp: replies,
            icmp: icmp(domain)?,
        };
        Ok(Self { tcp, udp, replies })
    }
}

/// Only for sending, in any address's name.
fn icmp(domain: Domain) -> io::Result<Socket> {
    let raw = |protocol| Socket::new(domain, Type::RAW.nonblocking(), Some(protocol));
    let socket;
    if domain == Domain::IPV4 {
        socket = raw(Protocol::ICMPV4)?;
        socket.set_ip_transparent_v4(true)?;
    } else {
        socket = raw(Protocol::ICMPV6)?;
        socket.set_ip_transparent_v6(true)?;
    }
    socket.set_recv_buffer_size(0)?;
    Ok(socket)
}

/// A socket that may speak for any address. Its own port is of no account.
fn bound(domain: Domain, kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(domain, kind.nonblocking(), None)?;
    let address = if domain == Domain::IPV4 {
        socket.set_ip_transparent_v4(true)?;
        SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0))
    } else {
        socket.set_only_v6(true)?;
        socket.set_ip_transparent_v6(true)?;
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0))
    };
    socket.bind(&address.into())?;
    Ok(socket)
}

/// False on a kernel that was built or booted without IPv6.
pub fn has_ipv6() -> bool {
    let opened = Socket::new(Domain::IPV6, Type::DGRAM, None);
    !opened.is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT))
}
