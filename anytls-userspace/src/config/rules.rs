//! `rules`, and the other top-level keys that decide where a flow goes.

use std::path::Path;
use std::sync::Arc;

use super::condition::Parts;
use super::reader::{Table, Value};
use super::{
    Condition, Error, Geodata, Lan, Mode, Rule, RuleProvider, Target, Warnings, closest, quote,
    rule_providers,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    /// Never empty: the last rule matches everything.
    pub list: Arc<[Rule]>,
    pub providers: Vec<RuleProvider>,
    pub geodata: Geodata,
    pub mode: Mode,
    /// Where everything goes in [`Mode::Global`].
    pub global: Target,
    /// Whether web flows to addresses that no DNS answer has named go to the daemon.
    pub sniff_unknown: Option<bool>,
}

impl Rules {
    pub fn provider(&self, name: &str) -> Option<&RuleProvider> {
        self.providers.iter().find(|it| &*it.name == name)
    }
}

/// The keys, fetched before the names that they refer to are known.
pub(super) struct Sections<'a> {
    rules: Option<Value<'a>>,
    providers: Option<Value<'a>>,
    geodata: Geodata,
    mode: Mode,
    sniff_unknown: Option<bool>,
}

impl<'a> Sections<'a> {
    pub fn take(top: &mut Table<'a>, base_dir: &Path) -> Result<Self, Error> {
        let mode = top.read("mode", |value| value.choice(&Mode::NAMES))?;
        Ok(Self {
            rules: top.get("rules"),
            providers: top.get("rule-providers"),
            geodata: Geodata::read(top, base_dir)?,
            mode: mode.unwrap_or_default(),
            sniff_unknown: top.read("sniff-unknown", Value::boolean)?,
        })
    }

    /// `proxies` holds every name that a rule may send flows to. Without rules, the first gets all.
    pub fn read(
        self,
        proxies: &[Arc<str>],
        lan: Option<&Lan>,
        base_dir: &Path,
        warnings: &mut Warnings,
    ) -> Result<Rules, Error> {
        let providers = match self.providers {
            Some(section) => rule_providers::read(section, base_dir, proxies, warnings)?,
            None => Vec::new(),
        };
        let names = Names {
            proxies,
            providers: &providers,
            interfaces: lan.map_or(&[], |lan| &lan.interfaces),
        };
        let list = list(self.rules, &names, warnings)?;
        Ok(Rules {
            global: global(&list, proxies),
            list: list.into(),
            providers,
            geodata: self.geodata,
            mode: self.mode,
            sniff_unknown: self.sniff_unknown,
        })
    }
}

/// What a rule may refer to.
struct Names<'a> {
    proxies: &'a [Arc<str>],
    providers: &'a [RuleProvider],
    interfaces: &'a [String],
}

fn list(
    section: Option<Value<'_>>,
    names: &Names<'_>,
    warnings: &mut Warnings,
) -> Result<Vec<Rule>, Error> {
    let ends_in_match = |rules: &[Rule]| rules.last().is_some_and(|rule| rule.kind == "MATCH");
    let mut rules = Vec::new();
    for entry in section.map(Value::list).transpose()?.into_iter().flatten() {
        let text = entry.word()?;
        let rule = match parse(text, entry.line(), names, warnings) {
            Ok(rule) => rule,
            Err(error) if error.is_unsupported() => {
                warnings.about(
                    text,
                    &format!("{}, so these rules are left out", error.cause()),
                );
                continue;
            }
            Err(error) => {
                let error = entry.place(error.prefixed(&format!("{}: ", quote(text))));
                entry.note(error)?;
                continue;
            }
        };
        if ends_in_match(&rules) {
            warnings.about(text, "these rules come after MATCH, so they never apply");
        } else {
            rules.push(rule);
        }
    }
    if !ends_in_match(&rules) {
        let target = if rules.is_empty() {
            (names.proxies.first().cloned()).map_or(Target::Direct, Target::Proxy)
        } else {
            warnings.push("the rules do not end in MATCH, so whatever they miss goes DIRECT");
            Target::Direct
        };
        rules.push(Rule {
            kind: "MATCH",
            payload: "".into(),
            condition: Condition::ALWAYS,
            target,
            line: None,
        });
    }
    Ok(rules)
}

fn parse(
    text: &str,
    line: Option<u32>,
    names: &Names<'_>,
    warnings: &mut Warnings,
) -> Result<Rule, Error> {
    let parts = Parts::split(text, true)?;
    let condition = parts.condition(0)?;
    let providers = || names.providers.iter().map(|provider| &*provider.name);
    let mut undefined = None;
    condition.walk(&mut |part| match part {
        Condition::RuleSet(name) if !providers().any(|known| known == &**name) => {
            undefined = Some(name);
        }
        Condition::Interface(name) if !names.interfaces.iter().any(|known| known == &**name) => {
            warnings.about(
                name,
                "IN-NAME never matches these, as `lan` does not list them",
            );
        }
        _ if *part == Condition::NEVER => {
            warnings.about(
                text,
                "a router sees no processes, so these rules never match one",
            );
        }
        _ => {}
    });
    if let Some(name) = undefined {
        let error = Error::new(format!("no rule provider is named {}", quote(name)));
        return Err(match closest(name, providers()) {
            Some(name) => error.fix(format!("did you mean {}?", quote(name))),
            None => error.fix("add it under `rule-providers`"),
        });
    }
    Ok(Rule {
        kind: parts.kind,
        payload: parts.payload.into(),
        condition,
        target: target(parts.target, names.proxies)?,
        line,
    })
}

pub(super) fn target(name: &str, proxies: &[Arc<str>]) -> Result<Target, Error> {
    if let Some(proxy) = proxies.iter().find(|proxy| ***proxy == *name) {
        return Ok(Target::Proxy(proxy.clone()));
    }
    Target::built_in(name).ok_or_else(|| {
        let error = Error::new(format!("no node or group is named {}", quote(name)));
        let names = proxies.iter().map(AsRef::as_ref);
        match closest(name, names.chain(["DIRECT", "REJECT", "REJECT-DROP"])) {
            Some(name) => error.fix(format!("did you mean {}?", quote(name))),
            None => error.fix("use a name that the file defines, DIRECT or REJECT"),
        }
    })
}

/// The group `GLOBAL`, else the proxy of the last rule that has one, else the first proxy.
fn global(rules: &[Rule], proxies: &[Arc<str>]) -> Target {
    let named = proxies.iter().find(|name| &***name == "GLOBAL");
    let last = rules.iter().rev().find_map(|rule| match &rule.target {
        Target::Proxy(name) => Some(name),
        _ => None,
    });
    let chosen = named.or(last).or(proxies.first());
    chosen.cloned().map_or(Target::Direct, Target::Proxy)
}
