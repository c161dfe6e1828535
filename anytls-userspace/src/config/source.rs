//! The keys that say where a provider's list comes from, for nodes and for rules alike.

use std::path::{Path, PathBuf};
use std::time::Duration;

use md5::{Digest, Md5};

use super::reader::{Table, Value};
use super::{Error, Secret, Target};
use crate::net::UrlParts;
use crate::net::http::Url;

const DAY: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, PartialEq)]
pub struct Download {
    pub url: Secret,
    /// The last good copy.
    pub path: PathBuf,
    /// `None` to download it only while there is no copy.
    pub interval: Option<Duration>,
    /// The node or group to download through.
    pub proxy: Option<Target>,
    pub headers: Vec<(String, Secret)>,
    pub size_limit: usize,
}

impl Download {
    pub fn once(url: Secret, path: PathBuf, size_limit: usize) -> Self {
        Self {
            url,
            path,
            interval: None,
            proxy: None,
            headers: Vec::new(),
            size_limit,
        }
    }

    /// Only the host, since the rest may hold a token, unless it is one of mihomo's own sources.
    pub fn shown_url(&self) -> String {
        let url = self.url.expose();
        if url.starts_with("https://github.com/MetaCubeX/") && !url.contains(['?', '#']) {
            return url.into();
        }
        Url::parse(url).map_or_else(|_| "a malformed URL".into(), |url| url.host)
    }

    /// Tells URLs apart without giving them away.
    pub fn url_digest(&self) -> String {
        digest(self.url.expose())
    }

    /// Whether the two would overwrite each other's copy.
    pub(super) fn clashes_with(&self, other: &Self) -> bool {
        self.path == other.path && self.url != other.url
    }
}

/// Files share these keys between providers through anchors, so each type tolerates them all.
pub(super) struct SourceKeys {
    pub path: Option<PathBuf>,
    pub interval: Option<Duration>,
    proxy: Option<Target>,
    headers: Vec<(String, Secret)>,
    size_limit: Option<usize>,
}

impl SourceKeys {
    pub fn read(
        table: &mut Table<'_>,
        base_dir: &Path,
        target: &dyn Fn(&str) -> Result<Target, Error>,
    ) -> Result<Self, Error> {
        Ok(Self {
            path: table.read("path", |value| Ok(base_dir.join(value.word()?)))?,
            interval: table.read("interval", |value| value.seconds(0..=365 * 86_400))?,
            proxy: (table.get("proxy").filter(|value| value.text() != Ok("")))
                .map(|value| target(value.word()?).map_err(|error| value.place(error)))
                .transpose()?,
            headers: table.read("header", headers)?.unwrap_or_default(),
            size_limit: table.read("size-limit", |value| value.number(0..=usize::MAX))?,
        })
    }

    /// Without a `path`, the copy is kept in `folder`.
    pub fn download(self, url: Secret, folder: &Path, max_bytes: usize) -> Download {
        let named_by_url = || folder.join(digest(url.expose()));
        let size_limit = self
            .size_limit
            .filter(|limit| (1..max_bytes).contains(limit));
        Download {
            path: self.path.unwrap_or_else(named_by_url),
            url,
            interval: Some(self.interval.unwrap_or(DAY)).filter(|interval| !interval.is_zero()),
            proxy: self.proxy,
            headers: self.headers,
            size_limit: size_limit.unwrap_or(max_bytes),
        }
    }
}

pub(super) fn digest(url: &str) -> String {
    format!("{:x}", Md5::digest(url))
}

pub(super) fn url(value: Value<'_>) -> Result<Secret, Error> {
    let url = value.word()?;
    let parts = UrlParts::of(url);
    if !parts.has_scheme("https") && !parts.has_scheme("http") {
        return Err(value.error("expected a URL that starts with https:// or http://"));
    }
    Ok(Secret::new(url))
}

fn headers(value: Value<'_>) -> Result<Vec<(String, Secret)>, Error> {
    let mut headers = Vec::new();
    for (name, values) in value.table()?.entries() {
        for value in values.list()? {
            let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            if !name.bytes().all(is_token) || value.word()?.contains(char::is_control) {
                return Err(value.error("expected a header's name and one line of text"));
            }
            headers.push((name.to_owned(), Secret::new(value.word()?)));
        }
    }
    Ok(headers)
}
