//! What a rule matches, and mihomo's syntax for it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::name_pattern::NamePattern;
use super::reader::{Error, closest, quote};

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Name(NamePattern),
    /// A category, then any attributes, joined by `@`.
    GeoSite(Box<str>),
    Prefix(End, IpNet),
    GeoIp(End, Box<str>),
    /// The number of an autonomous system.
    Asn(End, u32),
    Ports(End, Vec<RangeInclusive<u16>>),
    Mac([u8; 6]),
    Network(Network),
    Interface(Box<str>),
    RuleSet(Box<str>),
    /// Not worth a DNS lookup when a flow has only a name.
    NoResolve(Box<Self>),
    All(Vec<Self>),
    Any(Vec<Self>),
    Not(Box<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Source,
    Destination,
}

impl End {
    pub fn pick<T>(self, source: T, destination: T) -> T {
        match self {
            Self::Source => source,
            Self::Destination => destination,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    Tcp,
    Udp,
}

/// A rule cut at its commas.
pub(super) struct Parts<'a> {
    pub kind: &'static str,
    pub payload: &'a str,
    /// Empty where the syntax has none.
    pub target: &'a str,
    /// Such as those of other proxies, which mihomo passes over too.
    pub has_unknown_option: bool,
    no_resolve: bool,
    end: End,
}

impl Condition {
    pub const ALWAYS: Self = Self::All(Vec::new());
    pub const NEVER: Self = Self::Any(Vec::new());

    /// A line of a `classical` list: a rule without its target.
    pub fn parse(text: &str) -> Result<Self, Error> {
        Parts::split(text, false)?.condition(0)
    }

    /// An address or a prefix, as in an `ipcidr` list.
    pub fn parse_prefix(end: End, text: &str) -> Result<Self, Error> {
        let prefix = (text.parse::<IpNet>())
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
            .map_err(|_| Error::new("expected a prefix such as 203.0.113.0/24"))?;
        Ok(Self::Prefix(end, prefix.trunc()))
    }

    /// Calls `visit` on this condition and on each one inside it.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().for_each(|part| part.walk(visit)),
            Self::Not(inner) | Self::NoResolve(inner) => inner.walk(visit),
            _ => {}
        }
    }
}

impl<'a> Parts<'a> {
    pub fn split(text: &'a str, has_target: bool) -> Result<Self, Error> {
        let (kind, rest) = text.split_once(',').unwrap_or((text, ""));
        let mut parts = Self {
            kind: known_kind(kind.trim())?,
            payload: rest.trim().trim_end_matches(',').trim_end(),
            target: "",
            has_unknown_option: false,
            no_resolve: false,
            end: End::Destination,
        };
        // Fields are taken from the right, because a payload may hold commas.
        let fields = usize::from(has_target) + usize::from(parts.kind != "MATCH");
        while let Some((rest, option)) = parts.payload.rsplit_once(',')
            && rest.split(',').take(fields).count() == fields
        {
            match option.trim().to_ascii_lowercase().as_str() {
                "no-resolve" => parts.no_resolve = true,
                "src" => parts.end = End::Source,
                _ => break,
            }
            parts.payload = rest.trim_end();
        }
        let holds_commas = matches!(parts.kind, "AND" | "OR" | "NOT" | "SUB-RULE")
            || parts.kind.ends_with("-REGEX")
            || parts.kind.ends_with("-PORT");
        if has_target
            && !holds_commas
            && let Some((end, _)) = parts.payload.match_indices(',').nth(fields - 1)
        {
            parts.no_resolve |= parts.payload[end..].contains("no-resolve");
            (parts.payload, parts.has_unknown_option) = (&parts.payload[..end], true);
        }
        if has_target {
            let (payload, target) = parts
                .payload
                .rsplit_once(',')
                .unwrap_or(("", parts.payload));
            (parts.payload, parts.target) = (payload.trim_end(), target.trim());
        }
        let is_match = parts.kind == "MATCH";
        if parts.payload.is_empty() != is_match || (has_target && parts.target.is_empty()) {
            let value = if is_match { "" } else { ",VALUE" };
            let target = if has_target { ",TARGET" } else { "" };
            let kind = parts.kind;
            return Err(Error::new(format!("expected `{kind}{value}{target}`")));
        }
        if !holds_commas && parts.payload.contains(',') {
            return Err(Error::new("there are too many commas").fix("write one value a rule"));
        }
        Ok(parts)
    }

