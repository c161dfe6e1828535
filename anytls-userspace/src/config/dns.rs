//! The `dns` section, with the top-level `hosts` and `ipv6`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::dns_policy::{DnsEffect, DnsPolicy, PolicyReader};
use super::hosts::Hosts;
use super::name_server::{NO_HTTP3, NameServer, ServerReader};
use super::reader::{Error, Table, Value, Warnings};
use super::rebind::{self, RebindProtection};
use super::rule_providers::RuleProvider;
use super::target::ExitNames;

const DEFAULT_FAKE_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 16);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dns {
    /// `None` unless `enable` is set.
    pub service: Option<DnsService>,
    /// For the names of DNS servers and of nodes. Each has an address.
    pub bootstrap: Vec<NameServer>,
    /// Takes the place of `bootstrap` for the names of nodes.
    pub for_nodes: Vec<NameServer>,
    pub hosts: Arc<Hosts>,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "each is a key of the file")]
pub struct DnsService {
    /// Whether the section has `enhanced-mode`, and so was written for mihomo.
    pub is_enhanced: bool,
    pub fake_ip: Option<FakeIp>,
    pub listen: Option<SocketAddr>,
    /// Whether the LAN's queries to the host's own port 53 are ours too.
    pub intercept_router: bool,
    /// Whether the host's own queries to outside resolvers are ours too: `lan.router`.
    pub serves_router: bool,
    pub rebind_protection: Option<RebindProtection>,
    pub ipv6: bool,
    /// Whether clients are answered from `hosts`. The daemon's own lookups always are.
    pub use_hosts: bool,
    pub use_system_hosts: bool,
    /// `nameserver`. Never empty.
    pub general: Vec<NameServer>,
    pub fallback: Vec<NameServer>,
    pub direct: Vec<NameServer>,
    /// Whether `nameserver-policy` comes before `direct`.
    pub direct_follows_policy: bool,
    pub policies: Arc<[DnsPolicy]>,
    pub cache_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FakeIp {
    pub range: Ipv4Net,
    pub range6: Option<Ipv6Net>,
    pub ttl: Duration,
}

/// The keys, fetched before the names that they refer to are known.
pub(super) struct Sections<'a> {
    dns: Option<Value<'a>>,
    hosts: Option<Value<'a>>,
    ipv6: bool,
}

impl Dns {
    /// Whether DNS is on, in a section that has `enhanced-mode`.
    pub fn is_enhanced(&self) -> bool {
        self.service.as_ref().is_some_and(|it| it.is_enhanced)
    }

    pub fn fake_ip(&self) -> Option<&FakeIp> {
        self.service.as_ref()?.fake_ip.as_ref()
    }
}

impl DnsService {
    /// The servers that are asked through a node.
    pub fn for_proxied(&self) -> &[NameServer] {
        self.or_general(&self.fallback)
    }

    pub fn for_direct(&self) -> &[NameServer] {
        self.or_general(&self.direct)
    }

    fn or_general<'a>(&'a self, own: &'a [NameServer]) -> &'a [NameServer] {
        if own.is_empty() { &self.general } else { own }
    }
}

impl<'a> Sections<'a> {
    pub fn take(top: &mut Table<'a>) -> Result<Self, Error> {
        Ok(Self {
            dns: top.get("dns"),
            hosts: top.get("hosts"),
            ipv6: switch(top, "ipv6", true)?,
        })
    }

    pub fn read(
        self,
        exits: &ExitNames,
        providers: &[RuleProvider],
        warnings: &mut Warnings,
    ) -> Result<Dns, Error> {
        let reader = PolicyReader {
            servers: ServerReader { exits, warnings },
            providers,
            policies: Vec::new(),
        };
        let dns = self.dns.map(|value| section(value, self.ipv6, reader));
        let dns = dns.transpose()?.unwrap_or_default();
        if !self.ipv6 && !dns.is_enhanced() && dns.service.as_ref().is_none_or(|it| it.ipv6) {
            let instead = "without `dns.enhanced-mode`, only `dns.ipv6` withholds IPv6 addresses";
            warnings.lacking("ipv6", instead);
        }
        let mut hosts = Hosts::default();
        if let Some(section) = self.hosts {
            for key in hosts.read(section)? {
                warnings.about(key, "these `hosts` are no host names, and match nothing");
            }
            if dns.service.is_none() {
                let instead = "with `dns` off, only the gateway's own lookups use them";
                warnings.lacking("hosts", instead);
            }
        }
        Ok(Dns {
            hosts: hosts.into(),
            ..dns
        })
    }
}

