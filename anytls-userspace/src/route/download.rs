//! Keeps a downloaded list, if it is one.

use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::RuleSet;
use super::lists::{List, Origin};
use super::loader::Loader;
use crate::config::{Behavior, ListSource};
use crate::file;

impl RuleSet {
    /// Makes `bytes` the last good copy at `path`, and returns whether they differ from it.
    pub fn keep_list(&self, behavior: Behavior, path: &Path, bytes: &[u8]) -> Result<bool> {
        let content = Loader::new(&self.config, self.lists()).parse_list(&mut &*bytes, behavior)?;
        // A bare word, such as `Forbidden`, would pass for a host name.
        let is_one_word = bytes.trim_ascii().iter().all(u8::is_ascii_alphanumeric);
        ensure!(
            content.tally.entries > 0 && !is_one_word,
            "it holds no entries"
        );

        let is_same = fs::metadata(path).is_ok_and(|old| old.len() == bytes.len() as u64)
            && fs::read(path).is_ok_and(|old| old == bytes);
        // Names take no room in the kernel.
        if !is_same && behavior != Behavior::Domain {
            let mut lists = self.lists().clone();
            let list = List::of(content.into(), Some(Origin::now(path.into(), behavior)));
            for provider in &self.config.providers {
                if matches!(&provider.source, ListSource::Http(it) if it.path == path) {
                    lists.providers.insert(provider.name.clone(), list.clone());
                }
            }
            self.try_out(&lists)?;
        }
        // The file's time tells the next run when to download again. Its content spares the flash.
        let written = if is_same {
            File::open(path).and_then(|file| file.set_modified(SystemTime::now()))
        } else {
            file::replace(path, bytes)
        };
        written.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(!is_same)
    }
}