    pub fn condition(&self, depth: usize) -> Result<Condition, Error> {
        let (kind, text) = (self.kind, self.payload);
        if self.end == End::Source && !matches!(kind, "IP-CIDR" | "IP-CIDR6" | "GEOIP" | "IP-ASN") {
            return Err(
                Error::new("`src` applies only to IP-CIDR, GEOIP and IP-ASN").unsupported(),
            );
        }
        let condition = match kind {
            "DOMAIN" => Condition::Name(NamePattern::exact(text)?),
            "DOMAIN-SUFFIX" => Condition::Name(NamePattern::suffix(text)?),
            "DOMAIN-KEYWORD" => Condition::Name(NamePattern::keyword(text)?),
            "DOMAIN-WILDCARD" => Condition::Name(NamePattern::wildcard(text)?),
            "DOMAIN-REGEX" => Condition::Name(NamePattern::Regex(text.into())),
            "GEOSITE" => category(text, Condition::GeoSite),
            "GEOIP" => category(text, |code| Condition::GeoIp(self.end, code)),
            "SRC-GEOIP" => category(text, |code| Condition::GeoIp(End::Source, code)),
            "IP-ASN" => Condition::Asn(self.end, asn(text)?),
            "SRC-IP-ASN" => Condition::Asn(End::Source, asn(text)?),
            "IP-CIDR" | "IP-CIDR6" => Condition::parse_prefix(self.end, text)?,
            "SRC-IP-CIDR" => Condition::parse_prefix(End::Source, text)?,
            "SRC-MAC" => Condition::Mac(parse_mac(text)?),
            "DST-PORT" => Condition::Ports(End::Destination, ports(text)?),
            "SRC-PORT" => Condition::Ports(End::Source, ports(text)?),
            "NETWORK" => Condition::Network(network(text)?),
            "IN-NAME" => {
                let names = text.split('/').map(str::trim);
                Condition::Any(
                    names
                        .map(|name| Condition::Interface(name.into()))
                        .collect(),
                )
            }
            "RULE-SET" => Condition::RuleSet(text.into()),
            "AND" => Condition::All(operands(text, depth)?),
            "OR" => Condition::Any(operands(text, depth)?),
            "NOT" => Condition::Not(only_operand(kind, text, depth)?.into()),
            "SUB-RULE" if self.target.is_empty() => {
                return Err(Error::new("SUB-RULE cannot be part of a rule or a list").unsupported());
            }
            "SUB-RULE" => only_operand(kind, text, depth)?,
            "MATCH" => Condition::ALWAYS,
            _ => Condition::NEVER,
        };
        if self.no_resolve && kind != "MATCH" {
            return Ok(Condition::NoResolve(condition.into()));
        }
        Ok(condition)
    }
}

fn known_kind(word: &str) -> Result<&'static str, Error> {
    let find = |kinds: &[&'static str]| {
        let mut kinds = kinds.iter().copied();
        kinds.find(|kind| kind.eq_ignore_ascii_case(word))
    };
    if let Some(kind) = find(KINDS).or_else(|| find(ABOUT_PROCESSES)) {
        return Ok(kind);
    }
    if word.eq_ignore_ascii_case("FINAL") {
        return Ok("MATCH");
    }
    if let Some(kind) = find(UNSUPPORTED) {
        let error = Error::new(format!("{kind} rules are not supported"));
        return Err(error.fix("remove the rule").unsupported());
    }
    let error = Error::new(format!("{} is not a type of rule", quote(word)));
    Err(match closest(word, KINDS.iter().copied()) {
        Some(kind) => error.fix(format!("did you mean `{kind}`?")),
        None if word.contains('，') => error.fix("use plain ASCII commas"),
        None => error.fix("a rule looks like `DOMAIN-SUFFIX,example.org,DIRECT`"),
    })
}

fn category(text: &str, make: impl FnOnce(Box<str>) -> Condition) -> Condition {
    let code = text.to_ascii_lowercase();
    match code.strip_prefix('!') {
        Some(code) => Condition::Not(make(code.trim().into()).into()),
        None => make(code.into()),
    }
}

fn asn(text: &str) -> Result<u32, Error> {
    let number = text.to_ascii_lowercase().trim_start_matches("as").parse();
    number.map_err(|_| Error::new("expected the number of an autonomous system, such as 64496"))
}

