//! The `sniffer` section: when a name in a flow's first bytes takes the place of its destination.

use std::ops::RangeInclusive;

use super::condition::{Condition, End, ports};
use super::name_pattern::NamePattern;
use super::reader::{Error, Table, Value, quote};
use super::rule_providers::RuleProvider;

#[derive(Clone, Debug, PartialEq)]
pub struct Sniffer {
    pub protocols: Vec<SniffedProtocol>,
    /// Whether it applies to addresses that no DNS answer has named.
    pub for_unnamed: bool,
    /// Whether it applies to the real addresses that we have answered with.
    pub for_answered: bool,
    /// The names to which it applies in any case, also when they came as a fake address.
    pub forced: Condition,
    /// The sniffed names that count for nothing.
    pub skipped_names: Condition,
    pub skipped_addresses: Condition,
    pub line: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SniffedProtocol {
    pub kind: SniffKind,
    pub ports: Vec<RangeInclusive<u16>>,
    pub overrides: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SniffKind {
    Http,
    Tls,
    Quic,
}

/// `None` unless it is enabled. In a file that was not written for mihomo's DNS (`is_enhanced`), a
/// destination is replaced only where the file says so.
pub(super) fn read(
    section: Value<'_>,
    is_enhanced: bool,
    providers: &[RuleProvider],
) -> Result<Option<Sniffer>, Error> {
    let mut table = section.table()?;
    let enable = table.read("enable", Value::boolean)?;
    if enable == Some(false) {
        return Ok(None);
    }
    let overrides = table.read("override-destination", Value::boolean)?;
    let protocols = protocols(&mut table, overrides.unwrap_or(is_enhanced))?;
    let mut switch = |key| Ok::<_, Error>(table.read(key, Value::boolean)?.unwrap_or(true));
    let (for_unnamed, for_answered) = (switch("parse-pure-ip")?, switch("force-dns-mapping")?);
    let mut list = |key, end: Option<End>| {
        let conditions = table.read(key, |list| conditions(list, end, providers))?;
        Ok::<_, Error>(Condition::Any(conditions.unwrap_or_default()))
    };
    let sniffer = Sniffer {
        protocols,
        for_unnamed,
        for_answered,
        forced: list("force-domain", None)?,
        skipped_names: list("skip-domain", None)?,
        skipped_addresses: Condition::Any(vec![
            list("skip-src-address", Some(End::Source))?,
            list("skip-dst-address", Some(End::Destination))?,
        ]),
        line: section.line(),
    };
    table.finish()?;
    Ok(enable.map(|_| sniffer))
}

fn protocols(table: &mut Table<'_>, overrides: bool) -> Result<Vec<SniffedProtocol>, Error> {
    let protocol = |kind, ports: Option<Vec<_>>, overrides| {
        let usual = if kind == SniffKind::Http { 80 } else { 443 };
        let ports = ports.filter(|ports| !ports.is_empty());
        SniffedProtocol {
            kind,
            ports: ports.unwrap_or_else(|| vec![usual..=usual]),
            overrides,
        }
    };
    let mut protocols = Vec::new();
    let sections = table.read("sniff", Value::table)?;
    for (name, section) in sections.iter().flat_map(Table::entries) {
        let kind = kind(name).map_err(|error| section.place(error))?;
        let mut section = section.table()?;
        let ports = section.read("ports", port_list)?;
        let own = section.read("override-destination", Value::boolean)?;
        section.finish()?;
        protocols.push(protocol(kind, ports, own.unwrap_or(overrides)));
    }
    // The older spelling.
    let names = table.read("sniffing", Value::list)?;
    let ports = table.read("port-whitelist", port_list)?;
    for name in names.filter(|_| protocols.is_empty()).into_iter().flatten() {
        let kind = kind(name.word()?).map_err(|error| name.place(error))?;
        protocols.push(protocol(kind, ports.clone(), overrides));
    }
    Ok(protocols)
}

fn kind(name: &str) -> Result<SniffKind, Error> {
    match name.to_ascii_uppercase().as_str() {
        "HTTP" => Ok(SniffKind::Http),
        "TLS" => Ok(SniffKind::Tls),
        "QUIC" => Ok(SniffKind::Quic),
        _ => Err(Error::new("expected `HTTP`, `TLS` or `QUIC`")),
    }
}

fn port_list(list: Value<'_>) -> Result<Vec<RangeInclusive<u16>>, Error> {
    let mut ranges = Vec::new();
    for entry in list.list()? {
        ranges.extend(ports(entry.word()?).map_err(|error| entry.place(error))?);
    }
    Ok(ranges)
}

/// Names, or the addresses of one `end`.
fn conditions(
    list: Value<'_>,
    end: Option<End>,
    providers: &[RuleProvider],
) -> Result<Vec<Condition>, Error> {
    let mut conditions = Vec::new();
    for entry in list.list()? {
        let text = entry.text()?.trim();
        let (kind, items) = text.split_once(':').unwrap_or_default();
        let listed = |item: &str| match (kind.to_ascii_lowercase().as_str(), end) {
            ("geosite", None) => Some(Condition::parse(&format!("GEOSITE,{item}"))),
            ("geoip", Some(end)) => {
                let kind = end.pick("SRC-GEOIP", "GEOIP");
                Some(Condition::parse(&format!("{kind},{item}")))
            }
            ("rule-set", None | Some(End::Destination)) => Some(rule_set(item, providers)),
            _ => None,
        };
        let mut found: Vec<_> = items.split(',').map(str::trim).filter_map(listed).collect();
        if found.is_empty() {
            found.extend(match end {
                Some(end) => Some(Condition::parse_prefix(end, text)),
                // Text such as `Mijia Cloud` is never taken for a name, so it needs no entry.
                None => NamePattern::parse(text).map(Condition::Name).ok().map(Ok),
            });
        }
        for condition in found {
            conditions.push(condition.map_err(|error| entry.place(error))?);
        }
    }
    Ok(conditions)
}

fn rule_set(name: &str, providers: &[RuleProvider]) -> Result<Condition, Error> {
    if providers.iter().any(|it| &*it.name == name) {
        return Ok(Condition::RuleSet(name.into()));
    }
    let cause = format!("no rule provider is named {}", quote(name));
    Err(Error::new(cause))
}
