//! Regular expressions over host names.

use crate::config::{Error, Regex};
use crate::memory::download;

#[derive(Debug)]
pub struct Pattern {
    /// Text that every match holds. Looking for it first spares the engine most names.
    required: Box<str>,
    regex: Regex,
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, Error> {
        let regex = Regex::new(text, true)?;
        download::progress(regex.bytes()).map_err(|error| Error::new(error.to_string()))?;
        let required = required_text(text).unwrap_or_default().into();
        Ok(Self { required, regex })
    }

    pub fn matches(&self, name: &str) -> bool {
        name.contains(&*self.required) && self.regex.is_match(name)
    }
}

/// The longest run of plain characters outside any group. Gives up on all but the simplest syntax.
fn required_text(pattern: &str) -> Option<String> {
    if pattern.contains("(?") {
        return None;
    }
    let mut runs = vec![String::new()];
    let mut depth = 0;
    let mut rest = pattern.chars();
    while let Some(character) = rest.next() {
        let run = runs.last_mut()?;
        let mut plain = None;
        match character {
            '\\' => match rest.next()? {
                escaped @ ('.' | '-') => plain = Some(escaped),
                'd' | 'w' | 'S' => {}
                _ => return None,
            },
            '[' => {
                let (class, after) = rest.as_str().split_once(']')?;
                if class.contains(['[', '\\']) || matches!(class, "" | "^") {
                    return None;
                }
                rest = after.chars();
            }
            '{' => {
                run.pop();
                let counts = |c: char| c.is_ascii_digit() || c == ',';
                let after = rest.as_str().trim_start_matches(counts);
                rest = after.strip_prefix('}')?.chars();
            }
            '?' | '*' | '+' => _ = run.pop(),
            '(' => depth += 1,
            ')' => depth -= 1,
            '|' if depth == 0 => return None,
            '-' | '_' | '0'..='9' | 'a'..='z' | 'A'..='Z' => plain = Some(character),
            _ => {}
        }
        match plain {
            Some(character) if depth == 0 => run.push(character.to_ascii_lowercase()),
            _ => runs.push(String::new()),
        }
    }
    runs.into_iter().max_by_key(String::len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcut_never_changes_an_answer() {
        #[rustfmt::skip]
        let pieces = [
            "a", "a", "b", "B", "ab", r"\.", ".", "?", "*", "+", "{0,2}", "|", "(", ")", "(a|b)",
            "[ab]", "[]a]", "[^a]", "[", "]", "^", "$", r"\d", r"\x61", "1", "(?x) ", r"\(",
        ];
        let mut random = fastrand::Rng::with_seed(5);
        let mut shortened = 0;
        for _ in 0..2000 {
            let piece = |_| pieces[random.usize(..pieces.len())];
            let text: String = (0..5).map(piece).collect();
            let Ok(pattern) = Pattern::new(&text) else {
                continue;
            };
            shortened += usize::from(!pattern.required.is_empty());
            for _ in 0..20 {
                let length = random.usize(..6);
                let letter = |_| ['a', 'b', '.', '1'][random.usize(..4)];
                let name: String = (0..length).map(letter).collect();
                let expected = pattern.regex.is_match(&name);
                assert_eq!(pattern.matches(&name), expected, "{text} on {name}");
            }
        }
        assert!(shortened > 150, "{shortened}");
    }
}
