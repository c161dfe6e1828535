//! Keys and values, with a record of which keys were asked for.

use std::collections::HashSet;

use super::document::{MERGE, Value};
use super::error::Error;
use super::words::{closest, quote};

pub struct Table<'a> {
    value: Value<'a>,
    entries: Vec<Entry<'a>>,
    known: Vec<&'static str>,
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
    pub suggestion: Option<&'static str>,
}

impl<'a> Value<'a> {
    pub fn table(self) -> Result<Table<'a>, Error> {
        let mut entries = Vec::new();
        collect(self, &mut entries, &mut HashSet::new())?;
        Ok(Table {
            value: self,
            entries,
            known: Vec::new(),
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
    pub fn read<T>(
        &mut self,
        key: &'static str,
        getter: impl FnOnce(Value<'a>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.get(key).map(getter).transpose()
    }

    pub fn require(&mut self, key: &'static str) -> Result<Value<'a>, Error> {
        self.get(key).ok_or_else(|| self.missing(key))
    }

    /// The error for an absent key, which points at its misspelling if there is one.
    pub fn missing(&self, key: &'static str) -> Error {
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
        let entries = self.entries.iter();
        let unknown = entries.filter(|entry| !self.known.contains(&entry.name));
        unknown.map(|entry| Unknown {
            entry: *entry,
            suggestion: closest(entry.name, self.known.iter().copied()),
        })
    }

    /// Fails on the first key that no getter asked for.
    pub fn finish(self) -> Result<(), Error> {
        self.unknown().next().map_or(Ok(()), |key| Err(key.error()))
    }
}

impl<'a> Unknown<'a> {
    pub fn name(&self) -> &'a str {
        self.entry.name
    }

    pub fn error(&self) -> Error {
        let Entry { name, key, value } = self.entry;
        // In `{password: a,b}`, the end of the password turns up as a key with no value.
        if value.is_null() && self.suggestion.is_none() {
            let error = key.error("unknown key with no value");
            return error.fix("put a space after each colon, and quote values that hold a comma");
        }
        let error = key.error(format!("unknown key {}", quote(name)));
        match self.suggestion {
            Some(known) => error.fix(format!("did you mean `{known}`?")),
            None => error.fix("check its spelling and indentation, or remove it"),
        }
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
