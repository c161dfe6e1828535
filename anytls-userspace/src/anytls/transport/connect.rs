//! Dialling a node: resolve, connect, TLS handshake, each within its own limit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::interface::{Connector, Path, SocketId, Transport};
use super::tls::TlsTransport;
use crate::anytls::remembered::Remembered;
use crate::config::Node;
use crate::flow::Error;
use crate::net::dial::{self, DialError, in_order};
use crate::net::socket::BudgetedStream;
use crate::net::tls::{self, Client, Concessions, EchSource, Failure};
use crate::net::{BoxFuture, Resolver, socket};
use crate::stats::Gauge;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
/// Short enough for the last list to serve a dial that DNS has failed.
const ECH_LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct TlsConnector {
    node: Arc<Node>,
    resolver: Arc<dyn Resolver>,
    budget: Gauge,
    /// Built by the first dial, so that an unused node costs nothing. Holds resumption tickets.
    client: Mutex<Option<Arc<Client>>>,
    remembered: Arc<Remembered>,
}

impl TlsConnector {
    pub fn new(
        node: Arc<Node>,
        resolver: Arc<dyn Resolver>,
        budget: Gauge,
        remembered: Arc<Remembered>,
    ) -> Self {
        Self {
            node,
            resolver,
            budget,
            client: Mutex::default(),
            remembered,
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
        // So that a node with no ECH config is not left with a connection that says nothing.
        self.ech_list().await?;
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

    /// Connects again, three times at most, if the server cannot take a browser's hello.
    pub(in crate::anytls) async fn handshake(
        &self,
        mut stream: BudgetedStream,
    ) -> Result<Box<dyn Transport>, Error> {
        let (address, usual) = (stream.peer_addr()?, self.remembered.concessions());
        let mut concessions = usual;
        let secured = loop {
            let client = self.client(concessions).await?;
            let outcome = timeout(HANDSHAKE_TIMEOUT, client.handshake(&mut stream)).await;
            let Failure { error, retry } = match outcome.map_err(|_| Error::HandshakeTimeout)? {
                Ok(secured) => break secured,
                Err(failure) => failure,
            };
            // A stale list can also show as a certificate for the config's public name.
            self.remembered.expire_ech_list().await;
            concessions = retry.ok_or(error)?;
            stream = self.race(&[address]).await?;
        };
        if concessions != usual
            && self.remembered.concede(concessions)
            && let Some(notice) = concessions.describe()
        {
            tracing::warn!("node {}: {notice}", self.node.name);
        }
        Ok(Box::new(TlsTransport::new(stream, secured, &self.budget)?))
    }

    async fn client(&self, concessions: Concessions) -> Result<Arc<Client>, Error> {
        let ech_list = self.ech_list().await?;
        let mut kept = self.client.lock().await;
        let fits = |it: &Arc<Client>| it.concessions == concessions && it.ech_list == ech_list;
        if let Some(client) = kept.clone().filter(fits) {
            return Ok(client);
        }
        let node = self.node.clone();
        let build = move || Client::new(&node.tls, node.browser, ech_list, concessions);
        let client = spawn_blocking(build).await.map_err(io::Error::other)??;
        Ok(kept.insert(Arc::new(client)).clone())
    }

    async fn ech_list(&self) -> Result<Option<Arc<[u8]>>, Error> {
        let name = match &self.node.ech {
            None => return Ok(None),
            Some(EchSource::List(list)) => return Ok(Some(list.clone())),
            Some(EchSource::Dns(Some(name))) => name.into(),
            Some(EchSource::Dns(None)) => self.node.tls.server_name.to_str(),
        };
        // Dials queue for the lookup, so the limit counts from before the wait.
        let asked = self.resolver.ech_list(&name, &self.node.socket);
        let asked = timeout(ECH_LOOKUP_TIMEOUT, asked);
        let look_up = async {
            let found = asked.await.unwrap_or_else(|late| Err(late.into()));
            let list = found.map_err(|cause| {
                Error::Resolve(format!("no ECH config was found for {name}: {cause}"))
            })?;
            tls::check_ech_list(&list)?;
            Ok(list)
        };
        self.remembered.ech_list(look_up).await.map(Some)
    }
}

impl Connector for TlsConnector {
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Transport>, Error>> {
        Box::pin(async {
            let stream = self.race(&self.resolve().await?).await?;
            self.handshake(stream).await
        })
    }

    fn remembered(&self) -> Arc<Remembered> {
        self.remembered.clone()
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
