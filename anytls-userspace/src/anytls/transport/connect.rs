//! Dialling a node: resolve, connect, TLS handshake, each within its own limit.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::interface::{Connector, Path, SocketId, Transport};
use super::tls::TlsTransport;
use crate::config::Node;
use crate::flow::Error;
use crate::net::dial::{self, DialError, in_order};
use crate::net::socket::BudgetedStream;
use crate::net::tls::client_config;
use crate::net::{BoxFuture, Resolver, socket};
use crate::stats::Gauge;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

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
    ) -> Result<BudgetedStream, Error> {
        let connected = dial::connect(addresses, &self.node.socket, CONNECT_TIMEOUT).await;
        connected.map_err(|DialError { address, cause }| match address {
            None => Error::Resolve(cause.to_string()),
            Some(address) => match cause.kind() {
                io::ErrorKind::NetworkUnreachable => Error::NoRoute(address),
                io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset => {
                    Error::Connect(address, cause.to_string())
                }
                _ => Error::Unreachable(address, cause.to_string()),
            },
        })
    }

    pub(in crate::anytls) async fn handshake(
        &self,
        stream: BudgetedStream,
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
            Err(_) => Err(Error::HandshakeTimeout),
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
            Ok(_) if socket::is_gone(id.local) => Path::Lost,
            Ok(_) => Path::Moved,
            // With no way out at all, the WAN may yet come back with the same address.
            Err(_) => Path::Same,
        }
    }
}
