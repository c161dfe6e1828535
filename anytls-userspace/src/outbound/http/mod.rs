//! A small HTTP/1.1 client, for subscriptions, rule lists, checks of nodes and DNS.

mod connection;
mod url;

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use hyper::body::Bytes;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use rustls::pki_types::ServerName;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

pub use connection::Connection;
pub use url::Url;

use super::{Outbounds, Stream};
use crate::anytls::{self, client_config};
use crate::config::{Secret, Target, TlsOptions, Trust};

const MAX_REDIRECTS: usize = 8;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);
const DOWNLOAD_LIMIT: Duration = Duration::from_mins(5);
/// Providers choose the format, and whether to list AnyTLS nodes at all, by these words.
const USER_AGENT: &str = concat!(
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

pub struct Get<'a> {
    pub url: &'a Secret,
    pub via: &'a Target,
    pub headers: &'a [(String, Secret)],
    /// For the body, before and after it is decompressed.
    pub limit: usize,
}

/// Downloads a document. Any final status but 200 is an error.
pub async fn get(outbounds: &Arc<Outbounds>, get: &Get<'_>) -> Result<Response<Vec<u8>>, Error> {
    timeout(DOWNLOAD_LIMIT, Box::pin(follow(outbounds, get))).await?
}

async fn follow(outbounds: &Arc<Outbounds>, get: &Get<'_>) -> Result<Response<Vec<u8>>, Error> {
    let mut url = Url::parse(get.url.expose())?;
    let mut headers = header_map(get.headers)?;
    for _ in 0..=MAX_REDIRECTS {
        let stream = outbounds.connect(get.via, url.address.clone()).await?;
        let mut connection = open(&url, stream).await?;
        let mut request = url.request().body(Bytes::new()).map_err(|_| Error::Url)?;
        request.headers_mut().extend(headers.clone());
        let (head, body) = connection.start(request).await?.into_parts();
        let location = head.headers.get(header::LOCATION);
        match location.filter(|_| head.status.is_redirection()) {
            Some(location) => {
                let next = url.join(&String::from_utf8_lossy(location.as_bytes()))?;
                if url.secure && !next.secure {
                    return Err(Error::Downgrade);
                }
                if !next.is_same_origin(&url) {
                    for private in [header::AUTHORIZATION, header::COOKIE, header::HOST] {
                        headers.remove(private);
                    }
                }
                url = next;
            }
            None if head.status == StatusCode::OK => {
                let body = connection::read_body(body, get.limit).await?;
                let limit = get.limit;
                let body = tokio::task::spawn_blocking(move || inflate(body, limit)).await;
                return Ok(Response::from_parts(head, body.map_err(io::Error::from)??));
            }
            None => return Err(Error::Status(head.status)),
        }
    }
    Err(Error::Redirects)
}

/// Asks for a URL's headers, and returns the status without following any redirect.
pub(super) async fn head(url: &Url, stream: Stream) -> Result<StatusCode, Error> {
    let request = url
        .request()
        .method("HEAD")
        .header(header::USER_AGENT, USER_AGENT);
    let request = request.body(Bytes::new()).map_err(|_| Error::Url)?;
    Ok(open(url, stream).await?.start(request).await?.status())
}

/// Starts HTTP on a stream to the URL's host, under TLS if the URL says so.
pub async fn open(url: &Url, stream: Stream) -> Result<Connection, Error> {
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
        Ok(error) => Error::Tls(match anytls::Error::from(error.clone()) {
            clock @ anytls::Error::Clock(_) => clock.to_string(),
            _ => crate::text::reason(error.to_string().as_bytes()),
        }),
        Err(error) => Error::Io(error),
    }
}

fn header_map(given: &[(String, Secret)]) -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    for (name, value) in given {
        let name = HeaderName::try_from(name).map_err(|_| Error::Header)?;
        let value = HeaderValue::try_from(value.expose()).map_err(|_| Error::Header)?;
        headers.try_append(name, value).map_err(|_| Error::Header)?;
    }
    for (name, value) in [(header::USER_AGENT, USER_AGENT), (header::ACCEPT, "*/*")] {
        headers
            .entry(name)
            .or_insert(HeaderValue::from_static(value));
    }
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
    Ok(headers)
}

/// Goes by the content: servers send gzip unannounced, and announce it without sending it.
fn inflate(body: Vec<u8>, limit: usize) -> Result<Vec<u8>, Error> {
    if !body.starts_with(&[0x1f, 0x8b]) {
        return Ok(body);
    }
    let mut plain = Vec::new();
    let mut decoder = MultiGzDecoder::new(&body[..]).take(limit as u64 + 1);
    decoder.read_to_end(&mut plain).map_err(|_| Error::Gzip)?;
    if plain.len() > limit {
        return Err(Error::TooLarge(limit));
    }
    Ok(plain)
}
