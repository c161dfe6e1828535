//! Who may use the API.

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN, REFERER, UPGRADE};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode, Uri};
use ring::hmac;

use super::call::{header, query};
use super::reply::Problem;
use crate::config::Controller;

pub struct Guard {
    /// Comparing tags takes the same time whatever was sent, however long.
    secret: Option<(hmac::Key, hmac::Tag)>,
    origins: Vec<String>,
}

impl Guard {
    pub fn new(settings: &Controller) -> Self {
        let secret = settings.secret.as_ref().map(|secret| {
            let secret = secret.expose().as_bytes();
            let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
            let tag = hmac::sign(&key, secret);
            (key, tag)
        });
        let origins = settings.origins.clone();
        Self { secret, origins }
    }

    /// The page's origin, if the config lets it in.
    pub fn listed_origin(&self, headers: &HeaderMap) -> Option<HeaderValue> {
        let origin = header(headers, ORIGIN)?;
        let mut listed = self.origins.iter();
        let is_listed = listed.any(|it| it == "*" || it.eq_ignore_ascii_case(origin));
        headers.get(ORIGIN).filter(|_| is_listed).cloned()
    }

    /// Refuses what a browser sends for a page of another origin.
    pub fn check_origin(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let forbidden = |message| Err(Problem::new(StatusCode::FORBIDDEN, message));
        let host = header(headers, HOST).unwrap_or_default();
        // A site that points its own name at 127.0.0.1 is same-origin to the browser.
        if self.secret.is_none() && !is_loopback(host) {
            return forbidden(
                "without a `secret`, only localhost and loopback addresses are served",
            );
        }
        // Images, scripts and links carry no `Origin`, but one of the other two gives them away.
        let is_ours = |url: &str| {
            url.split('/')
                .nth(2)
                .is_some_and(|it| it.eq_ignore_ascii_case(host))
        };
        let is_own_page = header(headers, ORIGIN).is_none_or(is_ours)
            && header(headers, REFERER).is_none_or(is_ours)
            && matches!(
                header(headers, "sec-fetch-site"),
                None | Some("same-origin" | "none")
            );
        if is_own_page || self.listed_origin(headers).is_some() {
            return Ok(());
        }
        forbidden("the page's origin is not in `external-controller-cors.allow-origins`")
    }

    pub fn check_secret(&self, headers: &HeaderMap, uri: &Uri) -> Result<(), Problem> {
        let Some((key, tag)) = &self.secret else {
            return Ok(());
        };
        let bearer = headers.get(AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token)
        });
        // A browser cannot give a WebSocket any header.
        let token = query(uri, "token").filter(|_| is_websocket(headers));
        let presented = bearer.or(token.as_deref().map(str::as_bytes));
        hmac::verify(key, presented.unwrap_or_default(), tag.as_ref())
            .map_err(|_| Problem::new(StatusCode::UNAUTHORIZED, "Unauthorized"))
    }
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    header(headers, UPGRADE).is_some_and(|it| it.eq_ignore_ascii_case("websocket"))
}

/// A request with no `Host` at all is not a browser's.
fn is_loopback(host: &str) -> bool {
    host.is_empty()
        || host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            name.eq_ignore_ascii_case("localhost")
                || name
                    .parse::<IpAddr>()
                    .is_ok_and(|it| it.to_canonical().is_loopback())
        })
}
