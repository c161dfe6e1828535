//! Gathers a list's nodes, and counts the entries that are none.

use std::sync::Arc;

use super::preparation::Preparation;
use crate::config::nodes::entry::{self, NodeReader, Origin};
use crate::config::nodes::node::Node;
use crate::config::reader::{Error, Warnings};

pub(super) const MAX_NODES: usize = 10_000;
/// Usable or not.
pub(super) const MAX_ENTRIES: usize = 4 * MAX_NODES;
pub(super) const MAX_NAME: usize = 200;
const MAX_REASONS: usize = 16;
/// A provider does not know how little memory a router has.
pub(super) const MAX_SPARES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeList {
    /// Their names may repeat.
    pub nodes: Vec<Arc<Node>>,
    /// Each reason, with the number of entries that it holds for.
    pub skipped: Vec<(String, usize)>,
    pub warnings: Warnings,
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

pub struct Collector<'a> {
    preparation: &'a Preparation,
    origin: Origin<'a>,
    warnings: Warnings,
    pub(super) nodes: Vec<Node>,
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

    pub(super) fn skip(&mut self, mut reason: String) {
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
            entry::warn_of_unverified(&nodes, &mut warnings);
        }
        NodeList {
            nodes: nodes.iter().cloned().map(Arc::new).collect(),
            skipped: self.skipped,
            warnings,
        }
    }
}

pub(super) fn too_many_entries() -> Error {
    Error::new("the list holds too many values")
}
