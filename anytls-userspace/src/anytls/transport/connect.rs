//! Dialling a node: resolve, connect, TLS handshake, each within its own limit.

use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::tls::TlsTransport;
use super::{Connector, Path, SocketId, Transport};
use crate::config::Node;
use crate::flow::Error;
use crate::net::tls::client_config;
use crate::net::{BoxFuture, IpVersion, Resolver, socket};
use crate::stats::Gauge;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The head start of each address over the next, as in Happy Eyeballs.
const STAGGER: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

pub struct TlsConnector {
    node: Arc<Node>,
    resolver: Arc<dyn Resolver>,
    budget: Gauge,
    /// Built by the first dial, so that an unused node costs nothing. Holds resumption tickets.
    tls: OnceCell<Arc<ClientConfig>>,
}

impl TlsConnector {
    pub fn new(node: Arc<Node>, resolver: Arc<dyn Resolver>, budget: Gauge) -> Self {
        Self {
            node,
            resolver,
            budget,
            tls: OnceCell::new(),
        }
    }

    /// The node's addresses, in the order to try them; never empty.
    pub(in crate::anytls) async fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let found = match self.node.server.parse() {
            Ok(ip) => vec![ip],
            Err(_) => timeout(
                RESOLVE_TIMEOUT,
                self.resolver.resolve(&self.node.server, &self.node.socket),
            )
            .await
            .map_err(|_| Error::Resolve("timed out".into()))?
            .map(|found| in_order(&found, self.node.ip_version))
            .map_err(|error| Error::Resolve(error.to_string()))?,
        };
        if found.is_empty() {
            return Err(Error::Resolve(
                "it has no address of the wanted family".into(),
            ));
        }
        Ok(found
            .into_iter()
            .map(|ip| SocketAddr::new(ip, self.node.port))
            .collect())
    }

    /// The first connection that succeeds.
    pub(in crate::anytls) async fn race(
        &self,
        addresses: &[SocketAddr],
    ) -> Result<TcpStream, Error> {
        let mut waiting = addresses.iter();
        let mut running = Vec::new();
        let mut failure = Error::Timeout;
        let mut stagger = pin!(sleep(STAGGER));
        poll_fn(|cx| {
            loop {
                if (running.is_empty() || stagger.as_mut().poll(cx).is_ready())
                    && let Some(address) = waiting.next()
                {
                    running.push(Box::pin(self.connect_to(*address)));
                    stagger.as_mut().reset(Instant::now() + STAGGER);
                    continue;
                }
                let finished = running.iter_mut().enumerate().find_map(|(index, attempt)| {
                    match attempt.as_mut().poll(cx) {
                        Poll::Ready(result) => Some((index, result)),
                        Poll::Pending => None,
                    }
                });
                match finished {
                    Some((_, Ok(stream))) => return Poll::Ready(Ok(stream)),
                    Some((index, Err(error))) => {
                        drop(running.remove(index));
                        // A family with no route says less than a failure on the other one.
                        if failure == Error::Timeout || !matches!(error, Error::NoRoute(_)) {
                            failure = error;
                        }
                    }
                    None if running.is_empty() => return Poll::Ready(Err(failure.clone())),
                    None => return Poll::Pending,
                }
            }
        })
        .await
    }

    pub(in crate::anytls) async fn handshake(
        &self,
        stream: TcpStream,
    ) -> Result<Box<dyn Transport>, Error> {
        let name = self.node.tls.server_name.clone();
        let mut transport = Box::new(TlsTransport::new(
            stream,
            self.tls_config().await?,
            name,
            &self.budget,
        )?);
        match timeout(
            HANDSHAKE_TIMEOUT,
            poll_fn(|cx| transport.poll_handshake(cx)),
        )
        .await
        {
            Ok(Ok(())) => Ok(transport),
            Ok(Err(Error::Broken(cause))) => Err(Error::Handshake(cause)),
            Ok(Err(Error::Closed)) => Err(Error::Handshake("the server hung up".into())),
            Ok(Err(error)) => Err(error),
            Err(_) => Err(Error::Handshake("timed out".into())),
        }
    }

    async fn connect_to(&self, address: SocketAddr) -> Result<TcpStream, Error> {
        match timeout(CONNECT_TIMEOUT, socket::connect(address, &self.node.socket)).await {
            Ok(Ok(stream)) => Ok(stream),
            Ok(Err(error)) if error.kind() == io::ErrorKind::NetworkUnreachable => {
                Err(Error::NoRoute(address))
            }
            Ok(Err(error)) => Err(Error::Connect(address, error.to_string())),
            Err(_) => Err(Error::Connect(address, "timed out".into())),
        }
    }

    async fn tls_config(&self) -> Result<Arc<ClientConfig>, Error> {
        let build = || async {
            // It may have to read the system's CA certificates.
            let node = self.node.clone();
            spawn_blocking(move || client_config(&node.tls))
                .await
                .map_err(io::Error::other)?
                .map_err(Error::from)
        };
        self.tls.get_or_try_init(build).await.cloned()
    }
}

impl Connector for TlsConnector {
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Transport>, Error>> {
        Box::pin(async {
            let stream = self.race(&self.resolve().await?).await?;
            self.handshake(stream).await
        })
    }

    fn check_path(&self, id: &SocketId) -> Path {
        match socket::source_for(id.remote, &self.node.socket) {
            Ok(source) if source == id.local.ip() => Path::Same,
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
                ) =>
            {
                Path::Same
            }
            _ if socket::is_gone(id.local) => Path::Lost,
            _ => Path::Moved,
        }
    }
}

/// Alternates the wanted families, the preferred one first.
fn in_order(found: &[IpAddr], version: IpVersion) -> Vec<IpAddr> {
    let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = found.iter().partition(|ip| ip.is_ipv4());
    let (first, second) = match version {
        IpVersion::V4 => (v4, Vec::new()),
        IpVersion::V6 => (v6, Vec::new()),
        IpVersion::Dual | IpVersion::PreferV4 => (v4, v6),
        IpVersion::PreferV6 => (v6, v4),
    };
    let pairs = (0..MAX_ADDRESSES).flat_map(|index| [first.get(index), second.get(index)]);
    pairs.flatten().copied().take(MAX_ADDRESSES).collect()
}
