//! The only user of `serde_yaml`.
//!
//! It hands over a scalar as typed only when asked for a string, and one may ask that only of a
//! scalar. So a first pass learns the document's shape, and a second one fetches the text.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::document::{Document, Kind, narrow};
use super::error::Error;
use super::file::too_large;
use super::nesting;

pub const MAX_BYTES: usize = 4 << 20;
/// About how many times its own size a text takes to parse.
pub const PARSING_FACTOR: usize = 8;
/// Keys, values and list entries, with aliases expanded. A node takes about 20.
const MAX_ITEMS: usize = 250_000;
const MAX_EXPANDED_BYTES: usize = 2 * MAX_BYTES;

const EXPLOSION: &str = "the file holds too many values once its aliases are expanded";
const TOO_DEEP: &str = "values are nested too deeply";
const TAGGED: &str = "a value starts with `!`";

impl Document {
    pub fn parse(text: &str) -> Result<Self, Error> {
        parse(&join_surrogates(&with_line_feeds(text)))
    }
}

/// A lone carriage return ends a line for the parser, but not for [`str::lines`].
fn with_line_feeds(text: &str) -> Cow<'_, str> {
    if text.matches('\r').count() == text.matches("\r\n").count() {
        return text.into();
    }
    text.replace("\r\n", "\n").replace('\r', "\n").into()
}

/// PHP and Python write an emoji in JSON as two escapes, which is the one thing that YAML refuses.
fn join_surrogates(text: &str) -> Cow<'_, str> {
    const PAIR: usize = r"\ud83c\uddef".len();
    let has_pairs = text.contains(r"\ud") || text.contains(r"\uD");
    if !has_pairs || serde_json::from_str::<de::IgnoredAny>(text).is_err() {
        return text.into();
    }
    let (mut joined, mut rest) = (String::new(), text);
    while let Some(at) = rest.find('\\') {
        let (before, escape) = rest.split_at(at);
        joined.push_str(before);
        let pair = (escape.get(..PAIR))
            .and_then(|pair| serde_json::from_str::<char>(&format!("\"{pair}\"")).ok());
        rest = if let Some(character) = pair {
            joined.push(character);
            &escape[PAIR..]
        } else {
            // In valid JSON, an ASCII character follows each backslash.
            joined.push_str(&escape[..2]);
            &escape[2..]
        };
    }
    (joined + rest).into()
}

fn parse(text: &str) -> Result<Document, Error> {
    if text.len() > MAX_BYTES {
        return Err(too_large(MAX_BYTES));
    }
    // The parser holds about 150 bytes for each value before we see the first one.
    let separators = text.bytes().filter(|byte| b",:[{\n".contains(byte));
    if separators.count() > 2 * MAX_ITEMS {
        let error = Error::new("the file holds too many values");
        return Err(error.fix("move long lists of rules into `rule-providers`"));
    }
    if let Some(line) = nesting::too_deep_at(text) {
        let error = Error::new(TOO_DEEP).fix("look for brackets that are never closed");
        return Err(error.at(Some(narrow(line)), String::new()));
    }

    let mut document = Document::default();
    let shape = Shape {
        document: &mut document,
        bytes: 0,
    };
    { shape }
        .deserialize(serde_yaml::Deserializer::from_str(text))
        .map_err(|error| explain(&error, text))?;
    if document.items[0].kind != Kind::Null {
        let breaks = text.match_indices('\n').map(|(offset, _)| narrow(offset));
        let fill = Fill {
            document: &mut document,
            source: text,
            breaks: breaks.collect(),
            next: 0,
            line: 1,
        };
        { fill }
            .deserialize(serde_yaml::Deserializer::from_str(text))
            .map_err(|error| explain(&error, text))?;
    }
    let anchors = (1..).zip(text.lines()).filter(|(_, it)| defines_anchor(it));
    document.anchors = anchors.map(|(number, _)| number).collect();
    Ok(document)
}

/// The parser does not tell. A wrong guess only adds or drops a warning.
fn defines_anchor(line: &str) -> bool {
    let mut words = line
        .split_whitespace()
        .take_while(|it| !it.starts_with('#'));
    words.any(|word| word.len() > 1 && word.starts_with('&'))
}

/// The number of the first line that starts further left than the file does.
fn outdented_line(text: &str) -> Option<usize> {
    let mut indents = (1..).zip(text.lines()).filter_map(|(number, line)| {
        let content = line.trim_start();
        let is_filler = content.is_empty() || content.starts_with('#') || line.starts_with("---");
        (!is_filler).then_some((number, line.len() - content.len()))
    });
    let (_, first) = indents.next()?;
    let outdented = indents.find(|(_, indent)| *indent < first);
    outdented.map(|(number, _)| number)
}

/// The first pass.
struct Shape<'a> {
    document: &'a mut Document,
    bytes: usize,
}

impl Shape<'_> {
    fn push<E: de::Error>(&mut self, kind: Kind) -> Result<usize, E> {
        if self.document.items.len() >= MAX_ITEMS || self.bytes > MAX_EXPANDED_BYTES {
            return Err(E::custom(EXPLOSION));
        }
        Ok(self.document.push(kind))
    }
}

