//! What is wrong with a file, where, and what would fix it.

use std::fmt::{self, Write as _};
use std::path::Path;

/// Never holds a password: text from the file enters only through [`quote`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}{cause}{}", fix.as_ref().map(|fix| format!("; {fix}")).unwrap_or_default())]
pub struct Error {
    place: Box<Place>,
    cause: String,
    fix: Option<String>,
    unsupported: bool,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            place: Box::default(),
            cause: cause.into(),
            fix: None,
            unsupported: false,
        }
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    /// Replaces the line and key.
    pub fn at(mut self, line: Option<u32>, key: String) -> Self {
        self.place.line = line;
        self.place.key = key;
        self
    }

    pub fn in_file(mut self, path: &Path) -> Self {
        self.place.file = Some(path.display().to_string());
        self
    }

    /// Marks input that is valid for other programs but asks for something that we lack.
    pub fn unsupported(mut self) -> Self {
        self.unsupported = true;
        self
    }

    pub fn is_unsupported(&self) -> bool {
        self.unsupported
    }

    /// The message without its place and fix.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    pub(super) fn key(&self) -> &str {
        &self.place.key
    }

    pub fn prefixed(mut self, prefix: &str) -> Self {
        self.cause.insert_str(0, prefix);
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Place {
    file: Option<String>,
    line: Option<u32>,
    key: String,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(f, "{file}: ")?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        if !self.key.is_empty() {
            write!(f, "{}: ", self.key)?;
        }
        Ok(())
    }
}

/// Things that work, though perhaps not as the user expects.
#[derive(Debug, Default)]
pub struct Warnings(Vec<Warning>);

#[derive(Debug)]
struct Warning {
    message: String,
    subjects: Vec<String>,
    count: usize,
    /// It is about a feature that we lack.
    lacking: bool,
}

impl Warnings {
    pub fn push(&mut self, message: impl Into<String>) {
        self.0.push(Warning {
            message: message.into(),
            subjects: Vec::new(),
            count: 0,
            lacking: false,
        });
    }

    /// Adds `subject` to the one warning with this message, so a thousand nodes make one line.
    pub fn about(&mut self, subject: &str, message: &str) {
        self.add(subject, message);
    }

    /// Like [`Self::about`], for what a file made for mihomo asks of us in vain. `instead` says
    /// what happens. All of these make a single warning together.
    pub fn lacking(&mut self, subject: &str, instead: &str) {
        self.add(subject, instead).lacking = true;
    }

    fn add(&mut self, subject: &str, message: &str) -> &mut Warning {
        let index = self.0.iter().position(|known| known.message == message);
        let index = index.unwrap_or_else(|| {
            self.push(message);
            self.0.len() - 1
        });
        let warning = &mut self.0[index];
        warning.count += 1;
        if warning.subjects.len() < MAX_SUBJECTS {
            warning.subjects.push(quote(subject));
        }
        warning
    }

    pub fn into_lines(self) -> Vec<String> {
        let line = |warning: Warning| {
            let mut line = warning.message;
            if warning.count > 0 {
                let _ = write!(line, ": {}", warning.subjects.join(", "));
            }
            if warning.count > MAX_SUBJECTS {
                let _ = write!(line, " and {} more", warning.count - MAX_SUBJECTS);
            }
            line
        };
        let (lacking, others): (Vec<_>, Vec<_>) = self.0.into_iter().partition(|it| it.lacking);
        let lacking: Vec<_> = lacking.into_iter().map(line).collect();
        let lacking = (!lacking.is_empty())
            .then(|| format!("some settings have no effect here. {}", lacking.join("; ")));
        lacking
            .into_iter()
            .chain(others.into_iter().map(line))
            .collect()
    }
}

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
    candidates
        .into_iter()
        .filter_map(|candidate| {
            let distance = strsim::osa_distance(&word, &fold(candidate));
            let allowed = if candidate.len() > 5 { 2 } else { 1 };
            (distance <= allowed).then_some((distance, candidate))
        })
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}

const MAX_QUOTED: usize = 100;
const MAX_SUBJECTS: usize = 24;
