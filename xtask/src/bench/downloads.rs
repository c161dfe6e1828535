//! What a first boot costs behind a censor, when every file has yet to be downloaded.

use std::fmt::Write;
use std::fs;
use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::results::{Measure, Readings, Target};
use super::{Contender, Stage};
use crate::lab::{Household, RESOLVER, Website, config, tools, wait_within};
use crate::publish::real;

const SPLIT_ROUTING: &str = "'GEOSITE,category-ads-all,REJECT', 'GEOSITE,geolocation-!cn,g', \
    'GEOSITE,cn,DIRECT', 'GEOIP,CN,DIRECT'";
const LARGEST_LIST: usize = 32 << 20;
const PREFIXES: u32 = 500_000;

/// One first boot.
struct Case<'a> {
    title: &'static str,
    target: Target,
    /// More of the config, and the rules before `MATCH`.
    keys: &'a str,
    rules: &'a str,
    /// An address or a name, and the start of the rule that it must meet afterwards.
    probe: (&'a str, &'a str),
}

pub fn first_boot(stage: &Stage, who: Contender) -> Result<Readings> {
    if who != Contender::Ours {
        return Ok(Vec::new());
    }
    let list = |behavior: &str| {
        let source = format!("type: http, url: 'https://github.com/{behavior}'");
        format!("rule-providers: {{l: {{behavior: {behavior}, {source}}}}}")
    };
    let cases = [
        Case {
            title: "First boot with no lists: peak memory, MiB",
            target: Target::None,
            keys: "",
            rules: "'DST-PORT,25,REJECT'",
            probe: ("1.2.4.8", "MATCH"),
        },
        Case {
            title: "First boot with geosite.dat and geoip.dat: peak memory, MiB",
            target: Target::AtMost(24.0),
            keys: "geodata-mode: true",
            rules: SPLIT_ROUTING,
            probe: ("1.2.4.8", "GEOIP"),
        },
        Case {
            title: "First boot with geosite.dat and Country.mmdb: peak memory, MiB",
            target: Target::AtMost(24.0),
            keys: "",
            rules: SPLIT_ROUTING,
            probe: ("1.2.4.8", "GEOIP"),
        },
        Case {
            title: "First boot with those and ASN.mmdb: peak memory, MiB",
            target: Target::AtMost(24.0),
            keys: "",
            rules: &format!("'IP-ASN,15169,g', {SPLIT_ROUTING}"),
            probe: ("8.8.8.8", "IP-ASN"),
        },
        Case {
            title: "First boot with a list of 32 MiB: peak memory, MiB",
            target: Target::None,
            keys: &list("domain"),
            rules: "'RULE-SET,l,REJECT'",
            probe: ("www.site-1000000.example", "RULE-SET"),
        },
        Case {
            title: "First boot with 500,000 prefixes: peak memory, MiB",
            target: Target::None,
            keys: &list("ipcidr"),
            rules: "'IP-CIDR,198.51.100.0/24,REJECT', 'RULE-SET,l,DIRECT'",
            probe: ("16.0.2.1", "RULE-SET"),
        },
    ];
    let reading = |case: &Case<'_>| Ok((Measure::new(case.title, case.target), peak(stage, case)?));
    cases.iter().map(reading).collect()
}

fn peak(stage: &Stage, case: &Case<'_>) -> Result<f64> {
    let home = Household::new();
    publish(&home.blocked_site("github.com"))?;
    let Case { keys, rules, .. } = case;
    let rest = format!(
        "{keys}
dns: {{enable: true, enhanced-mode: fake-ip, nameserver: [{}]}}
proxy-providers: {{sub: {{type: http, url: 'https://provider.example.com/subscribe'}}}}
proxy-groups: [{{name: g, type: url-test, use: [sub]}}]
rules: [{rules}, 'MATCH,g']",
        RESOLVER.v4
    );
    let gateway = home.start_gateway_from(&stage.binary, &config(&[], &rest));
    wait_within(Duration::from_mins(3), "every list to arrive", || {
        sleep(Duration::from_millis(250));
        let status = gateway.status();
        let is_in = |list: &Value| list["missing"] == false && list["updating"] == false;
        (status["lists"].as_array()).is_some_and(|lists| lists.iter().all(is_in))
    });
    let peak = real(gateway.peak_rss_kib()) / 1024.0;
    let (destination, kind) = case.probe;
    let found: Value = serde_json::from_str(&gateway.cli(&["explain", "--json", destination])?)?;
    let rule = found["rule"].as_str().unwrap_or_default();
    ensure!(rule.starts_with(kind), "{destination} meets {rule}");
    gateway.stop();
    Ok(peak)
}

/// The real geodata under the names of the default source, and two lists.
fn publish(site: &Website) -> Result<()> {
    for (name, path) in [
        ("geosite.dat", tools::geosite()),
        ("geoip.dat", tools::geoip()),
        ("geoip.metadb", tools::country_mmdb()),
        ("GeoLite2-ASN.mmdb", tools::asn_mmdb()),
    ] {
        site.put(name, fs::read(path)?);
    }
    let (mut names, mut prefixes) = (String::new(), String::new());
    for index in (1_000_000..).take(LARGEST_LIST / "+.site-1000000.example\n".len()) {
        writeln!(names, "+.site-{index}.example")?;
    }
    // With gaps, so that no two merge.
    for index in 0..PREFIXES {
        writeln!(prefixes, "{}/24", Ipv4Addr::from((16 << 24) + (index << 9)))?;
    }
    site.put("domain", names);
    site.put("ipcidr", prefixes);
    Ok(())
}
