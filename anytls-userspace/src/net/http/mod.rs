//! A small HTTP/1.1 client, for subscriptions, rule lists, checks of nodes and DNS.

mod connection;
mod url;

use std::io;
use std::time::Duration;

use hyper::body::Bytes;
use hyper::{StatusCode, header};
use rustls::pki_types::ServerName;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

pub use connection::{Connection, Io, read_body};
pub use url::Url;

use super::tls::{self, TlsOptions, Trust, client_config};

pub const MAX_REDIRECTS: usize = 8;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);
/// Providers choose the format, and whether to list AnyTLS nodes at all, by these words.
pub const USER_AGENT: &str = concat!(
    "clash.meta/1.19.10 mihomo/1.19.10 anytls-gateway/",
    env!("CARGO_PKG_VERSION")
);

/// Never holds any part of a URL.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the URL is malformed")]
    Url,
    #[error("a header is malformed")]
    Header,
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("the server did not answer in time")]
    Timeout(#[from] Elapsed),
    #[error("the server answered {0}")]
    Status(StatusCode),
    #[error("the server redirects more than {MAX_REDIRECTS} times")]
    Redirects,
    #[error("the server redirects from https to plain http")]
    Downgrade,
    #[error("the answer is larger than {0} bytes")]
    TooLarge(usize),
    #[error("the answer's gzip data is damaged")]
    Gzip,
}

/// Asks for a URL's headers, and returns the status without following any redirect.
pub async fn head(url: &Url, stream: impl Io) -> Result<StatusCode, Error> {
    let request = url
        .request()
        .method("HEAD")
        .header(header::USER_AGENT, USER_AGENT);
    let request = request.body(Bytes::new()).map_err(|_| Error::Url)?;
    Ok(open(url, stream).await?.start(request).await?.status())
}

/// Starts HTTP on a stream to the URL's host, under TLS if the URL says so.
pub async fn open(url: &Url, stream: impl Io) -> Result<Connection, Error> {
    if !url.secure {
        return Connection::open(stream).await;
    }
    let options = TlsOptions {
        server_name: ServerName::try_from(url.host.clone()).map_err(|_| Error::Url)?,
        alpn: vec!["http/1.1".into()],
        trust: Trust::SystemRoots,
    };
    let config = client_config(&options).map_err(|error| Error::Tls(error.to_string()))?;
    let handshake = tokio_rustls::TlsConnector::from(config).connect(options.server_name, stream);
    let secured = timeout(HANDSHAKE_LIMIT, handshake).await?;
    Connection::open(secured.map_err(explain_handshake)?).await
}

pub fn explain_handshake(error: io::Error) -> Error {
    match error.downcast::<rustls::Error>() {
        Ok(error) => Error::Tls(match tls::Error::from(error.clone()) {
            clock @ tls::Error::Clock(_) => clock.to_string(),
            _ => crate::text::reason(error.to_string().as_bytes()),
        }),
        Err(error) => Error::Io(error),
    }
}
