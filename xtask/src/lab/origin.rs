//! The servers on the internet that LAN clients talk to.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use ring::digest::{Context, SHA256};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::runtime::Handle;

use super::{Host, ORIGIN, ORIGIN_B, ORIGIN_C, STRANGER, payload};

/// What [`Service::Greeter`] says first.
pub const GREETING: &[u8] = b"220 lab ready\r\n";

/// What an origin does. Each runs on its own [`Self::port`] from the start.
///
/// TCP services answer on every far address; UDP ones on `ORIGIN`, `ORIGIN_B` and `ORIGIN_C`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Service {
    /// TCP and UDP: returns what it gets.
    Echo = 7001,
    /// TCP: reads a seed and a length (`u64`s), sends that much of [`payload`] and closes.
    Source,
    /// TCP: reads a length (`u64`) and that many bytes, and answers with their SHA-256.
    Sink,
    /// TCP: says [`GREETING`], then echoes.
    Greeter,
    /// TCP and UDP: answers with the address and port that it sees, as a line. On TCP it speaks
    /// first, then closes.
    Peer,
    /// TCP: keeps what a connection sends for [`Origins::requests`], and answers the first
    /// bytes with `ok\n`. UDP: keeps each datagram there, and never answers.
    Recorder,
    /// TCP: answers an HTTP request with a page that names the address that it sees.
    Http,
    /// UDP: echoes, but from `STRANGER` and another port.
    ThirdParty,
}

impl Service {
    pub const fn port(self) -> u16 {
        self as u16
    }
}

pub struct Origins {
    host: Host,
    runtime: Handle,
    requests: Requests,
}

type Requests = Arc<Mutex<Vec<Vec<u8>>>>;

impl Origins {
    pub(super) fn start(host: &Host, runtime: &Handle) -> Self {
        use Service::{Echo, Greeter, Http, Peer, Recorder, Sink, Source, ThirdParty};
        let origins = Self {
            host: host.clone(),
            runtime: runtime.clone(),
            requests: Requests::default(),
        };
        for service in [Echo, Source, Sink, Greeter, Peer, Recorder, Http] {
            origins.serve_tcp(service, service.port());
        }
        for service in [Echo, Peer, Recorder, ThirdParty] {
            for address in [ORIGIN, ORIGIN_B, ORIGIN_C].into_iter().flatten() {
                origins.serve_udp(service, (address, service.port()));
            }
        }
        origins
    }

    /// Runs `service` on one more port, of every far address.
    pub fn serve_tcp(&self, service: Service, port: u16) {
        let listener = self.host.listen((Ipv6Addr::UNSPECIFIED, port));
        let requests = Arc::clone(&self.requests);
        self.runtime.spawn(async move {
            listener.set_nonblocking(true)?;
            let listener = TcpListener::from_std(listener)?;
            while let Ok((stream, peer)) = listener.accept().await {
                let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
                tokio::spawn(converse(service, stream, peer, Arc::clone(&requests)));
            }
            io::Result::Ok(())
        });
    }

    /// Runs `service` on one more address and port.
    pub fn serve_udp(&self, service: Service, on: impl Into<SocketAddr>) {
        let on = on.into();
        let socket = self.host.bind_udp(on);
        let replier = match service {
            Service::ThirdParty => self.host.bind_udp((STRANGER.like(on.ip()), 0)),
            _ => socket.try_clone().expect("a spare descriptor"),
        };
        let requests = Arc::clone(&self.requests);
        self.runtime.spawn(async move {
            socket.set_nonblocking(true)?;
            let socket = UdpSocket::from_std(socket)?;
            let mut buffer = vec![0; 1 << 16];
            while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
                let datagram = &buffer[..length];
                // A reply that finds no room is lost, as on any network.
                match service {
                    Service::Recorder => lock(&requests).push(datagram.to_vec()),
                    Service::Peer => drop(replier.send_to(format!("{peer}\n").as_bytes(), peer)),
                    _ => drop(replier.send_to(datagram, peer)),
                }
            }
            io::Result::Ok(())
        });
    }

    /// What [`Service::Recorder`] has heard: one entry a connection or datagram.
    pub fn requests(&self) -> Vec<Vec<u8>> {
        lock(&self.requests).clone()
    }
}

async fn converse(
    service: Service,
    mut stream: TcpStream,
    peer: SocketAddr,
    requests: Requests,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    match service {
        Service::Echo | Service::ThirdParty => return echo(stream).await,
        Service::Greeter => {
            stream.write_all(GREETING).await?;
            return echo(stream).await;
        }
        Service::Source => {
            let (seed, length) = (stream.read_u64().await?, stream.read_u64().await?);
            for chunk in payload::chunks(seed, length) {
                stream.write_all(chunk).await?;
            }
        }
        Service::Sink => sink(&mut stream).await?,
        Service::Peer => stream.write_all(format!("{peer}\n").as_bytes()).await?,
        Service::Recorder => record(&mut stream, &requests).await?,
        Service::Http => {
            stream.read_u8().await?;
            let body = format!("hello, {}\n", peer.ip());
            let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length";
            let page = format!("{head}: {}\r\n\r\n{body}", body.len());
            stream.write_all(page.as_bytes()).await?;
        }
    }
    // Closing with bytes unread would send a reset, which can overtake the reply.
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
    Ok(())
}

async fn echo(mut stream: TcpStream) -> io::Result<()> {
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await.map(drop)
}

async fn sink(stream: &mut TcpStream) -> io::Result<()> {
    let length = stream.read_u64().await?;
    let mut body = stream.take(length);
    let mut hash = Context::new(&SHA256);
    let mut buffer = vec![0; 1 << 16];
    while let count @ 1.. = body.read(&mut buffer).await? {
        hash.update(&buffer[..count]);
    }
    stream.write_all(hash.finish().as_ref()).await
}

async fn record(stream: &mut TcpStream, requests: &Requests) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    let mut entry: Option<usize> = None;
    while let count @ 1.. = stream.read(&mut buffer).await? {
        if let Some(index) = entry {
            lock(requests)[index].extend_from_slice(&buffer[..count]);
            continue;
        }
        entry = {
            let mut requests = lock(requests);
            requests.push(buffer[..count].to_vec());
            Some(requests.len() - 1)
        };
        stream.write_all(b"ok\n").await?;
    }
    Ok(())
}

fn lock(requests: &Requests) -> std::sync::MutexGuard<'_, Vec<Vec<u8>>> {
    requests.lock().expect("an unpoisoned lock")
}
