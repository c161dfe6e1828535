//! The syntax of OpenWrt's UCI files.

use std::collections::{BTreeMap, HashMap};
use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use crate::config::reader::{self, Error};

pub const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Section {
    pub kind: String,
    /// As `uci` addresses it: its own, or else as in `@node[0]`.
    pub name: String,
    /// An `option` is a list of one. No list and no value is empty.
    pub options: BTreeMap<String, Vec<String>>,
}

impl Section {
    pub fn get(&self, option: &str) -> Option<&str> {
        Some(self.options.get(option)?.last()?)
    }

    /// A list may also be written as one option, with spaces.
    pub fn words(&self, option: &str) -> impl Iterator<Item = &str> {
        let values = self.options.get(option).into_iter().flatten();
        values.flat_map(|value| value.split_whitespace())
    }

    pub fn flag(&self, option: &str) -> Option<bool> {
        flag(self.get(option)?)
    }
}

pub fn flag(value: &str) -> Option<bool> {
    match value.trim().to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" | "enabled" => Some(true),
        "0" | "off" | "false" | "no" | "disabled" => Some(false),
        _ => None,
    }
}

/// Reads another program's file, which may be absent, and may have comments in any encoding.
pub fn read_foreign(path: &Path) -> Result<Vec<Section>, Error> {
    if !path.exists() {
        return Ok(Vec::new());
    }
    reader::read_file(path, MAX_BYTES)
        .and_then(|bytes| parse(&String::from_utf8_lossy(&bytes)))
        .map_err(|error| error.in_file(path))
}

/// No error repeats the text, since any word may be a password.
pub fn parse(text: &str) -> Result<Vec<Section>, Error> {
    let mut file = File::default();
    let mut lexer = Lexer {
        rest: text.chars().peekable(),
        line: 1,
    };
    while lexer.rest.peek().is_some() {
        let line = lexer.line;
        (lexer.statement().and_then(|words| file.add(&words)))
            .map_err(|error| error.at(Some(line), String::new()))?;
    }
    Ok(file.sections)
}

#[derive(Default)]
struct File {
    sections: Vec<Section>,
    current: Option<usize>,
    by_name: HashMap<String, usize>,
    count_by_kind: HashMap<String, usize>,
}

impl File {
    fn add(&mut self, words: &[String]) -> Result<(), Error> {
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        match words[..] {
            [] | ["package", _] => Ok(()),
            ["config", kind] => self.open(kind, ""),
            ["config", kind, name] => self.open(kind, name),
            [verb @ ("option" | "list"), name] => self.set(verb, name, ""),
            [verb @ ("option" | "list"), name, value] => self.set(verb, name, value),
            ["config" | "option" | "list", _, ..] => {
                Err(Error::new("the line has too many words").fix("put the value in single quotes"))
            }
            _ => Err(Error::new(
                "expected `config TYPE`, `option NAME VALUE` or `list NAME VALUE`",
            )),
        }
    }

    /// A name that comes again goes on with the same section.
    fn open(&mut self, kind: &str, name: &str) -> Result<(), Error> {
        check_name(name)?;
        let count = self.count_by_kind.entry(kind.into()).or_default();
        let name = match name {
            "" => format!("@{kind}[{count}]"),
            name => name.into(),
        };
        let next = self.sections.len();
        let index = *self.by_name.entry(name.clone()).or_insert(next);
        if index == next {
            *count += 1;
            self.sections.push(Section {
                kind: kind.into(),
                name,
                options: BTreeMap::new(),
            });
        } else if self.sections[index].kind != kind {
            return Err(Error::new("a section of another type has this name"));
        }
        self.current = Some(index);
        Ok(())
    }

    fn set(&mut self, verb: &str, name: &str, value: &str) -> Result<(), Error> {
        check_name(name)?;
        let Some(index) = self.current else {
            return Err(Error::new("an option comes before the first `config` line"));
        };
        if !value.is_empty() {
            let values = self.sections[index].options.entry(name.into()).or_default();
            if verb == "option" {
                values.clear();
            }
            values.push(value.into());
        }
        Ok(())
    }
}

