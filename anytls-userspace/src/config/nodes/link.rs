//! `anytls://` links, translated into the keys of a `proxies` entry.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::disguise;
use crate::config::reader::{Document, Error};
use crate::net::UrlParts;

/// No error repeats any part of the link: in a broken one, any part may be the password.
pub fn to_document(link: &str) -> Result<Document, Error> {
    let link = UrlParts::of_link(link.trim());
    if link.scheme.is_empty() {
        let error = Error::new("expected a node's keys or a link");
        return Err(error.fix("write `anytls://PASSWORD@HOST:PORT`, or `name: ...` with a space"));
    }
    if !link.has_scheme("anytls") {
        return Err(Error::new("the link is for another protocol than AnyTLS").unsupported());
    }
    let Some(password) = link.user else {
        let error = Error::new("the link has no `PASSWORD@` before its host");
        return Err(error.fix("in a password, write `#` as %23 and `?` as %3F"));
    };
    let (host, port) = link.host_and_port().ok_or_else(|| {
        Error::new("the link's host is malformed").fix("put an IPv6 address in square brackets")
    })?;
    let port = if port.is_empty() { "443" } else { port };
    let password = percent_decode_str(password)
        .decode_utf8()
        .map_err(|_| Error::new("the link's password is not UTF-8").fix("write `%` as %25"))?;
    let name = match decode(link.fragment) {
        label if label.trim().is_empty() => link.authority.into(),
        label => label,
    };

    let mut pairs = vec![
        ("name", name),
        ("server", host.into()),
        ("port", port.into()),
        ("password", password),
    ];
    for parameter in link.query.split('&') {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        let name = name.trim_start_matches("amp;").replace(['_', '-'], "");
        let value = decode(value);
        if value.is_empty() {
            continue;
        }
        let name = name.to_ascii_lowercase();
        if let Some(keys) = translate_section(&name, &value) {
            pairs.retain(|(known, _)| keys.iter().all(|(key, _)| key != known));
            pairs.extend(keys.into_iter().map(|(key, value)| (key, value.into())));
            continue;
        }
        let Some(key) = translate(&name, &value.to_ascii_lowercase())? else {
            continue;
        };
        match pairs.iter_mut().find(|(known, _)| *known == key) {
            // The standard spelling wins over its aliases.
            Some(pair) if name == "sni" || name == "insecure" => pair.1 = value,
            Some(_) => {}
            None => pairs.push((key, value)),
        }
    }
    // Panels leave a short id behind on nodes that no longer use REALITY.
    if !(pairs.iter())
        .any(|(key, _)| matches!(*key, "reality-opts.enable" | "reality-opts.public-key"))
    {
        pairs.retain(|(key, _)| *key != "reality-opts.short-id");
    }
    let pairs = pairs.iter().map(|(key, value)| (*key, value.as_ref()));
    Ok(Document::from_pairs(pairs))
}

/// The keys for a parameter that switches REALITY or ECH on or off.
fn translate_section(name: &str, value: &str) -> Option<Vec<(&'static str, String)>> {
    let switch = |key: &'static str, is_on: bool| (key, is_on.to_string());
    let ech = switch("ech-opts.enable", true);
    Some(match (name, &*value.to_ascii_lowercase()) {
        ("security", "reality") => vec![switch("reality-opts.enable", true)],
        ("security", "tls") => vec![switch("reality-opts.enable", false)],
        ("ech", "0" | "false" | "none") => Vec::new(),
        ("ech", "1" | "true") => vec![ech],
        // Xray's form: a name to look up, if it is not the node's, and a DNS server. We ask our own.
        ("ech", _) if value.contains("://") => {
            let name = value.split_once('+').map(|(name, _)| name);
            let name = name.filter(|name| !name.contains('/')).unwrap_or_default();
            vec![ech, ("ech-opts.query-server-name", name.into())]
        }
        ("ech", _) => vec![ech, ("ech-opts.config", value.into())],
        _ => return None,
    })
}

/// The key that a parameter sets. Links carry many that mean nothing to AnyTLS.
fn translate(name: &str, value: &str) -> Result<Option<&'static str>, Error> {
    let unsupported = |what| Err(Error::new(format!("{what} is not supported")).unsupported());
    Ok(Some(match (name, value) {
        ("sni" | "peer" | "servername", _) => "sni",
        ("insecure" | "allowinsecure" | "skipcertverify", _) => "skip-cert-verify",
        ("alpn", _) => "alpn",
        ("udp", _) => "udp",
        ("hpkp" | "pcs" | "pinsha256" | "pinnedpeercertsha256", _) => "fingerprint",
        // Either name is used for both.
        ("fp" | "fingerprint", _) if disguise::pins(value).is_some() => "fingerprint",
        ("fingerprint", _) if value != "none" && disguise::browser(value).is_none() => {
            "fingerprint"
        }
        ("fp" | "fingerprint" | "clientfingerprint", _) => "client-fingerprint",
        ("pbk" | "publickey", _) => "reality-opts.public-key",
        ("sid" | "shortid", _) => "reality-opts.short-id",
        ("idlesessioncheckinterval", _) => "idle-session-check-interval",
        ("idlesessiontimeout", _) => "idle-session-timeout",
        ("minidlesession", _) => "min-idle-session",
        ("type", "tcp" | "raw" | "none") | ("headertype", "none") => return Ok(None),
        ("type" | "headertype", _) => return unsupported("a transport other than plain TCP"),
        _ => return Ok(None),
    }))
}

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}
