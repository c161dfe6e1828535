//! Turns conditions into matchers, reading each category and list once.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::data::{GeoFile, Tally, read_list};
use super::matcher::Matcher;
use super::sets::{AddressSet, NameSet};
use crate::config::{
    Behavior, Condition, End, Error, ListSource, MAX_LIST_BYTES, RuleProvider, Rules, quote, reader,
};

/// The entries of one list, or the rules of one `OR`, that must be tried one by one.
const MAX_UNINDEXED: usize = 16_384;

/// A rule provider that is in use.
#[derive(Clone, Debug)]
pub struct List {
    pub name: Box<str>,
    /// `None` until the first good download.
    pub tally: Option<Tally>,
    matcher: Matcher,
}

pub type Candidate<'a> = (&'a Path, &'a [u8]);

pub struct Loader<'a> {
    rules: &'a Rules,
    geosite: Option<GeoFile>,
    geoip: Option<GeoFile>,
    sites: HashMap<Box<str>, Arc<NameSet>>,
    countries: HashMap<Box<str>, (Arc<AddressSet>, bool)>,
    /// A download on trial, to be read in place of the file that it would replace.
    pub candidate: Option<Candidate<'a>>,
    pub lists: Vec<List>,
    pub warnings: Vec<String>,
}

/// Alternatives, with all their names in one set and all their prefixes in another.
#[derive(Default)]
pub struct Union {
    names: NameSet,
    sources: AddressSet,
    destinations: AddressSet,
    no_resolve: AddressSet,
    others: Vec<Matcher>,
}

