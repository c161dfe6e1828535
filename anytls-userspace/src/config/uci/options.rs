//! Reads a UCI section with the getters that YAML has, and names the option in each error.

use super::syntax::{self, Section};
use crate::config::reader::{Document, Error, Table, Value, Warnings};

pub const PACKAGE: &str = "anytls-gateway";

/// As `uci get` takes it.
pub fn place(section: &Section, option: &str) -> String {
    let dot = if option.is_empty() { "" } else { "." };
    format!("{PACKAGE}.{}{dot}{option}", section.name)
}

/// The section and the option that an error is about, if it is about UCI.
pub fn option_of(error: &Error) -> Option<(&str, Option<&str>)> {
    let rest = error.key().strip_prefix(PACKAGE)?.strip_prefix('.')?;
    Some(match rest.split_once('.') {
        Some((section, option)) => (section, option.split('[').next()),
        None => (rest, None),
    })
}

/// Collects the faults of all sections, so that one run reports them all.
pub struct SectionReader<'a> {
    pub errors: Vec<Error>,
    pub warnings: &'a mut Warnings,
}

impl SectionReader<'_> {
    /// `None` if the section has a fault. `read` must ask for every option that it knows.
    pub fn read<T>(
        &mut self,
        section: &Section,
        read: impl FnOnce(&mut Table<'_>) -> Result<T, Error>,
    ) -> Option<T> {
        let document = Document::from_lists(&section.options);
        let outcome = document.read_whole(|root| {
            let mut table = root.table()?;
            // Callers look at it themselves, before they read anything.
            table.read("enabled", flag)?;
            let value = read(&mut table)?;
            table.finish()?;
            Ok(value)
        });
        match outcome {
            Ok((value, warnings)) => {
                self.warnings.append(warnings);
                Some(value)
            }
            Err(error) => {
                self.errors.extend(error.split().map(|error| {
                    let key = place(section, error.key());
                    error.at(None, key)
                }));
                None
            }
        }
    }

    pub fn refuse(&mut self, section: &Section, option: &str, error: Error) {
        self.errors.push(error.at(None, place(section, option)));
    }
}

pub fn flag(value: Value<'_>) -> Result<bool, Error> {
    syntax::flag(value.text()?).ok_or_else(|| value.error("expected `1` or `0`"))
}

/// One line of text.
pub fn line(value: Value<'_>) -> Result<String, Error> {
    let text = value.word()?;
    let is_break = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    if text.contains(is_break) {
        return Err(value.error("expected one line of text"));
    }
    Ok(text.into())
}

/// Unlike [`Table::require`], its error names the option, so that a page can show it there.
pub fn required<T>(option: &str, value: Option<T>, table: &Table<'_>) -> Result<T, Error> {
    value.ok_or_else(|| {
        // A bad value has its error already, and the same one is not noted twice.
        let bad = table.failure(option).cloned();
        bad.unwrap_or_else(|| Error::new("is missing").at(None, option.into()))
    })
}
