//! Endless answers: a WebSocket if the client asks for one, and otherwise lines of JSON.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{SinkExt, Stream, StreamExt, stream};
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use tokio::time::{MissedTickBehavior, interval};
use tokio_websockets::{Limits, Message, ServerBuilder};

use super::Api;
use super::call::Call;
use super::guard::is_websocket;
use super::reply::{self, Problem, Reply};

/// From RFC 6455.
const HANDSHAKE_SALT: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
/// Clients have nothing to say but pings and goodbyes.
const MAX_MESSAGE: usize = 1024;

/// The first is at once. Nothing piles up behind a slow reader: it just gets fewer.
pub fn ticks(period: Duration) -> impl Stream<Item = ()> {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    stream::poll_fn(move |cx| ticks.poll_tick(cx).map(|_| Some(())))
}

/// A message that could not be made is skipped.
pub fn send(
    api: &Api,
    call: Call,
    messages: impl Stream<Item = Result<Bytes, Problem>> + Send + 'static,
) -> Reply {
    let messages = messages.filter_map(|message| std::future::ready(message.ok()));
    let (Call { request, permit }, retired) = (call, api.retired.clone());
    if !is_websocket(request.headers()) {
        let messages = messages.take_until(retired.cancelled_owned());
        return Ok(reply::streamed(reply::JSON, messages.map(Ok)));
    }
    let key = request.headers().get(header::SEC_WEBSOCKET_KEY);
    let key = key.ok_or_else(|| Problem::invalid("Sec-WebSocket-Key is missing"))?;
    let proof = digest(
        &SHA1_FOR_LEGACY_USE_ONLY,
        &[key.as_bytes(), HANDSHAKE_SALT].concat(),
    );
    let proof = HeaderValue::try_from(BASE64_STANDARD.encode(proof));

    let mut response = reply::empty(StatusCode::SWITCHING_PROTOCOLS);
    let headers = response.headers_mut();
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    headers.extend(proof.map(|proof| (header::SEC_WEBSOCKET_ACCEPT, proof)));
    let messages = messages.boxed();
    tokio::spawn(retired.run_until_cancelled_owned(async move {
        let _permit = permit;
        if let Ok(connection) = hyper::upgrade::on(request).await {
            pump(connection, messages).await;
        }
    }));
    Ok(response)
}

async fn pump(connection: Upgraded, mut messages: stream::BoxStream<'static, Bytes>) {
    let limits = Limits::default().max_payload_len(Some(MAX_MESSAGE));
    let mut socket = ServerBuilder::new()
        .limits(limits)
        .serve(TokioIo::new(connection));
    loop {
        let sent = tokio::select! {
            Some(message) = messages.next() => socket.send(Message::text(message)).await,
            heard = socket.next() => match heard {
                // Answers to pings are sent before more is read, so they cannot pile up.
                Some(Ok(_)) => socket.flush().await,
                _ => return,
            },
        };
        if sent.is_err() {
            return;
        }
    }
}
