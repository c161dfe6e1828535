//! Host names as 64-bit fingerprints.
//!
//! The hash is keyed at random, so nobody can craft a collision. By chance, one lookup in about
//! 10^13 matches wrongly against a few hundred thousand names.

use std::hash::{BuildHasher, RandomState};

use super::pattern::Pattern;
use crate::config::{Error, NamePattern};

pub const MAX_NAMES: usize = 1 << 22;
pub const MAX_KEYWORDS: usize = 16_384;
pub const MAX_PATTERNS: usize = 2048;

/// A fingerprint's low bits say at which depths below the name it matches.
const ITSELF: u64 = 1;
const CHILDREN: u64 = 2;
const DEEPER: u64 = 4;
const DEPTHS: u64 = ITSELF | CHILDREN | DEEPER;

/// Answers only after [`Self::finish`].
#[derive(Debug, Default)]
pub struct NameSet {
    key: RandomState,
    fingerprints: Vec<u64>,
    keywords: Vec<Box<str>>,
    patterns: Vec<Pattern>,
}

impl NameSet {
    pub fn add(&mut self, pattern: &NamePattern) -> Result<(), Error> {
        let (name, depths) = match pattern {
            NamePattern::Exact(name) => (name, ITSELF),
            NamePattern::Suffix(name) => (name, DEPTHS),
            NamePattern::Below(name) => (name, CHILDREN | DEEPER),
            NamePattern::Child(name) => (name, CHILDREN),
            NamePattern::Keyword(word) => {
                check_room(&self.keywords, MAX_KEYWORDS, "keywords")?;
                self.keywords.push(word.clone());
                return Ok(());
            }
            NamePattern::Regex(text) => {
                check_room(&self.patterns, MAX_PATTERNS, "expressions")?;
                self.patterns.push(Pattern::new(text)?);
                return Ok(());
            }
        };
        check_room(&self.fingerprints, MAX_NAMES, "names")?;
        self.fingerprints.push(self.hash(name) | depths);
        Ok(())
    }

    pub fn finish(mut self) -> Self {
        self.fingerprints.sort_unstable();
        self.fingerprints.dedup_by(|next, kept| {
            let is_same_name = *next & !DEPTHS == *kept & !DEPTHS;
            if is_same_name {
                *kept |= *next;
            }
            is_same_name
        });
        self.fingerprints.shrink_to_fit();
        self
    }

    pub fn len(&self) -> usize {
        self.fingerprints.len() + self.keywords.len() + self.patterns.len()
    }

    /// `name` is in lower case, with no dot at its end.
    pub fn contains(&self, name: &str) -> bool {
        let parents = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
        let depths = std::iter::once(CHILDREN).chain(std::iter::repeat(DEEPER));
        self.lists(name, ITSELF)
            || (parents.zip(depths)).any(|(parent, depth)| self.lists(parent, depth))
            || self.keywords.iter().any(|word| name.contains(&**word))
            || self.patterns.iter().any(|pattern| pattern.matches(name))
    }

    fn lists(&self, name: &str, depth: u64) -> bool {
        let hash = self.hash(name);
        let found = (self.fingerprints).binary_search_by_key(&hash, |entry| entry & !DEPTHS);
        found.is_ok_and(|index| self.fingerprints[index] & depth != 0)
    }

    fn hash(&self, name: &str) -> u64 {
        self.key.hash_one(name) & !DEPTHS
    }
}

fn check_room<T>(list: &[T], limit: usize, what: &str) -> Result<(), Error> {
    if list.len() == limit {
        return Err(Error::new(format!("more than {limit} {what}")));
    }
    Ok(())
}
