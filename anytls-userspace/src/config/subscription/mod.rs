//! A provider's list of nodes, in whichever format it comes. One bad entry never fails the list.

mod clash;
mod overrides;
mod sing_box;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

pub use overrides::Overrides;

use super::reader::Table;
use super::{Error, Filter, Node, NodeDefaults, NodeReader, Origin, Warnings, filter, proxies};
use crate::net::UrlParts;
use crate::text;

const MAX_NODES: usize = 10_000;
/// Usable or not.
const MAX_ENTRIES: usize = 4 * MAX_NODES;
const MAX_NAME: usize = 200;
const MAX_REASONS: usize = 16;
/// A provider does not know how little memory a router has.
const MAX_SPARES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeList {
    /// Their names may repeat.
    pub nodes: Vec<Arc<Node>>,
    /// Each reason, with the number of entries that it holds for.
    pub skipped: Vec<(String, usize)>,
    pub warnings: Warnings,
}

/// What the config does to each of a provider's nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Preparation {
    defaults: NodeDefaults,
    filter: Filter,
    excludes_all: bool,
    /// The nodes are to be reached through another one, and must not be reached without.
    pub(super) needs_dialer: bool,
    overrides: Overrides,
}

impl Preparation {
    pub(super) fn read(
        table: &mut Table<'_>,
        defaults: &NodeDefaults,
        overrides: Overrides,
    ) -> Result<Self, Error> {
        Ok(Self {
            needs_dialer: overrides::names_dialer(table) || overrides.needs_dialer,
            defaults: defaults.clone(),
            filter: Filter::read(table)?,
            excludes_all: filter::excludes_anytls(table)?,
            overrides,
        })
    }

    /// Reads a list that someone else wrote. It is an error if no node is left.
    pub fn parse(&self, bytes: &[u8]) -> Result<NodeList, Error> {
        let mut collector = Collector::new(self, Origin::Downloaded);
        // A name in another encoding must not cost the whole list.
        let text = text::decode(bytes).text;
        let unwrapped = unwrap_each_link(&text).or_else(|| unwrap_base64(&text));
        collector.document(unwrapped.as_deref().unwrap_or(&text))?;
        let usable = collector.nodes.len();
        let list = collector.finish();
        match (list.nodes.len(), usable, list.describe_skipped()) {
            (0, 0, None) => Err(Error::new("the list is empty")),
            (0, 0, Some(skipped)) => Err(Error::new(format!(
                "the list has no usable node: {skipped}"
            ))),
            (0, ..) => Err(Error::new(format!(
                "the filters leave none of its {usable} nodes"
            ))),
            _ => Ok(list),
        }
    }
}

impl NodeList {
    /// Such as "skipped 3 (REALITY is not supported)".
    pub fn describe_skipped(&self) -> Option<String> {
        let reasons = self
            .skipped
            .iter()
            .map(|(reason, count)| format!("{count} ({reason})"));
        let reasons: Vec<_> = reasons.collect();
        (!reasons.is_empty()).then(|| format!("skipped {}", reasons.join(", ")))
    }
}

pub(super) struct Collector<'a> {
    preparation: &'a Preparation,
    origin: Origin<'a>,
    warnings: Warnings,
    nodes: Vec<Node>,
    skipped: Vec<(String, usize)>,
}

impl<'a> Collector<'a> {
    pub fn new(preparation: &'a Preparation, origin: Origin<'a>) -> Self {
        Self {
            preparation,
            origin,
            warnings: Warnings::default(),
            nodes: Vec::new(),
            skipped: Vec::new(),
        }
    }

