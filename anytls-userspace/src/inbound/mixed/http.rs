//! The HTTP proxy: tunnels by CONNECT, and plain requests, each of which is a flow of its own.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::address::destination;
use super::connection::{Connection, HANDSHAKE_LIMIT};
use crate::flow::{Error, InboundKind};
use crate::inbound::client::ClientSocket;
use crate::net::Address;
use crate::net::http::{Io, secure};
use crate::outbound::Tunnel;

/// Also the limit on a message's headers.
const BUFFER_BYTES: usize = 64 * 1024;
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

type Answer = Response<Either<Incoming, Full<Bytes>>>;

pub async fn serve(connection: &Connection, stream: TcpStream) -> io::Result<()> {
    let conversation: Pin<Box<dyn Future<Output = _> + Send>> =
        Box::pin(converse(connection, stream));
    if let Some((stream, to, first)) = conversation.await.map_err(io::Error::other)? {
        connection
            .inbound
            .carry_tcp(
                InboundKind::Http,
                ClientSocket::new(stream, connection.source.ip()),
                connection.source,
                to,
                first,
            )
            .await;
    }
    Ok(())
}

/// Answers requests until one asks for a tunnel. Returns what that needs, with its first bytes.
async fn converse(
    connection: &Connection,
    stream: TcpStream,
) -> hyper::Result<Option<(TcpStream, Address, Vec<u8>)>> {
    let tunnel = &Mutex::new(None);
    let service = service_fn(|request| {
        Box::pin(async move { Ok::<_, Infallible>(answer(connection, request, tunnel).await) })
    });
    let connection = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HANDSHAKE_LIMIT)
        .max_buf_size(BUFFER_BYTES)
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    let parts = connection.without_shutdown().await?;
    let to = tunnel.lock().take();
    Ok(to.map(|to| (parts.io.into_inner(), to, parts.read_buf.to_vec())))
}

async fn answer(
    connection: &Connection,
    request: Request<Incoming>,
    tunnel: &Mutex<Option<Address>>,
) -> Answer {
    if connection.needs_password()
        && !credentials(request.headers()).is_some_and(|given| connection.knows(&given))
    {
        let mut answer = plain(
            StatusCode::PROXY_AUTHENTICATION_REQUIRED,
            "this proxy needs a user and password\n",
        );
        let challenge = HeaderValue::from_static("Basic realm=\"anytls-gateway\"");
        answer
            .headers_mut()
            .insert(header::PROXY_AUTHENTICATE, challenge);
        return answer;
    }
    let uri = request.uri();
    let to = |port: Option<u16>| destination(uri.host()?, port?);
    if request.method() == Method::CONNECT {
        if let Some(to) = to(uri.port_u16()) {
            *tunnel.lock() = Some(to);
            return plain(StatusCode::OK, "");
        }
    } else if let Some(usual_port) = usual_port(uri)
        && let Some(to) = to(uri.port_u16().or(Some(usual_port)))
    {
        return (forward(connection, to, request).await).unwrap_or_else(|_| {
            plain(
                StatusCode::BAD_GATEWAY,
                "the destination is rejected, cannot be reached, or has a bad certificate\n",
            )
        });
    }
    plain(
        StatusCode::BAD_REQUEST,
        "this is a proxy: it takes CONNECT with a host and port, or a whole URL\n",
    )
}

/// OpenWrt's `wget` asks for `https://` URLs in the same way, and leaves TLS to the proxy.
fn usual_port(uri: &Uri) -> Option<u16> {
    match uri.scheme_str()? {
        "http" => Some(80),
        "https" => Some(443),
        _ => None,
    }
}

async fn forward(
    connection: &Connection,
    to: Address,
    mut request: Request<Incoming>,
) -> anyhow::Result<Answer> {
    let uri = std::mem::take(request.uri_mut());
    *request.uri_mut() = uri
        .path_and_query()
        .cloned()
        .map(Uri::from)
        .unwrap_or_default();
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    strip_hop_by_hop(headers);
    headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    // The rules have gone by the URL, so the origin must too.
    let host = uri
        .authority()
        .and_then(|it| it.as_str().rsplit('@').next()?.parse().ok());
    if let Some(host) = host {
        headers.insert(header::HOST, host);
    }

    let (inbound, source) = (connection.inbound.clone(), connection.source);
    let stream = Tunnel::open(|far| async move {
        inbound
            .carry_tcp(InboundKind::Http, far, source, to, Vec::new())
            .await;
        // Asked for only if the flow was cut.
        Err(Error::Closed)
    });
    let stream: Box<dyn Io> = match uri.host().filter(|_| uri.scheme_str() == Some("https")) {
        Some(host) => Box::new(Box::pin(secure(host.trim_matches(['[', ']']), stream)).await?),
        None => Box::new(stream),
    };
    let (mut sender, driver) = hyper::client::conn::http1::Builder::new()
        .max_buf_size(BUFFER_BYTES)
        .preserve_header_case(true)
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    // It ends when the answer has been read or dropped.
    connection.inbound.spawn(async { drop(driver.await) });
    let mut answer = sender.send_request(request).await?;
    strip_hop_by_hop(answer.headers_mut());
    Ok(answer.map(Either::Left))
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed: Vec<_> = listed
        .flat_map(|names| names.split(','))
        .map(|name| name.trim().to_owned())
        .collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

fn credentials(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, encoded) = headers
        .get(header::PROXY_AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    BASE64_STANDARD
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))
}

fn plain(status: StatusCode, text: &'static str) -> Answer {
    let mut answer = Response::new(Either::Right(Full::from(text)));
    *answer.status_mut() = status;
    answer
}
