//! Accepts TCP connections, and sheds them when there are too many or descriptors run out.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tracing::warn;

use super::Inbound;
use crate::config::KeepAlive;
use crate::datapath::readable;
use crate::memory::budget;
use crate::net::Permit;
use crate::net::socket::{UNSENT_LIMIT, start_small};

/// Keeps a failure that lasts from spinning.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Acceptor {
    listener: AsyncFd<Socket>,
    /// Given up when descriptors run out, so that a connection can be accepted and refused.
    reserve: Option<File>,
    /// What the listener hands down to the sockets that it accepts.
    keep_alive: KeepAlive,
    /// The idle time and the interval that the listener came with.
    usual_keep_alive: (Duration, Duration),
}

pub struct Accepted {
    /// Non-blocking.
    pub stream: TcpStream,
    pub source: SocketAddr,
    pub permit: Permit,
}

impl Acceptor {
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        let listener = Socket::from(listener);
        listener.set_nonblocking(true)?;
        // Accepted sockets inherit these, which saves each flow the calls.
        listener.set_tcp_notsent_lowat(UNSENT_LIMIT)?;
        listener.set_tcp_quickack(false)?;
        if budget().limits().clients_start_small() {
            start_small(&listener)?;
        }
        // A router may default to BBR for its WAN's sake; on a LAN its pacing timers only cost CPU.
        let _ = listener.set_tcp_congestion(b"cubic");
        Ok(Self {
            keep_alive: KeepAlive::default(),
            usual_keep_alive: (
                listener.tcp_keepalive_time()?,
                listener.tcp_keepalive_interval()?,
            ),
            listener: readable(listener)?,
            reserve: reserve(),
        })
    }

    pub async fn next(&mut self, inbound: &Inbound) -> Accepted {
        loop {
            self.follow(inbound.settings().keep_alive, None);
            match self.listener.async_io(Interest::READABLE, accept).await {
                Ok((stream, source)) => {
                    self.follow(inbound.settings().keep_alive, Some(&stream));
                    if let Some(permit) = inbound.tcp_admission.admit(source.ip()) {
                        return Accepted {
                            stream,
                            source,
                            permit,
                        };
                    }
                    warn!(
                        "refusing connections from {}: too many flows are open",
                        source.ip()
                    );
                    inbound.counters.flows_shed.add(1);
                    reset(&stream);
                }
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    self.reserve = None;
                    let refused = accept(self.listener.get_ref()).map(|(stream, _)| reset(&stream));
                    self.reserve = reserve();
                    if refused.is_ok() {
                        warn!("refusing connections: out of file descriptors");
                        inbound.counters.flows_shed.add(1);
                    } else {
                        tokio::time::sleep(PAUSE).await;
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    /// Takes up a changed config, also for a socket that has just inherited the old one.
    fn follow(&mut self, wanted: KeepAlive, accepted: Option<&TcpStream>) {
        if std::mem::replace(&mut self.keep_alive, wanted) == wanted {
            return;
        }
        let (idle, interval) = self.usual_keep_alive;
        let times = TcpKeepalive::new()
            .with_time(wanted.idle.unwrap_or(idle))
            .with_interval(wanted.interval.unwrap_or(interval));
        let listener = SockRef::from(self.listener.get_ref());
        for socket in accepted.map(SockRef::from).into_iter().chain([listener]) {
            let set = socket.set_tcp_keepalive(&times);
            if let Err(error) = set.and_then(|()| socket.set_keepalive(!wanted.is_disabled)) {
                warn!("cannot set TCP keepalive: {error}");
            }
        }
    }
}

fn accept(listener: &Socket) -> io::Result<(TcpStream, SocketAddr)> {
    let (stream, source) = listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
    let source = source.as_socket().ok_or(io::ErrorKind::ConnectionAborted)?;
    Ok((
        stream.into(),
        SocketAddr::new(source.ip().to_canonical(), source.port()),
    ))
}

fn reserve() -> Option<File> {
    File::open("/").ok()
}

/// Makes the coming close a reset.
fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}