    pub fn reader(&mut self) -> NodeReader<'_> {
        NodeReader {
            defaults: &self.preparation.defaults,
            origin: self.origin,
            warnings: &mut self.warnings,
        }
    }

    pub fn add(&mut self, node: Result<Node, Error>) {
        match node {
            Ok(_) if self.nodes.len() == MAX_NODES => {
                self.skip(format!("a list may have {MAX_NODES} nodes"));
            }
            Ok(node) => self.nodes.push(node),
            Err(error) => self.skip(match error.key().rsplit('.').next() {
                Some(key) if !key.is_empty() && !key.ends_with(']') && !error.is_unsupported() => {
                    format!("{key}: {}", error.cause())
                }
                _ => error.cause().into(),
            }),
        }
    }

    fn skip(&mut self, mut reason: String) {
        let skipped = &mut self.skipped;
        if skipped.len() >= MAX_REASONS && skipped.iter().all(|(known, _)| *known != reason) {
            reason = "other reasons".into();
        }
        match skipped.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, count)) => *count += 1,
            None => skipped.push((reason, 1)),
        }
    }

    pub fn finish(self) -> NodeList {
        let Preparation {
            defaults,
            filter,
            excludes_all,
            overrides,
            ..
        } = self.preparation;
        let mut nodes = self.nodes;
        nodes.retain(|_| !excludes_all);
        for node in &mut nodes {
            let kept = node.name[..node.name.floor_char_boundary(MAX_NAME)].trim_end();
            node.name = kept.replace(char::is_control, " ").into();
            if matches!(self.origin, Origin::Downloaded) {
                // These describe the router, about which a provider has no say.
                node.socket.clone_from(&defaults.socket);
                node.pool.max_sessions = defaults.pool.max_sessions;
                let most = MAX_SPARES
                    .min(defaults.pool.max_sessions)
                    .max(defaults.pool.min_idle.unwrap_or(0));
                // Zero is mihomo's default, which providers write out without meaning it.
                let spares = node.pool.min_idle.filter(|spares| *spares > 0);
                node.pool.min_idle = spares.map(|it| it.min(most)).or(defaults.pool.min_idle);
            }
        }
        let mut nodes = filter.include(nodes, |node| &node.name);
        filter.exclude(&mut nodes, |node| &node.name);
        overrides.apply(&mut nodes);
        let mut warnings = self.warnings;
        // What the user has chosen was warned of with the config.
        if !overrides.sets_trust() {
            proxies::warn_of_unverified(&nodes, &mut warnings);
        }
        NodeList {
            nodes: nodes.iter().cloned().map(Arc::new).collect(),
            skipped: self.skipped,
            warnings,
        }
    }

    fn document(&mut self, text: &str) -> Result<(), Error> {
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        match text.trim_start().chars().next() {
            None => Ok(()),
            Some('<') => Err(Error::new("this is a web page, not a list of nodes")),
            Some('{' | '/') if text.contains("\"outbounds\"") => sing_box::read(text, self),
            Some('{') => clash::read(text, self),
            _ if text.lines().any(clash::is_heading) => clash::read(text, self),
            _ => self.links(text),
        }
    }

    fn links(&mut self, text: &str) -> Result<(), Error> {
        let lines = || text.lines().map(str::trim);
        if !lines().any(starts_with_scheme) {
            return Err(Error::new(
                "this is neither Clash YAML, sing-box JSON nor a list of links",
            ));
        }
        // Shadowrocket's format puts the provider's name and quota in front.
        let remarks = ["#", "//", "REMARKS=", "STATUS="];
        for line in lines().filter(|line| !line.is_empty()) {
            if starts_with_scheme(line) {
                let node = self.reader().link(line);
                self.add(node);
            } else if !remarks.iter().any(|start| line.starts_with(start)) {
                self.skip("the line is no link".into());
            }
        }
        Ok(())
    }
}

fn too_many_entries() -> Error {
    Error::new("the list holds too many values")
}

fn starts_with_scheme(line: &str) -> bool {
    !UrlParts::of(line).scheme.is_empty()
}

/// For lists in which each line is encoded by itself.
fn unwrap_each_link(text: &str) -> Option<String> {
    let links = text.split_whitespace().map(unwrap_base64);
    links
        .map(|link| link.filter(|link| starts_with_scheme(link)))
        .collect()
}

/// Takes either alphabet, with or without padding, in lines or in separately encoded pieces.
fn unwrap_base64(text: &str) -> Option<String> {
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let engine = GeneralPurpose::new(&base64::alphabet::STANDARD, lenient);
    let mut symbols = Vec::new();
    for byte in text.bytes() {
        match byte {
            b'-' => symbols.push(b'+'),
            b'_' => symbols.push(b'/'),
            b'+' | b'/' | b'=' => symbols.push(byte),
            _ if byte.is_ascii_alphanumeric() => symbols.push(byte),
            _ if byte.is_ascii_whitespace() => {}
            _ => return None,
        }
    }
    let mut plain = Vec::new();
    for piece in symbols
        .split(|symbol| *symbol == b'=')
        .filter(|piece| !piece.is_empty())
    {
        engine.decode_vec(piece, &mut plain).ok()?;
        plain.push(b'\n');
    }
    Some(text::decode(&plain).text.into_owned())
}
