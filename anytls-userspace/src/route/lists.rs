//! What a rule set has read from files. The next one starts from it, and reads only what changed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::data::Tally;
use super::geodata::{Categories, selector_of};
use super::matcher::Matcher;
use crate::config::{Behavior, Condition, GeoKind, quote};
use crate::file::Stamp;

/// The most that one warning names.
const MAX_NAMED: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Lists {
    /// The rule providers that are in use, by name.
    pub providers: BTreeMap<Box<str>, List>,
    pub(super) geodata: [Categories; 3],
}

#[derive(Clone, Debug)]
pub struct List {
    /// `None` until the first good download.
    pub content: Option<Arc<Content>>,
    /// Why the saved copy is of no use.
    pub damage: Option<String>,
    /// The content holds while this does. So a download that could not be saved stays in force
    /// until the file changes.
    pub(super) origin: Option<Origin>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Origin {
    path: PathBuf,
    behavior: Behavior,
    pub stamp: Option<Stamp>,
}

#[derive(Debug)]
pub struct Content {
    pub tally: Tally,
    pub(super) matcher: Matcher,
    /// Entries that are matched anew for each rule set, since geodata changes apart from the list.
    pub(super) with_geodata: Vec<Condition>,
}

#[derive(Clone, Copy)]
pub enum Missing<'a> {
    List(&'a str),
    Geodata(GeoKind),
}

impl Origin {
    pub fn now(path: PathBuf, behavior: Behavior) -> Self {
        Self {
            stamp: Stamp::of(&path),
            path,
            behavior,
        }
    }
}

impl List {
    pub(super) fn of(content: Arc<Content>, origin: Option<Origin>) -> Self {
        Self {
            content: Some(content),
            damage: None,
            origin,
        }
    }

    pub fn entries(&self) -> usize {
        (self.content.as_ref()).map_or(0, |content| content.tally.entries)
    }
}

impl Lists {
    pub fn geodata(&self, kind: GeoKind) -> &Categories {
        &self.geodata[kind as usize]
    }

    /// Calls `visit` for each missing thing that `condition` names: a list, or a kind of geodata.
    pub fn for_each_missing(&self, condition: &Condition, visit: &mut dyn FnMut(Missing<'_>)) {
        condition.walk(&mut |part| {
            if let Condition::RuleSet(name) = part {
                match self.providers.get(name).map(|list| &list.content) {
                    Some(None) => visit(Missing::List(name)),
                    Some(Some(content)) => {
                        for entry in &content.with_geodata {
                            self.for_each_missing(entry, visit);
                        }
                    }
                    None => {}
                }
            } else if let Some((kind, selector)) = selector_of(part)
                && let Some(category) = self.geodata(kind).by_selector.get(&selector)
                && category.set.is_none()
            {
                visit(Missing::Geodata(kind));
            }
        });
    }

    /// One for each sort of trouble, however many lists have it.
    pub(super) fn warnings(&self) -> Vec<String> {
        let (mut awaited, mut problems) = (Vec::new(), Vec::new());
        let (mut skipped, mut empty) = (Vec::new(), Vec::new());
        for kind in GeoKind::ALL {
            let categories = || self.geodata(kind).by_selector.values();
            if categories().any(|it| it.set.is_none() && it.problem.is_none()) {
                awaited.push(kind.name().to_owned());
            }
            problems.extend(self.geodata(kind).problems().map(String::from));
        }
        for (name, list) in &self.providers {
            let name = quote(name);
            problems.extend(list.damage.iter().map(|it| format!("{name}: {it}")));
            match list.content.as_ref().map(|content| &content.tally) {
                None => awaited.push(name),
                Some(tally) if *tally == Tally::default() && list.origin.is_some() => {
                    empty.push(name);
                }
                Some(tally) => {
                    let note = tally.describe_skipped();
                    skipped.extend(note.map(|note| format!("rule provider {name}: {note}")));
                }
            }
        }
        problems.dedup();
        let until = "these lists match nothing until they have been downloaded: ";
        let warnings = [
            fold(until, &awaited, MAX_NAMED),
            fold("some rules lack their data: ", &problems, 3),
            fold("", &skipped, 1),
            fold("these rule providers are empty: ", &empty, MAX_NAMED),
        ];
        warnings.into_iter().flatten().collect()
    }
}

fn fold(start: &str, items: &[String], most: usize) -> Option<String> {
    let (shown, others) = items.split_at(items.len().min(most));
    let more = match others.len() {
        0 => String::new(),
        count => format!(", and {count} more"),
    };
    (!shown.is_empty()).then(|| format!("{start}{}{more}", shown.join(", ")))
}
