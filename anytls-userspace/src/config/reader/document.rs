//! A YAML (or JSON) document as a tree whose values know their place.
//!
//! Scalars stay text until a getter asks for a type, so `007` is a fine password and `"443"` a fine
//! port. Getters never repeat a value in their errors, since it may be a secret.

use std::fmt::{Display, Write as _};
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use super::error::Error;
use super::words::{closest, quote};

pub(super) const MERGE: &str = "<<";

/// All values in one array, each followed by its descendants, with aliases expanded.
#[derive(Debug, Default)]
pub struct Document {
    pub(super) items: Vec<Item>,
    pub(super) scalars: String,
}

#[derive(Debug)]
pub(super) struct Item {
    pub(super) kind: Kind,
    /// Zero where unknown.
    pub(super) line: u32,
    /// The index after the last descendant. A table's children alternate between key and value.
    end: u32,
    text: Range<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Null,
    Scalar,
    List,
    Table,
}

impl Document {
    /// A flat table, so that settings from another syntax can share a section's reader.
    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut document = Self::default();
        document.push(Kind::Table);
        for text in pairs.into_iter().flat_map(<[&str; 2]>::from) {
            let index = document.push(Kind::Scalar);
            document.set_text(index, text);
        }
        document.close(0);
        document
    }

    pub fn root(&self) -> Value<'_> {
        Value {
            document: self,
            index: 0,
        }
    }

    pub(super) fn push(&mut self, kind: Kind) -> usize {
        let index = self.items.len();
        self.items.push(Item {
            kind,
            line: 0,
            end: narrow(index + 1),
            text: 0..0,
        });
        index
    }

    pub(super) fn close(&mut self, index: usize) {
        self.items[index].end = narrow(self.items.len());
    }

    pub(super) fn set_text(&mut self, index: usize, text: &str) {
        let start = narrow(self.scalars.len());
        self.scalars.push_str(text);
        self.items[index].text = start..narrow(self.scalars.len());
    }
}

/// The limits on a document keep every index far below the cap.
pub(super) fn narrow(index: usize) -> u32 {
    u32::try_from(index).unwrap_or(u32::MAX)
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    document: &'a Document,
    index: usize,
}

impl<'a> Value<'a> {
    pub fn is_table(self) -> bool {
        self.item().kind == Kind::Table
    }

    pub fn is_list(self) -> bool {
        self.item().kind == Kind::List
    }

    pub fn is_null(self) -> bool {
        self.item().kind == Kind::Null
    }

    /// The scalar exactly as typed.
    pub fn text(self) -> Result<&'a str, Error> {
        let Range { start, end } = self.item().text;
        match self.item().kind {
            Kind::Null | Kind::Scalar => Ok(&self.document.scalars[start as usize..end as usize]),
            Kind::List | Kind::Table => Err(self
                .error("expected a single value")
                .fix("put it in quotes if it holds `: `, brackets or braces")),
        }
    }

    /// The scalar without surrounding space, which must leave something.
    pub fn word(self) -> Result<&'a str, Error> {
        match self.text()?.trim() {
            "" => Err(self.error("is empty")),
            word => Ok(word),
        }
    }

    pub fn boolean(self) -> Result<bool, Error> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(self.error("expected `true` or `false`")),
        }
    }

    /// A decimal or `0x` number within `range`.
    pub fn number<T>(self, range: RangeInclusive<T>) -> Result<T, Error>
    where
        T: TryFrom<u64> + PartialOrd + Display,
    {
        let text = self.text()?.trim();
        let number = match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.strip_suffix(".0").unwrap_or(text).parse(),
        };
        let number = number.ok().and_then(|number| T::try_from(number).ok());
        number.filter(|n| range.contains(n)).ok_or_else(|| {
            let (low, high) = (range.start(), range.end());
            self.error(format!("expected a whole number from {low} to {high}"))
        })
    }

    /// Seconds, or a number with the unit `s`, `m`, `h` or `d`, as in `1m30s`.
    pub fn seconds(self, range: RangeInclusive<u64>) -> Result<Duration, Error> {
        let seconds = parse_seconds(self.text()?.trim()).filter(|n| range.contains(n));
        seconds.map(Duration::from_secs).ok_or_else(|| {
            let (low, high) = (range.start(), range.end());
            self.error(format!("expected a number of seconds from {low} to {high}"))
        })
    }

    /// One of some words, in any case.
    pub fn choice<T: Copy>(self, choices: &[(&str, T)]) -> Result<T, Error> {
        let word = self.text()?.trim();
        let found = choices.iter().find(|(n, _)| n.eq_ignore_ascii_case(word));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            let error = self.error(format!("expected one of {}", names.join(", ")));
            match closest(word, names) {
                Some(name) => error.fix(format!("did you mean `{name}`?")),
                None => error,
            }
        })
    }

    /// The entries that are not empty. A lone scalar counts as a list of one.
    pub fn list(self) -> Result<impl Iterator<Item = Self>, Error> {
        if self.is_table() {
            let error = self.error("expected a list");
            return Err(error.fix("start each entry with `- `"));
        }
        let lone = (!self.is_list()).then_some(self);
        let entries = lone.into_iter().chain(self.children());
        Ok(entries.filter(|entry| !entry.is_null()))
    }

    pub fn line(self) -> Option<u32> {
        Some(self.item().line).filter(|line| *line != 0)
    }

    pub fn error(self, cause: impl Into<String>) -> Error {
        self.place(Error::new(cause))
    }

    /// Gives `error` this value's line and key.
    pub fn place(self, error: Error) -> Error {
        error.at(self.line(), self.path())
    }

    /// Such as `proxies[2].port`, counting from 1.
    fn path(self) -> String {
        let mut path = String::new();
        let mut parent = self.document.root();
        let mut key = "";
        'descend: while parent.index != self.index {
            for (position, child) in parent.children().enumerate() {
                let is_key = parent.is_table() && position % 2 == 0;
                if self.index >= child.item().end as usize {
                    key = child.text().unwrap_or_default();
                    continue;
                }
                if is_key {
                    break;
                } else if parent.is_list() {
                    let _ = write!(path, "[{}]", position + 1);
                } else if key != MERGE {
                    let dot = if path.is_empty() { "" } else { "." };
                    let _ = write!(path, "{dot}{}", quote(key).trim_matches('`'));
                }
                parent = child;
                continue 'descend;
            }
            break;
        }
        path
    }

    pub(super) fn children(self) -> impl Iterator<Item = Self> {
        let within =
            move |index| (index < self.item().end as usize).then_some(Self { index, ..self });
        std::iter::successors(within(self.index + 1), move |child| {
            within(child.item().end as usize)
        })
    }

    fn item(self) -> &'a Item {
        &self.document.items[self.index]
    }
}

fn parse_seconds(text: &str) -> Option<u64> {
    if let Ok(seconds) = text.parse() {
        return Some(seconds);
    }
    let mut total = None;
    for part in text.split_inclusive(|c: char| !c.is_ascii_digit()) {
        let (count, unit) = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)]
            .into_iter()
            .find_map(|(suffix, unit)| Some((part.strip_suffix(suffix)?, unit)))?;
        let seconds = count.parse::<u64>().ok()?.checked_mul(unit)?;
        total = Some(seconds.checked_add(total.unwrap_or(0))?);
    }
    total
}
