//! Regular expressions over node names: `filter`, `exclude-filter` and renaming.

use crate::config::reader::{Error, Table, Value};
use crate::config::regex::Regex;

/// Keeps the patterns as text, which compares and takes little room.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

/// A valid expression.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(String);

pub fn patterns(value: Value<'_>) -> Result<Vec<Pattern>, Error> {
    let parts = value.text()?.split('`').filter(|part| !part.is_empty());
    parts.map(|part| Pattern::new(part, value)).collect()
}

impl Filter {
    pub fn read(table: &mut Table<'_>) -> Result<Self, Error> {
        Ok(Self {
            include: table.read("filter", patterns)?.unwrap_or_default(),
            exclude: table.read("exclude-filter", patterns)?.unwrap_or_default(),
        })
    }

    /// Keeps what `filter` matches. Several patterns also set the order.
    pub fn include<T>(&self, items: Vec<T>, name: impl Fn(&T) -> &str) -> Vec<T> {
        if self.include.is_empty() {
            return items;
        }
        let patterns: Vec<_> = self.include.iter().filter_map(Pattern::compile).collect();
        let place = |item: &T| patterns.iter().position(|it| it.is_match(name(item)));
        let placed = items.into_iter().map(|item| Some((place(&item)?, item)));
        let mut placed: Vec<_> = placed.flatten().collect();
        placed.sort_by_key(|(place, _)| *place);
        placed.into_iter().map(|(_, item)| item).collect()
    }

    /// Removes what `exclude-filter` matches.
    pub fn exclude<T>(&self, items: &mut Vec<T>, name: impl Fn(&T) -> &str) {
        for pattern in self.exclude.iter().filter_map(Pattern::compile) {
            items.retain(|item| !pattern.is_match(name(item)));
        }
    }
}

impl Pattern {
    pub fn new(text: &str, place: Value<'_>) -> Result<Self, Error> {
        Regex::new(text, false).map_err(|error| place.place(error))?;
        Ok(Self(text.into()))
    }

    pub fn compile(&self) -> Option<Regex> {
        Regex::new(&self.0, false).ok()
    }
}

/// Reads `exclude-type`.
pub fn excludes_anytls(table: &mut Table<'_>) -> Result<bool, Error> {
    let types = table.read("exclude-type", Value::text)?.unwrap_or_default();
    Ok(types
        .split('|')
        .any(|kind| kind.trim().eq_ignore_ascii_case("anytls")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::reader::Document;

    const NAMES: [&str; 6] = [
        "🇭🇰 香港 1",
        "hk 2",
        "HK 台",
        "US 1",
        "Russia",
        "united STATES",
    ];

    fn kept(key: &str, pattern: &str) -> Result<String, Error> {
        let document = Document::from_pairs([(key, pattern)]);
        let filter = Filter::read(&mut document.root().table()?)?;
        let mut names = filter.include(NAMES.to_vec(), |name| name);
        filter.exclude(&mut names, |name| name);
        Ok(names.join(","))
    }

    #[test]
    fn filters_read_as_in_mihomo() {
        for (pattern, expected) in [
            ("(?i)港|hk", "🇭🇰 香港 1,hk 2,HK 台"),
            ("US|(?i)states", "US 1,united STATES"),
            ("(?=.*(🇭🇰|(?i)hk))^((?!(台|日)).)*$", "🇭🇰 香港 1,hk 2"),
            ("(?i)(?<![a-z])us", "US 1"),
            ("((?i)h)K", "HK 台"),
            (r"(?i)[|(]|\(|russ", "Russia"),
            ("US`港", "US 1,🇭🇰 香港 1"),
        ] {
            assert_eq!(kept("filter", pattern).unwrap(), expected, "{pattern}");
        }
        assert_eq!(kept("exclude-filter", r"\d`(?i)s").unwrap(), "HK 台");
        let error = kept("filter", "(HK").unwrap_err().to_string();
        assert!(error.starts_with("filter: bad regular expression"));
    }
}
