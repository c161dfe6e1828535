//! What became of a list's entries.

use crate::config::{Error, quote};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub entries: usize,
    pub skipped: usize,
    /// The place and the reason.
    pub first_skipped: Option<String>,
    /// Skipped entries that no other program would take either.
    pub(super) malformed: usize,
}

impl Tally {
    pub fn of(entries: usize) -> Self {
        Self {
            entries,
            ..Self::default()
        }
    }

    /// Binary formats have no lines.
    pub(super) fn count(&mut self, line: Option<usize>, text: &str, outcome: Result<(), Error>) {
        let Err(error) = outcome else {
            self.entries += 1;
            return;
        };
        self.skipped += 1;
        self.malformed += usize::from(!error.is_unsupported());
        self.first_skipped.get_or_insert_with(|| {
            let line = line.map(|line| format!("line {line}: "));
            let line = line.unwrap_or_default();
            format!("{line}{}: {}", quote(text), error.cause())
        });
    }

    pub fn describe_skipped(&self) -> Option<String> {
        let first = self.first_skipped.as_ref()?;
        let (skipped, all) = (self.skipped, self.skipped + self.entries);
        Some(format!(
            "skipped {skipped} of {all} entries, the first on {first}"
        ))
    }
}
