//! A file's words in messages: quoting them, and guessing what was meant.

/// Makes text from a file fit for a message: short, free of control codes, and cut where a link or
/// a password starts.
pub fn quote(text: &str) -> String {
    let secret = ["://", "password:", "password=", "secret:"]
        .iter()
        .filter_map(|marker| Some(text.find(marker)? + marker.len()))
        .min();
    let shown = &text[..secret.unwrap_or(text.len())];
    let mut quoted = String::from("`");
    for character in shown.chars().take(MAX_QUOTED) {
        if character.is_control() {
            quoted.extend(character.escape_default());
        } else {
            quoted.push(character);
        }
    }
    if secret.is_some() || shown.chars().nth(MAX_QUOTED).is_some() {
        quoted.push_str("...");
    }
    quoted + "`"
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if word.len() > MAX_QUOTED {
        return None;
    }
    let fold = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let word = fold(word);
    let length = word.chars().count();
    candidates
        .into_iter()
        .filter(|candidate| candidate.len() <= 2 * MAX_QUOTED)
        .filter_map(|candidate| {
            let allowed = if candidate.len() > 5 { 2 } else { 1 };
            let folded = fold(candidate);
            if folded.chars().count().abs_diff(length) > allowed {
                return None;
            }
            let distance = strsim::osa_distance(&word, &folded);
            (distance <= allowed).then_some((distance, candidate))
        })
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

const MAX_QUOTED: usize = 100;
