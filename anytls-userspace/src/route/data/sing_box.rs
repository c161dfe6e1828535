//! What a rule in one of sing-box's rule sets means, and their JSON form.
//!
//! A rule matches when each of its kinds of field does: the destination (by name or address), the
//! source, the two ports and the network. A set matches when any rule does.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::tally::Tally;
use crate::config::reader::Value;
use crate::config::{Condition, End, Error, NamePattern, Network};
use crate::route::matcher::Matcher;
use crate::route::sets::{self, AddressSet, NameSet};

pub const MAX_DEPTH: usize = 16;
const MAX_RULES: usize = 16_384;
/// In one field.
const MAX_PORTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Domain,
    Suffix,
    Keyword,
    Regex,
    Prefix(End),
    Port(End),
    Network,
}

/// One rule while its fields are read. A field that is present stays a condition even when all its
/// entries are skipped, so a bad entry never widens a rule.
#[derive(Default)]
pub struct Rule {
    names: Option<NameSet>,
    destinations: Option<AddressSet>,
    sources: Option<AddressSet>,
    destination_ports: Option<Vec<RangeInclusive<u16>>>,
    source_ports: Option<Vec<RangeInclusive<u16>>>,
    networks: Option<[bool; 2]>,
    /// It asks about something that a router cannot see.
    never_matches: bool,
}

/// Builds the rules of one set, which share the limits of one list.
#[derive(Default)]
pub struct Builder {
    pub tally: Tally,
    rules: usize,
    keywords: usize,
    expressions: usize,
    prefixes: usize,
    names: usize,
}

impl Builder {
    /// Skips a bad entry, and fails only past a limit.
    pub fn add(&mut self, rule: &mut Rule, field: Field, text: &str) -> Result<(), Error> {
        let mut name = |pattern: Result<NamePattern, Error>| {
            let names = rule.names.get_or_insert_default();
            match pattern {
                Ok(NamePattern::Keyword(_)) => {
                    count(&mut self.keywords, sets::MAX_KEYWORDS, "keywords")
                }
                Ok(NamePattern::Regex(_)) => {
                    count(&mut self.expressions, sets::MAX_PATTERNS, "expressions")
                }
                _ => count(&mut self.names, sets::MAX_NAMES, "names"),
            }?;
            Ok::<_, Error>(pattern.and_then(|pattern| names.add(&pattern)))
        };
        let outcome = match field {
            Field::Domain => name(NamePattern::parse(text))?,
            Field::Suffix if text.starts_with('.') => name(NamePattern::parse(text))?,
            Field::Suffix => name(NamePattern::parse(&format!("+.{text}")))?,
            Field::Keyword => name(Ok(NamePattern::Keyword(text.to_ascii_lowercase().into())))?,
            Field::Regex => name(Ok(NamePattern::Regex(text.into())))?,
            Field::Prefix(end) => {
                rule.addresses(end);
                match Condition::parse_prefix(end, text) {
                    Ok(Condition::Prefix(_, net)) => {
                        return self.add_range(rule, end, net.network(), net.broadcast());
                    }
                    other => other.map(drop),
                }
            }
            Field::Port(end) => {
                let ports = end.pick(&mut rule.source_ports, &mut rule.destination_ports);
                let ports = ports.get_or_insert_default();
                count(&mut ports.len(), MAX_PORTS, "ports")?;
                port_range(text).map(|range| ports.push(range))
            }
            Field::Network => {
                let [tcp, udp] = rule.networks.get_or_insert_default();
                *tcp |= text == "tcp";
                *udp |= text == "udp";
                Ok(())
            }
        };
        self.tally.count(None, text, outcome);
        Ok(())
    }

    pub fn add_range(
        &mut self,
        rule: &mut Rule,
        end: End,
        first: IpAddr,
        last: IpAddr,
    ) -> Result<(), Error> {
        count(&mut self.prefixes, sets::MAX_PREFIXES, "prefixes")?;
        self.tally.entries += 1;
        rule.addresses(end).add_range(first, last)
    }

    pub fn add_unsupported(&mut self, rule: &mut Rule, field: &str) {
        rule.never_matches = true;
        let error = Error::new("rules with this field never match here").unsupported();
        self.tally.count(None, field, Err(error));
    }

