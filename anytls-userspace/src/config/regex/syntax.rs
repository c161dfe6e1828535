//! The syntax that Go, .NET and JavaScript share, without back-references.

use std::ops::RangeInclusive;

use crate::config::reader::Error;

const MAX_DEPTH: usize = 64;

pub(super) enum Node {
    Character(Class),
    Anchor(Anchor),
    Sequence(Vec<Self>),
    Choice(Vec<Self>),
    Repeat(Box<Self>, Repeat),
    /// Counted from 1.
    Capture(Box<Self>, usize),
    Look(Box<Self>, Look),
}

#[derive(Clone, Debug)]
pub(super) enum Class {
    Exactly(char),
    /// In lower case.
    AnyCase(char),
    Set {
        ranges: Box<[RangeInclusive<char>]>,
        is_negated: bool,
        ignores_case: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Anchor {
    Start,
    End,
    WordBoundary(bool),
}

#[derive(Clone, Copy)]
pub(super) struct Repeat {
    pub least: usize,
    pub most: Option<usize>,
    pub is_lazy: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Look {
    pub is_behind: bool,
    pub is_negated: bool,
}

pub(super) struct Parsed {
    pub root: Node,
    /// Each capturing group's name, or nothing.
    pub groups: Vec<Box<str>>,
}

type Ranges = Vec<RangeInclusive<char>>;

/// A flag holds from where it is set to the end of its group.
#[derive(Clone, Copy)]
struct Flags {
    ignores_case: bool,
    ignores_spaces: bool,
}

struct Parser<'a> {
    rest: &'a str,
    flags: Flags,
    groups: Vec<Box<str>>,
}

pub(super) fn parse(pattern: &str, ignores_case: bool) -> Result<Parsed, Error> {
    let mut parser = Parser {
        rest: pattern,
        flags: Flags {
            ignores_case,
            ignores_spaces: false,
        },
        groups: Vec::new(),
    };
    let root = parser.choice(0)?;
    if !parser.rest.is_empty() {
        return Err(Error::new("a `)` closes nothing"));
    }
    let groups = parser.groups;
    Ok(Parsed { root, groups })
}

pub(super) fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}

impl<'a> Parser<'a> {
    /// Reads up to a `)` or the end.
    fn choice(&mut self, depth: usize) -> Result<Node, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::new(format!(
                "it is nested more than {MAX_DEPTH} deep"
            )));
        }
        let (mut options, mut sequence) = (Vec::new(), Vec::new());
        while !self.rest.is_empty() && !self.rest.starts_with(')') {
            if self.eat("|") {
                options.push(Node::Sequence(std::mem::take(&mut sequence)));
            } else if let Some(repeat) = self.repeat()? {
                match sequence.pop() {
                    None => return Err(Error::new("there is nothing to repeat")),
                    Some(Node::Repeat(inner, first)) => {
                        sequence.push(repeat_again(inner, first, repeat)?);
                    }
                    Some(node) => sequence.push(Node::Repeat(node.into(), repeat)),
                }
            } else {
                sequence.extend(self.atom(depth)?);
            }
        }
        options.push(Node::Sequence(sequence));
        Ok(Node::Choice(options))
    }

    fn repeat(&mut self) -> Result<Option<Repeat>, Error> {
        let (least, most) = if self.eat("*") {
            (0, None)
        } else if self.eat("+") {
            (1, None)
        } else if self.eat("?") {
            (0, Some(1))
        } else if let Some(counts) = self.counts() {
            counts
        } else {
            return Ok(None);
        };
        if most.is_some_and(|most| most < least) {
            return Err(Error::new("the counts in `{}` are in the wrong order"));
        }
        let is_lazy = self.eat("?");
        Ok(Some(Repeat {
            least,
            most,
            is_lazy,
        }))
    }

    /// `{2}`, `{2,}` or `{2,3}`. Any other brace stands for itself.
    fn counts(&mut self) -> Option<(usize, Option<usize>)> {
        let inside = self.rest.strip_prefix('{')?;
        let rest = inside.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let inside = &inside[..inside.len() - rest.len()];
        let counts = match inside.split_once(',').unwrap_or((inside, inside)) {
            (least, "") => (least.parse().ok()?, None),
            (least, most) => (least.parse().ok()?, Some(most.parse().ok()?)),
        };
        self.rest = rest.strip_prefix('}')?;
        Some(counts)
    }

    /// `None` for flags, spaces and comments.
    fn atom(&mut self, depth: usize) -> Result<Option<Node>, Error> {
        let anchors = [
            ("^", Anchor::Start),
            (r"\A", Anchor::Start),
            ("$", Anchor::End),
            (r"\z", Anchor::End),
            (r"\Z", Anchor::End),
            (r"\b", Anchor::WordBoundary(true)),
            (r"\B", Anchor::WordBoundary(false)),
        ];
        if let Some((_, anchor)) = anchors.into_iter().find(|(sign, _)| self.eat(sign)) {
            return Ok(Some(Node::Anchor(anchor)));
        }
        let class = match self.next()? {
            '(' => return self.group(depth),
            '[' => self.bracket()?,
            '.' => self.class(Vec::new(), true),
            '\\' => {
                let ranges = self.escape()?;
                self.class(ranges, false)
            }
            '#' if self.flags.ignores_spaces => {
                self.rest = self.rest.split_once('\n').unwrap_or_default().1;
                return Ok(None);
            }
            space if self.flags.ignores_spaces && space.is_whitespace() => return Ok(None),
            plain => self.class(vec![plain..=plain], false),
        };
        Ok(Some(Node::Character(class)))
    }

    fn group(&mut self, depth: usize) -> Result<Option<Node>, Error> {
        let outer = self.flags;
        let (mut look, mut name) = (None, None);
        if let Some(sign) = ["?=", "?!", "?<=", "?<!"]
            .into_iter()
            .find(|it| self.eat(it))
        {
            look = Some(Look {
                is_behind: sign.contains('<'),
                is_negated: sign.contains('!'),
            });
        } else if self.eat("?<") || self.eat("?P<") {
            name = Some(self.until(">")?);
        } else if !self.eat("?") {
            name = Some("");
        } else if self.set_flags()? == ')' {
            return Ok(None);
        }
        self.groups.extend(name.map(Box::from));
        let number = self.groups.len();
        let inner = self.choice(depth + 1)?;
        if !self.eat(")") {
            return Err(Error::new("a `(` is never closed"));
        }
        self.flags = outer;
        Ok(Some(match (look, name) {
            (Some(look), _) => Node::Look(inner.into(), look),
            (_, Some(_)) => Node::Capture(inner.into(), number),
            _ => inner,
        }))
    }

    /// Returns the `)` or `:` that ends them.
    fn set_flags(&mut self) -> Result<char, Error> {
        let mut is_on = true;
        loop {
            match self.next()? {
                end @ (')' | ':') => return Ok(end),
                '-' => is_on = false,
                'i' => self.flags.ignores_case = is_on,
                'x' => self.flags.ignores_spaces = is_on,
                // A name is one line of text, so these make no difference to whether it matches.
                'm' | 's' | 'u' | 'R' | 'U' => {}
                _ => return Err(Error::new("this kind of `(?` is not supported")),
            }
        }
    }

    fn bracket(&mut self) -> Result<Class, Error> {
        let is_negated = self.eat("^");
        let mut ranges = Ranges::new();
        while ranges.is_empty() || !self.eat("]") {
            let mut item = self.bracket_item()?;
            if let Some(low) = single(&item)
                && !self.rest.starts_with("-]")
                && self.eat("-")
            {
                let end = self.bracket_item()?;
                match single(&end) {
                    Some(high) if high < low => return Err(Error::new("a range runs backwards")),
                    Some(high) => item = vec![low..=high],
                    None => item.extend(end.into_iter().chain(['-'..='-'])),
                }
            }
            ranges.append(&mut item);
        }
        Ok(self.class(ranges, is_negated))
    }

    fn bracket_item(&mut self) -> Result<Ranges, Error> {
        if self.rest.contains(":]") && self.eat("[:") {
            let is_negated = self.eat("^");
            return named(self.until(":]")?, is_negated);
        }
        match self.next()? {
            '\\' => self.escape(),
            plain => Ok(vec![plain..=plain]),
        }
    }

    /// What follows a backslash.
    fn escape(&mut self) -> Result<Ranges, Error> {
        let sign = self.next()?;
        let character = match sign {
            'd' | 'D' => return named("digit", sign == 'D'),
            's' | 'S' => return named("space", sign == 'S'),
            'w' | 'W' => return named("word", sign == 'W'),
            'p' | 'P' if self.eat("{") => return named(self.until("}")?, sign == 'P'),
            'x' | 'u' if self.eat("{") => code_point(self.until("}")?)?,
            'x' | 'u' => {
                let digits = self.rest.split_at_checked(if sign == 'x' { 2 } else { 4 });
                let (digits, rest) = digits.unwrap_or_default();
                self.rest = rest;
                code_point(digits)?
            }
            't' => '\t',
            'n' => '\n',
            'r' => '\r',
            'f' => '\x0c',
            'v' => '\x0b',
            '1'..='9' | 'k' => return Err(Error::new("back-references are not supported")),
            _ if sign.is_ascii_alphanumeric() => {
                return Err(Error::new(format!("`\\{sign}` is not supported")));
            }
            _ => sign,
        };
        Ok(vec![character..=character])
    }

    fn class(&self, ranges: Ranges, is_negated: bool) -> Class {
        let ignores_case = self.flags.ignores_case;
        match single(&ranges).filter(|_| !is_negated) {
            Some(only) if ignores_case => Class::AnyCase(lower(only)),
            Some(only) => Class::Exactly(only),
            None => Class::Set {
                ranges: ranges.into(),
                is_negated,
                ignores_case,
            },
        }
    }

    fn eat(&mut self, sign: &str) -> bool {
        let rest = self.rest.strip_prefix(sign);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn next(&mut self) -> Result<char, Error> {
        let mut rest = self.rest.chars();
        let next = rest.next().ok_or_else(cut_short)?;
        self.rest = rest.as_str();
        Ok(next)
    }

    fn until(&mut self, end: &str) -> Result<&'a str, Error> {
        let (inside, rest) = self.rest.split_once(end).ok_or_else(cut_short)?;
        self.rest = rest;
        Ok(inside)
    }
}

