//! Turns conditions into matchers, reading each category and list once.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use super::data::{Tally, explain, mrs, srs, text};
use super::geodata::{GeoReader, Set, selector_of};
use super::lists::{Content, List, Lists, Origin};
use super::matcher::Matcher;
use super::sets::{AddressSet, NameSet};
use crate::config::{
    Behavior, Condition, End, Error, GeoKind, ListSource, RuleProvider, Rules, quote,
};

/// The entries of one list, or the rules of one `OR`, that must be tried one by one.
const MAX_UNINDEXED: usize = 16_384;
/// The entries of one list that name a category or an autonomous system.
const MAX_WITH_GEODATA: usize = 8192;

pub struct Loader<'a> {
    rules: &'a Rules,
    earlier: &'a Lists,
    geodata: [GeoReader<'a>; 3],
    lists: BTreeMap<Box<str>, List>,
    /// Of those lists, with their geodata.
    matchers: BTreeMap<Box<str>, Matcher>,
    /// How often a category has been missing so far.
    misses: usize,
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
    /// What `earlier` has read is taken over, unless its file has changed.
    pub fn new(rules: &'a Rules, earlier: &'a Lists) -> Self {
        let reader = |kind| GeoReader::new(kind, rules.geodata.source(kind), earlier.geodata(kind));
        let mut loader = Self {
            rules,
            earlier,
            geodata: GeoKind::ALL.map(reader),
            lists: BTreeMap::new(),
            matchers: BTreeMap::new(),
            misses: 0,
        };
        for rule in &*rules.list {
            loader.expect(&rule.condition);
        }
        loader
    }

    pub fn finish(self) -> Lists {
        Lists {
            providers: self.lists,
            geodata: self.geodata.map(|reader| reader.categories),
        }
    }

    pub fn matcher(&mut self, condition: &Condition) -> Result<Matcher, Error> {
        Ok(match condition {
            Condition::Name(_) | Condition::Prefix(..) | Condition::Any(_) => {
                self.union([condition])?
            }
            Condition::GeoIp(end, code) if &**code == "lan" => {
                let prefixes = crate::net::class::lan().map(|it| Condition::Prefix(*end, it));
                self.union(&prefixes.collect::<Vec<_>>())?
            }
            Condition::GeoIp(end, _) | Condition::Asn(end, _) => self.category(*end, condition)?,
            Condition::GeoSite(_) => self.category(End::Destination, condition)?,
            Condition::Ports(end, ranges) => Matcher::Ports(*end, ranges[..].into()),
            Condition::Mac(mac) => Matcher::Mac(*mac),
            Condition::Network(network) => Matcher::Network(*network),
            Condition::Interface(name) => Matcher::Interface(name[..].into()),
            Condition::RuleSet(name) => self.list(name)?,
            Condition::NoResolve(inner) => Matcher::NoResolve(self.matcher(inner)?.into()),
            Condition::Not(inner) => {
                let misses = self.misses;
                let inner = self.matcher(inner)?;
                // Else `GEOIP,!CN,REJECT` would cut the house off while its data is missing.
                if self.misses > misses {
                    return Ok(Union::default().finish());
                }
                Matcher::Not(inner.into())
            }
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
                // Once an earlier alternative has had the name looked up, this one sees the address.
                Condition::Prefix(End::Destination, prefix) if union.destinations.len() == 0 => {
                    return union.no_resolve.add(prefix);
                }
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

    /// The content itself tells the format.
    pub fn parse_list(
        &mut self,
        input: &mut dyn BufRead,
        behavior: Behavior,
    ) -> Result<Content, Error> {
        let mut start = Vec::new();
        let started = input.take(4).read_to_end(&mut start);
        started.map_err(|error| explain("it", &error))?;
        let input = &mut start.as_slice().chain(input);
        let mut with_geodata = Vec::new();
        let (matcher, tally) = if start == mrs::MAGIC {
            mrs::read(input).map_err(|error| explain("the `mrs` data", &error))?
        } else if srs::is_srs(&start) {
            srs::read(input).map_err(|error| explain("the `srs` data", &error))?
        } else {
            let mut union = Union::default();
            let (rules, tally) = text::read(input, behavior, |entry| {
                let mut needs_geodata = false;
                entry.walk(&mut |part| needs_geodata |= selector_of(part).is_some());
                if !needs_geodata {
                    return self.add(&mut union, &entry);
                }
                if with_geodata.len() == MAX_WITH_GEODATA {
                    let cause = format!("more than {MAX_WITH_GEODATA} entries that need geodata");
                    return Err(Error::new(cause));
                }
                with_geodata.push(entry);
                Ok(())
            })?;
            (rules.unwrap_or_else(|| union.finish()), tally)
        };
        Ok(Content {
            tally,
            matcher,
            with_geodata,
        })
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

    fn expect(&mut self, condition: &Condition) {
        condition.walk(&mut |part| {
            if let Some((kind, selector)) = selector_of(part) {
                self.geodata[kind as usize].expected.insert(selector);
            }
        });
    }

    fn category(&mut self, end: End, condition: &Condition) -> Result<Matcher, Error> {
        let set = match selector_of(condition) {
            Some((kind, selector)) => self.geodata[kind as usize].set(&selector)?,
            None => None,
        };
        Ok(match set {
            Some(Set::Names(names)) => Matcher::Names(names),
            Some(Set::Addresses(set, false)) => Matcher::Addresses(end, set),
            Some(Set::Addresses(set, true)) => Matcher::Not(Matcher::Addresses(end, set).into()),
            None => {
                self.misses += 1;
                Union::default().finish()
            }
        })
    }

    fn list(&mut self, name: &str) -> Result<Matcher, Error> {
        if let Some(matcher) = self.matchers.get(name) {
            return Ok(matcher.clone());
        }
        let unknown = || Error::new(format!("there is no rule provider {}", quote(name)));
        let list = self.read_provider(self.rules.provider(name).ok_or_else(unknown)?)?;
        // A list that lacks some geodata is still there, and may be negated.
        let misses = self.misses;
        let mut union = Union::default();
        if let Some(content) = &list.content {
            union.others.push(content.matcher.clone());
            for entry in &content.with_geodata {
                self.expect(entry);
            }
            for entry in &content.with_geodata {
                self.add(&mut union, entry)?;
            }
        }
        self.misses = misses;
        let matcher = union.finish();
        self.lists.insert(name.into(), list);
        self.matchers.insert(name.into(), matcher.clone());
        Ok(matcher)
    }

    fn read_provider(&mut self, provider: &RuleProvider) -> Result<List, Error> {
        let path = match &provider.source {
            ListSource::Inline(entries) => {
                let content = Content {
                    tally: Tally::of(entries.len()),
                    matcher: self.union(entries)?,
                    with_geodata: Vec::new(),
                };
                return Ok(List::of(content.into(), None));
            }
            ListSource::File { path, .. } => path,
            ListSource::Http(download) => &download.path,
        };
        let origin = Origin::now(path.clone(), provider.behavior);
        let earlier = self.earlier.providers.get(&provider.name);
        let is_file = matches!(provider.source, ListSource::File { .. });
        if let Some(list) = earlier.filter(|list| list.origin.as_ref() == Some(&origin))
            && (list.content.is_some() || !is_file)
        {
            return Ok(list.clone());
        }
        let copy = match &provider.text_copy {
            Some(copy) if origin.stamp.is_none() => copy,
            _ => path,
        };
        match self.read_file(copy, provider.behavior) {
            Ok(content) => Ok(List::of(content, Some(origin))),
            Err(error) if is_file => Err(error),
            // A download will mend it, and may need the gateway to be running.
            Err(error) => Ok(List {
                content: None,
                damage: origin.stamp.map(|_| error.cause().into()),
                origin: Some(origin),
            }),
        }
    }

    fn read_file(&mut self, path: &Path, behavior: Behavior) -> Result<Arc<Content>, Error> {
        let file = File::open(path).map_err(|error| explain("the file", &error));
        let content = file
            .map_err(|error| error.fix("check the path"))
            .and_then(|file| self.parse_list(&mut BufReader::new(file), behavior));
        let blame = |error: Error| error.prefixed(&format!("{}: ", path.display()));
        content.map(Arc::new).map_err(blame)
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