    pub fn finish(&mut self, rule: Rule, is_inverted: bool) -> Result<Matcher, Error> {
        let addresses = |end, set: AddressSet| Matcher::Addresses(end, set.finish().into());
        let within = |end, ranges: Vec<_>| Matcher::Ports(end, ranges.into());
        let destination = [
            rule.names.map(|it| Matcher::Names(it.finish().into())),
            rule.destinations.map(|it| addresses(End::Destination, it)),
        ];
        let destination: Vec<_> = destination.into_iter().flatten().collect();
        let networks = rule.networks.map(|[tcp, udp]| {
            let listed = [tcp.then_some(Network::Tcp), udp.then_some(Network::Udp)];
            Matcher::Any(listed.into_iter().flatten().map(Matcher::Network).collect())
        });
        let parts = [
            (!destination.is_empty()).then(|| any(destination)),
            rule.sources.map(|it| addresses(End::Source, it)),
            rule.destination_ports
                .map(|it| within(End::Destination, it)),
            rule.source_ports.map(|it| within(End::Source, it)),
            networks,
        ];
        let mut parts: Vec<_> = parts.into_iter().flatten().collect();
        if rule.never_matches {
            parts.clear();
        }
        self.join(parts, true, is_inverted)
    }

    /// With no parts, nothing matches.
    pub fn join(
        &mut self,
        parts: Vec<Matcher>,
        needs_all: bool,
        is_inverted: bool,
    ) -> Result<Matcher, Error> {
        count(&mut self.rules, MAX_RULES, "rules")?;
        let whole = if needs_all && parts.len() > 1 {
            Matcher::All(parts.into())
        } else {
            any(parts)
        };
        Ok(if is_inverted {
            Matcher::Not(whole.into())
        } else {
            whole
        })
    }

    fn json_rule(&mut self, value: Value<'_>, depth: usize) -> Result<Matcher, Error> {
        let mut table = value.table()?;
        let is_inverted = table.get("invert").map(Value::boolean).transpose()? == Some(true);
        if table.get("type").map(Value::word).transpose()? == Some("logical") {
            if depth == MAX_DEPTH {
                return Err(value.error(format!("rules are nested more than {MAX_DEPTH} deep")));
            }
            let needs_all = (table.require("mode")?).choice(&[("and", true), ("or", false)])?;
            let parts = table.require("rules")?.list()?;
            let parts = parts.map(|part| self.json_rule(part, depth + 1));
            let parts = parts.collect::<Result<_, _>>()?;
            return self.join(parts, needs_all, is_inverted);
        }
        let mut rule = Rule::default();
        for (key, entries) in table.entries() {
            let field = match key {
                "type" | "invert" => continue,
                "domain" => Field::Domain,
                "domain_suffix" => Field::Suffix,
                "domain_keyword" => Field::Keyword,
                "domain_regex" => Field::Regex,
                "ip_cidr" => Field::Prefix(End::Destination),
                "source_ip_cidr" => Field::Prefix(End::Source),
                "port" | "port_range" => Field::Port(End::Destination),
                "source_port" | "source_port_range" => Field::Port(End::Source),
                "network" => Field::Network,
                _ => {
                    self.add_unsupported(&mut rule, key);
                    continue;
                }
            };
            for entry in entries.list()? {
                self.add(&mut rule, field, entry.word()?)?;
            }
        }
        self.finish(rule, is_inverted)
    }
}

impl Rule {
    pub fn addresses(&mut self, end: End) -> &mut AddressSet {
        (end.pick(&mut self.sources, &mut self.destinations)).get_or_insert_default()
    }
}

/// `rules` is the list of that name in a rule set's JSON source.
pub fn read_json(rules: Value<'_>) -> Result<(Matcher, Tally), Error> {
    let mut builder = Builder::default();
    let rules = rules.list()?.map(|rule| builder.json_rule(rule, 0));
    let matcher = any(rules.collect::<Result<_, _>>()?);
    Ok((matcher, builder.tally))
}

pub fn any(parts: Vec<Matcher>) -> Matcher {
    match <[Matcher; 1]>::try_from(parts) {
        Ok([only]) => only,
        Err(parts) => Matcher::Any(parts.into()),
    }
}

fn count(counter: &mut usize, limit: usize, what: &str) -> Result<(), Error> {
    *counter += 1;
    if *counter > limit {
        return Err(Error::new(format!("more than {limit} {what}")));
    }
    Ok(())
}

/// `443`, `1000:2000`, `:1023` or `1024:`.
fn port_range(text: &str) -> Result<RangeInclusive<u16>, Error> {
    let (low, high) = text.split_once(':').unwrap_or((text, text));
    let port = |text: &str, open: u16| match text {
        "" => Some(open),
        _ => text.parse().ok(),
    };
    match (port(low, 0), port(high, u16::MAX)) {
        (Some(low), Some(high)) if low <= high && !text.is_empty() => Ok(low..=high),
        _ => Err(Error::new("expected a port, or a range such as 1000:2000")),
    }
}
