//! Random rules, each as text and as a plain closure that shares no code with the product.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use fastrand::Rng;
use ipnet::IpNet;

use crate::config::Network;
use crate::datapath::rig::Opening;

#[rustfmt::skip]
pub const NAMES: [&str; 7] = [
    "a.example", "x.a.example", "y.x.a.example", "ba.example", "shop.example", "ad1.b.example",
    "b.example",
];
const TARGETS: [&str; 8] = [
    "DIRECT",
    "REJECT",
    "REJECT-DROP",
    "a",
    "b",
    "g",
    "PASS",
    "PASS-RULE",
];
const PORTS: [u16; 8] = [0, 53, 79, 80, 443, 444, 65_534, 65_535];
const INTERFACES: [&str; 3] = ["lan0", "guest0", "other0"];

type Check = Box<dyn Fn(&Opening, Option<&str>) -> bool>;

pub struct Model {
    pub rules: Vec<String>,
    /// The `rule-providers` section.
    providers: String,
    sub_rules: String,
    entries: Vec<Entry>,
    /// How many rules there are with the sub-rules written out.
    count: usize,
    /// What the group `g` is set to, unless that is a node.
    pub selected: Option<&'static str>,
}

enum Entry {
    /// With its index among all rules.
    Rule(Check, usize, &'static str),
    SubRule(Check, Vec<Self>),
}

impl Model {
    pub fn new(random: &mut Rng) -> Self {
        let mut model = Self {
            rules: Vec::new(),
            providers: "rule-providers:\n".into(),
            sub_rules: "sub-rules:\n".into(),
            entries: Vec::new(),
            count: 0,
            selected: pick(
                random,
                &[None, Some("PASS"), Some("PASS-RULE"), Some("DIRECT")],
            ),
        };
        (model.rules, model.entries) = model.list(random, 16, 2);
        let target = pick(random, &TARGETS[..5]);
        model.rules.push(format!("MATCH,{target}"));
        let last = Entry::Rule(Box::new(|_, _| true), model.count, target);
        model.entries.push(last);
        model
    }

    /// What the rules refer to.
    pub fn sections(&self) -> String {
        let group =
            "proxy-groups: [{name: g, type: select, proxies: [a, PASS, PASS-RULE, DIRECT]}]";
        format!("{}{}{group}\n", self.providers, self.sub_rules)
    }

    /// The first rule that matches and passes nothing on, and its target.
    pub fn decide(&self, flow: &Opening, name: Option<&str>) -> (usize, &'static str) {
        let each = self.entries.iter();
        let mut matches = each.filter_map(|entry| self.outcome(entry, flow, name));
        matches.find(|(_, it)| self.exit(it) != "PASS").unwrap()
    }

