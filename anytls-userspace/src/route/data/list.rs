//! A rule provider's list, as plain lines or as YAML with a `payload`.
//!
//! YAML is read line by line too: a parser would hold 150 bytes for every entry, and one bad line
//! would cost the whole list.

use std::borrow::Cow;

use crate::config::reader::Document;
use crate::config::{Behavior, Condition, Error, quote};

/// What became of a list's entries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub entries: usize,
    pub skipped: usize,
    /// The place and the reason.
    pub first_skipped: Option<String>,
    /// Skipped entries that no other program would take either.
    malformed: usize,
}

/// Hands each entry to `add`, and skips those that are malformed or that it refuses. Fails if the
/// whole is something else than a list, such as an error page.
pub fn read_list(
    bytes: &[u8],
    behavior: Behavior,
    mut add: impl FnMut(&Condition) -> Result<(), Error>,
) -> Result<Tally, Error> {
    let text = &*crate::text::decode(bytes).text;
    let mut tally = Tally::default();
    let mut entry = |line: usize, text: &str| {
        let outcome = behavior.parse(text).and_then(|entry| {
            if entry == Condition::NEVER {
                return Err(Error::new("a router sees no processes").unsupported());
            }
            add(&entry)
        });
        tally.count(line, text, outcome);
    };

    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    let lines = (1..).zip(text.split(line_end).map(without_comment));
    match lines.clone().find(|(_, line)| !is_filler(line)) {
        Some((_, line)) if line.starts_with('<') => {
            return Err(Error::new("it is a web page, not a list").fix("use the raw file's URL"));
        }
        Some((_, line)) if line.starts_with(['{', '[']) || line.starts_with("payload:") => {
            let document = Document::parse(text)?;
            let root = document.root();
            let payload = if root.is_list() {
                root
            } else {
                root.table()?.require("payload")?
            };
            for value in payload.list()? {
                entry(value.line().unwrap_or(1) as usize, value.word()?);
            }
        }
        _ => {
            for (number, line) in lines.filter(|(_, line)| !is_filler(line)) {
                entry(number, &unquoted(line.strip_prefix("- ").unwrap_or(line)));
            }
        }
    }
    if tally.malformed > tally.entries {
        let first = tally.first_skipped.unwrap_or_default();
        let error = Error::new(format!("most of its lines make no sense, such as {first}"));
        return Err(error.fix("check `behavior`, and that this is a list in text or YAML"));
    }
    Ok(tally)
}

impl Tally {
    pub fn of(entries: usize) -> Self {
        Self {
            entries,
            ..Self::default()
        }
    }

    fn count(&mut self, line: usize, text: &str, outcome: Result<(), Error>) {
        let Err(error) = outcome else {
            self.entries += 1;
            return;
        };
        self.skipped += 1;
        self.malformed += usize::from(!error.is_unsupported());
        let describe = || format!("line {line}: {}: {}", quote(text), error.cause());
        self.first_skipped.get_or_insert_with(describe);
    }
}

fn without_comment(line: &str) -> &str {
    let line = line.trim();
    if line.starts_with(['#', ';']) || line.starts_with("//") {
        return "";
    }
    let mut marks = line.match_indices('#').map(|(at, _)| &line[..at]);
    let before = marks.find(|before| before.ends_with(char::is_whitespace));
    before.map_or(line, str::trim_end)
}

fn is_filler(line: &str) -> bool {
    matches!(line, "" | "-" | "---" | "..." | "payload:" | "rules:")
}

fn unquoted(text: &str) -> Cow<'_, str> {
    let text = text.trim_start();
    let inside = |mark| Some(text.strip_prefix(mark)?.strip_suffix(mark)?.trim());
    match inside('"') {
        Some(escaped) => escaped.replace(r"\\", r"\").into(),
        None => inside('\'').unwrap_or(text).into(),
    }
}
