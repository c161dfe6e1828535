//! The `dns` section.

use std::cmp::Reverse;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::reader::{Table, Value};
use super::{Condition, Error, NamePattern, NameServer, RuleProvider, Target, Warnings, quote};

const MAX_SERVERS: usize = 16;
const MAX_POLICIES: usize = 4096;
const REAL_ADDRESSES: &str = "clients get real addresses";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dns {
    /// `None` unless `enable` is set.
    pub service: Option<DnsService>,
    /// For the names of DNS servers and of nodes. Each has an address.
    pub bootstrap: Vec<NameServer>,
    /// Takes the place of `bootstrap` for the names of nodes.
    pub for_nodes: Vec<NameServer>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DnsService {
    pub listen: Option<SocketAddr>,
    /// Whether the LAN's queries to the host's own port 53 are ours too.
    pub intercept_router: bool,
    pub ipv6: bool,
    /// Never empty.
    pub for_proxied: Vec<NameServer>,
    /// Never empty.
    pub for_direct: Vec<NameServer>,
    /// The first that matches applies.
    pub policies: Arc<[DnsPolicy]>,
    pub cache_size: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DnsPolicy {
    pub names: Condition,
    pub servers: Vec<NameServer>,
    pub line: Option<u32>,
}

pub(super) struct DnsReader<'a> {
    pub proxies: &'a [Arc<str>],
    pub providers: &'a [RuleProvider],
    pub warnings: &'a mut Warnings,
}

impl DnsReader<'_> {
    pub fn section(&mut self, section: Value<'_>) -> Result<Dns, Error> {
        let mut table = section.table()?;
        let enable = table.read("enable", Value::boolean)?;
        if enable == Some(false) {
            return Ok(Dns::default());
        }
        let bootstrap = self.tunnel_free(&mut table, "default-nameserver")?;
        let is_named = |it: &NameServer| matches!(it, NameServer::Remote(it) if it.ip().is_none());
        if bootstrap.iter().any(is_named) {
            let error = table
                .require("default-nameserver")?
                .error("takes addresses only");
            return Err(error.fix("these are the servers that look up the others' names"));
        }
        let for_nodes = self.tunnel_free(&mut table, "proxy-server-nameserver")?;
        let service = self.service(&mut table)?;
        self.leftovers(&mut table)?;
        let service = match (enable, service) {
            (None, None) => None,
            (None, Some(_)) => {
                (self.warnings).push("`dns` lacks `enable: true`, so no query is answered");
                None
            }
            (Some(_), service) => Some(service.ok_or_else(|| {
                let error = section.error("`nameserver` is missing");
                error.fix("list the DNS servers to ask, as in `nameserver: [203.0.113.53]`")
            })?),
        };
        Ok(Dns {
            service,
            bootstrap,
            for_nodes,
        })
    }

    /// `None` without any `nameserver`.
    fn service(&mut self, table: &mut Table<'_>) -> Result<Option<DnsService>, Error> {
        let general = self.servers(table.get("nameserver"))?;
        let direct = self.servers(table.get("direct-nameserver"))?;
        let fallback = self.servers(table.get("fallback"))?;
        if !fallback.is_empty() {
            let instead = "its servers get the names that the rules proxy";
            self.warnings.lacking("dns.fallback", instead);
        }
        let or_general = |own: Vec<_>| if own.is_empty() { general.clone() } else { own };
        let policies = table.read("nameserver-policy", |value| self.policies(value))?;
        let cache_size = table.read("cache-max-size", |value| value.number(0..=1_000_000))?;
        let service = DnsService {
            listen: table.read("listen", listen)?.flatten(),
            intercept_router: table
                .read("intercept-router", Value::boolean)?
                .unwrap_or(false),
            ipv6: table.read("ipv6", Value::boolean)?.unwrap_or(true),
            for_proxied: or_general(fallback),
            for_direct: or_general(direct),
            policies: policies.unwrap_or_default().into(),
            cache_size: cache_size.filter(|size| *size > 0).unwrap_or(4096),
        };
        Ok((!general.is_empty()).then_some(service))
    }

    fn servers(&mut self, list: Option<Value<'_>>) -> Result<Vec<NameServer>, Error> {
        let mut servers = Vec::new();
        for entry in list.map(Value::list).transpose()?.into_iter().flatten() {
            if servers.len() == MAX_SERVERS {
                return Err(entry.error(format!("more than {MAX_SERVERS} servers")));
            }
            let server = NameServer::parse(entry.word()?, self.proxies, self.warnings);
            servers.push(server.map_err(|error| entry.place(error))?);
        }
        Ok(servers)
    }

    fn tunnel_free(
        &mut self,
        table: &mut Table<'_>,
        key: &'static str,
    ) -> Result<Vec<NameServer>, Error> {
        let servers = self.servers(table.get(key))?;
        for server in &servers {
            if let NameServer::Remote(remote) = server
                && matches!(remote.via, Some(Target::Proxy(_)))
            {
                let why = "the tunnel depends on these DNS servers, so they are asked directly";
                self.warnings.about(&remote.to_string(), why);
            }
        }
        Ok(servers)
    }

    fn policies(&mut self, section: Value<'_>) -> Result<Vec<DnsPolicy>, Error> {
        let mut policies = Vec::new();
        for (key, value) in section.table()?.entries() {
            let servers = self.servers(Some(value))?;
            if servers.is_empty() {
                return Err(value.error("names no server"));
            }
            for names in self.conditions(key).map_err(|error| value.place(error))? {
                policies.push(DnsPolicy {
                    names,
                    servers: servers.clone(),
                    line: value.line(),
                });
            }
            if policies.len() > MAX_POLICIES {
                let error = value.error(format!("more than {MAX_POLICIES} entries"));
                return Err(
                    error.fix("put the names in a rule provider, and write `rule-set:NAME`")
                );
            }
        }
        // As in mihomo, the narrowest of neighbouring names wins; lists keep their places.
        for run in policies.split_mut(|policy| !matches!(policy.names, Condition::Name(_))) {
            run.sort_by_key(|policy| Reverse(narrowness(&policy.names)));
        }
        Ok(policies)
    }

    fn conditions(&self, key: &str) -> Result<Vec<Condition>, Error> {
        let (kind, items) = key.split_once(':').unwrap_or(("", key));
        let condition = |item: &str| match kind.to_ascii_lowercase().as_str() {
            "" => NamePattern::parse(item).map(Condition::Name),
            "geosite" => Condition::parse(&format!("GEOSITE,{item}")),
            "rule-set" if self.providers.iter().any(|it| &*it.name == item) => {
                Ok(Condition::RuleSet(item.into()))
            }
            "rule-set" => Err(Error::new(format!(
                "no rule provider is named {}",
                quote(item)
            ))),
            _ => Err(Error::new(
                "expected a name, `geosite:CATEGORY` or `rule-set:NAME`",
            )),
        };
        let items = items.split(',').map(str::trim);
        let bare = items.map(|item| item.strip_prefix(&format!("{kind}:")).unwrap_or(item));
        bare.map(condition).collect()
    }

    /// Keys that only mihomo has must not stop a file from loading.
    fn leftovers(&mut self, table: &mut Table<'_>) -> Result<(), Error> {
        if table.read("enhanced-mode", Value::word)? == Some("fake-ip") {
            self.warnings
                .lacking("dns.enhanced-mode: fake-ip", REAL_ADDRESSES);
        }
        // Queries always follow the rules, and policies always come first.
        table.get("respect-rules");
        table.get("direct-nameserver-follow-policy");
        for key in table.unknown() {
            let instead = match key.name() {
                name if name.starts_with("fake-ip-") => REAL_ADDRESSES,
                "fallback-filter" => "the rules choose the DNS server",
                "use-hosts" | "use-system-hosts" => "hosts files are left to dnsmasq",
                _ if key.suggestion.is_some() => return Err(key.error()),
                _ => "ignored",
            };
            self.warnings
                .lacking(&format!("dns.{}", key.name()), instead);
        }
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

fn listen(value: Value<'_>) -> Result<Option<SocketAddr>, Error> {
    let text = value.text()?.trim();
    let everywhere = |port| SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port);
    let address = match text.strip_prefix(':') {
        _ if text.is_empty() => return Ok(None),
        Some(port) => port.parse().ok().map(everywhere),
        None => text.replace("localhost:", "127.0.0.1:").parse().ok(),
    };
    match address.filter(|address| address.port() != 0) {
        Some(address) => Ok(Some(address)),
        None => Err(value.error("expected an address and a port, such as 127.0.0.1:1053")),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::{Loaded, parse};

    fn load(dns: &str) -> Result<Loaded, Error> {
        let head = "lan: {interfaces: [br-lan]}\nproxies: ['anytls://p@node.example:443#tokyo']";
        parse(&format!("{head}\ndns: {dns}"), Path::new(""))
    }

    fn service(keys: &str) -> DnsService {
        let loaded = load(&format!("{{enable: true, {keys}}}")).unwrap();
        loaded.config.dns.service.unwrap()
    }

    #[test]
    fn every_form_of_server_is_read() {
        for (text, shown) in [
            ("203.0.113.53", "udp://203.0.113.53:53"),
            ("127.0.0.1:5335", "udp://127.0.0.1:5335"),
            ("2001:db8::53", "udp://[2001:db8::53]:53"),
            ("tcp://[2001:db8::53]", "tcp://[2001:db8::53]:53"),
            ("udp://[2001:db8::53]:54", "udp://[2001:db8::53]:54"),
            ("tls://DNS.example", "tls://dns.example:853"),
            ("quic://dns.example", "tls://dns.example:853"),
            (
                "https://dns.example/account#tokyo&h3=true",
                "https://dns.example:443",
            ),
        ] {
            let servers = service(&format!("nameserver: '{text}'")).for_direct;
            assert_eq!(format!("{servers:?}"), format!("[Remote({shown})]"));
        }
        let servers = service("nameserver: [system, 'dhcp://eth1', 'rcode://refused']").for_direct;
        assert_eq!(
            servers,
            [NameServer::System, NameServer::System, NameServer::Fixed(5)]
        );
    }

    #[test]
    fn mistakes_are_named_with_their_place() {
        for (keys, expected) in [
            ("ipv6: true", "`nameserver` is missing"),
            ("nameservers: [203.0.113.53]", "did you mean `nameserver`?"),
            ("nameserver: ['203.0.113.53:0']", "dns.nameserver[1]"),
            ("nameserver: ['203.0.113']", "expected a DNS server"),
            ("nameserver: ['sdns://AQ']", "kind of DNS server is unknown"),
            (
                "nameserver: ['203.0.113.53#tokio']",
                "did you mean `tokyo`?",
            ),
            (
                "default-nameserver: ['tls://dns.example']",
                "takes addresses only",
            ),
            ("listen: 53", "an address and a port"),
            (
                "nameserver-policy: {'rule-set:x': system}",
                "no rule provider is named `x`",
            ),
        ] {
            let error = load(&format!("{{enable: true, {keys}}}")).unwrap_err();
            assert!(error.to_string().contains(expected), "{keys}: {error}");
        }
    }

    #[test]
    fn a_mihomo_section_loads_and_says_what_differs() {
        let Loaded { config, warnings } = load(
            "{enable: true, listen: ':1053', enhanced-mode: fake-ip, fake-ip-range: 198.18.0.1/16, \
             nameserver: [203.0.113.1], fallback: [203.0.113.2], fallback-filter: {geoip: true}}",
        )
        .unwrap();
        let service = config.dns.service.unwrap();
        let servers = format!("{:?}", [service.for_direct, service.for_proxied].concat());
        assert_eq!(
            servers,
            "[Remote(udp://203.0.113.1:53), Remote(udp://203.0.113.2:53)]"
        );
        for expected in ["real addresses", "that the rules proxy", "fallback-filter"] {
            assert!(warnings.concat().contains(expected), "{warnings:?}");
        }
    }

    #[test]
    fn the_narrowest_name_comes_first_between_lists() {
        let policy =
            "{'+.org': system, '+.a.org,a.org': system, 'geosite:x': system, b.a.org: system}";
        let service = service(&format!("nameserver: system, nameserver-policy: {policy}"));
        let name = |text| Condition::Name(NamePattern::parse(text).unwrap());
        let list = Condition::GeoSite("x".into());
        let expected = [
            name("a.org"),
            name("+.a.org"),
            name("+.org"),
            list,
            name("b.a.org"),
        ];
        assert!(service.policies.iter().map(|it| &it.names).eq(&expected));
    }
}
