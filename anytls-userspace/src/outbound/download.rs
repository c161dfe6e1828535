//! Downloads a document through any exit.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use flate2::bufread::MultiGzDecoder;
use hyper::body::Bytes;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::time::timeout;

use super::relay::Outbounds;
use crate::config::{Secret, Target};
use crate::net::http::{Error, MAX_REDIRECTS, USER_AGENT, Url, open, read_body};

const DOWNLOAD_LIMIT: Duration = Duration::from_mins(5);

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
                let body = read_body(body, get.limit).await?;
                let limit = get.limit;
                let body = tokio::task::spawn_blocking(move || inflate(body, limit)).await;
                return Ok(Response::from_parts(head, body.map_err(io::Error::from)??));
            }
            None => return Err(Error::Status(head.status)),
        }
    }
    Err(Error::Redirects)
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
