//! Finds the categories that rules name, in the user's own file or among those downloaded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;

use super::data::dat::{self, DatFile};
use super::data::extract::{Extract, Stored};
use super::data::{explain, mmdb};
use super::sets::{AddressSet, NameSet};
use crate::config::{Condition, Error, GeoKind, GeoSource, quote};
use crate::file::Stamp;

/// The categories of one kind that a rule set uses.
#[derive(Clone, Debug, Default)]
pub struct Categories {
    /// By selector: a code and then any attributes, as in `google@cn`.
    pub by_selector: BTreeMap<Box<str>, Category>,
    /// A download that could not be saved.
    pub unsaved: Option<Arc<[u8]>>,
    /// What they were read from: the settings, the user's file and the saved download.
    origin: Option<(GeoSource, Option<Stamp>, Option<Stamp>)>,
}

#[derive(Clone, Debug)]
pub struct Category {
    pub set: Option<Set>,
    /// Why it is missing or incomplete, unless it only awaits its download.
    pub problem: Option<String>,
    pub download: Need,
}

#[derive(Clone, Debug)]
pub enum Set {
    Names(Arc<NameSet>),
    /// With whether it means every address outside the set.
    Addresses(Arc<AddressSet>, bool),
}

/// Whether a category depends on the download.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    None,
    Met,
    Unmet,
}

impl Categories {
    /// Starts afresh after a download. `unsaved` holds it if the file does not.
    pub(super) fn downloaded(unsaved: Option<Arc<[u8]>>) -> Self {
        Self {
            unsaved,
            ..Self::default()
        }
    }

    pub fn needs_download(&self) -> bool {
        (self.by_selector.values()).any(|category| category.download == Need::Unmet)
    }

    pub fn problems(&self) -> impl Iterator<Item = &str> {
        (self.by_selector.values()).filter_map(|category| category.problem.as_deref())
    }

    /// The codes that a download must bring.
    pub fn wanted(&self) -> BTreeSet<&str> {
        let all = self.by_selector.iter();
        let wanted = all.filter(|(_, category)| category.download != Need::None);
        wanted.map(|(selector, _)| code_of(selector)).collect()
    }
}

/// The geodata that a condition itself refers to. `GEOIP,lan` needs none.
pub fn selector_of(condition: &Condition) -> Option<(GeoKind, Box<str>)> {
    match condition {
        Condition::GeoSite(selector) => Some((GeoKind::Site, selector.clone())),
        Condition::GeoIp(_, code) if &**code != "lan" => Some((GeoKind::Ip, code.clone())),
        Condition::Asn(_, number) => Some((GeoKind::Asn, number.to_string().into())),
        _ => None,
    }
}

fn code_of(selector: &str) -> &str {
    selector.split('@').next().unwrap_or_default().trim()
}

/// Opens each file when it is first needed, and not at all for what an earlier rule set has read.
pub struct GeoReader<'a> {
    kind: GeoKind,
    source: &'a GeoSource,
    earlier: Option<&'a Categories>,
    pub categories: Categories,
    /// Codes that will be asked for, since one pass over an `.mmdb` can fetch them all.
    pub expected: BTreeSet<Box<str>>,
    dat: Option<DatFile>,
    /// What the passes over an `.mmdb` have found.
    passed: HashMap<Box<str>, Arc<AddressSet>>,
    extract: Option<Extract>,
}

impl<'a> GeoReader<'a> {
    pub fn new(kind: GeoKind, source: &'a GeoSource, earlier: &'a Categories) -> Self {
        let own = source.file.as_deref().and_then(Stamp::of);
        let origin = Some((source.clone(), own, Stamp::of(&source.download.path)));
        Self {
            kind,
            source,
            earlier: (earlier.origin == origin).then_some(earlier),
            categories: Categories {
                by_selector: BTreeMap::new(),
                unsaved: earlier.unsaved.clone(),
                origin,
            },
            expected: BTreeSet::new(),
            dat: None,
            passed: HashMap::new(),
            extract: None,
        }
    }

    /// `None` if it is missing. Fails only if the user's own file is damaged.
    pub fn set(&mut self, selector: &str) -> Result<Option<Set>, Error> {
        if let Some(category) = self.categories.by_selector.get(selector) {
            return Ok(category.set.clone());
        }
        let category = match self.earlier.and_then(|it| it.by_selector.get(selector)) {
            Some(category) => category.clone(),
            None => self.find(selector)?,
        };
        let set = category.set.clone();
        (self.categories.by_selector).insert(selector.into(), category);
        Ok(set)
    }

    fn find(&mut self, selector: &str) -> Result<Category, Error> {
        if self.source.download.interval.is_none() {
            let own = self.read_own(selector)?;
            if own.download == Need::None {
                return Ok(own);
            }
            let downloaded = self.read_downloaded(selector);
            let is_awaited = downloaded.set.is_none() && downloaded.problem.is_none();
            return Ok(if is_awaited { own } else { downloaded });
        }
        // The user asks for updates, so their file only fills in.
        let downloaded = self.read_downloaded(selector);
        if downloaded.set.is_some() {
            return Ok(downloaded);
        }
        let own = self.read_own(selector)?;
        let download = downloaded.download;
        Ok(match own.set {
            Some(_) => Category { download, ..own },
            None => downloaded,
        })
    }

