//! Responses, and the memory that they may hold.

use std::io;
use std::sync::LazyLock;

use futures_util::{Stream, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::StatusCode;
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;
use serde_json::json;

use crate::memory::budget;
use crate::outbound::Refusal;
use crate::stats::{Gauge, Share};

pub const JSON: &str = "application/json";
/// The bytes of answers that clients have not taken yet, over all of them.
static WAITING: LazyLock<Gauge> = LazyLock::new(Gauge::default);

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;
pub type Reply = Result<Response, Problem>;

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    message: String,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Resource not found")
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn into_response(self) -> Response {
        let body = json!({"message": self.message}).to_string();
        let mut response = whole(JSON, body.into());
        *response.status_mut() = self.status;
        response
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Unknown(message) => Self::new(StatusCode::NOT_FOUND, message),
            Refusal::Invalid(message) => Self::invalid(message),
            Refusal::Failed(message) => Self::unavailable(message),
        }
    }
}

pub fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

pub fn done() -> Response {
    empty(StatusCode::NO_CONTENT)
}

pub fn json(value: &impl Serialize) -> Reply {
    Ok(whole(JSON, json_line(value)?))
}

pub fn whole(kind: &'static str, body: Bytes) -> Response {
    typed(
        kind,
        Full::new(body)
            .map_err(|never| match never {})
            .boxed_unsync(),
    )
}

pub fn streamed(
    kind: &'static str,
    chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Response {
    typed(
        kind,
        StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync(),
    )
}

fn typed(kind: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub fn json_line(value: &impl Serialize) -> Result<Bytes, Problem> {
    let json = serde_json::to_string(value);
    let json = json.map_err(|error| Problem::unavailable(error.to_string()))?;
    budgeted(crate::text::inert_json(&json) + "\n")
}

/// Counts `text` against the budget until the last of it is sent or dropped.
pub fn budgeted(mut text: String) -> Result<Bytes, Problem> {
    struct Held {
        text: String,
        _share: Share,
    }
    impl AsRef<[u8]> for Held {
        fn as_ref(&self) -> &[u8] {
            self.text.as_bytes()
        }
    }
    text.shrink_to_fit();
    let share = WAITING.hold(text.len());
    if WAITING.get() > budget().limits().answer_bytes() {
        return Err(Problem::unavailable(
            "too many answers wait for slow clients",
        ));
    }
    Ok(Bytes::from_owner(Held {
        text,
        _share: share,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_are_not_taken_use_up_the_budget() {
        let answer = || budgeted("x".repeat(6 << 20));
        let held = [answer().unwrap(), answer().unwrap()];
        assert_eq!(
            answer().unwrap_err().status,
            StatusCode::SERVICE_UNAVAILABLE
        );
        drop(held);
        assert!(answer().is_ok());
    }
}
