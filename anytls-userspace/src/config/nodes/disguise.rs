//! Reads `client-fingerprint`, `reality-opts` and `ech-opts`.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

use crate::config::reader::{Error, Table, Value, Warnings};
use crate::net::tls::{self, Browser, EchSource, RealityKey};

/// mihomo's other names, which get the nearer of our two hellos.
#[rustfmt::skip]
const LIKE_CHROME: &[&str] = &[
    "chrome", "edge", "android", "360", "qq", "safari", "ios", "random",
];
/// What a DNS record can hold.
const MAX_ECH_LIST: usize = 65_535;

/// `None` also for a name that we do not know, as in mihomo.
pub fn browser(name: &str) -> Option<Browser> {
    let name = name.trim().to_ascii_lowercase();
    if name.starts_with("firefox") {
        return Some(Browser::Firefox);
    }
    let is_known = LIKE_CHROME.iter().any(|it| name.starts_with(it));
    is_known.then_some(Browser::Chrome)
}

/// Warns if `key` names a hello that we do not have.
pub fn check_browser(
    table: &mut Table<'_>,
    key: &'static str,
    warnings: &mut Warnings,
) -> Result<(), Error> {
    let name = table.read(key, Value::text)?.unwrap_or_default();
    let name = name.trim().to_ascii_lowercase();
    if !matches!(&*name, "" | "none" | "chrome" | "firefox") {
        let instead = match browser(&name) {
            Some(Browser::Chrome) => "that hello is not built in, so `chrome` is sent",
            Some(Browser::Firefox) => "that hello is not built in, so `firefox` is sent",
            None => "it is neither `chrome` nor `firefox`, so TLS imitates no browser",
        };
        warnings.lacking(key, instead);
    }
    Ok(())
}

pub fn reality(value: Value<'_>, is_local: bool) -> Result<Option<RealityKey>, Error> {
    let Some(mut table) = enabled(value)? else {
        return Ok(None);
    };
    let key = table.get("public-key");
    let public_key = key.and_then(|key| base64(key.text().ok()?)?.try_into().ok());
    let public_key = public_key.ok_or_else(|| {
        let cause = "REALITY needs the server's `public-key`, as 43 characters of base64";
        key.unwrap_or(value).error(cause)
    })?;
    let mut short_id = [0; 8];
    if let Some(value) = table.get("short-id") {
        let bytes = hex(value.text()?.trim()).filter(|it| it.len() <= short_id.len());
        let cause = "REALITY's `short-id` is an even number of hexadecimal digits, 16 at most";
        let bytes = bytes.ok_or_else(|| value.error(cause))?;
        short_id[..bytes.len()].copy_from_slice(&bytes);
    }
    // That key share is always sent.
    table.get("support-x25519mlkem768");
    if is_local {
        table.finish()?;
    }
    Ok(Some(RealityKey {
        public_key,
        short_id,
    }))
}

pub fn ech(value: Value<'_>, is_local: bool) -> Result<Option<EchSource>, Error> {
    let Some(mut table) = enabled(value)? else {
        return Ok(None);
    };
    let config = table.get("config").filter(|it| !is_blank(*it));
    let name = table.get("query-server-name").filter(|it| !is_blank(*it));
    if is_local {
        table.finish()?;
    }
    let Some(config) = config else {
        let name = name.map(Value::word).transpose()?;
        return Ok(Some(EchSource::Dns(name.map(String::from))));
    };
    let lines = config.text()?.lines().map(str::trim);
    let text: String = lines.filter(|line| !line.starts_with("-----")).collect();
    let list = base64(&text).filter(|list| list.len() <= MAX_ECH_LIST);
    let list = list.ok_or_else(|| config.error("expected an ECH config in base64"))?;
    tls::check_ech_list(&list).map_err(|error| config.error(error.to_string()))?;
    Ok(Some(EchSource::List(list.into())))
}

/// The section, unless it is switched off or has nothing filled in.
fn enabled(value: Value<'_>) -> Result<Option<Table<'_>>, Error> {
    let mut table = value.table()?;
    let switch = table.get("enable").or(table.get("enabled"));
    let is_empty = table.entries().all(|(_, value)| is_blank(value));
    let is_on = switch.map(Value::boolean).transpose()?.unwrap_or(!is_empty);
    Ok(is_on.then_some(table))
}

fn is_blank(value: Value<'_>) -> bool {
    value.is_null() || value.text().is_ok_and(|text| text.trim().is_empty())
}

/// In either alphabet, padded or not.
fn base64(text: &str) -> Option<Vec<u8>> {
    let text = text.trim().trim_end_matches('=');
    let text = text.replace('-', "+").replace('_', "/");
    BASE64_STANDARD_NO_PAD.decode(text).ok()
}

pub fn hex(text: &str) -> Option<Vec<u8>> {
    let digits = text.chars().map(|c| u8::try_from(c.to_digit(16)?).ok());
    let digits: Vec<u8> = digits.collect::<Option<_>>()?;
    let (pairs, []) = digits.as_chunks::<2>() else {
        return None;
    };
    Some(pairs.iter().map(|[high, low]| (high << 4) | low).collect())
}

/// SHA-256 digests in hexadecimal, between commas or tildes.
pub fn pins(text: &str) -> Option<Vec<[u8; 32]>> {
    let pin = |text: &str| hex(&text.replace([':', ' '], ""))?.try_into().ok();
    text.trim().split([',', '~']).map(pin).collect()
}
