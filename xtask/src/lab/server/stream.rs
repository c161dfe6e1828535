//! One stream: its target, then a TCP or a UDP relay.

use std::io;
use std::net::{IpAddr, SocketAddr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::sync::{Notify, mpsc};

use super::Context;
use super::session::{FIN, Outbox, PSH, SYNACK};
use crate::lab::ORIGIN;

pub struct Stream {
    pub id: u32,
    pub acknowledges: bool,
    pub outbox: Outbox,
    pub context: Context,
}

impl Stream {
    pub async fn serve(self, frames: mpsc::Receiver<Vec<u8>>) -> io::Result<()> {
        let mut inbox = Inbox {
            frames,
            held: Vec::new(),
        };
        if let Err(error) = self.relay(&mut inbox).await
            && error.kind() == io::ErrorKind::InvalidData
        {
            self.context
                .record(|it| it.violations.push(error.to_string()));
        }
        // The client's own FIN gets no reply.
        if inbox.frames.is_closed() {
            return Ok(());
        }
        drop(inbox);
        self.outbox.send(FIN, self.id, &[]).await
    }

    async fn relay(&self, inbox: &mut Inbox) -> io::Result<()> {
        let (name, target) = self.read_address(inbox, SOCKS_TYPES).await?;
        let label = match &name {
            Some(name) => format!("{name}:{}", target.port()),
            None => target.to_string(),
        };
        self.context.record(|it| {
            if it.targets.len() < NOTED_TARGETS {
                it.targets.push(label);
            }
        });
        if name.as_deref() == Some("sp.v2.udp-over-tcp.arpa") {
            return self.relay_udp(inbox).await;
        }
        match self.dial(target).await {
            Ok(socket) => {
                self.acknowledge("").await?;
                self.relay_tcp(inbox, socket).await
            }
            Err(error) => self.acknowledge(&error.to_string()).await,
        }
    }

    async fn dial(&self, target: SocketAddr) -> io::Result<TcpStream> {
        if let Some(&delay) = self.context.behaviour().slow_ports.get(&target.port()) {
            tokio::time::sleep(delay).await;
        }
        let socket = match target {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        // Leaves the port to connect(), which can reuse those in TIME_WAIT.
        let late_port = nix::sys::socket::sockopt::IpBindAddressNoPort;
        nix::sys::socket::setsockopt(&socket, late_port, &true)?;
        socket.set_nodelay(true)?;
        socket.bind(self.own_address(target))?;
        socket.connect(target).await
    }

    async fn relay_tcp(&self, inbox: &mut Inbox, mut socket: TcpStream) -> io::Result<()> {
        let (mut reader, mut writer) = socket.split();
        let up = async {
            writer.write_all(&std::mem::take(&mut inbox.held)).await?;
            while let Some(bytes) = inbox.frames.recv().await {
                writer.write_all(&bytes).await?;
            }
            Ok(())
        };
        let down = async {
            let mut buffer = vec![0; LARGEST_FRAME];
            while let count @ 1.. = reader.read(&mut buffer).await? {
                self.outbox.send(PSH, self.id, &buffer[..count]).await?;
            }
            Ok(())
        };
        tokio::select! { result = up => result, result = down => result }
    }

    async fn relay_udp(&self, inbox: &mut Inbox) -> io::Result<()> {
        let connected = inbox.take::<1>().await? != [0];
        let (_, first) = self.read_address(inbox, SOCKS_TYPES).await?;
        let socket = UdpSocket::bind(self.own_address(first)).await?;
        let large = nix::sys::socket::sockopt::RcvBufForce;
        nix::sys::socket::setsockopt(&socket, large, &(4 << 20))?;
        self.acknowledge("").await?;

        let (fixed, used) = (connected.then_some(first), Notify::new());
        let idle = self.context.behaviour().udp_idle;
        let quiet = async { while tokio::time::timeout(idle, used.notified()).await.is_ok() {} };
        tokio::select! {
            result = self.send_datagrams(inbox, &socket, fixed, &used) => result,
            result = self.return_datagrams(&socket, !connected, &used) => result,
            () = quiet => Ok(()),
        }
    }

    async fn send_datagrams(
        &self,
        inbox: &mut Inbox,
        socket: &UdpSocket,
        fixed: Option<SocketAddr>,
        used: &Notify,
    ) -> io::Result<()> {
        loop {
            let to = match fixed {
                Some(to) => to,
                None => self.read_address(inbox, DATAGRAM_TYPES).await?.1,
            };
            let length = u16::from_be_bytes(inbox.take().await?).into();
            if length > self.context.behaviour().udp_limit {
                return Ok(());
            }
            socket.send_to(&inbox.take_vec(length).await?, to).await?;
            used.notify_one();
        }
    }

    async fn return_datagrams(
        &self,
        socket: &UdpSocket,
        labelled: bool,
        used: &Notify,
    ) -> io::Result<()> {
        let mut buffer = vec![0; LARGEST_FRAME];
        loop {
            let (length, from) = socket.recv_from(&mut buffer).await?;
            let mut message = Vec::new();
            if labelled {
                message = match from.ip() {
                    IpAddr::V4(ip) => [&DATAGRAM_TYPES[..1], &ip.octets()].concat(),
                    IpAddr::V6(ip) => [&DATAGRAM_TYPES[1..2], &ip.octets()].concat(),
                };
                message.extend(from.port().to_be_bytes());
            }
            let size = u16::try_from(length).map_err(io::Error::other)?;
            message.extend(size.to_be_bytes());
            message.extend_from_slice(&buffer[..length]);
            for piece in message.chunks(LARGEST_FRAME) {
                self.outbox.send(PSH, self.id, piece).await?;
            }
            used.notify_one();
        }
    }

    /// Returns the name too, if the address came as one.
    async fn read_address(
        &self,
        inbox: &mut Inbox,
        [v4, v6, named]: [u8; 3],
    ) -> io::Result<(Option<String>, SocketAddr)> {
        let [kind] = inbox.take().await?;
        let (name, ip) = if kind == v4 {
            (None, IpAddr::from(inbox.take::<4>().await?))
        } else if kind == v6 {
            (None, IpAddr::from(inbox.take::<16>().await?))
        } else if kind == named {
            let [length] = inbox.take().await?;
            let name = String::from_utf8_lossy(&inbox.take_vec(length.into()).await?).into_owned();
            let host = self.context.behaviour().hosts.get(&name).copied();
            (Some(name), host.unwrap_or(ORIGIN).v4)
        } else {
            let what = format!("address type {kind} is unknown");
            return Err(io::Error::new(io::ErrorKind::InvalidData, what));
        };
        let port = u16::from_be_bytes(inbox.take().await?);
        Ok((name, SocketAddr::new(ip, port)))
    }

    async fn acknowledge(&self, error: &str) -> io::Result<()> {
        if !self.acknowledges {
            return Ok(());
        }
        self.outbox.send(SYNACK, self.id, error.as_bytes()).await
    }

    fn own_address(&self, target: SocketAddr) -> SocketAddr {
        SocketAddr::new(self.context.shared.address.like(target.ip()), 0)
    }
}

/// The client's bytes, whichever way frames cut them.
struct Inbox {
    frames: mpsc::Receiver<Vec<u8>>,
    held: Vec<u8>,
}

impl Inbox {
    async fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let bytes = self.take_vec(N).await?;
        bytes[..].try_into().map_err(io::Error::other)
    }

    async fn take_vec(&mut self, length: usize) -> io::Result<Vec<u8>> {
        while self.held.len() < length {
            let more = self.frames.recv().await;
            self.held
                .extend_from_slice(&more.ok_or(io::ErrorKind::UnexpectedEof)?);
        }
        let rest = self.held.split_off(length);
        Ok(std::mem::replace(&mut self.held, rest))
    }
}

/// The type bytes of IPv4, IPv6 and a name: in a target, and in front of a datagram.
const SOCKS_TYPES: [u8; 3] = [1, 4, 3];
const DATAGRAM_TYPES: [u8; 3] = [0, 1, 2];
const LARGEST_FRAME: usize = 65_535;
const NOTED_TARGETS: usize = 256;
