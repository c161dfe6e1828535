//! Simple mode: turns UCI's links, subscriptions and preset into the config that they stand for.

use std::cmp::Reverse;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Map, Value as Json, json};

use super::options::{SectionReader, line, place, required};
use super::syntax::Section;
use crate::config::name_pattern::host_name;
use crate::config::nodes::filter::patterns;
use crate::config::reader::{Error, Table, Value, quote};
use crate::config::source;

const PROXY: &str = "Proxy";
const AUTOMATIC: &str = "Automatic";
const MAX_DOMAINS: usize = 4096;
const PROXY_DNS: [&str; 2] = ["tcp://1.1.1.1", "tcp://8.8.8.8"];
/// Of two equally narrow entries, the earlier list wins.
pub const DOMAIN_LISTS: [(&str, &str); 3] = [
    ("block_domain", "REJECT"),
    ("direct_domain", "DIRECT"),
    ("proxy_domain", PROXY),
];

/// The config's keys, and the option that each came from.
#[derive(Default)]
pub struct Simple {
    keys: Map<String, Json>,
    origins: Vec<(String, String)>,
}

impl Simple {
    pub fn read_main(main: &Section, table: &mut Table<'_>) -> Result<Self, Error> {
        let mut simple = Self::default();
        let rules = [listed_rules(table)?, preset_rules(table)?].concat();
        simple.set("rules", rules.into());
        simple.set("lan", json!({"firewall": "obey", "router": true}));
        simple.read_dns(main, table)?;
        let mut url = |option| table.read(option, url).map(Option::unwrap_or_default);
        let urls = json!({"geosite": url("geosite_url")?, "mmdb": url("geoip_url")?});
        simple.set("geox-url", urls);
        Ok(simple)
    }

    fn read_dns(&mut self, main: &Section, table: &mut Table<'_>) -> Result<(), Error> {
        let mut servers = |option, default: &[&str]| {
            let listed = table.read(option, |list| list.each(line))?;
            Ok::<_, Error>(listed.map_or_else(|| json!(default), Json::from))
        };
        let direct = servers("direct_dns", &["system"])?;
        let proxied = servers("proxy_dns", &PROXY_DNS)?;
        let kinds = ["real", "fake", "off"].map(|kind| (kind, kind));
        let (dns, usual) = match table.read("dns", |value| value.choice(&kinds))? {
            Some("off") => return Ok(()),
            Some("fake") => (
                json!({"enable": true, "enhanced-mode": "fake-ip", "ipv6": true, "nameserver": direct}),
                "direct_dns",
            ),
            _ => (
                json!({
                    "enable": true,
                    "nameserver": proxied,
                    "direct-nameserver": direct,
                    // Without `router`, dnsmasq would ask the WAN about every name.
                    "intercept-router": main.flag("router") == Some(false),
                }),
                "proxy_dns",
            ),
        };
        self.set("dns", dns);
        self.note("dns.nameserver", main, usual);
        self.note("dns.direct-nameserver", main, "direct_dns");
        Ok(())
    }

    pub fn add_nodes(
        &mut self,
        nodes: &[&Section],
        subscriptions: &[&Section],
        reader: &mut SectionReader<'_>,
    ) {
        let mut links = Vec::new();
        for section in nodes {
            let read = |table: &mut Table<'_>| required("link", table.read("link", link)?, table);
            if let Some(link) = reader.read(section, read) {
                links.push(link);
                self.note(&format!("proxies[{}]", links.len()), section, "link");
            }
        }
        let mut providers = Map::new();
        for (number, section) in (1..).zip(subscriptions) {
            let Some((name, provider)) = reader.read(section, subscription) else {
                continue;
            };
            let name = name.unwrap_or_else(|| format!("subscription {number}"));
            self.note(&format!("proxy-providers.{name}"), section, "url");
            if providers.insert(name, provider).is_some() {
                reader.refuse(
                    section,
                    "name",
                    Error::new("another subscription has this name"),
                );
            }
        }
        self.set("proxies", links.into());
        self.set("proxy-providers", providers.into());
        let groups = json!([
            {"name": PROXY, "type": "select", "proxies": [AUTOMATIC], "include-all": true},
            {"name": AUTOMATIC, "type": "url-test", "include-all": true},
        ]);
        self.set("proxy-groups", groups);
    }

    /// JSON, which is YAML too.
    pub fn text(&self) -> String {
        Json::Object(self.keys.clone()).to_string()
    }