/// Such as `a{2}?` or `a+*`. A longer run of signs would nest without a limit.
fn repeat_again(inner: Box<Node>, first: Repeat, second: Repeat) -> Result<Node, Error> {
    if matches!(*inner, Node::Repeat(..)) {
        return Err(Error::new("there is nothing to repeat"));
    }
    Ok(Node::Repeat(Node::Repeat(inner, first).into(), second))
}

fn cut_short() -> Error {
    Error::new("it ends in the middle of a bracket or an escape")
}

fn single(ranges: &[RangeInclusive<char>]) -> Option<char> {
    match ranges {
        [only] if only.start() == only.end() => Some(*only.start()),
        _ => None,
    }
}

fn code_point(digits: &str) -> Result<char, Error> {
    let character = u32::from_str_radix(digits, 16)
        .ok()
        .and_then(char::from_u32);
    character.ok_or_else(|| Error::new("an escape names no character"))
}

fn named(name: &str, is_negated: bool) -> Result<Ranges, Error> {
    // The first and last character of each range, in order.
    let ends = match name {
        "digit" => "09",
        "xdigit" => "09AFaf",
        "lower" => "az",
        "upper" => "AZ",
        "alpha" => "AZaz",
        "alnum" => "09AZaz",
        "word" => "09AZ__az",
        "punct" => "!/:@[`{~",
        "graph" => "!~",
        "print" => " ~",
        "ascii" => "\0\x7f",
        "blank" => "\t\t  ",
        "space" => "\t\r  \u{a0}\u{a0}\u{2000}\u{200a}\u{3000}\u{3000}",
        "Han" => "\u{3400}\u{4dbf}\u{4e00}\u{9fff}\u{f900}\u{faff}\u{20000}\u{323af}",
        _ => return Err(Error::new("this class of characters is not supported")),
    };
    let mut ends: Vec<_> = ends.chars().map(u32::from).collect();
    if is_negated {
        let gaps = ends
            .as_chunks()
            .0
            .iter()
            .flat_map(|[low, high]| [low.wrapping_sub(1), high + 1]);
        ends = [0]
            .into_iter()
            .chain(gaps)
            .chain([char::MAX.into()])
            .collect();
    }
    let range = |[low, high]: &[u32; 2]| Some(char::from_u32(*low)?..=char::from_u32(*high)?);
    Ok(ends.as_chunks().0.iter().filter_map(range).collect())
}