pub fn parse_mac(text: &str) -> Result<[u8; 6], Error> {
    let digits: String = text.split([':', '-', '.']).collect();
    let is_valid = digits.len() == 12 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    match u64::from_str_radix(&digits, 16).map(u64::to_be_bytes) {
        // Devices that have no MAC address show up as all zeros.
        Ok([_, _, mac @ ..]) if is_valid && mac != [0; 6] => Ok(mac),
        _ => Err(Error::new(
            "expected a MAC address such as 00:00:5e:00:53:01",
        )),
    }
}

pub(super) fn ports(text: &str) -> Result<Vec<RangeInclusive<u16>>, Error> {
    let range = |text: &str| {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let range = low.trim().parse().ok()?..=high.trim().parse().ok()?;
        (!range.is_empty()).then_some(range)
    };
    let ranges: Option<_> = text.split(['/', ',']).map(range).collect();
    ranges.ok_or_else(|| Error::new("expected ports up to 65535, such as `443` or `80/8000-8100`"))
}

fn network(text: &str) -> Result<Network, Error> {
    match text.to_ascii_lowercase().as_str() {
        "tcp" => Ok(Network::Tcp),
        "udp" => Ok(Network::Udp),
        _ => Err(Error::new("expected `tcp` or `udp`")),
    }
}

fn only_operand(kind: &str, text: &str, depth: usize) -> Result<Condition, Error> {
    match <[Condition; 1]>::try_from(operands(text, depth)?) {
        Ok([only]) => Ok(only),
        Err(_) => Err(Error::new(format!("{kind} takes exactly one rule"))),
    }
}

/// The rules in `((A),(B))`.
fn operands(text: &str, depth: usize) -> Result<Vec<Condition>, Error> {
    if depth >= MAX_DEPTH {
        let cause = format!("rules are nested more than {MAX_DEPTH} deep");
        return Err(Error::new(cause));
    }
    let malformed = || {
        let error = Error::new("the parentheses do not match");
        error.fix("write `AND,((NETWORK,udp),(DST-PORT,443)),TARGET`")
    };
    let Some((mut rest, "")) = enclosed(text) else {
        return Err(malformed());
    };
    if !rest.starts_with('(') {
        rest = text;
    }
    let mut conditions = Vec::new();
    while !rest.is_empty() {
        let (inner, after) = enclosed(rest).ok_or_else(malformed)?;
        conditions.push(Parts::split(inner, false)?.condition(depth + 1)?);
        rest = after.strip_prefix(',').unwrap_or(after).trim_start();
    }
    Ok(conditions)
}

/// What is inside the parentheses that `text` starts with, and what follows them.
fn enclosed(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('(')?;
    let mut open = 0;
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'(' => open += 1,
            b')' if open > 0 => open -= 1,
            b')' => return Some((text[..at].trim(), text[at + 1..].trim())),
            _ => {}
        }
    }
    None
}

const MAX_DEPTH: usize = 16;

#[rustfmt::skip]
const KINDS: &[&str] = &[
    "DOMAIN", "DOMAIN-SUFFIX", "DOMAIN-KEYWORD", "DOMAIN-WILDCARD", "DOMAIN-REGEX", "GEOSITE",
    "GEOIP", "SRC-GEOIP", "IP-CIDR", "IP-CIDR6", "SRC-IP-CIDR", "SRC-MAC", "DST-PORT", "SRC-PORT",
    "IP-ASN", "SRC-IP-ASN", "NETWORK", "IN-NAME", "RULE-SET", "AND", "OR", "NOT", "MATCH",
    "SUB-RULE",
];
/// A router cannot see its clients' processes, so these never match, here or in mihomo.
#[rustfmt::skip]
const ABOUT_PROCESSES: &[&str] = &[
    "PROCESS-NAME", "PROCESS-NAME-REGEX", "PROCESS-NAME-WILDCARD", "PROCESS-PATH",
    "PROCESS-PATH-REGEX", "PROCESS-PATH-WILDCARD", "UID",
];
#[rustfmt::skip]
const UNSUPPORTED: &[&str] = &[
    "IP-SUFFIX", "SRC-IP-SUFFIX", "IN-PORT", "IN-TYPE", "IN-USER", "DSCP",
    "SCRIPT", "USER-AGENT", "URL-REGEX",
];