    /// Moves an error from [`Self::text`] to the option that is at fault.
    pub fn blame(&self, error: Error) -> Error {
        let is_within = |key: &str| {
            let rest = error.key().strip_prefix(key);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        let origin = self.origins.iter().find(|(key, _)| is_within(key));
        let option = origin.map(|(_, option)| option.clone());
        error.at(None, option.unwrap_or_default())
    }

    fn set(&mut self, key: &str, value: Json) {
        self.keys.insert(key.into(), value);
    }

    fn note(&mut self, key: &str, section: &Section, option: &str) {
        self.origins.push((key.into(), place(section, option)));
    }
}

fn link(value: Value<'_>) -> Result<String, Error> {
    let link = line(value)?;
    match link.split_once("://") {
        None => Err(value.error("expected a link such as anytls://PASSWORD@HOST:PORT")),
        Some(("http" | "https", _)) => {
            let error = value.error("this is a web address, not a node's link");
            Err(error.fix("add it as a subscription"))
        }
        Some(_) => Ok(link),
    }
}

fn url(value: Value<'_>) -> Result<String, Error> {
    source::url(value)?;
    let url = line(value)?;
    if crate::net::http::Url::parse(&url).is_err() {
        return Err(value.error("the URL is malformed"));
    }
    Ok(url)
}

fn subscription(table: &mut Table<'_>) -> Result<(Option<String>, Json), Error> {
    let name = table.read("name", line)?;
    let hours: Option<u32> = table.read("interval", |value| value.number(0..=24 * 365))?;
    let exclude = table.read("exclude", |value| patterns(value).and_then(|_| line(value)))?;
    let provider = json!({
        "type": "http",
        "url": required("url", table.read("url", url)?, table)?,
        "interval": hours.map(|hours| hours * 3600),
        "exclude-filter": exclude,
    });
    Ok((name, provider))
}

/// The narrowest first, so that `a.example.org` can be an exception to `example.org`.
fn listed_rules(table: &mut Table<'_>) -> Result<Vec<String>, Error> {
    let mut rules = Vec::new();
    for (option, target) in DOMAIN_LISTS {
        let entries = table.read(option, |list| {
            let entries = list.each(destinations)?.concat();
            if entries.len() > MAX_DOMAINS {
                let error = list.error(format!("more than {MAX_DOMAINS} entries"));
                return Err(error.fix("long lists belong in file mode's `rule-providers`"));
            }
            Ok(entries)
        })?;
        rules.extend(entries.into_iter().flatten().map(|entry| match entry {
            Destination::Name(name) => (
                (0, Reverse(name.split('.').count())),
                format!("DOMAIN-SUFFIX,{name},{target}"),
            ),
            Destination::Prefix(prefix) => (
                (1, Reverse(prefix.prefix_len().into())),
                format!("IP-CIDR,{prefix},{target},no-resolve"),
            ),
        }));
    }
    rules.sort_by_key(|(order, _)| *order);
    Ok(rules.into_iter().map(|(_, rule)| rule).collect())
}

#[derive(Clone)]
enum Destination {
    Name(Box<str>),
    Prefix(IpNet),
}

fn destinations(value: Value<'_>) -> Result<Vec<Destination>, Error> {
    let destination = |word: &str| {
        let address = word.parse::<IpAddr>().map(IpNet::from);
        if let Ok(prefix) = address.or_else(|_| word.parse()) {
            return Ok(Destination::Prefix(prefix));
        }
        let name = word.trim_start_matches(['*', '+']).trim_start_matches('.');
        // Only digits and dots make a mistyped address, and no name.
        let is_name = name.contains(|c: char| !c.is_ascii_digit() && c != '.');
        let name = host_name(name, &[]).ok().filter(|_| is_name);
        name.map(Destination::Name).ok_or_else(|| {
            let error = value.error(format!("{} is no domain or address", quote(word)));
            error.fix("write it as in example.org or 203.0.113.0/24")
        })
    };
    value.text()?.split_whitespace().map(destination).collect()
}

fn preset_rules(table: &mut Table<'_>) -> Result<Vec<String>, Error> {
    let country = table.read("country", |value| {
        let code = value.word()?.to_ascii_lowercase();
        let is_code = code.len() == 2 && code.bytes().all(|it| it.is_ascii_lowercase());
        let error = || value.error("expected a country's two letters, such as `cn`");
        is_code.then_some(code).ok_or_else(error)
    })?;
    let country = country.unwrap_or_else(|| "cn".into());
    let presets = ["all", "bypass_country", "blocked_only"].map(|preset| (preset, preset));
    let rest = format!("MATCH,{PROXY}");
    Ok(
        match table.read("preset", |value| value.choice(&presets))? {
            Some("blocked_only") => vec![
                format!("GEOSITE,gfw,{PROXY}"),
                // Its apps dial addresses, with no name.
                format!("GEOIP,telegram,{PROXY},no-resolve"),
                "MATCH,DIRECT".into(),
            ],
            // Only China has a category of names in the geodata.
            Some("bypass_country") if country == "cn" => vec![
                format!("GEOSITE,geolocation-!cn,{PROXY}"),
                "GEOSITE,cn,DIRECT".into(),
                "GEOIP,cn,DIRECT".into(),
                rest,
            ],
            Some("bypass_country") => vec![
                format!("DOMAIN-SUFFIX,{country},DIRECT"),
                format!("GEOIP,{country},DIRECT"),
                rest,
            ],
            _ => vec![rest],
        },
    )
}
