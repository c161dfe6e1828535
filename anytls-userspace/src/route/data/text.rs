//! A rule provider's list, as plain lines, as YAML with a `payload`, or as JSON.
//!
//! YAML is read line by line too: a parser would hold 150 bytes for every entry, and one bad line
//! would cost the whole list.

use std::borrow::Cow;
use std::io::{BufRead, Read};

use encoding_rs::UTF_8;

use super::binary::explain;
use super::sing_box;
use super::tally::Tally;
use crate::config::reader::{self, Document};
use crate::config::{Behavior, Condition, Error, MAX_LIST_BYTES};
use crate::memory::download;
use crate::route::matcher::Matcher;

/// How the first line that says anything shows the rest to be written.
enum Layout {
    Unknown,
    Lines,
    /// JSON, or YAML with brackets, which needs the parser. Holds the text so far.
    Document(String),
}

/// Hands each entry to `add`, and skips those that are malformed or that it refuses. Fails if the
/// whole is something else than a list, such as an error page. sing-box's JSON has rules rather than
/// entries, and comes back as a matcher.
pub fn read(
    input: &mut dyn BufRead,
    behavior: Behavior,
    mut add: impl FnMut(Condition) -> Result<(), Error>,
) -> Result<(Option<Matcher>, Tally), Error> {
    let mut tally = Tally::default();
    let mut entry = |line: usize, text: &str| {
        let outcome = behavior.parse(text).and_then(|entry| {
            if entry == Condition::NEVER {
                return Err(Error::new("a router sees no processes").unsupported());
            }
            add(entry)
        });
        tally.count(Some(line), text, outcome);
    };

    let mut layout = Layout::Unknown;
    for_each_line(input, |number, whole| {
        let line = without_comment(whole);
        if matches!(layout, Layout::Unknown) && !is_filler(line) {
            if line.starts_with('<') {
                let error = Error::new("it is a web page, not a list");
                return Err(error.fix("use the raw file's URL"));
            }
            layout = if line.starts_with(['{', '[']) || line.starts_with("payload:") {
                Layout::Document("\n".repeat(number - 1))
            } else {
                Layout::Lines
            };
        }
        match &mut layout {
            Layout::Document(text) if text.len() > reader::MAX_BYTES => return Err(too_large()),
            Layout::Document(text) if line.is_empty() => text.push('\n'),
            Layout::Document(text) => text.extend([whole, "\n"]),
            _ if is_filler(line) => {}
            _ => entry(number, &unquoted(line.strip_prefix("- ").unwrap_or(line))),
        }
        Ok(())
    })?;
    if let Layout::Document(text) = layout {
        let afforded = download::afford(text.len() * reader::PARSING_FACTOR);
        afforded.map_err(|error| Error::new(error.to_string()))?;
        let document = Document::parse(&text)?;
        let mut payload = document.root();
        if !payload.is_list() {
            let mut table = payload.table()?;
            if let (Some(_), Some(rules)) = (table.get("version"), table.get("rules")) {
                return sing_box::read_json(rules).map(|(rules, tally)| (Some(rules), tally));
            }
            payload = table.require("payload")?;
        }
        for value in payload.list()? {
            entry(value.line().unwrap_or(1) as usize, value.word()?);
        }
    }
    if tally.malformed > tally.entries {
        let first = tally.first_skipped.unwrap_or_default();
        let error = Error::new(format!("most of its lines make no sense, such as {first}"));
        return Err(error.fix("check `behavior`, and that this is a list in text or YAML"));
    }
    Ok((None, tally))
}

/// Decodes as `text::decode` does, but a piece at a time, so that a list is never held whole.
fn for_each_line(
    input: &mut dyn BufRead,
    mut visit: impl FnMut(usize, &str) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut input = input.take(MAX_LIST_BYTES as u64 + 1);
    let mut decoder = UTF_8.new_decoder();
    let (mut piece, mut line) = (String::with_capacity(32 << 10), String::new());
    let (mut number, mut follows_cr) = (1, false);
    loop {
        let bytes = input.fill_buf().map_err(|error| explain("it", &error))?;
        let is_last = bytes.is_empty();
        piece.clear();
        let (_, count, _) = decoder.decode_to_string(bytes, &mut piece, is_last);
        input.consume(count);
        for part in piece.split_inclusive(['\r', '\n']) {
            if std::mem::replace(&mut follows_cr, part.ends_with('\r')) && part == "\n" {
                continue;
            }
            let end = part.strip_suffix(['\r', '\n']);
            line.push_str(end.unwrap_or(part));
            if end.is_some() {
                visit(number, &line)?;
                line.clear();
                number += 1;
            }
        }
        if input.limit() == 0 {
            let cause = format!("it is larger than {} MiB", MAX_LIST_BYTES >> 20);
            return Err(Error::new(cause));
        } else if line.len() > reader::MAX_BYTES {
            return Err(too_large());
        } else if is_last {
            return visit(number, &line);
        }
    }
}

fn too_large() -> Error {
    let limit = reader::MAX_BYTES >> 20;
    let error = Error::new(format!("a line or a JSON document exceeds {limit} MiB"));
    error.fix("use a list with one entry a line, or a binary one")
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
