//! `state-dir`: takes what is downloaded out of the config's folder.

use std::path::{Path, PathBuf};

use super::proxy_providers::{NodeSource, ProxyProvider};
use super::rule_providers::ListSource;
use super::rules::Rules;

pub(super) fn move_downloads(
    providers: &mut [ProxyProvider],
    rules: &mut Rules,
    base_dir: &Path,
    state_dir: &Path,
) {
    let mut paths: Vec<&mut PathBuf> = rules.geodata.download_paths().collect();
    for provider in providers {
        if let NodeSource::Http(download) = &mut provider.source {
            paths.push(&mut download.path);
        }
    }
    for provider in &mut rules.providers {
        if let ListSource::Http(download) = &mut provider.source {
            paths.push(&mut download.path);
        }
        paths.extend(&mut provider.text_copy);
    }
    for path in paths {
        if let Ok(relative) = path.strip_prefix(base_dir) {
            *path = state_dir.join(relative);
        }
    }
}
