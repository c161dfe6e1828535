//! `http://` and `https://` URLs.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::Request;
use hyper::header::{AUTHORIZATION, HOST};
use hyper::http::request::Builder;
use hyper::http::uri::{Authority, PathAndQuery};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::error::Error;
use crate::net::{Address, UrlParts, to_ascii};

/// What people leave unescaped in the URLs that they paste, besides other alphabets.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// It cannot be printed, since a subscription's URL is its password.
#[derive(Clone)]
pub struct Url {
    pub secure: bool,
    /// Without brackets.
    pub host: String,
    pub address: Address,
    /// The host and port as the URL spells them.
    authority: String,
    user: Option<String>,
    path_and_query: String,
}

impl Url {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::split(text).ok_or(Error::Url)
    }

    fn split(text: &str) -> Option<Self> {
        let parts = UrlParts::of(text.trim());
        let (secure, default_port) = match &*parts.scheme.to_ascii_lowercase() {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let (spelt, port) = parts.host_and_port()?;
        let port = match port {
            "" => default_port,
            port => port.parse().ok()?,
        };
        let host = to_ascii(spelt)?;
        let authority = parts.authority.replacen(spelt, &host, 1);
        let host = host.to_ascii_lowercase();
        let mark = if parts.query.is_empty() { "" } else { "?" };
        let path_and_query = format!("{}{mark}{}", without_dots(parts.path), parts.query);
        let path_and_query = utf8_percent_encode(&path_and_query, ESCAPED).to_string();
        // Else the request would fail, and only when it is sent.
        Authority::try_from(&*authority).ok()?;
        PathAndQuery::try_from(&*path_and_query).ok()?;
        Some(Self {
            secure,
            address: Address::new(&host, port)?,
            host,
            authority,
            user: parts.user.map(String::from),
            path_and_query,
        })
    }

    /// Where a `Location` header leads from here.
    pub fn join(&self, location: &str) -> Result<Self, Error> {
        let scheme = if self.secure { "https" } else { "http" };
        let origin = format!("{scheme}://{}", self.authority);
        let path = self.path_and_query.split('?').next().unwrap_or_default();
        let first = location
            .find([':', '/', '?'])
            .map(|at| (at, &location[at..=at]));
        let mut next = Self::parse(&match first {
            Some((_, ":")) => location.to_owned(),
            _ if location.starts_with("//") => format!("{scheme}:{location}"),
            Some((0, "/")) => format!("{origin}{location}"),
            Some((0, "?")) => format!("{origin}{path}{location}"),
            _ => {
                let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
                format!("{origin}{folder}/{location}")
            }
        })?;
        if next.user.is_none() && next.is_same_origin(self) {
            next.user.clone_from(&self.user);
        }
        Ok(next)
    }

    pub fn is_same_origin(&self, other: &Self) -> bool {
        self.secure == other.secure && self.address == other.address
    }

    /// A GET request for this URL, with its `Host` and any credentials that the URL holds.
    pub fn request(&self) -> Builder {
        let request = Request::get(&self.path_and_query).header(HOST, &self.authority);
        let Some(user) = &self.user else {
            return request;
        };
        let mut credentials: Vec<u8> = percent_decode_str(user).collect();
        if !user.contains(':') {
            credentials.push(b':');
        }
        let credentials = BASE64_STANDARD.encode(credentials);
        request.header(AUTHORIZATION, format!("Basic {credentials}"))
    }
}

/// Resolves `.` and `..`, which servers expect their clients to have done.
fn without_dots(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        segments.push("");
    }
    format!("/{}", segments.join("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_resolve_and_credentials_stay_with_their_host() {
        let base = Url::parse("HTTPS://u:p%40@A.example/api/sub?name=東 京#x").unwrap();
        assert_eq!(base.path_and_query, "/api/sub?name=%E6%9D%B1%20%E4%BA%AC");
        assert_eq!(
            base.request().headers_ref().unwrap()[AUTHORIZATION],
            "Basic dTpwQA=="
        );
        for (location, address, path, keeps_user) in [
            ("/new?a=b:c", "a.example:443", "/new?a=b:c", true),
            ("list", "a.example:443", "/api/list", true),
            ("../../v2/./list", "a.example:443", "/v2/list", true),
            ("?flag=meta", "a.example:443", "/api/sub?flag=meta", true),
            ("//b.example?x", "b.example:443", "/?x", false),
            ("//a.中国:81/中", "a.xn--fiqs8s:81", "/%E4%B8%AD", false),
            ("http://[2001:db8::1]:81", "[2001:db8::1]:81", "/", false),
        ] {
            let next = base.join(location).unwrap();
            let found = (
                &*next.address.to_string(),
                &*next.path_and_query,
                next.user.is_some(),
            );
            assert_eq!(found, (address, path, keeps_user));
        }
        for bad in [
            "file:///etc/passwd",
            "ftp://h/",
            "http://h:99999/",
            "http:///x",
            "http://a b/",
        ] {
            assert!(base.join(bad).is_err(), "{bad}");
        }
    }
}
