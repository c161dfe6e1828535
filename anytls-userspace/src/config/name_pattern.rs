//! The ways in which rules and lists describe host names.

use super::reader::Error;
use crate::net::to_ascii;

/// All text is in lower case, except a regular expression's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NamePattern {
    Exact(Box<str>),
    /// The name and every name below it.
    Suffix(Box<str>),
    /// Every name below it.
    Below(Box<str>),
    /// The names one label below it.
    Child(Box<str>),
    Keyword(Box<str>),
    Regex(Box<str>),
}

impl NamePattern {
    /// A line of a `domain` list: `example.org`, with `+.`, `.` or `*.` in front, or `*` for any
    /// of its labels.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (prefix, rest) = ["+.", ".", "*."]
            .into_iter()
            .find_map(|prefix| Some((prefix, text.strip_prefix(prefix)?)))
            .unwrap_or(("", text));
        let name = host_name(rest, b"*")?;
        let (plain, start): (fn(_) -> _, _) = match prefix {
            "+." => (Self::Suffix, r"(^|\.)"),
            "." => (Self::Below, r"\."),
            "*." => (Self::Child, r"^[^.]+\."),
            _ => (Self::Exact, "^"),
        };
        if !name.contains('*') {
            return Ok(plain(name));
        }
        let labels = name.replace('.', r"\.").replace('*', "[^.]+");
        Ok(Self::Regex(format!("{start}{labels}$").into()))
    }

    pub(super) fn exact(text: &str) -> Result<Self, Error> {
        host_name(text, b"").map(Self::Exact)
    }

    pub(super) fn suffix(text: &str) -> Result<Self, Error> {
        let mut prefixes = ["+.", "*.", "."].into_iter();
        let bare = prefixes.find_map(|prefix| text.strip_prefix(prefix));
        host_name(bare.unwrap_or(text), b"").map(Self::Suffix)
    }

    pub(super) fn keyword(text: &str) -> Result<Self, Error> {
        if text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Ok(Self::Keyword(text.to_ascii_lowercase().into()));
        }
        // In another alphabet, only whole labels can be recognised.
        let labels = host_name(text, b"").map(Self::Keyword);
        labels.map_err(|_| Error::new("expected a part of a host name").fix(FIX))
    }

    /// `*` stands for any text and `?` for one character.
    pub(super) fn wildcard(text: &str) -> Result<Self, Error> {
        let escaped = host_name(text, b"*?")?.replace('.', r"\.");
        let body = escaped.replace('?', ".").replace('*', ".*");
        Ok(Self::Regex(format!("^{body}$").into()))
    }
}

/// A name as DNS carries it: in lower case, with other alphabets as `xn--` labels.
pub(super) fn host_name(text: &str, wildcards: &[u8]) -> Result<Box<str>, Error> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let encoded = (!name.is_ascii()).then(|| to_ascii(name)).flatten();
    let name = encoded.as_deref().unwrap_or(name);
    let is_allowed = |byte: u8| {
        byte.is_ascii_alphanumeric() || b"-_".contains(&byte) || wildcards.contains(&byte)
    };
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(is_allowed);
    if name.len() > 253 || !name.split('.').all(is_label) {
        return Err(Error::new("expected a host name").fix(FIX));
    }
    Ok(name.to_ascii_lowercase().into())
}

const FIX: &str = "leave out any scheme, port or path";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_alphabets_become_what_dns_carries() {
        let suffix = |name: &str| Ok(NamePattern::Suffix(name.into()));
        assert_eq!(NamePattern::suffix("中国"), suffix("xn--fiqs8s"));
        assert_eq!(
            NamePattern::parse("+.BÜcher.test"),
            suffix("xn--bcher-kva.test")
        );
        assert!(NamePattern::exact("a，b.test").is_err());
    }
}
