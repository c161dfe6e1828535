//! The `rules` section.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::reader::Value;
use super::{Condition, Error, Rule, Target, Warnings, closest, quote};

/// `proxies` holds every name that a rule may send flows to. Without rules, the first gets all.
pub(super) fn read(
    section: Option<Value<'_>>,
    proxies: &[Arc<str>],
    warnings: &mut Warnings,
) -> Result<Vec<Rule>, Error> {
    let mut rules = Vec::new();
    for entry in section.map(Value::list).transpose()?.into_iter().flatten() {
        let text = entry.word()?;
        let rule = parse(text, proxies)
            .map_err(|error| entry.place(error.prefixed(&format!("{}: ", quote(text)))))?;
        if ends_in_match(&rules) {
            warnings.about(text, "these rules come after MATCH, so they never apply");
        } else {
            rules.push(rule);
        }
    }
    if !ends_in_match(&rules) {
        let target = if rules.is_empty() {
            (proxies.first().cloned()).map_or(Target::Direct, Target::Proxy)
        } else {
            warnings.push("the rules do not end in MATCH, so whatever they miss goes DIRECT");
            Target::Direct
        };
        let condition = Condition::Always;
        rules.push(Rule { condition, target });
    }
    Ok(rules)
}

fn ends_in_match(rules: &[Rule]) -> bool {
    (rules.last()).is_some_and(|rule| rule.condition == Condition::Always)
}

fn parse(text: &str, proxies: &[Arc<str>]) -> Result<Rule, Error> {
    let fields: Vec<_> = text.split(',').map(str::trim).collect();
    let (condition, name) = match (fields[0].to_ascii_uppercase().as_str(), &fields[1..]) {
        ("MATCH", [name]) => (Condition::Always, name),
        ("IP-CIDR" | "IP-CIDR6", [prefix, name] | [prefix, name, "no-resolve"]) => {
            let prefix = (prefix.parse::<IpNet>())
                .or_else(|_| prefix.parse::<IpAddr>().map(IpNet::from))
                .map_err(|_| Error::new("expected a prefix such as 203.0.113.0/24"))?;
            (Condition::Destination(prefix.trunc()), name)
        }
        _ => {
            return Err(Error::new(
                "expected `IP-CIDR,PREFIX,TARGET` or `MATCH,TARGET`",
            ));
        }
    };
    let target = target(name, proxies)?;
    Ok(Rule { condition, target })
}

fn target(name: &str, proxies: &[Arc<str>]) -> Result<Target, Error> {
    if let Some(proxy) = proxies.iter().find(|proxy| ***proxy == *name) {
        return Ok(Target::Proxy(proxy.clone()));
    }
    Target::built_in(name).ok_or_else(|| {
        let error = Error::new(format!("no node or group is named {}", quote(name)));
        let names = proxies.iter().map(AsRef::as_ref);
        match closest(name, names.chain(["DIRECT", "REJECT"])) {
            Some(name) => error.fix(format!("did you mean {}?", quote(name))),
            None => error.fix("use a name that the file defines, DIRECT or REJECT"),
        }
    })
}
