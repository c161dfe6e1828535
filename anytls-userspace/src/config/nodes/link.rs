//! `anytls://` links, translated into the keys of a `proxies` entry.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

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
        let Some(key) = translate(&name.to_ascii_lowercase(), &value.to_ascii_lowercase())? else {
            continue;
        };
        match pairs.iter_mut().find(|(known, _)| *known == key) {
            // The standard spelling wins over its aliases.
            Some(pair) if name == "sni" || name == "insecure" => pair.1 = value,
            Some(_) => {}
            None => pairs.push((key, value)),
        }
    }
    let pairs = pairs.iter().map(|(key, value)| (*key, value.as_ref()));
    Ok(Document::from_pairs(pairs))
}

/// The key that a parameter sets. Links carry many that mean nothing to AnyTLS.
fn translate(name: &str, value: &str) -> Result<Option<&'static str>, Error> {
    let unsupported = |what| Err(Error::new(format!("{what} is not supported")).unsupported());
    Ok(Some(match (name, value) {
        ("sni" | "peer" | "servername", _) => "sni",
        ("insecure" | "allowinsecure" | "skipcertverify", _) => "skip-cert-verify",
        ("alpn", _) => "alpn",
        ("udp", _) => "udp",
        ("fp", _) => "client-fingerprint",
        ("hpkp", _) => "fingerprint",
        ("idlesessioncheckinterval", _) => "idle-session-check-interval",
        ("idlesessiontimeout", _) => "idle-session-timeout",
        ("minidlesession", _) => "min-idle-session",
        ("security", "reality") | ("pbk", _) => return unsupported("REALITY"),
        ("type", "tcp" | "raw" | "none") | ("headertype", "none") => return Ok(None),
        ("type" | "headertype", _) => return unsupported("a transport other than plain TCP"),
        _ => return Ok(None),
    }))
}

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}
