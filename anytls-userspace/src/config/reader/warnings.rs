//! What a file asks for in vain, or at a risk.

use std::fmt::Write as _;

use super::words::quote;

const MAX_SUBJECTS: usize = 24;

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
