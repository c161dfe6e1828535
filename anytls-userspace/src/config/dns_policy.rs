//! The keys of the `dns` section that single out names or addresses.

use std::cmp::Reverse;

use super::condition::{Condition, End};
use super::name_pattern::NamePattern;
use super::name_server::{NameServer, ServerReader};
use super::reader::{Error, Table, Value, quote};
use super::rule_providers::RuleProvider;

const MAX_POLICIES: usize = 16_384;
/// Windows takes the internet to be down unless these have their real addresses.
const DEFAULT_FILTER: [&str; 2] = ["+.msftncsi.com", "www.msftconnecttest.com"];

#[derive(Clone, Debug, PartialEq)]
pub struct DnsPolicy {
    pub names: Condition,
    pub effect: DnsEffect,
    pub line: Option<u32>,
}

/// Of the policies with one kind of effect, the first that matches applies.
#[derive(Clone, Debug, PartialEq)]
pub enum DnsEffect {
    Servers(Vec<NameServer>),
    /// The servers for a node's name.
    NodeServers(Vec<NameServer>),
    /// Whether the name may be given a fake address.
    Fake(bool),
    /// Only `fallback` is asked about the name.
    OnlyFallback,
    /// The condition is about an address in `nameserver`'s answer, which `fallback` then replaces.
    Distrust,
}

#[derive(Clone, Copy)]
enum FilterMode {
    Blacklist,
    Whitelist,
    Rule,
}

pub(super) struct PolicyReader<'a> {
    pub servers: ServerReader<'a>,
    pub providers: &'a [RuleProvider],
    pub policies: Vec<DnsPolicy>,
}

impl DnsPolicy {
    pub fn servers(&self) -> &[NameServer] {
        match &self.effect {
            DnsEffect::Servers(servers) | DnsEffect::NodeServers(servers) => servers,
            _ => &[],
        }
    }
}

impl DnsEffect {
    /// The key that asks for it.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Servers(_) => "dns.nameserver-policy",
            Self::NodeServers(_) => "dns.proxy-server-nameserver-policy",
            Self::Fake(_) => "dns.fake-ip-filter",
            Self::OnlyFallback | Self::Distrust => "dns.fallback-filter",
        }
    }
}

