//! `rules` and `sub-rules`, read into one list in which each `SUB-RULE` is written out.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::condition::{Condition, Parts};
use super::reader::{Error, Rank, Table, Value, Warning, Warnings, closest, quote};
use super::rule::{Rule, SubRule};
use super::target::{ExitNames, GLOBAL, Target};

const MAX_DEPTH: usize = 16;
/// The text of all sub-rules, counted each time that a `SUB-RULE` leads to them.
const MAX_WRITTEN_OUT: usize = 4 << 20;
/// What a rule takes besides its text.
const RULE_BYTES: usize = 64;
/// Each of these has to be tested for every later rule of its `SUB-RULE`.
const MAX_PASSING: usize = 256;

/// What a rule may refer to.
pub(super) struct RuleReader<'a> {
    pub exits: &'a ExitNames,
    pub providers: BTreeSet<&'a str>,
    pub interfaces: &'a [String],
    pub warnings: &'a mut Warnings,
}

/// One line of `rules` or of `sub-rules`.
struct Entry<'a> {
    value: Value<'a>,
    text: &'a str,
    number: usize,
    kind: &'static str,
    payload: &'a str,
    condition: Condition,
    action: Action<'a>,
}

enum Action<'a> {
    Send(Target),
    /// The name of a list under `sub-rules`.
    Enter(&'a str),
}

struct Expansion<'a> {
    lists: HashMap<&'a str, Vec<Entry<'a>>>,
    written_out: usize,
}

impl RuleReader<'_> {
    /// The last rule matches everything.
    pub fn read<'v>(
        &mut self,
        section: Option<Value<'v>>,
        sub_rules: Option<Value<'v>>,
    ) -> Result<Vec<Rule>, Error> {
        let mut lists = HashMap::new();
        let sub_rules = sub_rules.map(Value::table).transpose()?;
        for (name, list) in sub_rules.iter().flat_map(Table::entries) {
            let entries = list.recover(self.entries(Some(list)))?;
            lists.insert(name, entries.unwrap_or_default());
        }
        let expansion = &mut Expansion {
            lists,
            written_out: 0,
        };
        let entries = self.entries(section)?;
        let last_number = entries.last().map(|entry| entry.number);
        let (mut rules, mut is_complete) = (Vec::new(), false);
        for entry in entries {
            if is_complete {
                let message = "these rules come after MATCH, so they never apply";
                self.warn(Rank::Traffic, message, entry.text);
            } else if let Action::Send(target) = &entry.action {
                is_complete = entry.kind == "MATCH" && !self.exits.may_pass(target);
                rules.push(entry.rule(target, entry.number, None));
            } else {
                let inner = entry.value.recover(self.sub_rules(&entry, expansion))?;
                rules.extend(inner.into_iter().flatten());
            }
        }
        if is_complete {
            return Ok(rules);
        }
        let mut target = Target::Direct;
        if last_number.is_none() {
            target = self.exits.default.clone().map_or(target, Target::Proxy);
        } else if !rules.iter().any(|rule| rule.kind == "MATCH") {
            let message = "the rules do not end in MATCH, so whatever they miss goes DIRECT";
            self.warnings.add(Warning::new(Rank::Traffic, message));
        }
        rules.push(Rule {
            kind: "MATCH",
            payload: "".into(),
            condition: Condition::ALWAYS,
            target,
            number: last_number.unwrap_or(0) + 1,
            line: None,
            within: None,
        });
        Ok(rules)
    }

    fn sub_rules(
        &self,
        entry: &Entry<'_>,
        expansion: &mut Expansion<'_>,
    ) -> Result<Vec<Rule>, Error> {
        let mut rules = Vec::new();
        let Expansion { lists, written_out } = expansion;
        write_out(entry, entry.number, None, lists, written_out, &mut rules)?;
        let mut passing = rules.iter().filter(|it| self.exits.may_pass(&it.target));
        if passing.nth(MAX_PASSING).is_some() {
            let error = Error::new(format!("more than {MAX_PASSING} of its rules may PASS"));
            return Err(entry.blame(error.fix("put them in a rule provider")));
        }
        Ok(rules)
    }

    fn entries<'v>(&mut self, list: Option<Value<'v>>) -> Result<Vec<Entry<'v>>, Error> {
        let mut entries = Vec::new();
        let values = list.map(Value::list).transpose()?.into_iter().flatten();
        for (number, value) in (1..).zip(values) {
            let Some(text) = value.recover(value.word())? else {
                continue;
            };
            match self.entry(value, text, number) {
                Ok(entry) => entries.extend(entry),
                Err(error) if error.is_unsupported() => {
                    let message =
                        "these rules are not supported, so their flows go on to later ones";
                    self.warn(Rank::Traffic, message, text);
                }
                Err(error) => value.note(blame(value, text, error))?,
            }
        }
        Ok(entries)
    }

    /// `None` for a rule that no flow can match.
    fn entry<'v>(
        &mut self,
        value: Value<'v>,
        text: &'v str,
        number: usize,
    ) -> Result<Option<Entry<'v>>, Error> {
        let parts = Parts::split(text, true)?;
        let action = match parts.target {
            name if parts.kind == "SUB-RULE" => Action::Enter(name),
            GLOBAL => Action::Send(Target::Proxy(GLOBAL.into())),
            name => Action::Send(self.exits.target(name)?),
        };
        let condition = match parts.condition(0) {
            // mihomo takes any text for a name.
            Err(_) if parts.kind.starts_with("DOMAIN") && parts.kind != "DOMAIN-REGEX" => {
                let message = "these rules hold no valid host name, so they never match";
                self.warn(Rank::Traffic, message, text);
                return Ok(None);
            }
            condition => condition?,
        };
        if parts.has_unknown_option {
            let message = "these rules end in an option that has no effect";
            self.warn(Rank::Notice, message, text);
        }
        self.check_references(&condition, text)?;
        Ok(Some(Entry {
            value,
            text,
            number,
            kind: parts.kind,
            payload: parts.payload,
            condition,
            action,
        }))
    }

    fn check_references(&mut self, condition: &Condition, text: &str) -> Result<(), Error> {
        let mut undefined = None;
        condition.walk(&mut |part| match part {
            Condition::RuleSet(name) if !self.providers.contains(&**name) => undefined = Some(name),
            Condition::Interface(name) if !self.interfaces.iter().any(|it| it == &**name) => {
                let message = "IN-NAME never matches these, as `lan` does not list them";
                self.warn(Rank::Traffic, message, name);
            }
            _ if *part == Condition::NEVER => {
                let message = "a router sees no processes, so these rules never match one";
                self.warn(Rank::Notice, message, text);
            }
            _ => {}
        });
        let Some(name) = undefined else {
            return Ok(());
        };
        let error = Error::new(format!("no rule provider is named {}", quote(name)));
        Err(match closest(name, self.providers.iter().copied()) {
            Some(name) => error.fix(format!("did you mean {}?", quote(name))),
            None => error.fix("add it under `rule-providers`"),
        })
    }

    fn warn(&mut self, rank: Rank, message: &str, subject: &str) {
        (self.warnings).add(Warning::new(rank, message).about(subject));
    }
}

