//! A DNS server that records who asks it what, and the clients that ask.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::{Dual, Host, Lab, ORIGIN, RESOLVER, Route, patience};

/// The name in its certificate, besides its IPv4 address. It resolves to the server itself.
pub const NAME_SERVER_NAME: &str = "dns.lab.example";
const A: u8 = 1;
const AAAA: u8 = 28;
const HTTPS: u8 = 65;

/// Serves UDP and TCP on port 53, TLS on 853 and HTTPS on 8443. Names stand for `ORIGIN`.
#[derive(Clone)]
pub struct NameServer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    hosts: HashMap<String, Dual>,
    https_records: HashMap<String, Vec<u8>>,
    delay: Duration,
    heard: Vec<Heard>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heard {
    pub name: String,
    pub route: Route,
    /// `udp`, `tcp`, `tls` or `https`.
    pub protocol: &'static str,
}

impl Lab {
    /// At `RESOLVER`, which every host's `/etc/resolv.conf` names.
    pub fn name_server(&self) -> NameServer {
        self.name_server_at(RESOLVER)
    }

    pub fn name_server_at(&self, address: Dual) -> NameServer {
        let server = NameServer(Arc::default());
        server.set(NAME_SERVER_NAME, address);
        let identity = self.ca.issue(&[NAME_SERVER_NAME, &address.v4.to_string()]);
        let tls = TlsAcceptor::from(Arc::new(identity.server_config()));
        for ip in address {
            let socket = self.internet.bind_udp((ip, 53));
            self.runtime.spawn(server.clone().serve_udp(socket));
            for (protocol, port) in [("tcp", 53), ("tls", 853), ("https", 8443)] {
                let listener = self.internet.listen((ip, port));
                (self.runtime).spawn(server.clone().serve_tcp(listener, protocol, tls.clone()));
            }
        }
        server
    }
}

impl NameServer {
    pub fn set(&self, name: &str, address: Dual) {
        self.state().hosts.insert(name.into(), address);
    }

    /// Gives `name` an HTTPS record with this `ECHConfigList`.
    pub fn set_ech(&self, name: &str, list: &[u8]) {
        let length = u8::try_from(list.len()).expect("a short list");
        let record = [b"\0\x01\0\0\x01\0\x03\x02h2\0\x05\0", &[length][..], list].concat();
        self.state().https_records.insert(name.into(), record);
    }

    /// Holds back every answer for this long.
    pub fn delay(&self, delay: Duration) {
        self.state().delay = delay;
    }

    /// Every query so far for `name` or a name below it.
    pub fn heard(&self, name: &str) -> Vec<Heard> {
        let below = format!(".{name}");
        let mut heard = self.state().heard.clone();
        heard.retain(|it| it.name == name || it.name.ends_with(&below));
        heard
    }

    /// The way that each of those came.
    pub fn routes(&self, name: &str) -> Vec<Route> {
        self.heard(name).iter().map(|it| it.route).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("an unpoisoned lock")
    }

    async fn serve_udp(self, socket: UdpSocket) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let socket = Arc::new(tokio::net::UdpSocket::from_std(socket)?);
        loop {
            let mut query = Vec::with_capacity(2048);
            let (_, peer) = socket.recv_buf_from(&mut query).await?;
            let (server, socket) = (self.clone(), socket.clone());
            tokio::spawn(async move {
                let answer = server.answer(&query, peer.ip(), "udp").await;
                socket.send_to(&answer, peer).await
            });
        }
    }

    async fn serve_tcp(
        self,
        listener: TcpListener,
        protocol: &'static str,
        tls: TlsAcceptor,
    ) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            let (stream, peer) = listener.accept().await?;
            let (server, tls) = (self.clone(), tls.clone());
            tokio::spawn(async move {
                if protocol == "tcp" {
                    return server.converse(stream, peer.ip(), protocol).await;
                }
                server
                    .converse(tls.accept(stream).await?, peer.ip(), protocol)
                    .await
            });
        }
    }

    async fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        peer: IpAddr,
        protocol: &'static str,
    ) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let length = match protocol {
                "https" => read_post(&mut stream).await?,
                _ => stream.read_u16().await?,
            };
            let mut query = vec![0; length.into()];
            stream.read_exact(&mut query).await?;
            let answer = self.answer(&query, peer, protocol).await;
            let length = u16::try_from(answer.len()).expect("a short answer");
            let head = match protocol {
                "https" => format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").into(),
                _ => length.to_be_bytes().to_vec(),
            };
            stream.write_all(&[head, answer].concat()).await?;
            stream.flush().await?;
        }
    }

    async fn answer(&self, query: &[u8], peer: IpAddr, protocol: &'static str) -> Vec<u8> {
        let (mut labels, mut at) = (Vec::new(), 12);
        while let length @ 1.. = usize::from(query[at]) {
            labels.push(String::from_utf8_lossy(&query[at + 1..][..length]).to_lowercase());
            at += 1 + length;
        }
        let (name, kind, route) = (labels.join("."), query[at + 2], Route::of(peer));
        let https_record = self.state().https_records.get(&name).cloned();
        let (address, delay) = {
            let mut state = self.state();
            let address = state.hosts.get(&name).copied().unwrap_or(ORIGIN);
            state.heard.push(Heard {
                name,
                route,
                protocol,
            });
            (address, state.delay)
        };
        sleep(delay).await;
        let data = match (kind, address.v4, address.v6) {
            (A, IpAddr::V4(ip), _) => ip.octets().to_vec(),
            (AAAA, _, IpAddr::V6(ip)) => ip.octets().to_vec(),
            (HTTPS, ..) => https_record.unwrap_or_default(),
            _ => Vec::new(),
        };
        let mut answer = query[..at + 5].to_vec();
        answer[2..12].copy_from_slice(&[
            0x81,
            0x80,
            0,
            1,
            0,
            (!data.is_empty()).into(),
            0,
            0,
            0,
            0,
        ]);
        if let Ok(length @ 1..) = u8::try_from(data.len()) {
            answer.extend([0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 240, 0, length]);
            answer.extend(data);
        }
        answer
    }
}

/// Reads the head of a DNS over HTTPS request, and returns its body's length.
async fn read_post(stream: &mut (impl AsyncBufReadExt + Unpin)) -> io::Result<u16> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    let head = head.to_lowercase();
    let is_right = head.starts_with("post /dns-query ")
        && head.contains("\nhost: ")
        && head.contains("\ncontent-type: application/dns-message");
    let length = head
        .lines()
        .find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    length
        .filter(|_| is_right)
        .ok_or_else(|| io::Error::other("a bad request"))
}

/// A recursive query for the IPv4 address of `name`.
pub fn dns_query(id: u16, name: &str) -> Vec<u8> {
    let mut query = [&id.to_be_bytes()[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, 0]].concat();
    for label in name.split('.') {
        query.push(label.len().try_into().expect("a short label"));
        query.extend(label.bytes());
    }
    query.extend([0, 0, A, 0, 1]);
    query
}

impl Host {
    /// What `dig` prints, having asked once. Without `@SERVER`, it asks `RESOLVER`.
    #[track_caller]
    pub fn dig(&self, arguments: &str) -> String {
        let seconds = patience().as_secs();
        self.sh(&format!("dig -r +tries=1 +timeout={seconds} {arguments}"))
    }

    /// The addresses in the answer that [`Self::dig`] gets.
    #[track_caller]
    pub fn resolve(&self, arguments: &str) -> Vec<IpAddr> {
        let printed = self.dig(&format!("+short {arguments}"));
        printed.lines().filter_map(|it| it.parse().ok()).collect()
    }
}
