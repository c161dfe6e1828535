//! Keys and values, with a record of which keys were asked for.

use std::collections::HashSet;

use super::document::{MERGE, Value};
use super::error::Error;
use super::warnings::{Rank, Warning};
use super::words::{closest, quote};

/// Keys whose misspelling cannot change where traffic goes, or who may read it.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "log-level", "udp-timeout", "icon", "hidden", "interval", "timeout", "lazy", "tolerance",
    "max-failed-times", "size-limit", "format", "idle-session-check-interval",
    "idle-session-timeout", "min-idle-session", "max-sessions", "client-metadata",
    "client-fingerprint", "tfo", "mptcp", "up", "down", "udp-over-tcp", "cache-max-size",
    "external-ui", "external-ui-url", "external-ui-name", "allow-private-network",
];
/// Sections that would be lost if they were indented under another by accident.
#[rustfmt::skip]
const TOP_LEVEL: &[&str] = &[
    "lan", "on-failure", "proxies", "proxy-providers", "proxy-groups", "rules", "rule-providers",
    "sub-rules",
];

pub struct Table<'a> {
    value: Value<'a>,
    entries: Vec<Entry<'a>>,
    known: Vec<&'static str>,
    /// Keys whose values were bad.
    failed: Vec<(&'static str, Error)>,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    name: &'a str,
    key: Value<'a>,
    value: Value<'a>,
}

/// A key that no getter asked for.
pub struct Unknown<'a> {
    entry: Entry<'a>,
    /// The key that it resembles, if the table lacks that one.
    pub suggestion: Option<&'static str>,
    /// It follows another entry on the same line.
    is_inline: bool,
}

impl<'a> Value<'a> {
    pub fn table(self) -> Result<Table<'a>, Error> {
        let mut entries = Vec::new();
        collect(self, &mut entries, &mut HashSet::new())?;
        Ok(Table {
            value: self,
            entries,
            known: Vec::new(),
            failed: Vec::new(),
        })
    }
}