fn section(value: Value<'_>, ipv6: bool, mut reader: PolicyReader<'_>) -> Result<Dns, Error> {
    let mut table = value.table()?;
    let enable = table.read("enable", Value::boolean)?;
    if enable == Some(false) {
        return Ok(Dns::default());
    }
    let listed = table.get("default-nameserver");
    let bootstrap = reader.servers.direct_list(listed)?;
    let is_named = |it: &NameServer| matches!(it, NameServer::Remote(it) if it.ip().is_none());
    if let Some(listed) = listed.filter(|_| bootstrap.iter().any(is_named)) {
        let error = listed.error("takes addresses only");
        return Err(error.fix("these are the servers that look up the others' names"));
    }
    let for_nodes = (reader.servers).direct_list(table.get("proxy-server-nameserver"))?;
    let mut service = service(&mut table, ipv6, &mut reader)?;
    let warnings = reader.servers.warnings;
    tuning(&mut table, warnings)?;
    match (enable.is_some(), service.general.is_empty()) {
        (false, false) => warnings.push("`dns` lacks `enable: true`, so no query is answered"),
        (true, true) => {
            warnings.push("`dns` lists no `nameserver`, so the WAN's own servers are asked");
            service.general.push(NameServer::System);
        }
        _ => {}
    }
    Ok(Dns {
        service: enable.map(|_| service),
        bootstrap,
        for_nodes,
        hosts: Arc::default(),
    })
}

fn service(
    table: &mut Table<'_>,
    top_ipv6: bool,
    reader: &mut PolicyReader<'_>,
) -> Result<DnsService, Error> {
    let modes = [("fake-ip", true), ("redir-host", false), ("normal", false)];
    let is_fake = table.read("enhanced-mode", |value| value.choice(&modes))?;
    let is_enhanced = is_fake.is_some();
    let respects_rules = switch(table, "respect-rules", false)?;
    let general = (reader.servers).list(table.get("nameserver"), respects_rules)?;
    let fallback = (reader.servers).list(table.get("fallback"), respects_rules)?;
    let direct = (reader.servers).list(table.get("direct-nameserver"), false)?;
    if let Some(policy) = table.get("nameserver-policy") {
        reader.server_policy(policy, DnsEffect::Servers, respects_rules)?;
    }
    if let Some(policy) = table.get("proxy-server-nameserver-policy") {
        reader.server_policy(policy, DnsEffect::NodeServers, false)?;
    }
    let filter = table.get("fallback-filter");
    if is_enhanced && !fallback.is_empty() {
        reader.fallback_filter(filter)?;
    } else if filter.is_some() && !fallback.is_empty() {
        let instead = "without `enhanced-mode`, `fallback` gets the names that the rules proxy";
        (reader.servers.warnings).lacking("dns.fallback-filter", instead);
    }
    let fake_ip = fake_ip(table, is_fake, reader)?;
    let cache_size = table.read("cache-max-size", |value| value.number(0..=1_000_000))?;
    let follows_policy = switch(table, "direct-nameserver-follow-policy", false)?;
    Ok(DnsService {
        is_enhanced,
        fake_ip,
        listen: table.read("listen", listen)?.flatten(),
        intercept_router: switch(table, "intercept-router", is_enhanced)?,
        serves_router: false,
        rebind_protection: rebind::read(table.read("rebind-protection", Value::boolean)?),
        ipv6: switch(table, "ipv6", !is_enhanced)? && (top_ipv6 || !is_enhanced),
        use_hosts: switch(table, "use-hosts", true)?,
        use_system_hosts: switch(table, "use-system-hosts", is_enhanced)?,
        general,
        fallback,
        direct,
        direct_follows_policy: follows_policy || !is_enhanced,
        policies: std::mem::take(&mut reader.policies).into(),
        cache_size: cache_size.filter(|size| *size > 0).unwrap_or(4096),
    })
}

/// `is_fake` is `None` without `enhanced-mode`.
fn fake_ip(
    table: &mut Table<'_>,
    is_fake: Option<bool>,
    reader: &mut PolicyReader<'_>,
) -> Result<Option<FakeIp>, Error> {
    let keys = [
        "fake-ip-range",
        "fake-ip-range6",
        "fake-ip-filter",
        "fake-ip-filter-mode",
        "fake-ip-ttl",
    ];
    let values @ [range, range6, filter, mode, ttl] = keys.map(|key| table.get(key));
    if is_fake != Some(true) {
        for (key, _) in keys.iter().zip(values).filter(|it| it.1.is_some()) {
            let instead = "without `enhanced-mode: fake-ip`, clients get real addresses";
            (reader.servers.warnings).lacking(&format!("dns.{key}"), instead);
        }
        return Ok(None);
    }
    reader.fake_ip_filter(filter, mode)?;
    let range: Option<Ipv4Net> = fake_range(range, "198.18.0.0/16")?;
    let range6: Option<Ipv6Net> = fake_range(range6, "2001:2::/64")?;
    let ttl = ttl.map(|value| value.seconds(0..=86_400)).transpose()?;
    Ok(Some(FakeIp {
        range: range.map_or(DEFAULT_FAKE_RANGE, |it| it.trunc()),
        range6: range6.map(|it| it.trunc()),
        ttl: ttl.unwrap_or_default().max(Duration::from_secs(1)),
    }))
}

