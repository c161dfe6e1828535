//! `mixed-port`: SOCKS5 and HTTP proxying on one port, under the same rules as the LAN.

mod address;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod connection;
mod datagrams;
mod http;
mod socks;

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{TcpKeepalive, Type};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info};

use self::connection::{Connection, HANDSHAKE_LIMIT};
use super::Inbound;
use super::acceptor::{Accepted, Acceptor};
use crate::config::Mixed;
use crate::net::listen::{Absent, bind, until_open};

const BACKLOG: i32 = 1024;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_mins(1))
    .with_interval(Duration::from_secs(15));

/// Dropping it stops listening.
#[derive(Default)]
pub struct MixedPorts {
    config: Arc<Mutex<Arc<Mixed>>>,
    listeners: HashMap<SocketAddr, AbortOnDropHandle<()>>,
}

impl MixedPorts {
    /// Returns a complaint for each address that is not to be had. Those are tried again and again.
    pub async fn apply(&mut self, config: &Mixed, inbound: &Arc<Inbound>) -> Vec<String> {
        *self.config.lock() = Arc::new(config.clone());
        let unwanted: Vec<_> = self
            .listeners
            .extract_if(|at, _| !config.listen.contains(at))
            .collect();
        for (_, listener) in unwanted {
            listener.abort();
            // Its port may be needed for another address.
            let _ = listener.await;
        }
        let mut complaints = Vec::new();
        for address in &config.listen {
            self.listeners.entry(*address).or_insert_with(|| {
                let bound = listen(*address).map_err(|error| {
                    complaints.push(format!("mixed-port cannot listen on {address}: {error}"));
                });
                let work = serve(inbound.clone(), self.config.clone(), *address, bound.ok());
                AbortOnDropHandle::new(tokio::spawn(work))
            });
        }
        complaints
    }
}

fn listen(address: SocketAddr) -> io::Result<Acceptor> {
    let socket = bind(address, Type::STREAM, Absent::Fail)?;
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.listen(BACKLOG)?;
    Acceptor::new(TcpListener::from(socket))
}

async fn serve(
    inbound: Arc<Inbound>,
    config: Arc<Mutex<Arc<Mixed>>>,
    address: SocketAddr,
    bound: Option<Acceptor>,
) {
    let mut acceptor = until_open(bound, || listen(address)).await;
    info!("mixed-port listens on {address}");
    loop {
        let Accepted {
            stream,
            source,
            permit,
        } = acceptor.next(&inbound).await;
        let connection = Connection {
            inbound: inbound.clone(),
            config: config.lock().clone(),
            source,
        };
        if !connection.config.admits(source.ip()) {
            debug!("mixed-port does not admit {source}");
            continue;
        }
        inbound.spawn(async move {
            let _permit = permit;
            if let Err(error) = connection.attend(stream).await {
                debug!("mixed-port, from {source}: {error}");
            }
        });
    }
}

impl Connection {
    async fn attend(&self, stream: std::net::TcpStream) -> io::Result<()> {
        let stream = TcpStream::from_std(stream)?;
        let mut first = [0];
        timeout(HANDSHAKE_LIMIT, stream.peek(&mut first)).await??;
        match first {
            [socks::VERSION] => socks::serve(self, stream).await,
            [b'A'..=b'Z'] => http::serve(self, stream).await,
            _ => Err(io::Error::other(
                "the client speaks neither SOCKS5 nor HTTP",
            )),
        }
    }
}