    pub fn exit(&self, target: &'static str) -> &'static str {
        self.selected.filter(|_| target == "g").unwrap_or(target)
    }

    fn outcome(
        &self,
        entry: &Entry,
        flow: &Opening,
        name: Option<&str>,
    ) -> Option<(usize, &'static str)> {
        match entry {
            Entry::Rule(check, index, target) => {
                (check(flow, name) && self.exit(target) != "PASS-RULE").then_some((*index, *target))
            }
            Entry::SubRule(check, _) if !check(flow, name) => None,
            Entry::SubRule(_, list) => list.iter().find_map(|it| self.outcome(it, flow, name)),
        }
    }

    fn list(&mut self, random: &mut Rng, most: usize, depth: u8) -> (Vec<String>, Vec<Entry>) {
        let (mut texts, mut entries) = (Vec::new(), Vec::new());
        let mut target = pick(random, &TARGETS);
        for _ in 0..random.usize(..most) {
            let (text, check) = self.condition(random, 3, true);
            if depth > 0 && random.u8(..5) == 0 {
                let (inner, list) = self.list(random, 7, depth - 1);
                let name = self.sub_rules.len();
                self.sub_rules = format!("{} s{name}: {inner:?}\n", self.sub_rules);
                // Most conditions seldom hold, and the rules inside should be reached.
                texts.push(format!("SUB-RULE,(NOT,(({text}))),s{name}"));
                let negated = move |flow: &Opening, name: Option<&str>| !check(flow, name);
                entries.push(Entry::SubRule(Box::new(negated), list));
                continue;
            }
            let option = pick(random, &["", ",no-resolve"]);
            texts.push(format!("{text},{target}{option}"));
            entries.push(Entry::Rule(check, self.count, target));
            self.count += 1;
            if random.u8(..4) > 0 {
                target = pick(random, &TARGETS);
            }
        }
        (texts, entries)
    }

    fn condition(&mut self, random: &mut Rng, depth: u8, lists: bool) -> (String, Check) {
        if depth == 0 || random.u8(..3) > 0 {
            return simple(random);
        }
        let kinds = ["AND", "AND", "OR", "NOT", "RULE-SET"];
        let kind = pick(random, &kinds[..4 + usize::from(lists)]);
        let count = if kind == "NOT" { 1 } else { random.usize(1..4) };
        let (texts, checks): (Vec<_>, Vec<_>) = (0..count)
            .map(|_| self.condition(random, depth - 1, lists && kind != "RULE-SET"))
            .unzip();
        let text = if kind == "RULE-SET" {
            let (name, payload) = (self.providers.len(), texts.join("', '"));
            let list = format!("{{type: inline, behavior: classical, payload: ['{payload}']}}");
            self.providers = format!("{} l{name}: {list}\n", self.providers);
            format!("RULE-SET,l{name}")
        } else {
            format!("{kind},(({}))", texts.join("),("))
        };
        let check = move |flow: &Opening, name: Option<&str>| {
            let hits = checks.iter().filter(|check| check(flow, name)).count();
            match kind {
                "AND" => hits == count,
                "NOT" => hits == 0,
                _ => hits > 0,
            }
        };
        (text, Box::new(check))
    }
}

fn simple(random: &mut Rng) -> (String, Check) {
    fn on_flow(text: String, check: impl Fn(&Opening) -> bool + 'static) -> (String, Check) {
        (text, Box::new(move |flow, _| check(flow)))
    }
    fn on_name(text: String, check: impl Fn(&str) -> bool + 'static) -> (String, Check) {
        (text, Box::new(move |_, name| name.is_some_and(&check)))
    }

    let name = pick(random, &NAMES);
    let is_v4 = random.bool();
    let bits = random.u8(..=if is_v4 { 32 } else { 128 });
    let prefix = IpNet::new(address(random, is_v4), bits).unwrap();
    let (one, other) = (pick(random, &PORTS), pick(random, &PORTS));
    let (low, high, lone) = (one.min(other), one.max(other), pick(random, &PORTS));
    let is_listed = move |port| (low..=high).contains(&port) || port == lone;
    let (mac, interface) = (mac(random), pick(random, &INTERFACES));
    match random.u8(..16) {
        0 => on_name(format!("DOMAIN,{name}"), move |it| it == name),
        1 => on_name(format!("DOMAIN-SUFFIX,{name}"), move |it| {
            format!(".{it}").ends_with(&format!(".{name}"))
        }),
        2 => on_name("DOMAIN-KEYWORD,a.e".into(), |it| it.contains("a.e")),
        3 => on_name("DOMAIN-REGEX,^[xy]".into(), |it| it.starts_with(['x', 'y'])),
        4 => on_name("GEOSITE,shop".into(), |it| {
            it == "shop.example" || it == "b.example"
        }),
        5 => on_flow("GEOIP,near".into(), |flow| {
            let near = ["203.0.113.0/25", "2001:db8:f::/48"].map(|it| it.parse::<IpNet>().unwrap());
            near.iter().any(|it| it.contains(&flow.destination.ip()))
        }),
        6..=9 => on_flow(format!("IP-CIDR,{prefix}"), move |flow| {
            prefix.contains(&flow.destination.ip())
        }),
        10 => on_flow(format!("SRC-IP-CIDR,{prefix}"), move |flow| {
            prefix.contains(&flow.source.ip())
        }),
        11 => on_flow(format!("DST-PORT,{low}-{high}/{lone}"), move |flow| {
            is_listed(flow.destination.port())
        }),
        12 => on_flow(format!("SRC-PORT,{lone}/{low}-{high}"), move |flow| {
            is_listed(flow.source.port())
        }),
        13 => on_flow("NETWORK,udp".into(), |flow| flow.network == Network::Udp),
        14 => on_flow(format!("IN-NAME,{interface}"), move |flow| {
            flow.interface == interface
        }),
        _ => {
            let text = mac.map(|byte| format!("{byte:02x}")).join(":");
            on_flow(format!("SRC-MAC,{text}"), move |flow| flow.mac == mac)
        }
    }
}

pub fn opening(random: &mut Rng, destination: IpAddr) -> Opening {
    let source = address(random, destination.is_ipv4());
    Opening {
        network: pick(random, &[Network::Tcp, Network::Udp]),
        source: SocketAddr::new(source, pick(random, &PORTS)),
        destination: SocketAddr::new(destination, pick(random, &PORTS)),
        mac: mac(random),
        interface: pick(random, &INTERFACES),
    }
}

/// Near one of a few places, so that prefixes nest, touch, and reach the ends of each word.
pub fn address(random: &mut Rng, is_v4: bool) -> IpAddr {
    if is_v4 {
        let place = pick(random, &[0, u32::MAX, 0xcb00_7100, 0xcb00_717f]);
        let flip = u32::from(random.bool()) << random.u8(..32);
        return Ipv4Addr::from(place ^ flip).into();
    }
    let near = 0x2001_0db8_000f << 80;
    let place = pick(random, &[0, u128::MAX, near, near | (u128::MAX >> 48)]);
    Ipv6Addr::from(place ^ (u128::from(random.bool()) << random.u8(..128))).into()
}

fn mac(random: &mut Rng) -> [u8; 6] {
    let mut mac = [2, 0, 0x5e, 0, 0x53, 0xff];
    mac[random.usize(..6)] ^= 0x10;
    mac
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
