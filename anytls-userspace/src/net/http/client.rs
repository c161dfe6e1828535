//! Starts HTTP on a stream.

use std::io;
use std::time::Duration;

use hyper::body::Bytes;
use hyper::{StatusCode, header};
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;

use super::connection::{Connection, Io};
use super::error::Error;
use super::url::Url;
use crate::net::tls::{self, TlsOptions, Trust, client_config};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);
/// Providers choose the format, and whether to list AnyTLS nodes at all, by these words.
pub const USER_AGENT: &str = concat!(
    "clash.meta/1.19.10 mihomo/1.19.10 anytls-gateway/",
    env!("CARGO_PKG_VERSION")
);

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
    Connection::open(secure(&url.host, stream).await?).await
}

/// Starts TLS on a stream to `host`, whose certificate the system's roots must vouch for.
pub async fn secure<S: Io>(host: &str, stream: S) -> Result<TlsStream<S>, Error> {
    let options = TlsOptions {
        server_name: ServerName::try_from(host.to_owned()).map_err(|_| Error::Url)?,
        alpn: vec!["http/1.1".into()],
        trust: Trust::SystemRoots,
    };
    let config = client_config(&options).map_err(|error| Error::Tls(error.to_string()))?;
    let handshake = tokio_rustls::TlsConnector::from(config).connect(options.server_name, stream);
    let secured = timeout(HANDSHAKE_LIMIT, handshake).await?;
    secured.map_err(explain_handshake)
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