impl<'a> Table<'a> {
    /// The value of `key`, unless it is absent or left empty.
    pub fn get(&mut self, key: &'static str) -> Option<Value<'a>> {
        self.get_verbatim(key).filter(|value| !value.is_null())
    }

    /// Like [`Self::get`], for text in which `null` and `~` stand for themselves.
    pub fn get_verbatim(&mut self, key: &'static str) -> Option<Value<'a>> {
        self.known.push(key);
        let entry = self.entries.iter().find(|entry| entry.name == key);
        entry.map(|entry| entry.value)
    }

    /// The value of `key` passed through a getter: `table.read("udp", Value::boolean)?`.
    /// See [`Value::recover`] for one that fails.
    pub fn read<T>(
        &mut self,
        key: &'static str,
        getter: impl FnOnce(Value<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let Some(outcome) = self.get(key).map(getter) else {
            return Ok(None);
        };
        if let Err(error) = &outcome {
            self.failed.push((key, error.clone()));
        }
        self.value.recover(outcome)
    }

    /// See [`Value::note`].
    pub fn note(&self, error: Error) -> Result<(), Error> {
        self.value.note(error)
    }

    pub fn require(&mut self, key: &'static str) -> Result<Value<'a>, Error> {
        self.get(key).ok_or_else(|| self.missing(key))
    }

    /// Why the value of `key` was refused, if it was.
    pub fn failure(&self, key: &str) -> Option<&Error> {
        let found = self.failed.iter().find(|(failed, _)| *failed == key);
        found.map(|(_, error)| error)
    }

    /// The error for an absent key, which points at its misspelling if there is one.
    pub fn missing(&self, key: &'static str) -> Error {
        if let Some(error) = self.failure(key) {
            return error.clone();
        }
        let misspelt = self.unknown().find(|u| u.suggestion == Some(key));
        match misspelt {
            Some(unknown) => unknown.error(),
            None => self.value.error(format!("`{key}` is missing")),
        }
    }

    /// Every entry in the file's order, for tables whose keys the user chooses.
    pub fn entries(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> + '_ {
        self.entries.iter().map(|entry| (entry.name, entry.value))
    }

    pub fn unknown(&self) -> impl Iterator<Item = Unknown<'a>> + '_ {
        let is_absent = |key: &&str| self.entries.iter().all(|entry| entry.name != *key);
        let absent: Vec<_> = self.known.iter().copied().filter(is_absent).collect();
        let entries = self.entries.iter().enumerate();
        let unknown = entries.filter(|(_, entry)| !self.known.contains(&entry.name));
        unknown.map(move |(index, entry)| Unknown {
            entry: *entry,
            // Two letters are too few to resemble anything.
            suggestion: closest(entry.name, absent.iter().copied())
                .filter(|_| entry.name.len() > 2),
            is_inline: index > 0 && self.entries[index - 1].value.line() == entry.key.line(),
        })
    }

    /// Reports each key that no getter asked for.
    pub fn finish(self) -> Result<(), Error> {
        self.unknown().try_for_each(|key| key.report())
    }
}

impl<'a> Unknown<'a> {
    pub fn name(&self) -> &'a str {
        self.entry.name
    }

    /// Files keep their anchors under keys of their own choosing.
    pub fn holds_anchors(&self) -> bool {
        self.entry.key.has_anchor(self.entry.value)
    }

    /// An error if the key looks like a mistake that would change where traffic goes, else a warning.
    pub fn report(&self) -> Result<(), Error> {
        let Entry { name, key, .. } = self.entry;
        let is_misspelt = self.suggestion.is_some_and(|it| !HARMLESS.contains(&it));
        if is_misspelt || self.is_fragment() || TOP_LEVEL.contains(&name) {
            return key.note(self.error());
        }
        if !name.starts_with("x-") {
            self.ignore();
        }
        Ok(())
    }

    /// Warns that the key has no effect.
    pub fn ignore(&self) {
        let Entry { name, key, .. } = self.entry;
        // The line tells the entries of a list apart, and is the same for all that merge an anchor.
        let line = key.line().map(|line| format!(" (line {line})"));
        let subject = format!("{name}{}", line.unwrap_or_default());
        let message = match self.suggestion {
            Some(known) => format!("these keys have no effect, but `{known}` would"),
            None => "these keys are unknown, and have no effect".into(),
        };
        key.warn(Warning::new(Rank::Notice, message).about(&subject));
    }

    pub fn error(&self) -> Error {
        let Entry { name, key, .. } = self.entry;
        if self.is_fragment() && self.suggestion.is_none() {
            let error = key.error("unknown key with no value");
            return error.fix("put a space after each colon, and quote values that hold a comma");
        }
        let error = key.error(format!("unknown key {}", quote(name)));
        match self.suggestion {
            _ if TOP_LEVEL.contains(&name) => {
                error.fix("it is a top-level key, so do not indent it")
            }
            Some(known) => error.fix(format!("did you mean `{known}`?")),
            None => error.fix("check its spelling and indentation, or remove it"),
        }
    }

    /// In `{password: a,b}` and in `{port:443}`, a part of a value turns up as a key with no value.
    fn is_fragment(&self) -> bool {
        let Entry { name, value, .. } = self.entry;
        value.is_null() && value.scalar().is_empty() && (self.is_inline || name.contains(':'))
    }
}

/// A table's own keys win over merged ones, and earlier merges over later ones.
fn collect<'a>(
    table: Value<'a>,
    entries: &mut Vec<Entry<'a>>,
    taken: &mut HashSet<&'a str>,
) -> Result<(), Error> {
    if !table.is_table() && !table.is_null() {
        let error = table.error("expected `key: value` entries");
        return Err(error.fix("check the indentation, and put a space after each colon"));
    }
    let mut own = HashSet::new();
    let mut merges = Vec::new();
    let mut children = table.children();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        let name = key.text()?.trim();
        if name == MERGE {
            merges.push(value);
        } else if !own.insert(name) {
            let error = key.error(format!("{} appears twice", quote(name)));
            return Err(error.fix("join the two, or remove one"));
        } else if taken.insert(name) {
            entries.push(Entry { name, key, value });
        }
    }
    for merge in merges {
        if merge.is_list() {
            merge
                .children()
                .try_for_each(|each| collect(each, entries, taken))?;
        } else {
            collect(merge, entries, taken)?;
        }
    }
    Ok(())
}