fn check_name(name: &str) -> Result<(), Error> {
    if name
        .bytes()
        .all(|it| it.is_ascii_alphanumeric() || it == b'_')
    {
        return Ok(());
    }
    Err(Error::new("a name may have only letters, digits and `_`"))
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    line: u32,
}

impl Lexer<'_> {
    fn next(&mut self) -> Option<char> {
        let next = self.rest.next();
        self.line += u32::from(next == Some('\n'));
        next
    }

    /// The words up to the end of the line, or to a `;`.
    fn statement(&mut self) -> Result<Vec<String>, Error> {
        let (mut words, mut word) = (Vec::new(), None::<String>);
        while let Some(next) = self.next() {
            match next {
                '\n' | ';' => break,
                '#' => while self.rest.next_if(|it| *it != '\n').is_some() {},
                '\'' | '"' => self.quoted(next, word.get_or_insert_default())?,
                '\\' => {
                    if let Some(escaped) = self.escaped() {
                        word.get_or_insert_default().push(escaped);
                    }
                }
                _ if next.is_ascii_whitespace() => words.extend(word.take()),
                _ => word.get_or_insert_default().push(next),
            }
        }
        words.extend(word);
        Ok(words)
    }

    fn quoted(&mut self, quote: char, word: &mut String) -> Result<(), Error> {
        loop {
            match self.next() {
                None => return Err(Error::new("a quote is never closed")),
                Some('\\') if quote == '"' => word.extend(self.escaped()),
                Some(next) if next == quote => return Ok(()),
                Some(next) => word.push(next),
            }
        }
    }

    /// What follows a backslash. Before the end of a line, it only joins the next line on.
    fn escaped(&mut self) -> Option<char> {
        self.rest.next_if_eq(&'\r');
        self.next().filter(|next| *next != '\n')
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::*;

    #[test]
    fn a_file_written_by_hand_reads_as_uci_reads_it() {
        let text = "package x\r\n# it's a comment\r\nconfig a one # too\r\n option k v\r\n\
            option k \"w \\\"x\\\"\"; list l 'it'\\''s'\n list l \\\r\n a\\ b#c\n option empty ''\n\
            config a\nconfig b\nconfig a ''\nconfig a one\n option m 'two\nlines'";
        let sections = parse(text).unwrap();
        let names: Vec<_> = sections.iter().map(|it| it.name.as_str()).collect();
        assert_eq!(names, ["one", "@a[1]", "@b[0]", "@a[2]"]);
        assert_eq!(
            format!("{:?}", sections[0].options),
            r#"{"k": ["w \"x\""], "l": ["it's", "a b"], "m": ["two\nlines"]}"#
        );
    }

    #[test]
    fn an_error_gives_the_line_and_none_of_its_words() {
        for (text, expected) in [
            ("config a\n\noption k 'secret\n\n", "line 3: a quote"),
            (
                "config a\noption k 'a\nb'\noption k a secret",
                "line 4: the line has",
            ),
            ("option k secret", "line 1: an option comes"),
            ("config a\nsecret", "line 2: expected `config"),
            ("config a\noption on-secret 1", "line 2: a name may"),
            ("config a secret\nconfig b secret", "line 2: a section of"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(
                error.starts_with(expected) && !error.contains("secret"),
                "{error}"
            );
        }
    }

    #[test]
    fn any_value_survives_each_way_of_quoting_and_no_damage_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        let signs: Vec<char> = "ab '\"\\#;\t\n$东".chars().collect();
        for _ in 0..2000 {
            let length = random.usize(1..12);
            let value: String = (0..length)
                .map(|_| signs[random.usize(..signs.len())])
                .collect();
            let mut text = String::from("config a\n");
            writeln!(text, "list k '{}'", value.replace('\'', r"'\''")).unwrap();
            let escaped = value.replace('\\', r"\\").replace('"', "\\\"");
            writeln!(text, "\tlist k \"{escaped}\" # {length}").unwrap();
            assert_eq!(parse(&text).unwrap()[0].options["k"], [&*value, &*value]);

            let damaged: String = text.chars().filter(|_| random.u8(..10) > 0).collect();
            if let Err(error) = parse(&damaged) {
                assert!(error.line().unwrap() as usize <= damaged.lines().count());
            }
        }
    }
}
