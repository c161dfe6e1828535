//! A YAML (or JSON) document as a tree whose values know their place.
//!
//! Scalars stay text until a getter asks for a type, so `007` is a fine password and `"443"` a fine
//! port. Getters never repeat a value in their errors, since it may be a secret.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt::{Display, Write as _};
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use super::error::Error;
use super::warnings::{Warning, Warnings};
use super::words::{closest, quote};

pub(super) const MERGE: &str = "<<";
/// Reading stops at this many.
const MAX_ERRORS: usize = 50;
/// Or at this many with their repeats, since making each may have taken a search.
const MAX_REPEATS: usize = 2000;

/// All values in one array, each followed by its descendants, with aliases expanded.
#[derive(Debug, Default)]
pub struct Document {
    pub(super) items: Vec<Item>,
    pub(super) scalars: String,
    /// The lines that define an anchor, in order.
    pub(super) anchors: Vec<u32>,
    /// `None` unless [`Self::read_whole`] is collecting them.
    errors: RefCell<Option<Vec<Error>>>,
    repeats: Cell<usize>,
    warnings: RefCell<Warnings>,
}

#[derive(Debug)]
pub(super) struct Item {
    pub(super) kind: Kind,
    /// Zero where unknown.
    pub(super) line: u32,
    /// The index after the last descendant. A table's children alternate between key and value.
    end: u32,
    parent: u32,
    /// In a list, the position from 1. For a table's value, the index of its key. Else zero.
    label: u32,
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
    /// A table, so that settings from another syntax can share a section's reader. The key `a.b`
    /// stands for `b` in a table under `a`.
    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let split = |(key, value): (&'a str, &'a str)| match key.split_once('.') {
            Some((section, key)) => (Some(section), key, value),
            None => (None, key, value),
        };
        let mut pairs: Vec<_> = pairs.into_iter().map(split).collect();
        pairs.sort_by_key(|pair| pair.0);
        let mut document = Self::default();
        document.push(Kind::Table);
        for pairs in pairs.chunk_by(|a, b| a.0 == b.0) {
            let section = pairs[0].0.map(|name| {
                document.push_scalar(name);
                document.push(Kind::Table)
            });
            for (_, key, value) in pairs {
                document.push_scalar(key);
                document.push_scalar(value);
            }
            if let Some(section) = section {
                document.close(section);
            }
        }
        document.close(0);
        document
    }

    /// Like [`Self::from_pairs`], for a table of lists. A list of one is a single value.
    pub fn from_lists(lists: &BTreeMap<String, Vec<String>>) -> Self {
        let mut document = Self::default();
        document.push(Kind::Table);
        for (key, values) in lists {
            document.push_scalar(key);
            let list = (values.len() != 1).then(|| document.push(Kind::List));
            for value in values {
                document.push_scalar(value);
            }
            if let Some(list) = list {
                document.close(list);
            }
        }
        document.close(0);
        document
    }

    fn push_scalar(&mut self, text: &str) {
        let index = self.push(Kind::Scalar);
        self.set_text(index, text);
    }

    pub fn root(&self) -> Value<'_> {
        Value {
            document: self,
            index: 0,
        }
    }

    /// Reads a file that the user wrote, and reports all its errors at once: while `read` runs, a
    /// bad value is noted and then counts as absent. Also gives the warnings about unknown keys.
    pub fn read_whole<T>(
        &self,
        read: impl FnOnce(Value<'_>) -> Result<T, Error>,
    ) -> Result<(T, Warnings), Error> {
        self.errors.replace(Some(Vec::new()));
        let outcome = read(self.root());
        if let Err(error) = &outcome {
            self.note(error);
        }
        let mut errors = self.errors.take().unwrap_or_default();
        if errors.len() == MAX_ERRORS || self.repeats.get() >= MAX_REPEATS {
            errors.push(Error::new("there may be more errors"));
        }
        Error::join(errors).map_or_else(|| Ok((outcome?, self.warnings.take())), Err)
    }

    /// Returns whether reading may go on.
    fn note(&self, error: &Error) -> bool {
        let mut errors = self.errors.borrow_mut();
        let Some(errors) = errors.as_mut().filter(|it| it.len() < MAX_ERRORS) else {
            return false;
        };
        if errors.iter().any(|known| known.repeats(error)) {
            self.repeats.set(self.repeats.get() + 1);
        } else {
            errors.push(error.clone());
        }
        self.repeats.get() < MAX_REPEATS
    }

    pub(super) fn push(&mut self, kind: Kind) -> usize {
        let index = self.items.len();
        self.items.push(Item {
            kind,
            line: 0,
            end: narrow(index + 1),
            parent: 0,
            label: 0,
            text: 0..0,
        });
        index
    }

    pub(super) fn close(&mut self, index: usize) {
        let end = self.items.len();
        self.items[index].end = narrow(end);
        let is_list = self.items[index].kind == Kind::List;
        let (mut child, mut previous, mut position) = (index + 1, 0, 1);
        while child < end {
            let item = &mut self.items[child];
            item.parent = narrow(index);
            if is_list {
                item.label = position;
            } else if position % 2 == 0 {
                item.label = narrow(previous);
            }
            (previous, child, position) = (child, item.end as usize, position + 1);
        }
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
        match self.item().kind {
            Kind::Null | Kind::Scalar => Ok(self.scalar()),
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

    /// Seconds, or numbers with units, as in `1m30s`.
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

    /// Each entry of the list passed through `getter`. See [`Self::recover`] for those that fail.
    pub fn each<T>(
        self,
        mut getter: impl FnMut(Self) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let read = |entry| self.recover(getter(entry)).transpose();
        self.list()?.filter_map(read).collect()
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

    /// Within [`Document::read_whole`], notes an error and goes on with `None`. Elsewhere, and once
    /// there are too many, the error is passed on.
    pub fn recover<T>(self, outcome: Result<T, Error>) -> Result<Option<T>, Error> {
        match outcome {
            Err(error) if self.document.note(&error) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Like [`Self::recover`], for what has failed.
    pub fn note(self, error: Error) -> Result<(), Error> {
        self.recover::<()>(Err(error)).map(drop)
    }

    /// Whether an error has been noted anywhere, so that a part of the file may seem to be missing.
    pub fn has_errors(self) -> bool {
        let errors = self.document.errors.borrow();
        errors.as_ref().is_some_and(|errors| !errors.is_empty())
    }

    pub(super) fn warn(self, warning: Warning) {
        self.document.warnings.borrow_mut().add(warning);
    }

    /// Whether an anchor is defined between this key's line and the end of its `value`.
    pub(super) fn has_anchor(self, value: Self) -> bool {
        let Document { items, anchors, .. } = self.document;
        let first = self.item().line;
        let last = items[value.item().end as usize - 1].line.max(first);
        let next = anchors.get(anchors.partition_point(|line| *line < first));
        next.is_some_and(|line| *line <= last)
    }

    /// Such as `proxies[2].port`, counting from 1. A key has the path of its table.
    pub fn path(self) -> String {
        let parent = |value: &Self| (value.index != 0).then(|| value.at(value.item().parent));
        let line: Vec<_> = std::iter::successors(Some(self), parent).collect();
        let mut path = String::new();
        for pair in line.windows(2).rev() {
            let label = pair[0].item().label;
            if pair[1].is_list() {
                let _ = write!(path, "[{label}]");
            } else if label == 0 {
                break;
            } else if self.at(label).scalar() != MERGE {
                let dot = if path.is_empty() { "" } else { "." };
                let key = quote(self.at(label).scalar());
                let _ = write!(path, "{dot}{}", key.trim_matches('`'));
            }
        }
        path
    }

    /// Empty for a list or a table.
    pub(super) fn scalar(self) -> &'a str {
        let Range { start, end } = self.item().text;
        &self.document.scalars[start as usize..end as usize]
    }

    fn at(self, index: u32) -> Self {
        let index = index as usize;
        Self { index, ..self }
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
    // Longer text could overflow the parser's sums.
    let duration = (text.len() <= 20).then(|| humantime::parse_duration(text).ok())??;
    (duration.subsec_nanos() == 0).then_some(duration.as_secs())
}
