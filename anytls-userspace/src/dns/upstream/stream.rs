//! Queries over TCP, TLS and HTTPS, one at a time on each of a few lasting connections.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::header::{ACCEPT, CONTENT_TYPE, HOST};
use hyper::{Request, StatusCode};
use parking_lot::Mutex;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::{Error, Path, new_id};
use crate::config::{Protocol, Remote};
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::net::dial::connect_to_any;
use crate::net::tls::{TlsOptions, Trust, client_config};
use crate::net::{Address, http};
use crate::outbound::Stream;

const MAX_CONNECTIONS: usize = 16;
const IDLE_LIMIT: Duration = Duration::from_secs(30);
const MEDIA_TYPE: &str = "application/dns-message";

pub struct Connections {
    remote: Arc<Remote>,
    slots: Semaphore,
    /// The latest last, so that those which a burst has left over expire.
    idle: Mutex<Vec<(Instant, Connection)>>,
    /// Holds the tickets that make later handshakes cheap.
    tls: OnceLock<Arc<ClientConfig>>,
}

enum Connection {
    Framed(Either<Stream, Box<TlsStream<Stream>>>),
    Http(http::Connection),
}

impl Connections {
    pub fn new(remote: Arc<Remote>) -> Self {
        Self {
            remote,
            slots: Semaphore::new(MAX_CONNECTIONS),
            idle: Mutex::default(),
            tls: OnceLock::new(),
        }
    }

    pub(super) async fn ask(
        &self,
        question: &Question,
        way: Path<'_>,
        reuse: bool,
    ) -> Result<Answer, Error> {
        let _slot = self.slots.acquire().await.map_err(io::Error::other)?;
        let mut idle = reuse.then(|| self.idle.lock().pop()).flatten();
        loop {
            let is_reused = idle.is_some();
            let mut connection = match idle.take() {
                Some((_, connection)) => connection,
                None => Box::pin(self.open(way)).await?,
            };
            let outcome = self.exchange(&mut connection, question).await;
            if let Ok(_) | Err(Error::Answer(BadAnswer::Failure(_))) = outcome {
                let mut idle = self.idle.lock();
                if idle.len() == MAX_CONNECTIONS {
                    idle.remove(0);
                }
                idle.push((Instant::now(), connection));
            } else if is_reused {
                // The server had closed it.
                continue;
            }
            return outcome;
        }
    }

    pub fn sweep(&self) {
        let mut idle = self.idle.lock();
        idle.retain(|(since, _)| since.elapsed() < IDLE_LIMIT);
    }

    async fn open(&self, way: Path<'_>) -> Result<Connection, Error> {
        let Remote { host, port, .. } = &*self.remote;
        let stream = match way {
            Path::Through(outbounds, exit) => {
                let address = Address::new(host, *port).ok_or(http::Error::Url)?;
                outbounds.connect(exit, address).await?
            }
            Path::Direct(options, hosts) => {
                let addresses = match self.remote.ip() {
                    Some(ip) => vec![ip],
                    None => hosts.resolve(host).await?,
                };
                Either::Left(connect_to_any(&addresses, *port, options).await?)
            }
        };
        Ok(match self.remote.protocol {
            Protocol::Udp | Protocol::Tcp => Connection::Framed(Either::Left(stream)),
            Protocol::Tls => {
                Connection::Framed(Either::Right(self.secure(stream, &[]).await?.into()))
            }
            Protocol::Http => Connection::Http(http::Connection::open(stream).await?),
            Protocol::Https => {
                let secured = self.secure(stream, &["http/1.1"]).await?;
                Connection::Http(http::Connection::open(secured).await?)
            }
        })
    }

    async fn secure(&self, stream: Stream, alpn: &[&str]) -> Result<TlsStream<Stream>, Error> {
        let name = ServerName::try_from(self.remote.host.to_string()).map_err(io::Error::other)?;
        let config = if let Some(config) = self.tls.get() {
            config
        } else {
            let options = TlsOptions {
                server_name: name.clone(),
                alpn: alpn.iter().map(ToString::to_string).collect(),
                trust: if self.remote.verify {
                    Trust::SystemRoots
                } else {
                    Trust::Anything
                },
            };
            let config = client_config(&options).map_err(io::Error::other)?;
            self.tls.get_or_init(|| config)
        };
        let handshake = tokio_rustls::TlsConnector::from(config.clone()).connect(name, stream);
        Ok(handshake.await.map_err(http::explain_handshake)?)
    }

    async fn exchange(
        &self,
        connection: &mut Connection,
        question: &Question,
    ) -> Result<Answer, Error> {
        match connection {
            Connection::Framed(stream) => {
                let id = new_id()?;
                stream.write_all(&framed(&question.encode(id))).await?;
                stream.flush().await?;
                let reply = read_framed(stream, u16::MAX).await?;
                Ok(Answer::parse(question, id, &reply)?)
            }
            Connection::Http(connection) => {
                let authority = self.remote.authority();
                let request = Request::post(&*self.remote.path)
                    .header(HOST, authority.strip_suffix(":443").unwrap_or(&authority))
                    .header(CONTENT_TYPE, MEDIA_TYPE)
                    .header(ACCEPT, MEDIA_TYPE)
                    .body(question.encode(0).into());
                let request = request.map_err(|_| http::Error::Url)?;
                let response = connection.send(request, u16::MAX.into()).await?;
                if response.status() != StatusCode::OK {
                    return Err(http::Error::Status(response.status()).into());
                }
                Ok(Answer::parse(question, 0, response.body())?)
            }
        }
    }
}

/// A message as it goes on a stream, behind its length.
pub fn framed(message: &[u8]) -> Vec<u8> {
    let length = u16::try_from(message.len()).unwrap_or(u16::MAX);
    [&length.to_be_bytes(), &message[..length.into()]].concat()
}

pub async fn read_framed(stream: &mut (impl AsyncRead + Unpin), limit: u16) -> io::Result<Vec<u8>> {
    let length = stream.read_u16().await?;
    if length > limit {
        return Err(io::Error::other("the message is too long"));
    }
    let mut message = vec![0; length.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}
