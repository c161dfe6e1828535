//! Finds brackets that are nested too deeply, before the YAML parser sees them. For each token, the
//! parser spends time on every open bracket, and it checks their depth only once it has read all.
//!
//! Whether a bracket opens a value, or is part of some text, depends on all of YAML's block syntax.
//! But inside a bracket that does, the syntax is small. So every bracket is assumed to, and all of
//! those readings are followed at once: the true one is among them.

/// Twice what the parser accepts in the end, which leaves room for the false readings.
const MAX_DEPTH: u16 = 256;

/// Where a reading stands inside brackets.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    BetweenTokens,
    Plain,
    PlainAfterSpace,
    PlainAfterColon,
    SingleQuoted,
    DoubleQuoted,
    Escape,
    Comment,
    Anchor,
    Tag,
}

const STATES: [State; 10] = [
    State::BetweenTokens,
    State::Plain,
    State::PlainAfterSpace,
    State::PlainAfterColon,
    State::SingleQuoted,
    State::DoubleQuoted,
    State::Escape,
    State::Comment,
    State::Anchor,
    State::Tag,
];

/// The line on which the nesting passes the limit.
pub(super) fn too_deep_at(text: &str) -> Option<usize> {
    // Too few brackets need no closer look.
    text.matches(['[', '{']).nth(MAX_DEPTH.into())?;
    // The deepest reading in each state, or zero for none.
    let mut depths = [0; STATES.len()];
    let mut line = 1;
    for character in text.chars() {
        let mut next = [0; STATES.len()];
        next[State::BetweenTokens as usize] = u16::from(matches!(character, '[' | '{'));
        for (state, depth) in STATES.into_iter().zip(depths).filter(|(_, it)| *it > 0) {
            let (after, depth) = step(state, depth, character);
            if depth > MAX_DEPTH {
                return Some(line);
            }
            next[after as usize] = depth.max(next[after as usize]);
            // A comma ends some tags, and is part of others.
            if (state, character) == (State::Tag, ',') {
                let between = &mut next[State::BetweenTokens as usize];
                *between = depth.max(*between);
            }
        }
        depths = next;
        line += usize::from(character == '\n');
    }
    None
}

fn step(state: State, depth: u16, character: char) -> (State, u16) {
    let is_break = matches!(character, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let is_space = is_break || matches!(character, ' ' | '\t');
    let is_plain = matches!(
        state,
        State::Plain | State::PlainAfterSpace | State::PlainAfterColon
    );
    let after = match (state, character) {
        (State::SingleQuoted, '\'') | (State::DoubleQuoted, '"') => State::BetweenTokens,
        (State::DoubleQuoted, '\\') => State::Escape,
        (State::Escape, _) => State::DoubleQuoted,
        (State::Comment, _) if is_break => State::BetweenTokens,
        (State::Tag | State::PlainAfterColon, _) if is_space => State::BetweenTokens,
        (State::SingleQuoted | State::DoubleQuoted | State::Comment | State::Tag, _) => state,
        (State::Anchor, 'a'..='z' | 'A'..='Z' | '0'..='9' | '-' | '_') => State::Anchor,
        (_, '[' | '{') => return (State::BetweenTokens, depth + 1),
        (_, ']' | '}') => return (State::BetweenTokens, depth - 1),
        (_, ',') => State::BetweenTokens,
        (State::BetweenTokens | State::PlainAfterSpace, '#') => State::Comment,
        (_, ':') if is_plain => State::PlainAfterColon,
        _ if is_plain && is_space => State::PlainAfterSpace,
        _ if is_plain => State::Plain,
        (_, '\'') => State::SingleQuoted,
        (_, '"') => State::DoubleQuoted,
        (_, '&' | '*') => State::Anchor,
        (_, '!') => State::Tag,
        _ if is_space || matches!(character, ':' | '?' | '\u{feff}') => State::BetweenTokens,
        _ => State::Plain,
    };
    (after, depth)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_comments_hide_no_nesting() {
        for level in [
            "[",
            "{a: ",
            "[\"]\",",
            "['\"',']',",
            "[a\", \"\\\"]\",",
            "[ #]\n",
            "[!<]> ",
        ] {
            for before in ["", "# [\"\n", "a: it's\nb: '['\nc: "] {
                let text = format!("{before}{}", level.repeat(300));
                assert!(too_deep_at(&text).is_some(), "{before}{level}");
            }
        }
    }

    #[test]
    fn brackets_in_names_and_comments_are_no_nesting() {
        for entry in [
            "- {name: \"[HK] it's\", alpn: [h2], filter: '^[^(\\[]+$'}\n",
            "- {name: \"[HK\", password: 'a{b'}\n",
            "- name: it's [HK] # {x}\n  alpn: [h2]\n",
        ] {
            assert_eq!(too_deep_at(&entry.repeat(1000)), None, "{entry}");
        }
    }
}
