//! What is wrong with a file, where, and what would fix it.

use std::fmt;
use std::path::Path;

/// Never holds a password: text from the file enters only through `quote`.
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

    pub fn key(&self) -> &str {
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
