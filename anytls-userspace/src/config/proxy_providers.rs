//! The `proxy-providers` section.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::health_check::HealthCheck;
use super::nodes::defaults::NodeDefaults;
use super::nodes::entry::Origin;
use super::reader::{self, Error, Rank, Table, Value, Warning, Warnings};
use super::source::{self, Download, SourceKeys};
use super::subscription::{Collector, NodeList, Overrides, Preparation};
use super::target::ExitNames;

const MAX_PROVIDERS: usize = 64;
/// Holds the downloads that have no `path`.
const FOLDER: &str = "proxies";
const FILE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub struct ProxyProvider {
    pub name: Arc<str>,
    pub source: NodeSource,
    pub preparation: Preparation,
    /// For the groups that use it, as far as they do not say otherwise.
    pub check: Option<HealthCheck>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodeSource {
    Inline(NodeList),
    File {
        path: PathBuf,
        /// How often to look whether it has changed.
        interval: Duration,
    },
    Http(Download),
}

pub(super) fn read(
    section: Value<'_>,
    defaults: &NodeDefaults,
    base_dir: &Path,
    exits: &ExitNames,
    warnings: &mut Warnings,
) -> Result<Vec<ProxyProvider>, Error> {
    let mut providers: Vec<ProxyProvider> = Vec::new();
    for (name, value) in section.table()?.entries() {
        if providers.len() == MAX_PROVIDERS {
            return Err(value.error(format!("more than {MAX_PROVIDERS} proxy providers")));
        }
        let provider = provider(name, value, defaults, base_dir, exits, warnings);
        // The groups that name a bad one are not at fault.
        let mut provider = value.recover(provider)?.unwrap_or_else(|| ProxyProvider {
            name: name.into(),
            source: NodeSource::Inline(NodeList::default()),
            preparation: Preparation::default(),
            check: None,
        });
        if providers.iter().any(|other| clash(other, &provider))
            && let NodeSource::Http(download) = &mut provider.source
        {
            download.path = base_dir.join(FOLDER).join(download.url_digest());
            let message =
                "these providers repeat another's `path`, so they are kept under `proxies/`";
            warnings.about(name, message);
        }
        providers.push(provider);
    }
    Ok(providers)
}

fn provider(
    name: &str,
    value: Value<'_>,
    defaults: &NodeDefaults,
    base_dir: &Path,
    exits: &ExitNames,
    warnings: &mut Warnings,
) -> Result<ProxyProvider, Error> {
    let mut table = value.table()?;
    let overrides = table.read("override", |value| {
        Overrides::read(value, defaults, base_dir, warnings)
    })?;
    let preparation = Preparation::read(&mut table, defaults, overrides.unwrap_or_default())?;
    let check = table.read("health-check", health_check)?.flatten();
    let mut source = source(name, &mut table, &preparation, base_dir, exits)?;
    if preparation.needs_dialer {
        source = without_nodes(
            name,
            "these providers need `dialer-proxy`, which is not supported, so they have no nodes",
        );
    }
    table.finish()?;
    Ok(ProxyProvider {
        name: name.into(),
        source,
        preparation,
        check,
    })
}

fn without_nodes(name: &str, why: &str) -> NodeSource {
    let mut warnings = Warnings::default();
    warnings.add(Warning::new(Rank::Traffic, why).about(name));
    NodeSource::Inline(NodeList {
        warnings,
        ..NodeList::default()
    })
}

fn clash(one: &ProxyProvider, other: &ProxyProvider) -> bool {
    matches!((&one.source, &other.source), (NodeSource::Http(one), NodeSource::Http(other))
        if one.clashes_with(other))
}

fn health_check(value: Value<'_>) -> Result<Option<HealthCheck>, Error> {
    let mut table = value.table()?;
    let enabled = table.read("enable", Value::boolean)? == Some(true);
    let check = HealthCheck::read(&mut table, None)?;
    table.get("tolerance");
    table.finish()?;
    Ok(enabled.then(|| check.unwrap_or_default()))
}

fn source(
    name: &str,
    table: &mut Table<'_>,
    preparation: &Preparation,
    base_dir: &Path,
    exits: &ExitNames,
) -> Result<NodeSource, Error> {
    let kind = table.require("type")?;
    let kind = kind.choice(&["http", "file", "inline"].map(|kind| (kind, kind)))?;
    let keys = SourceKeys::read(table, base_dir, &|name| exits.target(name))?;
    let url = table.get_verbatim("url");
    let payload = table.get("payload");
    Ok(match kind {
        "inline" => {
            let mut collector = Collector::new(preparation, Origin::Local(base_dir));
            for entry in payload.ok_or_else(|| table.missing("payload"))?.list()? {
                match collector.reader().entry(entry) {
                    Err(error) if !error.is_unsupported() => return Err(error),
                    node => collector.add(node),
                }
            }
            NodeSource::Inline(collector.finish())
        }
        "file" => NodeSource::File {
            path: keys.path.ok_or_else(|| table.missing("path"))?,
            interval: keys
                .interval
                .filter(|it| !it.is_zero())
                .map_or(FILE_INTERVAL, |it| it.min(FILE_INTERVAL)),
        },
        _ => {
            // Templates have slots for more subscriptions than most people fill in.
            match source::url(url.ok_or_else(|| table.missing("url"))?) {
                Ok(url) => {
                    NodeSource::Http(keys.download(url, &base_dir.join(FOLDER), reader::MAX_BYTES))
                }
                Err(_) => without_nodes(
                    name,
                    "these providers have no http:// or https:// `url`, and so no nodes",
                ),
            }
        }
    })
}
