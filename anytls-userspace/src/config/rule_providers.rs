//! The `rule-providers` section.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::reader::{Table, Value};
use super::source::{self, Download, SourceKeys};
use super::{Condition, End, Error, NamePattern, Secret, Warnings, quote, rules};

#[derive(Clone, Debug, PartialEq)]
pub struct RuleProvider {
    pub name: Box<str>,
    pub behavior: Behavior,
    pub source: ListSource,
}

/// The syntax of a list's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Behavior {
    Domain,
    IpCidr,
    Classical,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ListSource {
    Inline(Vec<Condition>),
    File {
        path: PathBuf,
        /// How often to look whether it has changed.
        interval: Option<Duration>,
    },
    Http(Download),
}

impl Behavior {
    pub fn parse(self, entry: &str) -> Result<Condition, Error> {
        let condition = match self {
            Self::Domain => Condition::Name(NamePattern::parse(entry)?),
            Self::IpCidr => Condition::parse_prefix(End::Destination, entry)?,
            Self::Classical => Condition::parse(entry)?,
        };
        let mut nests = false;
        condition.walk(&mut |part| nests |= matches!(part, Condition::RuleSet(_)));
        if nests || condition == Condition::ALWAYS {
            return Err(Error::new("a list cannot hold RULE-SET or MATCH").unsupported());
        }
        Ok(condition)
    }
}

pub const MAX_LIST_BYTES: usize = 32 << 20;
const MAX_PROVIDERS: usize = 256;

pub(super) fn read(
    section: Value<'_>,
    base_dir: &Path,
    proxies: &[Arc<str>],
    warnings: &mut Warnings,
) -> Result<Vec<RuleProvider>, Error> {
    let mut providers: Vec<RuleProvider> = Vec::new();
    for (name, value) in section.table()?.entries() {
        if providers.len() == MAX_PROVIDERS {
            return Err(value.error(format!("more than {MAX_PROVIDERS} rule providers")));
        }
        let provider = provider(name, value.table()?, base_dir, proxies, warnings)?;
        if let Some(other) = providers.iter().find(|other| clash(other, &provider)) {
            let error = value.error(format!("{} has the same `path`", quote(&other.name)));
            return Err(error.fix("give each list a file of its own, or leave `path` out"));
        }
        providers.push(provider);
    }
    Ok(providers)
}

fn clash(one: &RuleProvider, other: &RuleProvider) -> bool {
    matches!((&one.source, &other.source), (ListSource::Http(one), ListSource::Http(other))
        if one.clashes_with(other))
}

fn provider(
    name: &str,
    mut table: Table<'_>,
    base_dir: &Path,
    proxies: &[Arc<str>],
    warnings: &mut Warnings,
) -> Result<RuleProvider, Error> {
    let kind = table.require("type")?;
    let kind = kind.choice(&["http", "file", "inline"].map(|kind| (kind, kind)))?;
    let behavior = table.require("behavior")?.choice(&[
        ("domain", Behavior::Domain),
        ("ipcidr", Behavior::IpCidr),
        ("classical", Behavior::Classical),
    ])?;
    let mut keys = SourceKeys::read(&mut table, base_dir, &|name| rules::target(name, proxies))?;
    let mut url = table.read("url", source::url)?;
    let payload = table.get("payload");
    // The content itself tells text from YAML.
    if let Some(format) = table.get("format")
        && format.choice(&[("yaml", false), ("text", false), ("mrs", true)])?
    {
        let stem = url
            .as_ref()
            .and_then(|url| url.expose().strip_suffix(".mrs"));
        let Some(stem) = stem.filter(|_| kind == "http") else {
            let error = format.error("the `mrs` format is not supported");
            return Err(error.fix("use the `.list` or `.yaml` file that is published beside it"));
        };
        url = Some(Secret::new(format!("{stem}.list")));
        keys.path = keys.path.map(|path| path.with_added_extension("list"));
        warnings.lacking(
            name,
            "`mrs` cannot be read, so the `.list` file beside it is downloaded instead",
        );
    }

    let source = match kind {
        "inline" => ListSource::Inline(inline(payload, behavior)?),
        "file" => ListSource::File {
            path: keys.path.ok_or_else(|| table.missing("path"))?,
            interval: keys.interval.filter(|interval| !interval.is_zero()),
        },
        _ => {
            let url = url.ok_or_else(|| table.missing("url"))?;
            ListSource::Http(keys.download(url, &base_dir.join("rules"), MAX_LIST_BYTES))
        }
    };
    table.finish()?;
    Ok(RuleProvider {
        name: name.into(),
        behavior,
        source,
    })
}

fn inline(payload: Option<Value<'_>>, behavior: Behavior) -> Result<Vec<Condition>, Error> {
    let entries = payload.map(Value::list).transpose()?.into_iter().flatten();
    let parse = |entry: Value<'_>| {
        let text = entry.word()?;
        let blame = |error: Error| entry.place(error.prefixed(&format!("{}: ", quote(text))));
        behavior.parse(text).map_err(blame)
    };
    entries.map(parse).collect()
}
