//! What a file asks for in vain, or at a risk. Warnings stay data until they are printed.

use std::collections::HashMap;
use std::fmt;

use super::words::quote;

/// A warning names this many, and counts the rest.
const MAX_SUBJECTS: usize = 12;
const MAX_LINES: usize = 40;

/// How much a warning matters, most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rank {
    /// Others may read the traffic, or use the gateway.
    Security,
    /// Some traffic does not go where the file sends it.
    Traffic,
    Notice,
    /// A setting of mihomo's has no effect here. All of these share one line.
    NoEffect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    rank: Rank,
    /// Says the consequence.
    message: String,
    /// The keys, nodes or rules that it holds for, quoted.
    subjects: Vec<String>,
    /// How many more there are.
    unnamed: usize,
}

impl Warning {
    pub fn new(rank: Rank, message: impl Into<String>) -> Self {
        Self {
            rank,
            message: message.into(),
            subjects: Vec::new(),
            unnamed: 0,
        }
    }

    pub fn about(mut self, subject: &str) -> Self {
        self.name(quote(subject));
        self
    }

    fn name(&mut self, subject: String) {
        if self.subjects.contains(&subject) {
            return;
        }
        if self.subjects.len() < MAX_SUBJECTS {
            self.subjects.push(subject);
        } else {
            self.unnamed += 1;
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if !self.subjects.is_empty() {
            write!(f, ": {}", self.subjects.join(", "))?;
        }
        if self.unnamed > 0 {
            write!(f, " and {} more", self.unnamed)?;
        }
        Ok(())
    }
}

/// Warnings with the same message are folded into one, so a thousand nodes make one line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Warnings {
    list: Vec<Warning>,
    places: HashMap<(Rank, String), usize>,
}

impl Warnings {
    pub fn add(&mut self, warning: Warning) {
        let key = (warning.rank, warning.message.clone());
        let place = *self.places.entry(key).or_insert(self.list.len());
        let Some(known) = self.list.get_mut(place) else {
            return self.list.push(warning);
        };
        known.unnamed += warning.unnamed;
        for subject in warning.subjects {
            known.name(subject);
        }
    }

    /// Adds a [`Rank::Notice`].
    pub fn push(&mut self, message: impl Into<String>) {
        self.add(Warning::new(Rank::Notice, message));
    }

    /// Adds a [`Rank::Notice`] about `subject`.
    pub fn about(&mut self, subject: &str, message: &str) {
        self.add(Warning::new(Rank::Notice, message).about(subject));
    }

    /// Adds a [`Rank::NoEffect`]. `instead` says what happens in place of what `subject` asks for.
    pub fn lacking(&mut self, subject: &str, instead: &str) {
        self.add(Warning::new(Rank::NoEffect, instead).about(subject));
    }

    pub fn append(&mut self, other: Self) {
        for warning in other.list {
            self.add(warning);
        }
    }

    /// The lines to print, the most important first.
    pub fn lines(&self) -> Vec<String> {
        let mut list: Vec<_> = self.list.iter().collect();
        list.sort_by_key(|warning| warning.rank);
        let (own_lines, shared) =
            list.split_at(list.partition_point(|it| it.rank < Rank::NoEffect));
        let mut lines = first_few(own_lines);
        if !shared.is_empty() {
            let parts = first_few(shared).join("; ");
            lines.push(format!("some settings have no effect here. {parts}"));
        }
        lines
    }
}

fn first_few(warnings: &[&Warning]) -> Vec<String> {
    let (shown, rest) = warnings.split_at(warnings.len().min(MAX_LINES));
    let rest = (!rest.is_empty()).then(|| format!("{} more warnings are not shown", rest.len()));
    shown.iter().map(ToString::to_string).chain(rest).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_are_ranked_and_folded() {
        let mut warnings = Warnings::default();
        warnings.lacking("tun", "x");
        warnings.lacking("ntp", "y");
        warnings.push("once");
        let mut more = Warnings::default();
        more.push("once");
        for node in [0, 0].into_iter().chain(0..20) {
            more.add(Warning::new(Rank::Security, "open").about(&node.to_string()));
        }
        warnings.append(more);
        let lines = warnings.lines();
        assert!(lines[0].starts_with("open: `0`, `1`, ") && lines[0].ends_with("`11` and 8 more"));
        let shared = "some settings have no effect here. x: `tun`; y: `ntp`";
        assert_eq!(lines[1..], ["once", shared]);
    }
}
