//! The client's side of each origin's conversation.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};

use anyhow::{Context, Result, ensure};
use ring::digest::{self, SHA256};

use super::{Host, ISP, Service, WAN, far, payload};

/// The way that a flow took, judged by the address that its origin saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Forwarded by the kernel, under the client's own address.
    Direct,
    /// Dialled by the router itself, or masqueraded.
    Router,
    /// Through an AnyTLS server.
    Tunnel,
}

impl Route {
    pub fn of(seen: IpAddr) -> Self {
        if WAN.contains(seen) {
            Self::Router
        } else if ISP.contains(seen) || (0..=u8::MAX).any(|host| far(host).contains(seen)) {
            Self::Tunnel
        } else {
            Self::Direct
        }
    }
}

/// The cause of an error when wrong bytes came, which no fault excuses.
#[derive(Debug)]
pub struct Corrupt;

impl fmt::Display for Corrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the bytes that arrived are not those that were sent")
    }
}

impl std::error::Error for Corrupt {}

impl Host {
    /// Opens a flow to the echo origin, checks one exchange and leaves it open.
    pub fn echo(&self, origin: IpAddr) -> Result<TcpStream> {
        let mut stream = self.connect((origin, Service::Echo.port()))?;
        echo_on(&mut stream, 32)?;
        Ok(stream)
    }

    /// Fetches `length` bytes and checks every one, and the clean end.
    pub fn download(&self, origin: IpAddr, length: u64) -> Result<()> {
        let seed = fastrand::u64(..);
        receive(
            &mut self.start_download(origin, seed, length)?,
            seed,
            length,
        )
    }

    /// Asks for a download and reads none of it; [`receive`] does that.
    pub fn start_download(&self, origin: IpAddr, seed: u64, length: u64) -> Result<TcpStream> {
        let mut stream = self.connect((origin, Service::Source.port()))?;
        stream.write_all(&[seed.to_be_bytes(), length.to_be_bytes()].concat())?;
        Ok(stream)
    }

    /// Sends `length` bytes and checks the hash of what arrived.
    pub fn upload(&self, origin: IpAddr, length: u64) -> Result<()> {
        let mut stream = self.connect((origin, Service::Sink.port()))?;
        stream.write_all(&length.to_be_bytes())?;
        let mut hash = digest::Context::new(&SHA256);
        for chunk in payload::chunks(fastrand::u64(..), length) {
            hash.update(chunk);
            stream.write_all(chunk)?;
        }
        let mut theirs = [0; 32];
        stream.read_exact(&mut theirs).context("no hash came")?;
        ensure!(theirs == hash.finish().as_ref(), Corrupt);
        Ok(())
    }

    /// Echoes one datagram of `length` bytes from a new socket.
    pub fn udp_echo(&self, origin: IpAddr, length: usize) -> Result<()> {
        udp_echo_on(&self.udp_for(origin), origin, length)
    }

    /// The address that `origin` sees a TCP flow come from. The lab's own servers use theirs.
    pub fn seen_by(&self, origin: IpAddr) -> Result<SocketAddr> {
        let mut line = String::new();
        BufReader::new(self.connect((origin, Service::Peer.port()))?).read_line(&mut line)?;
        Ok(line.trim_end().parse()?)
    }

    /// The address that `origin` sees a datagram come from.
    pub fn udp_seen_by(&self, origin: IpAddr) -> Result<SocketAddr> {
        let socket = self.udp_for(origin);
        socket.connect((origin, Service::Peer.port()))?;
        socket.send(b"who am I?")?;
        let mut line = [0; 64];
        let length = socket.recv(&mut line)?;
        Ok(str::from_utf8(&line[..length])?.trim_end().parse()?)
    }

    /// Which way a new TCP flow to `origin` goes.
    pub fn route(&self, origin: IpAddr) -> Result<Route> {
        Ok(Route::of(self.seen_by(origin)?.ip()))
    }

    /// Which way a new UDP flow to `origin` goes.
    pub fn udp_route(&self, origin: IpAddr) -> Result<Route> {
        Ok(Route::of(self.udp_seen_by(origin)?.ip()))
    }
}

/// Checks one exchange on an open flow to the echo origin. Socket buffers must hold `length`.
pub fn echo_on(stream: &mut TcpStream, length: usize) -> Result<()> {
    let sent = payload::bytes(fastrand::u64(..), length);
    stream.write_all(&sent)?;
    let mut back = vec![0; length];
    stream.read_exact(&mut back).context("no echo came")?;
    ensure!(back == sent, Corrupt);
    Ok(())
}

/// Checks that one datagram comes back whole, from the address that it went to.
pub fn udp_echo_on(socket: &UdpSocket, origin: IpAddr, length: usize) -> Result<()> {
    let to = SocketAddr::new(origin, Service::Echo.port());
    let sent = payload::bytes(fastrand::u64(..), length);
    socket.send_to(&sent, to)?;
    let mut back = vec![0; length + 1];
    let (count, from) = socket
        .recv_from(&mut back)
        .with_context(|| format!("no echo of {length} bytes came from {to}"))?;
    ensure!(from == to, "the echo came from {from}, not {to}");
    ensure!(back[..count] == sent, Corrupt);
    Ok(())
}

/// Reads a download to its end, and checks every byte.
pub fn receive(stream: &mut impl Read, seed: u64, length: u64) -> Result<()> {
    let mut buffer = vec![0; length.clamp(1, 1 << 16) as usize];
    let mut offset = 0;
    for expected in payload::chunks(seed, length) {
        let arrived = &mut buffer[..expected.len()];
        stream
            .read_exact(arrived)
            .with_context(|| format!("the download stopped after byte {offset} of {length}"))?;
        if arrived != expected {
            return Err(Corrupt).context(format!("after byte {offset} of the download"));
        }
        offset += expected.len();
    }
    let surplus = stream.read(&mut buffer).context("no clean end came")?;
    ensure!(surplus == 0, Corrupt);
    Ok(())
}