fn fake_range<T>(value: Option<Value<'_>>, example: &str) -> Result<Option<T>, Error>
where
    T: FromStr + Copy + Into<IpNet>,
{
    let Some(value) = value.filter(|it| it.text() != Ok("")) else {
        return Ok(None);
    };
    let is_usable = |range: IpNet| (4..=range.max_prefix_len() - 3).contains(&range.prefix_len());
    let range = value.word()?.parse::<T>().ok();
    match range.filter(|range| is_usable((*range).into())) {
        None => Err(value.error(format!("expected an unused range such as {example}"))),
        range => Ok(range),
    }
}

/// Keys that tune mihomo's own resolver must not stop a file from loading.
fn tuning(table: &mut Table<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    if switch(table, "prefer-h3", false)? {
        warnings.lacking("dns.prefer-h3", NO_HTTP3);
    }
    for key in ["cache-algorithm", "ipv6-timeout", "fallback-lazy-query"] {
        if table.get(key).is_some() {
            warnings.lacking(&format!("dns.{key}"), "these need no tuning");
        }
    }
    table.unknown().try_for_each(|key| key.report())
}

fn switch(table: &mut Table<'_>, key: &'static str, default: bool) -> Result<bool, Error> {
    Ok(table.read(key, Value::boolean)?.unwrap_or(default))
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
    use crate::config::{Condition, Loaded, NamePattern, Target, parse};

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
            let servers = service(&format!("nameserver: '{text}'")).general;
            assert_eq!(format!("{servers:?}"), format!("[Remote({shown})]"));
        }
        let servers = service("nameserver: [system, 'dhcp://eth1', 'rcode://refused']").general;
        assert_eq!(
            servers,
            [NameServer::System, NameServer::System, NameServer::Fixed(5)]
        );
    }

    #[test]
    fn mistakes_are_named_with_their_place() {
        for (keys, expected) in [
            ("enhanced-mode: fakeip", "did you mean `fake-ip`?"),
            (
                "enhanced-mode: fake-ip, fake-ip-range: 'fc00::/64'",
                "an unused range",
            ),
            (
                "enhanced-mode: fake-ip, fake-ip-filter-mode: rule, fake-ip-filter: [a.test]",
                "ends in `fake-ip` or `real-ip`",
            ),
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
    fn only_enhanced_mode_brings_mihomos_defaults() {
        let switches = |it: DnsService| [it.intercept_router, it.ipv6, it.use_system_hosts];
        assert_eq!(switches(service("")), [false, true, false]);
        assert_eq!(
            switches(service("enhanced-mode: redir-host")),
            [true, false, true]
        );
        assert_eq!(service("").general, [NameServer::System]);

        let gives_ipv6 = |keys: &str| {
            let loaded = load(&format!("{{enable: true, {keys}}}\nipv6: false")).unwrap();
            loaded.config.dns.service.unwrap().ipv6
        };
        assert!(gives_ipv6(""));
        assert!(!gives_ipv6("enhanced-mode: redir-host, ipv6: true"));
    }

    #[test]
    fn a_fake_ip_section_loads_without_a_warning() {
        let Loaded { config, warnings } = load(
            "{enable: true, listen: ':1053', enhanced-mode: fake-ip, fake-ip-range: 28.0.0.1/8, \
             fake-ip-range6: '2001:2::1/64', fake-ip-ttl: 5, fake-ip-filter: ['*', +.stun.*.*], \
             respect-rules: true, use-hosts: true, nameserver: ['127.0.0.1#lo'], \
             fallback: [203.0.113.2], fallback-filter: {geoip: false, ipcidr: [240.0.0.0/4]}}",
        )
        .unwrap();
        assert!(warnings.is_empty(), "{warnings:?}");
        let expected = FakeIp {
            range: "28.0.0.0/8".parse().unwrap(),
            range6: "2001:2::/64".parse().ok(),
            ttl: Duration::from_secs(5),
        };
        assert_eq!(config.dns.fake_ip(), Some(&expected));
    }

    #[test]
    fn asking_for_http3_is_only_a_warning() {
        for option in ["h3", "h3=true"] {
            let server = format!("https://dns.example/dns-query#{option}");
            let loaded = load(&format!("{{enable: true, nameserver: ['{server}']}}")).unwrap();
            assert!(matches!(&loaded.warnings[..], [only] if only.contains(NO_HTTP3)));
        }
    }

    #[test]
    fn a_servers_options_are_read() {
        let remote = |text: &str| match &service(&format!("nameserver: '{text}'")).general[..] {
            [NameServer::Remote(remote)] => remote.clone(),
            other => panic!("{other:?}"),
        };
        let bound = remote("203.0.113.53#tailscale0&ecs=192.0.2.9/24&ecs-override=true");
        assert_eq!(bound.interface.as_deref(), Some("tailscale0"));
        assert_eq!(bound.via, Some(Target::Direct));
        assert_eq!(bound.client_subnet, "192.0.2.0/24".parse().ok());
        let ruled = remote("https://me:p%40ss@dns.example/q#RULES&h3&disable-ipv6=true");
        assert!(ruled.follows_rules && ruled.via.is_none());
        assert_eq!(ruled.credentials.as_deref(), Some("me:p@ss"));
        assert_eq!(ruled.disabled_types, [28]);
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