/// Adds the rules that `entry` stands for. `number` is that of the outermost `SUB-RULE`.
fn write_out(
    entry: &Entry<'_>,
    number: usize,
    within: Option<&Arc<SubRule>>,
    lists: &HashMap<&str, Vec<Entry<'_>>>,
    written_out: &mut usize,
    rules: &mut Vec<Rule>,
) -> Result<(), Error> {
    let outer = || within.into_iter().flat_map(|it| it.and_outer());
    let outer_text: usize = outer().map(|it| it.payload.len()).sum();
    *written_out = written_out.saturating_add(RULE_BYTES + entry.text.len() + outer_text);
    if *written_out > MAX_WRITTEN_OUT {
        let most = MAX_WRITTEN_OUT >> 20;
        let error = Error::new(format!(
            "the sub-rules take more than {most} MiB once written out"
        ));
        return Err(error.fix("use each list of them in fewer places, or use rule providers"));
    }
    let name = match entry.action {
        Action::Enter(name) => name,
        Action::Send(ref target) => {
            rules.push(entry.rule(target, number, within));
            return Ok(());
        }
    };
    let refuse = |cause: String| Err(entry.blame(Error::new(cause)));
    let Some(list) = lists.get(name) else {
        return refuse(format!("`sub-rules` has no list named {}", quote(name)));
    };
    if outer().any(|it| &*it.name == name) {
        return refuse(format!("{} leads back to itself", quote(name)));
    }
    if outer().count() == MAX_DEPTH {
        return refuse(format!("sub-rules are nested more than {MAX_DEPTH} deep"));
    }
    let sub_rule = Arc::new(SubRule {
        payload: entry.payload.into(),
        name: name.into(),
        condition: entry.condition.clone(),
        outer: within.cloned(),
    });
    (list.iter())
        .try_for_each(|it| write_out(it, number, Some(&sub_rule), lists, written_out, rules))
}

impl Entry<'_> {
    fn rule(&self, target: &Target, number: usize, within: Option<&Arc<SubRule>>) -> Rule {
        Rule {
            kind: self.kind,
            payload: self.payload.into(),
            condition: self.condition.clone(),
            target: target.clone(),
            number,
            line: self.value.line(),
            within: within.cloned(),
        }
    }

    fn blame(&self, error: Error) -> Error {
        blame(self.value, self.text, error)
    }
}

fn blame(value: Value<'_>, text: &str, error: Error) -> Error {
    value.place(error.prefixed(&format!("{}: ", quote(text))))
}