impl PolicyReader<'_> {
    /// A table of names and their servers.
    pub fn server_policy(
        &mut self,
        section: Value<'_>,
        effect: fn(Vec<NameServer>) -> DnsEffect,
        follows_rules: bool,
    ) -> Result<(), Error> {
        let start = self.policies.len();
        for (key, value) in section.table()?.entries() {
            let servers = self.servers.list(Some(value), follows_rules)?;
            if servers.is_empty() {
                return Err(value.error("names no server"));
            }
            for names in self.conditions(key).map_err(|error| value.place(error))? {
                self.push(names, effect(servers.clone()), Some(value))?;
            }
        }
        // As in mihomo, the narrowest of neighbouring names wins; lists keep their places.
        let is_list = |policy: &DnsPolicy| !matches!(policy.names, Condition::Name(_));
        for run in self.policies[start..].split_mut(is_list) {
            run.sort_by_key(|policy| Reverse(narrowness(&policy.names)));
        }
        Ok(())
    }

    pub fn fake_ip_filter(
        &mut self,
        filter: Option<Value<'_>>,
        mode: Option<Value<'_>>,
    ) -> Result<(), Error> {
        let modes = [
            ("blacklist", FilterMode::Blacklist),
            ("whitelist", FilterMode::Whitelist),
            ("rule", FilterMode::Rule),
        ];
        let mode = mode.map(|mode| mode.choice(&modes)).transpose()?;
        let mode = mode.unwrap_or(FilterMode::Blacklist);
        let is_whitelist = matches!(mode, FilterMode::Whitelist);
        match (mode, filter) {
            (FilterMode::Rule, Some(rules)) => {
                for entry in rules.list()? {
                    self.fake_ip_rule(entry)?;
                }
            }
            (_, Some(list)) => {
                let names = Condition::Any(self.listed(list)?);
                self.push(names, DnsEffect::Fake(is_whitelist), filter)?;
            }
            (FilterMode::Blacklist, None) => {
                let names = DEFAULT_FILTER.map(NamePattern::parse).into_iter().flatten();
                let names = Condition::Any(names.map(Condition::Name).collect());
                self.push(names, DnsEffect::Fake(false), None)?;
            }
            (_, None) => {}
        }
        self.push(Condition::ALWAYS, DnsEffect::Fake(!is_whitelist), None)
    }

    pub fn fallback_filter(&mut self, section: Option<Value<'_>>) -> Result<(), Error> {
        let mut table = section.map(Value::table).transpose()?;
        let mut get = |key: &'static str| table.as_mut().and_then(|table| table.get(key));
        let (geoip, code) = (get("geoip"), get("geoip-code"));
        let (prefixes, sites, domains) = (get("ipcidr"), get("geosite"), get("domain"));
        table.map(Table::finish).transpose()?;

        let mut names = domains.map_or(Ok(Vec::new()), |list| self.listed(list))?;
        for entry in sites.map(Value::list).transpose()?.into_iter().flatten() {
            let site = Condition::parse(&format!("GEOSITE,{}", entry.word()?));
            names.push(site.map_err(|error| entry.place(error))?);
        }
        self.push(Condition::Any(names), DnsEffect::OnlyFallback, section)?;

        let mut addresses = Vec::new();
        for entry in prefixes.map(Value::list).transpose()?.into_iter().flatten() {
            let prefix = Condition::parse_prefix(End::Destination, entry.word()?);
            addresses.push(prefix.map_err(|error| entry.place(error))?);
        }
        if geoip.map_or(Ok(true), Value::boolean)? {
            let home = [code.map_or(Ok("cn"), Value::word)?, "lan"];
            let home = home.map(|it| Condition::GeoIp(End::Destination, it.to_lowercase().into()));
            addresses.push(Condition::Not(Condition::Any(home.into()).into()));
        }
        self.push(Condition::Any(addresses), DnsEffect::Distrust, section)
    }

    fn fake_ip_rule(&mut self, entry: Value<'_>) -> Result<(), Error> {
        let (rule, action) = entry.word()?.rsplit_once(',').unwrap_or_default();
        let is_fake = match action.trim().to_ascii_lowercase().as_str() {
            "fake-ip" => true,
            "real-ip" => false,
            _ => return Err(entry.error("expected a rule that ends in `fake-ip` or `real-ip`")),
        };
        let names = Condition::parse(rule).and_then(|names| match &names {
            Condition::RuleSet(name) => self.rule_set(name),
            _ => Ok(names),
        });
        let names = names.map_err(|error| entry.place(error))?;
        self.push(names, DnsEffect::Fake(is_fake), Some(entry))
    }

    fn listed(&mut self, list: Value<'_>) -> Result<Vec<Condition>, Error> {
        let mut names = Vec::new();
        for entry in list.list()? {
            let conditions = self.conditions(entry.text()?.trim());
            names.extend(conditions.map_err(|error| entry.place(error))?);
        }
        Ok(names)
    }

    /// Names, `geosite:CATEGORY` or `rule-set:NAME`, any of them several with commas.
    fn conditions(&mut self, text: &str) -> Result<Vec<Condition>, Error> {
        let (kind, items) = text.split_once(':').unwrap_or(("", text));
        let mut conditions = Vec::new();
        for item in items.split(',').map(str::trim) {
            let item = item.strip_prefix(&format!("{kind}:")).unwrap_or(item);
            conditions.push(match kind.to_ascii_lowercase().as_str() {
                "geosite" => Condition::parse(&format!("GEOSITE,{item}"))?,
                "rule-set" => self.rule_set(item)?,
                "" => {
                    let Ok(pattern) = NamePattern::parse(item) else {
                        let why = "these entries under `dns` are no host names, and match nothing";
                        self.servers.warnings.about(item, why);
                        continue;
                    };
                    Condition::Name(pattern)
                }
                _ => {
                    let cause = "expected a name, `geosite:CATEGORY` or `rule-set:NAME`";
                    return Err(Error::new(cause));
                }
            });
        }
        Ok(conditions)
    }

    fn rule_set(&self, name: &str) -> Result<Condition, Error> {
        if self.providers.iter().any(|it| &*it.name == name) {
            return Ok(Condition::RuleSet(name.into()));
        }
        let cause = format!("no rule provider is named {}", quote(name));
        Err(Error::new(cause))
    }

    fn push(
        &mut self,
        names: Condition,
        effect: DnsEffect,
        place: Option<Value<'_>>,
    ) -> Result<(), Error> {
        if let Some(place) = place.filter(|_| self.policies.len() >= MAX_POLICIES) {
            let error = place.error(format!("more than {MAX_POLICIES} entries"));
            return Err(error.fix("put the names in a rule provider, and write `rule-set:NAME`"));
        }
        self.policies.push(DnsPolicy {
            names,
            effect,
            line: place.and_then(Value::line),
        });
        Ok(())
    }
}

fn narrowness(names: &Condition) -> (usize, u8) {
    let (name, more_labels, rank) = match names {
        Condition::Name(NamePattern::Exact(name)) => (name, 0, 3),
        Condition::Name(NamePattern::Child(name)) => (name, 1, 0),
        Condition::Name(NamePattern::Below(name)) => (name, 0, 2),
        Condition::Name(NamePattern::Suffix(name) | NamePattern::Regex(name)) => (name, 0, 1),
        _ => return (0, 0),
    };
    (name.split('.').count() + more_labels, rank)
}
