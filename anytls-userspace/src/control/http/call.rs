//! A request, as the handlers want it.

use std::sync::Arc;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::AsHeaderName;
use hyper::{HeaderMap, Request, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::CLIENT_LIMIT;
use super::reply::Problem;
use crate::inbound::Permit;

const MAX_BODY: usize = 64 * 1024;

pub struct Call {
    pub request: Request<Incoming>,
    /// The connection's place among the clients.
    pub permit: Arc<Permit>,
}

impl Call {
    pub fn query(&self, name: &str) -> Option<String> {
        query(self.request.uri(), name)
    }

    /// An empty body counts as `{}`.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T, Problem> {
        let body = Limited::new(self.request.into_body(), MAX_BODY).collect();
        let body = timeout(CLIENT_LIMIT, body).await;
        let body =
            body.map_err(|_| Problem::new(StatusCode::REQUEST_TIMEOUT, "the body never came"))?;
        let too_large = |_| Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is over 64 KiB");
        let body = body.map_err(too_large)?.to_bytes();
        serde_json::from_slice(if body.is_empty() { b"{}" } else { &body })
            .map_err(|error| Problem::invalid(format!("invalid body: {error}")))
    }
}

/// A header that is present but not text reads as one that matches nothing.
pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

pub fn query(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = uri.query()?.split('&').filter_map(|it| it.split_once('='));
    let (_, value) = pairs.find(|(key, _)| *key == name)?;
    Some(decode(&value.replace('+', " ")))
}

/// Each is decoded by itself, so a name may hold a slash.
pub fn segments(uri: &Uri) -> Vec<String> {
    let segments = uri.path().split('/').filter(|it| !it.is_empty());
    segments.map(decode).collect()
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
