//! The `outbounds` of a sing-box file, translated into the keys of a `proxies` entry.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use serde_json::Value;

use super::collector::{Collector, MAX_ENTRIES, too_many_entries};
use crate::config::nodes::node::Node;
use crate::config::reader::{Document, Error};
use crate::net::tls::Trust;

const KEYS: [(&str, &str); 16] = [
    ("/type", "type"),
    ("/tag", "name"),
    ("/server", "server"),
    ("/server_port", "port"),
    ("/password", "password"),
    (
        "/idle_session_check_interval",
        "idle-session-check-interval",
    ),
    ("/idle_session_timeout", "idle-session-timeout"),
    ("/min_idle_session", "min-idle-session"),
    ("/client_metadata", "client-metadata"),
    ("/detour", "dialer-proxy"),
    ("/tls/server_name", "sni"),
    ("/tls/insecure", "skip-cert-verify"),
    ("/tls/alpn", "alpn"),
    ("/tls/certificate_path", "ca-file"),
    ("/tls/client_certificate", "certificate"),
    ("/tls/client_certificate_path", "certificate"),
];

const SECTIONS: [(&str, &str); 4] = [
    ("/tls/reality/public_key", "reality-opts.public-key"),
    ("/tls/reality/short_id", "reality-opts.short-id"),
    ("/tls/ech/config", "ech-opts.config"),
    ("/tls/ech/query_server_name", "ech-opts.query-server-name"),
];

#[derive(Deserialize)]
struct File {
    outbounds: Vec<Outbound>,
}

/// Translated as it is read, since a tree of the whole file would take megabytes.
#[derive(Deserialize)]
#[serde(from = "Value")]
struct Outbound {
    /// `None` for what is no server.
    keys: Option<Result<Document, Error>>,
    certificate: Option<String>,
}

pub fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Error> {
    // Each takes many times its own size once it is parsed.
    let count = |signs: &[u8]| text.bytes().filter(|byte| signs.contains(byte)).count();
    if count(b"{") > MAX_ENTRIES || count(b",[") > 4 * MAX_ENTRIES {
        return Err(too_many_entries());
    }
    // The parsers' own words may repeat a password.
    let invalid = || Error::new("this is not valid sing-box JSON");
    let mut json = text.as_bytes().to_vec();
    // sing-box allows comments and trailing commas.
    json_strip_comments::strip_slice(&mut json).map_err(|_| invalid())?;
    let file: File = serde_json::from_slice(&json)
        .map_err(|error| invalid().at(error.line().try_into().ok(), String::new()))?;
    for Outbound { keys, certificate } in file.outbounds {
        let Some(keys) = keys else { continue };
        let node = keys.and_then(|keys| collector.reader().table(keys.root().table()?));
        collector.add(node.and_then(|node| trusting(node, certificate)));
    }
    Ok(())
}

impl From<Value> for Outbound {
    fn from(entry: Value) -> Self {
        let kind = entry["type"].as_str();
        let is_server = entry.is_object()
            && !matches!(
                kind,
                Some("selector" | "urltest" | "direct" | "block" | "dns")
            );
        Self {
            keys: is_server.then(|| translate(&entry)),
            certificate: text(&entry, "/tls/certificate", "\n"),
        }
    }
}

fn translate(entry: &Value) -> Result<Document, Error> {
    let is_on = |path| text(entry, path, ",").is_some_and(|value| value != "false");
    for (path, feature) in [
        ("/tls/ech/config_path", "an ECH config in a file"),
        ("/tls/disable_sni", "`disable_sni`"),
        ("/tls/certificate_public_key_sha256", "a pinned public key"),
    ] {
        if entry["type"] == "anytls" && is_on(path) {
            return Err(Error::new(format!("{feature} is not supported")).unsupported());
        }
    }
    let mut pairs: Vec<_> = KEYS
        .iter()
        .filter_map(|(path, key)| Some((*key, text(entry, path, ",")?)))
        .collect();
    pairs.dedup_by_key(|(key, _)| *key);
    if is_on("/tls/utls/enabled") {
        let name = text(entry, "/tls/utls/fingerprint", ",");
        pairs.push(("client-fingerprint", name.unwrap_or("chrome".into())));
    }
    for (path, key) in SECTIONS {
        pairs.extend(text(entry, path, "\n").map(|value| (key, value)));
    }
    // Unlike mihomo's sections, these are off unless they say otherwise.
    for (path, key) in [
        ("/tls/reality/enabled", "reality-opts.enable"),
        ("/tls/ech/enabled", "ech-opts.enable"),
    ] {
        pairs.push((key, is_on(path).to_string()));
    }
    if entry["network"] == "tcp" {
        pairs.push(("udp", "false".into()));
    }
    Ok(Document::from_pairs(
        pairs.iter().map(|(key, value)| (*key, value.as_str())),
    ))
}

/// A scalar or a list of them, unless it is absent or empty.
fn text(entry: &Value, path: &str, separator: &str) -> Option<String> {
    let scalar = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), String::from)
    };
    let text = match entry.pointer(path)? {
        Value::Null => return None,
        Value::Array(values) => values
            .iter()
            .map(scalar)
            .collect::<Vec<_>>()
            .join(separator),
        value => scalar(value),
    };
    Some(text).filter(|text| !text.is_empty())
}

fn trusting(mut node: Node, pem: Option<String>) -> Result<Node, Error> {
    if let Some(pem) = pem.filter(|_| node.tls.trust == Trust::SystemRoots) {
        let roots: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
            .flatten()
            .collect();
        if roots.is_empty() {
            return Err(Error::new("`certificate` is not PEM text"));
        }
        node.tls.trust = Trust::Roots(roots.into());
    }
    Ok(node)
}
