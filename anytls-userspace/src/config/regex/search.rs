//! Backtracking that remembers where it has been. A step that has failed at one position would fail
//! there again, so the work is at most the steps times the characters; and times the characters
//! once more for a look-around that holds at many positions.

use std::collections::BTreeSet;

use super::program::{self, Step};
use super::syntax::{self, Anchor, Class, Look, Parsed, lower};
use crate::config::reader::Error;

const MAX_PATTERN_BYTES: usize = 4096;
/// Only this much of a name is looked at, or made by a replacement.
const MAX_CHARACTERS: usize = 512;

#[derive(Debug)]
pub struct Regex {
    steps: Box<[Step]>,
    groups: Vec<Box<str>>,
}

struct Search<'a> {
    steps: &'a [Step],
    /// Each character, and its lower case.
    text: Vec<(char, char)>,
    /// A row of bits for each step, with one for each position.
    visited: Vec<u64>,
    row: usize,
    /// The look-arounds that have matched, by first step and position.
    looks: BTreeSet<(usize, usize)>,
    /// Empty unless groups are wanted.
    slots: Vec<Option<usize>>,
}

/// What to do when a step fails.
enum Undo {
    Try { step: usize, at: usize },
    Restore { slot: usize, at: Option<usize> },
}

impl Regex {
    pub fn new(pattern: &str, ignores_case: bool) -> Result<Self, Error> {
        let build = || {
            if pattern.len() > MAX_PATTERN_BYTES {
                return Err(Error::new(format!(
                    "it is longer than {MAX_PATTERN_BYTES} bytes"
                )));
            }
            let Parsed { root, groups } = syntax::parse(pattern, ignores_case)?;
            let steps = program::compile(&root)?;
            Ok(Self { steps, groups })
        };
        build().map_err(|error| error.prefixed("bad regular expression: "))
    }

    /// About the memory that it holds. Counted repeats make that far more than its text.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.steps)
    }

    pub fn is_match(&self, text: &str) -> bool {
        Search::new(&self.steps, text, 0).find(0).is_some()
    }

    /// In `replacement`, `$1` and `${name}` stand for groups, `$0` for the match and `$$` for `$`.
    pub fn replace_all(&self, text: &str, replacement: &str) -> String {
        let mut search = Search::new(&self.steps, text, 2 * (self.groups.len() + 1));
        let (mut output, mut copied, mut from) = (String::new(), 0, 0);
        while output.len() < 4 * MAX_CHARACTERS
            && let Some((start, end)) = search.find(from)
        {
            (search.slots[0], search.slots[1]) = (Some(start), Some(end));
            output.extend(search.between(copied, start));
            self.expand(replacement, &search, &mut output);
            (copied, from) = (end, end.max(start + 1));
            search.visited.fill(0);
            search.slots.fill(None);
            search.looks.clear();
        }
        output.extend(search.between(copied, search.text.len()));
        output.chars().take(MAX_CHARACTERS).collect()
    }

    fn expand(&self, replacement: &str, search: &Search<'_>, output: &mut String) {
        let mut rest = replacement;
        while let Some((before, after)) = rest.split_once('$') {
            output.push_str(before);
            let braced = after.strip_prefix('{').and_then(|it| it.split_once('}'));
            let digits = after.bytes().take_while(u8::is_ascii_digit).count();
            let (name, next) = braced.unwrap_or(after.split_at(digits));
            if name.is_empty() {
                output.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
                continue;
            }
            let named = || Some(self.groups.iter().position(|it| **it == *name)? + 1);
            let number = name.parse().ok().or_else(named);
            let ends = number.and_then(|it: usize| search.slots.as_chunks().0.get(it));
            if let Some([Some(start), Some(end)]) = ends {
                output.extend(search.between(*start, *end));
            }
            rest = next;
        }
        output.push_str(rest);
    }
}

