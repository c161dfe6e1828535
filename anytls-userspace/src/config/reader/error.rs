//! What is wrong with a file, where, and what would fix it.

use std::fmt;
use std::path::Path;

/// Never holds a password: text from the file enters only through `quote`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    place: Box<Place>,
    cause: String,
    fix: Option<String>,
    unsupported: bool,
    /// The same file's further errors, which are printed on lines of their own.
    others: Box<[Self]>,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            place: Box::default(),
            cause: cause.into(),
            fix: None,
            unsupported: false,
            others: Box::default(),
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

    /// The cause and the fix.
    pub fn message(&self) -> String {
        match &self.fix {
            Some(fix) => format!("{}; {fix}", self.cause),
            None => self.cause.clone(),
        }
    }

    pub fn line(&self) -> Option<u32> {
        self.place.line
    }

    /// This error and the further ones, each by itself.
    pub fn split(mut self) -> impl Iterator<Item = Self> {
        let others = std::mem::take(&mut self.others);
        std::iter::once(self).chain(others)
    }

    pub fn key(&self) -> &str {
        &self.place.key
    }

    pub fn prefixed(mut self, prefix: &str) -> Self {
        self.cause.insert_str(0, prefix);
        self
    }

    /// One error that holds all of `errors`, in the file's order.
    pub fn join(mut errors: Vec<Self>) -> Option<Self> {
        errors.sort_by_key(|error| error.place.line.unwrap_or(u32::MAX));
        let mut errors = errors.into_iter();
        let first = errors.next()?;
        let others = errors.collect();
        Some(Self { others, ..first })
    }

    /// Whether one edit mends both, as when several entries merge the same anchor.
    pub(super) fn repeats(&self, other: &Self) -> bool {
        let keys = [self, other].map(|error| error.key().rsplit('.').next());
        (self.place.line, &self.cause, keys[0]) == (other.place.line, &other.cause, keys[1])
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.place, self.message())?;
        self.others.iter().try_for_each(|it| write!(f, "\n{it}"))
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
