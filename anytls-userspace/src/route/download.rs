//! Reads a list or geodata as it is downloaded, and keeps it if it is good.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::data::{dat, explain, extract};
use super::facts::Facts;
use super::geodata::Categories;
use super::lists::{List, Lists, Origin};
use super::loader::Loader;
use super::matcher::Matcher;
use super::rule_set::RuleSet;
use crate::config::{Error, GeoKind, GeoSource, RuleProvider};
use crate::file::{self, Spool};
use crate::memory::download::afford;

/// Held for work that takes megabytes: reading an `.mmdb`, and compiling rules on trial.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// About what one address range takes while it is compiled, in IPv4 and in IPv6.
const RANGE_COST: [usize; 2] = [96, 256];

/// A download that [`RuleSet::with_updates`] puts in force.
#[derive(Clone)]
pub enum Update {
    List(Box<str>, List),
    /// With the extract, if it could not be saved.
    Geodata(GeoKind, Option<Arc<[u8]>>),
}

pub struct Kept {
    pub update: Update,
    /// Whether it differs from the saved copy.
    pub is_changed: bool,
    /// Why the update is only in memory.
    pub save_error: Option<String>,
}

/// Copies what is read into a spool.
struct Tee<'a>(&'a mut dyn BufRead, Spool);

impl Read for Tee<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.append(&buffer[..count]);
        Ok(count)
    }
}

impl RuleSet {
    pub fn geodata(&self, kind: GeoKind) -> &GeoSource {
        self.config.geodata.source(kind)
    }

    /// Makes `input` the last good copy at `path`, if it is a list. It blocks.
    pub fn keep_list(
        &self,
        provider: &RuleProvider,
        path: &Path,
        input: &mut dyn BufRead,
    ) -> Result<Kept> {
        let mut input = BufReader::new(Tee(input, Spool::new(path.into())));
        let mut loader = Loader::new(&self.config, self.lists());
        let content = Arc::new(loader.parse_list(&mut input, provider.behavior)?);
        io::copy(&mut input, &mut io::sink())?;
        let Tee(_, spool) = input.into_inner();
        // A bare word, such as `Forbidden`, would pass for a host name.
        let is_word = |bytes: &[u8]| bytes.trim_ascii().iter().all(u8::is_ascii_alphanumeric);
        let is_list = content.tally.entries > 0 && !spool.in_memory().is_some_and(is_word);
        ensure!(is_list, "it holds no entries");

        let update = || {
            let origin = Origin::now(path.into(), provider.behavior);
            let list = List::of(content.clone(), Some(origin));
            Update::List(provider.name.clone(), list)
        };
        let is_changed = !spool.is_unchanged();
        // Names take no room in the kernel.
        let is_names = matches!(content.matcher, Matcher::Names(_));
        if is_changed && !(is_names && content.with_geodata.is_empty()) {
            self.try_update(update())?;
        }
        let save_error = save(spool, path, is_changed);
        if let (Some(text_copy), None) = (&provider.text_copy, &save_error)
            && !(self.config.providers.iter()).any(|it| it.path() == Some(text_copy))
        {
            let _ = fs::remove_file(text_copy);
        }
        Ok(Kept {
            update: update(),
            is_changed,
            save_error,
        })
    }

    /// Cuts the categories in use out of `input`, and saves those. It blocks.
    pub fn keep_geodata(&self, kind: GeoKind, input: &mut dyn BufRead) -> Result<Kept> {
        let download = &self.geodata(kind).download;
        let codes = Vec::from_iter(self.lists().geodata(kind).wanted());
        let turn = (!dat::is_dat(input.fill_buf()?, kind)).then(|| ONE_AT_A_TIME.lock());
        let extract = extract::build(input, kind, &codes, download.url_digest());
        drop(turn);
        let extract: Arc<[u8]> = (extract.map_err(|error| explain("the download", &error))?).into();

        let mut spool = Spool::new(download.path.clone());
        spool.append(&extract);
        let is_changed = !spool.is_unchanged();
        if is_changed && kind != GeoKind::Site {
            self.try_update(Update::Geodata(kind, Some(extract.clone())))?;
        }
        let save_error = save(spool, &download.path, is_changed);
        Ok(Kept {
            update: Update::Geodata(kind, save_error.is_some().then_some(extract)),
            is_changed,
            save_error,
        })
    }

    /// The same rules with these downloads, and with any files that have changed. It blocks.
    pub fn with_updates(&self, updates: Vec<Update>) -> Result<Self, Error> {
        let mut lists = Lists::clone(self.lists());
        for update in updates {
            match update {
                Update::List(name, list) => drop(lists.providers.insert(name, list)),
                Update::Geodata(kind, unsaved) => {
                    lists.geodata[kind as usize] = Categories::downloaded(unsaved);
                }
            }
        }
        self.with_lists(&lists)
    }

    /// Fails if the next start would, with this download in place.
    fn try_update(&self, update: Update) -> Result<(), Error> {
        let _turn = ONE_AT_A_TIME.lock();
        let updated = self.with_updates(vec![update])?;
        afford(updated.bytes_to_compile()).map_err(|error| Error::new(error.to_string()))?;
        updated.check_size()
    }

    /// An estimate. Only address ranges take much.
    fn bytes_to_compile(&self) -> usize {
        let mut bytes = 0;
        for (step, _) in self.candidates(&Facts::default()) {
            step.matcher.for_each_test(&mut |test| {
                if let Matcher::Addresses(_, set) = test {
                    bytes += set.v4.len() * RANGE_COST[0] + set.v6.len() * RANGE_COST[1];
                }
            });
        }
        bytes
    }
}

/// Returns why a changed file could not be written.
fn save(spool: Spool, path: &Path, is_changed: bool) -> Option<String> {
    if is_changed {
        let error = spool.save().err()?;
        return Some(format!("cannot write {}: {error}", path.display()));
    }
    file::touch(path);
    None
}