impl<'de> DeserializeSeed<'de> for &mut Shape<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: de::Error>(self, _: $type) -> Result<(), E> {
            self.push(Kind::Scalar).map(drop)
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Shape<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    visit_scalars!(visit_bool(bool), visit_f64(f64));
    visit_scalars!(visit_i64(i64), visit_i128(i128));
    visit_scalars!(visit_u64(u64), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.bytes += text.len();
        self.push(Kind::Scalar).map(drop)
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.push(Kind::Null).map(drop)
    }

    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<(), A::Error> {
        Err(de::Error::custom(TAGGED))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let index = self.push(Kind::List)?;
        while list.next_element_seed(&mut *self)?.is_some() {}
        self.document.close(index);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<(), A::Error> {
        let index = self.push(Kind::Table)?;
        while table.next_key_seed(&mut *self)?.is_some() {
            table.next_value_seed(&mut *self)?;
        }
        self.document.close(index);
        Ok(())
    }
}

/// The second pass.
struct Fill<'a> {
    document: &'a mut Document,
    source: &'a str,
    /// The offset of each line break.
    breaks: Vec<u32>,
    next: usize,
    line: u32,
}

impl<'de> DeserializeSeed<'de> for &mut Fill<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        let index = self.next;
        self.next += 1;
        let Some(item) = self.document.items.get(index) else {
            return Err(de::Error::custom("the two passes disagree"));
        };
        match item.kind {
            Kind::Null | Kind::Scalar => deserializer.deserialize_str(&mut *self)?,
            Kind::List | Kind::Table => deserializer.deserialize_any(&mut *self)?,
        }
        let items = &mut self.document.items;
        let has_children = self.next > index + 1;
        items[index].line = if has_children {
            items[index + 1].line
        } else {
            self.line
        };
        Ok(())
    }
}

impl<'de> Visitor<'de> for &mut Fill<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    /// Text without escapes is lent straight from the source, which tells its line. Other text
    /// takes the line of what came before it, normally its key.
    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<(), E> {
        let offset = (text.as_ptr().addr()).wrapping_sub(self.source.as_ptr().addr());
        if offset < self.source.len() && !text.is_empty() {
            self.line = narrow(self.breaks.partition_point(|at| (*at as usize) < offset) + 1);
        }
        self.visit_str(text)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        if self.document.scalars.len() > MAX_EXPANDED_BYTES {
            return Err(E::custom(EXPLOSION));
        }
        self.document.set_text(self.next - 1, text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<(), A::Error> {
        while table.next_key_seed(&mut *self)?.is_some() {
            table.next_value_seed(&mut *self)?;
        }
        Ok(())
    }
}

/// Uses our own words only, because the parser's may repeat the file's text.
fn explain(error: &serde_yaml::Error, text: &str) -> Error {
    const QUOTE: &str = "put the value in single quotes";
    const INDENT: &str = "check the indentation, and quote values that hold `: ` or ` #`";
    const CLOSE: &str = "look for a missing comma, quote or closing bracket, here or above";
    const ALIASES: &str = "use fewer aliases";
    #[rustfmt::skip]
    const CAUSES: &[(&str, &str, &str)] = &[
        (EXPLOSION, EXPLOSION, ALIASES),
        ("repetition limit", EXPLOSION, ALIASES),
        ("recursion limit", TOO_DEEP, "look for an alias inside its own anchor"),
        (TAGGED, TAGGED, QUOTE),
        ("tag", TAGGED, QUOTE),
        ("unknown anchor", "a value starts with `*` but names no anchor", QUOTE),
        ("more than one document", "the file holds several documents", "remove the `---` between them"),
        ("cannot start any token", "a value starts with a reserved character", QUOTE),
        ("escape", "a backslash in double quotes starts no valid escape", QUOTE),
        ("quoted scalar", "a quote is never closed", CLOSE),
        ("flow", "a `[` or `{` is not closed properly", CLOSE),
        ("control characters", "the file holds control characters", "save it as plain UTF-8 text"),
        ("expected ':'", "a key has no colon", "write `key: value`, with a space after the colon"),
        ("alphabetic or numeric", "a value starts with `&` or `*`", QUOTE),
    ];

    let message = error.to_string();
    if message.contains("document")
        && let Some(line) = outdented_line(text)
    {
        let error = Error::new("this line is indented less than the file's first key");
        let error = error.fix("indent all top-level keys alike");
        return error.at(Some(narrow(line)), String::new());
    }
    let line = error.location().map(|location| location.line());
    let source = line.and_then(|line| text.lines().nth(line.saturating_sub(1)));
    let indent = source.map(|source| &source[..source.len() - source.trim_start().len()]);
    let first = line.map_or(usize::MAX, |line| line.saturating_sub(2));
    let mut nearby = (text.lines().skip(first).take(2)).filter_map(|line| line.split('#').next());
    let known = CAUSES.iter().find(|(sign, ..)| message.contains(sign));
    let (cause, fix) = match known {
        _ if indent.is_some_and(|indent| indent.contains('\t')) => {
            ("the line is indented with a tab", "indent with spaces")
        }
        _ if source.is_some_and(|source| source.starts_with("```")) => {
            ("the line is a Markdown code fence", "remove it")
        }
        _ if nearby.any(|line| line.contains(['\u{a0}', '\u{3000}', '：'])) => (
            "this line or the one above holds a look-alike of a space or a colon",
            "type it again in plain ASCII",
        ),
        Some((_, cause, fix)) => (*cause, *fix),
        None => ("this is not valid YAML", INDENT),
    };
    let error = Error::new(cause).fix(fix);
    error.at(line.map(narrow), String::new())
}