    fn read_own(&mut self, selector: &str) -> Result<Category, Error> {
        let Some(path) = &self.source.file else {
            return Ok(Category::AWAITED);
        };
        let shown = path.display().to_string();
        match self.search(path, selector) {
            Ok(Some(category)) => Ok(category),
            Ok(None) => {
                let code = code_of(selector);
                let meant = self.dat.as_ref().and_then(|dat| dat.closest(code));
                Ok(Category::absent(&shown, code, meant))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Category::AWAITED),
            Err(error) => {
                let fix = "replace it, or remove it to have it downloaded";
                Err(explain(&shown, &error).fix(fix))
            }
        }
    }

    fn search(&mut self, path: &Path, selector: &str) -> io::Result<Option<Category>> {
        let code = code_of(selector);
        if self.dat.is_none() && !self.passed.contains_key(code) {
            let mut file = BufReader::new(File::open(path)?);
            if dat::is_dat(file.fill_buf()?, self.kind) {
                self.dat = Some(DatFile::open(file)?);
            } else {
                self.expected.insert(code.into());
                self.pass(&mut file)?;
            }
        }
        let Some(dat) = &mut self.dat else {
            let set = self.passed.get(code).filter(|set| set.len() > 0);
            return Ok(set.map(|set| Category::of(Set::Addresses(set.clone(), false), None)));
        };
        let read = |mut entries| Category::read(&mut entries, self.kind, selector);
        dat.entries(code)?.map(read).transpose()
    }

    fn pass(&mut self, mmdb: &mut dyn Read) -> io::Result<()> {
        let codes = self.expected.iter().map(AsRef::as_ref);
        let codes: Vec<&str> = codes.filter(|it| !self.passed.contains_key(*it)).collect();
        let mut sets: Vec<_> = codes.iter().map(|_| AddressSet::default()).collect();
        mmdb::select(mmdb, self.kind, &codes, |index, prefix| {
            sets[index].add(prefix).map_err(io::Error::other)
        })?;
        for (code, set) in codes.into_iter().zip(sets) {
            self.passed.insert(code.into(), set.finish().into());
        }
        Ok(())
    }

    fn read_downloaded(&mut self, selector: &str) -> Category {
        match self.search_extract(selector) {
            Ok(category) => category,
            Err(error) if error.kind() == ErrorKind::NotFound => Category::AWAITED,
            Err(error) => Category {
                problem: Some(explain("the downloaded copy", &error).to_string()),
                ..Category::AWAITED
            },
        }
    }

    fn search_extract(&mut self, selector: &str) -> io::Result<Category> {
        let (code, download) = (code_of(selector), &self.source.download);
        let extract = if let Some(extract) = &mut self.extract {
            extract
        } else {
            let stored: Box<dyn Stored> = match &self.categories.unsaved {
                Some(bytes) => Box::new(Cursor::new(bytes.clone())),
                None => Box::new(BufReader::new(File::open(&download.path)?)),
            };
            self.extract.insert(Extract::open(stored)?)
        };
        let read = |mut entries| Category::read(&mut entries, self.kind, selector);
        let found = extract.entries(code)?.map(read).transpose()?;
        let mut category = match found {
            Some(category) => category,
            None if extract.lacks(code) => {
                let subject = format!("the downloaded {}", self.kind.name());
                Category::absent(&subject, code, extract.closest(code))
            }
            None => return Ok(Category::AWAITED),
        };
        // What another URL gave serves until the new one has answered.
        let is_current = extract.source() == download.url_digest();
        category.download = if is_current { Need::Met } else { Need::Unmet };
        Ok(category)
    }
}

impl Category {
    /// Its names, or its ranges of addresses.
    pub fn entries(&self) -> usize {
        match &self.set {
            Some(Set::Names(names)) => names.len(),
            Some(Set::Addresses(addresses, _)) => addresses.len(),
            None => 0,
        }
    }

    const AWAITED: Self = Self {
        set: None,
        problem: None,
        download: Need::Unmet,
    };

    fn of(set: Set, problem: Option<String>) -> Self {
        Self {
            set: Some(set),
            problem,
            download: Need::None,
        }
    }

    fn absent(subject: &str, code: &str, meant: Option<&str>) -> Self {
        let meant = meant.map(|meant| format!(" (did you mean {}?)", quote(meant)));
        let (code, meant) = (quote(code), meant.unwrap_or_default());
        Self {
            problem: Some(format!("{subject} has no category {code}{meant}")),
            ..Self::AWAITED
        }
    }

    fn read(entries: &mut dyn Read, kind: GeoKind, selector: &str) -> io::Result<Self> {
        if kind != GeoKind::Site {
            let (set, is_reversed) = dat::addresses(entries)?;
            return Ok(Self::of(Set::Addresses(set.into(), is_reversed), None));
        }
        let attributes: Vec<_> = selector.split('@').skip(1).map(str::trim).collect();
        let (names, tally) = dat::names(entries, &attributes)?;
        if names.len() == 0 && !attributes.is_empty() {
            return Ok(Self {
                set: None,
                problem: Some(format!("no entry has the attribute of {}", quote(selector))),
                download: Need::None,
            });
        }
        let skipped = tally.describe_skipped();
        let problem = skipped.map(|skipped| format!("{}: {skipped}", quote(selector)));
        Ok(Self::of(Set::Names(names.into()), problem))
    }
}
