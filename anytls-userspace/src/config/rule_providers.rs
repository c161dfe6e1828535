//! The `rule-providers` section.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::reader::{Table, Value};
use super::source::{self, Download, SourceKeys};
use super::target::ExitNames;
use super::{Condition, End, Error, NamePattern, Warnings, quote};

#[derive(Clone, Debug, PartialEq)]
pub struct RuleProvider {
    pub name: Box<str>,
    pub behavior: Behavior,
    pub source: ListSource,
    /// Where version 0.1.0, which could not read `.mrs`, kept the same list as text.
    pub text_copy: Option<PathBuf>,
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

impl RuleProvider {
    /// The file that it is read from.
    pub fn path(&self) -> Option<&Path> {
        match &self.source {
            ListSource::Inline(_) => None,
            ListSource::File { path, .. } | ListSource::Http(Download { path, .. }) => Some(path),
        }
    }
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
/// Holds the downloads that have no `path`.
const FOLDER: &str = "rules";
const MAX_PROVIDERS: usize = 1024;

pub(super) fn read(
    section: Value<'_>,
    base_dir: &Path,
    exits: &ExitNames,
    warnings: &mut Warnings,
) -> Result<Vec<RuleProvider>, Error> {
    let mut providers: Vec<RuleProvider> = Vec::new();
    for (name, value) in section.table()?.entries() {
        if providers.len() == MAX_PROVIDERS {
            return Err(value.error(format!("more than {MAX_PROVIDERS} rule providers")));
        }
        let provider = (value.table()).and_then(|table| provider(name, table, base_dir, exits));
        // The rules that name a bad one are not at fault.
        let mut provider = value.recover(provider)?.unwrap_or_else(|| RuleProvider {
            name: name.into(),
            behavior: Behavior::Classical,
            source: ListSource::Inline(Vec::new()),
            text_copy: None,
        });
        if providers.iter().any(|other| clash(other, &provider))
            && let ListSource::Http(download) = &mut provider.source
        {
            download.path = base_dir.join(FOLDER).join(download.url_digest());
            let message = "these lists repeat another's `path`, so they are kept under `rules/`";
            warnings.about(name, message);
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
    exits: &ExitNames,
) -> Result<RuleProvider, Error> {
    let kind = table.require("type")?;
    let kind = kind.choice(&["http", "file", "inline"].map(|kind| (kind, kind)))?;
    // The content itself tells the format.
    let formats = ["yaml", "text", "mrs", "srs", "binary", "source", "json"].map(|it| (it, it));
    let format = table.read("format", |value| value.choice(&formats))?;
    let behavior = match (table.get("behavior"), format) {
        (Some(value), _) => value.choice(&[
            ("domain", Behavior::Domain),
            ("ipcidr", Behavior::IpCidr),
            ("classical", Behavior::Classical),
        ])?,
        // sing-box's formats say what each entry is.
        (None, Some("srs" | "binary" | "source" | "json")) => Behavior::Classical,
        (None, _) => return Err(table.missing("behavior")),
    };
    let keys = SourceKeys::read(&mut table, base_dir, &|name| exits.target(name))?;
    let url = table.read("url", source::url)?;
    let payload = table.get("payload");
    let stem = (url.as_ref()).and_then(|url| url.expose().strip_suffix(".mrs"));
    let text_copy = stem.filter(|_| format == Some("mrs") && kind == "http");
    let text_copy = text_copy.map(|stem| match &keys.path {
        Some(path) => path.with_added_extension("list"),
        None => (base_dir.join(FOLDER)).join(source::digest(&format!("{stem}.list"))),
    });

    let source = match kind {
        "inline" => ListSource::Inline(inline(payload, behavior)?),
        "file" => ListSource::File {
            path: keys.path.ok_or_else(|| table.missing("path"))?,
            interval: keys.interval.filter(|interval| !interval.is_zero()),
        },
        _ => {
            let url = url.ok_or_else(|| table.missing("url"))?;
            ListSource::Http(keys.download(url, &base_dir.join(FOLDER), MAX_LIST_BYTES))
        }
    };
    table.finish()?;
    Ok(RuleProvider {
        name: name.into(),
        behavior,
        source,
        text_copy,
    })
}

fn inline(payload: Option<Value<'_>>, behavior: Behavior) -> Result<Vec<Condition>, Error> {
    let parse = |entry: Value<'_>| {
        let text = entry.word()?;
        let blame = |error: Error| entry.place(error.prefixed(&format!("{}: ", quote(text))));
        behavior.parse(text).map_err(blame)
    };
    payload.map_or(Ok(Vec::new()), |list| list.each(parse))
}