impl<'a> Loader<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            rules,
            geosite: None,
            geoip: None,
            sites: HashMap::new(),
            countries: HashMap::new(),
            candidate: None,
            lists: Vec::new(),
            warnings: Vec::new(),
        }
    }

    pub fn matcher(&mut self, condition: &Condition) -> Result<Matcher, Error> {
        Ok(match condition {
            Condition::Name(_) | Condition::Prefix(..) | Condition::Any(_) => {
                self.union([condition])?
            }
            Condition::GeoSite(selector) => Matcher::Names(self.site(selector)?),
            Condition::GeoIp(end, code) => self.country(*end, code)?,
            Condition::Ports(end, ranges) => Matcher::Ports(*end, ranges[..].into()),
            Condition::Mac(mac) => Matcher::Mac(*mac),
            Condition::Network(network) => Matcher::Network(*network),
            Condition::Interface(name) => Matcher::Interface(name[..].into()),
            Condition::RuleSet(name) => self.list(name)?,
            Condition::NoResolve(inner) => Matcher::NoResolve(self.matcher(inner)?.into()),
            Condition::Not(inner) => Matcher::Not(self.matcher(inner)?.into()),
            Condition::All(parts) => {
                let parts = parts.iter().map(|part| self.matcher(part));
                Matcher::All(parts.collect::<Result<_, _>>()?)
            }
        })
    }

    pub fn add(&mut self, union: &mut Union, condition: &Condition) -> Result<(), Error> {
        match condition {
            Condition::Name(pattern) => return union.names.add(pattern),
            Condition::Prefix(End::Source, prefix) => return union.sources.add(*prefix),
            Condition::Prefix(End::Destination, prefix) => return union.destinations.add(*prefix),
            Condition::Any(parts) => return parts.iter().try_for_each(|it| self.add(union, it)),
            Condition::NoResolve(inner) => match **inner {
                Condition::Prefix(End::Destination, prefix) => return union.no_resolve.add(prefix),
                Condition::Name(_) | Condition::Prefix(..) => return self.add(union, inner),
                _ => {}
            },
            _ => {}
        }
        if union.others.len() == MAX_UNINDEXED {
            let cause = format!("more than {MAX_UNINDEXED} entries that are no name or prefix");
            return Err(Error::new(cause));
        }
        union.others.push(self.matcher(condition)?);
        Ok(())
    }

    pub fn parse_list(
        &mut self,
        bytes: &[u8],
        behavior: Behavior,
    ) -> Result<(Matcher, Tally), Error> {
        let mut union = Union::default();
        let tally = read_list(bytes, behavior, |entry| self.add(&mut union, entry))?;
        Ok((union.finish(), tally))
    }

    fn union<'c>(
        &mut self,
        conditions: impl IntoIterator<Item = &'c Condition>,
    ) -> Result<Matcher, Error> {
        let mut union = Union::default();
        for condition in conditions {
            self.add(&mut union, condition)?;
        }
        Ok(union.finish())
    }

    fn site(&mut self, selector: &str) -> Result<Arc<NameSet>, Error> {
        if !self.sites.contains_key(selector) {
            let names = opened(&mut self.geosite, &self.rules.geosite)?.names(selector)?;
            self.sites.insert(selector.into(), names.into());
        }
        Ok(self.sites[selector].clone())
    }

    fn country(&mut self, end: End, code: &str) -> Result<Matcher, Error> {
        if code == "lan" {
            let prefixes = crate::net::class::lan().map(|prefix| Condition::Prefix(end, prefix));
            return self.union(&prefixes.collect::<Vec<_>>());
        }
        if !self.countries.contains_key(code) {
            let (set, is_reversed) = opened(&mut self.geoip, &self.rules.geoip)?.addresses(code)?;
            (self.countries).insert(code.into(), (set.into(), is_reversed));
        }
        Ok(match self.countries[code].clone() {
            (set, false) => Matcher::Addresses(end, set),
            (set, true) => Matcher::Not(Matcher::Addresses(end, set).into()),
        })
    }

    fn list(&mut self, name: &str) -> Result<Matcher, Error> {
        if let Some(list) = self.lists.iter().find(|list| &*list.name == name) {
            return Ok(list.matcher.clone());
        }
        let label = format!("rule provider {}", quote(name));
        let provider = self.rules.provider(name);
        let provider = provider.ok_or_else(|| Error::new(format!("there is no {label}")))?;
        let (matcher, tally) = match self.read_provider(provider) {
            Ok((matcher, tally)) => (matcher, Some(tally)),
            Err(error) => {
                // A download will mend it, and may need the gateway to be running.
                let ListSource::Http(download) = &provider.source else {
                    return Err(error);
                };
                self.warnings.push(if download.path.exists() {
                    let cause = error.cause();
                    format!("{label} matches nothing until it is downloaded again: {cause}")
                } else {
                    format!("{label} matches nothing until it has been downloaded")
                });
                (Union::default().finish(), None)
            }
        };
        if let Some(tally) = &tally
            && let Some(first) = &tally.first_skipped
        {
            let (skipped, all) = (tally.skipped, tally.skipped + tally.entries);
            let warning =
                format!("{label}: skipped {skipped} of {all} entries, the first on {first}");
            self.warnings.push(warning);
        }
        let is_file = matches!(provider.source, ListSource::File { .. });
        if is_file && tally == Some(Tally::default()) {
            self.warnings.push(format!("{label} is empty"));
        }
        self.lists.push(List {
            name: name.into(),
            tally,
            matcher: matcher.clone(),
        });
        Ok(matcher)
    }

    fn read_provider(&mut self, provider: &RuleProvider) -> Result<(Matcher, Tally), Error> {
        let path = match &provider.source {
            ListSource::Inline(entries) => {
                return Ok((self.union(entries)?, Tally::of(entries.len())));
            }
            ListSource::File { path, .. } => path,
            ListSource::Http(download) => &download.path,
        };
        if let Some((_, bytes)) = self.candidate.filter(|(replaced, _)| replaced == path) {
            return self.parse_list(bytes, provider.behavior);
        }
        reader::read_file(path, MAX_LIST_BYTES)
            .and_then(|bytes| self.parse_list(&bytes, provider.behavior))
            .map_err(|error| error.prefixed(&format!("{}: ", path.display())))
    }
}

impl Union {
    pub fn finish(mut self) -> Matcher {
        let addresses = |end, set: AddressSet| {
            (set.len() > 0).then(|| Matcher::Addresses(end, set.finish().into()))
        };
        let no_resolve = addresses(End::Destination, self.no_resolve);
        let indexed = [
            addresses(End::Source, self.sources),
            addresses(End::Destination, self.destinations),
            no_resolve.map(|matcher| Matcher::NoResolve(matcher.into())),
            (self.names.len() > 0).then(|| Matcher::Names(self.names.finish().into())),
        ];
        self.others.extend(indexed.into_iter().flatten());
        match <[Matcher; 1]>::try_from(self.others) {
            Ok([only]) => only,
            Err(parts) => Matcher::Any(parts.into()),
        }
    }
}

fn opened<'a>(slot: &'a mut Option<GeoFile>, path: &Path) -> Result<&'a mut GeoFile, Error> {
    match slot {
        Some(file) => Ok(file),
        None => Ok(slot.insert(GeoFile::open(path)?)),
    }
}