impl<'a> Search<'a> {
    fn new(steps: &'a [Step], text: &str, slots: usize) -> Self {
        let text = text.chars().take(MAX_CHARACTERS);
        let text: Vec<_> = text.map(|it| (it, lower(it))).collect();
        let row = text.len() / 64 + 1;
        Self {
            steps,
            text,
            visited: vec![0; steps.len() * row],
            row,
            looks: BTreeSet::new(),
            slots: vec![None; slots],
        }
    }

    /// The leftmost match that starts at `from` or later.
    fn find(&mut self, from: usize) -> Option<(usize, usize)> {
        let mut undo = Vec::new();
        let mut starts = from..=self.text.len();
        starts.find_map(|start| Some((start, self.run(0, start, false, &mut undo)?)))
    }

    /// Returns where the match ends. `undo` is empty, and is lent only to save allocations.
    fn run(
        &mut self,
        mut step: usize,
        mut at: usize,
        backwards: bool,
        undo: &mut Vec<Undo>,
    ) -> Option<usize> {
        loop {
            let (word, bit) = (&mut self.visited[step * self.row + at / 64], 1 << (at % 64));
            let is_new = *word & bit == 0;
            *word |= bit;
            let next = match &self.steps[step] {
                _ if !is_new => None,
                Step::Done => return Some(at),
                Step::Character(class) => {
                    let index = if backwards { at.wrapping_sub(1) } else { at };
                    let found = self.text.get(index).filter(|it| holds(class, **it));
                    found.map(|_| (step + 1, if backwards { index } else { at + 1 }))
                }
                Step::Anchor(anchor) => self.is_at(*anchor, at).then_some((step + 1, at)),
                Step::Jump(to) => Some((*to, at)),
                Step::Fork(first, second) => {
                    undo.push(Undo::Try { step: *second, at });
                    Some((*first, at))
                }
                &Step::Save(slot) => {
                    if let Some(saved) = self.slots.get_mut(slot) {
                        let at = saved.replace(at);
                        undo.push(Undo::Restore { slot, at });
                    }
                    Some((step + 1, at))
                }
                &Step::Look(look, end) => {
                    (self.look(look, step + 1, end, at) != look.is_negated).then_some((end, at))
                }
            };
            (step, at) = next.or_else(|| self.backtrack(undo))?;
        }
    }

    fn backtrack(&mut self, undo: &mut Vec<Undo>) -> Option<(usize, usize)> {
        loop {
            match undo.pop()? {
                Undo::Try { step, at } => return Some((step, at)),
                Undo::Restore { slot, at } => self.slots[slot] = at,
            }
        }
    }

    fn look(&mut self, look: Look, first: usize, end: usize, at: usize) -> bool {
        if self.looks.contains(&(first, at)) {
            return true;
        }
        let matches = self
            .run(first, at, look.is_behind, &mut Vec::new())
            .is_some();
        if matches {
            // Not every step on the way has failed, so those marks would mislead the next try.
            self.visited[first * self.row..end * self.row].fill(0);
            self.looks.insert((first, at));
        }
        matches
    }

    fn is_at(&self, anchor: Anchor, at: usize) -> bool {
        let is_word = |index: usize| {
            let character = self.text.get(index);
            character.is_some_and(|(it, _)| it.is_ascii_alphanumeric() || *it == '_')
        };
        match anchor {
            Anchor::Start => at == 0,
            Anchor::End => at == self.text.len(),
            Anchor::WordBoundary(wanted) => (is_word(at.wrapping_sub(1)) != is_word(at)) == wanted,
        }
    }

    fn between(&self, start: usize, end: usize) -> impl Iterator<Item = char> {
        self.text.iter().take(end).skip(start).map(|(it, _)| *it)
    }
}

fn holds(class: &Class, (character, lowered): (char, char)) -> bool {
    match class {
        Class::Exactly(wanted) => character == *wanted,
        Class::AnyCase(wanted) => lowered == *wanted,
        Class::Set {
            ranges,
            is_negated,
            ignores_case,
        } => {
            let has = |it: char| ranges.iter().any(|range| range.contains(&it));
            let in_other_case = || has(lowered) || character.to_uppercase().take(1).any(has);
            (has(character) || (*ignores_case && in_other_case())) != *is_negated
        }
    }
}
