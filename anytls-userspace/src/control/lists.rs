//! Every file that the config refers to and how it is doing, as `lists --json` prints it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::command::Command;
use super::dashboard::{Dashboard, Receipt};
use super::fetches::{FetchRecord, Fetches, ListKind};
use super::view::View;
use crate::config::{Download, GeoKind, ListSource, NodeSource, quote};
use crate::file::Stamp;
use crate::outbound::Provider;
use crate::route::{Category, Missing, Need, RuleSet};

const MAX_NAMED_RULES: usize = 8;
/// Shorter than the command line waits. Slower downloads go on, and show as `updating`.
const UPDATE_WAIT: Duration = Duration::from_secs(100);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListStatus {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ListKind,
    /// A path, `inline`, or as much of a URL as is no secret.
    pub source: String,
    /// The gateway does without it, or without some of its categories.
    pub missing: bool,
    /// Nodes, entries, or names and address ranges.
    pub entries: Option<usize>,
    /// Of the saved copy.
    pub bytes: Option<u64>,
    /// When it was last downloaded or written, in seconds since 1970.
    pub updated: Option<u64>,
    pub updating: bool,
    /// Why the last update failed, if it did.
    pub last_error: Option<String>,
    /// What is wrong with the copy in use.
    pub warnings: Vec<String>,
    /// How many rules lack it. The first few are in `dead_rules`.
    pub dead_rule_count: usize,
    pub dead_rules: Vec<String>,
}

impl ListStatus {
    fn new(kind: ListKind, name: &str, source: String, copy: Option<&Path>) -> Self {
        let stamp = copy.and_then(Stamp::of);
        Self {
            name: name.into(),
            kind,
            source,
            missing: false,
            entries: None,
            bytes: stamp.map(|stamp| stamp.bytes),
            updated: stamp.and_then(|stamp| seconds(stamp.modified)),
            updating: false,
            last_error: None,
            warnings: Vec::new(),
            dead_rule_count: 0,
            dead_rules: Vec::new(),
        }
    }

    fn note(&mut self, record: FetchRecord) {
        self.updating = record.is_running;
        self.last_error = record.error.or(self.last_error.take());
        self.updated = record.succeeded_at.and_then(seconds).or(self.updated);
        self.warnings
            .extend(record.save_error.as_deref().map(unsaved));
    }
}

fn unsaved(error: &str) -> String {
    format!("it is only in memory, and is lost at a restart: {error}")
}

impl View {
    /// It blocks.
    pub(super) fn lists(&self) -> Vec<ListStatus> {
        let (providers, rule_set) = (self.exits.providers(), self.router.rule_set());
        describe_lists(&providers, &rule_set, &self.fetches)
    }

    /// Updates those with this name, or all, and returns how they are doing afterwards.
    pub(super) async fn update_lists(
        self: &Arc<Self>,
        name: Option<&str>,
    ) -> Result<Vec<ListStatus>, String> {
        let is_chosen = |list: &ListStatus| name.is_none_or(|name| list.name == name);
        let mut chosen = self.aside(Self::lists).await?;
        chosen.retain(is_chosen);
        if let (Some(name), []) = (name, &chosen[..]) {
            return Err(format!("no list in use is named {}", quote(name)));
        }
        let is_own = |it: Download| matches!(Dashboard::inspect(&it.path), Dashboard::Own);
        if name.is_none() && self.fetches.dashboard().is_some_and(is_own) {
            chosen.retain(|list| list.kind != ListKind::Dashboard);
        }
        let mut updates = JoinSet::new();
        for list in chosen {
            let (commands, update) = (
                self.commands.clone(),
                Command::UpdateList(list.kind, list.name),
            );
            // A failure shows in the list's `last_error`.
            updates.spawn(async move { drop(commands.run(update).await) });
        }
        let _ = timeout(UPDATE_WAIT, updates.join_all()).await;
        let mut lists = self.aside(Self::lists).await?;
        lists.retain(is_chosen);
        Ok(lists)
    }
}

/// Subscriptions, geodata, rule providers and the dashboard, as far as they are in use. It blocks.
pub fn describe_lists(
    providers: &[Arc<Provider>],
    rule_set: &RuleSet,
    fetches: &Fetches,
) -> Vec<ListStatus> {
    let mut all: Vec<_> = providers.iter().map(|it| subscription(it)).collect();
    all.extend(GeoKind::ALL.iter().filter_map(|it| geodata(rule_set, *it)));
    let names = rule_set.lists().providers.keys();
    all.extend(names.filter_map(|name| rule_provider(rule_set, name)));
    all.extend(fetches.dashboard().as_ref().map(dashboard));
    for list in &mut all {
        if let Some(record) = fetches.get(list.kind, &list.name) {
            list.note(record);
        }
    }
    if all.iter().any(|list| list.missing) {
        note_dead_rules(&mut all, rule_set);
    }
    all
}

fn subscription(provider: &Provider) -> ListStatus {
    let (source, copy) = match &provider.config.source {
        NodeSource::Inline(_) => ("inline".into(), None),
        NodeSource::File { path, .. } => (path.display().to_string(), Some(&**path)),
        // Even its host says whose customer the user is.
        NodeSource::Http(download) => ("its URL".into(), Some(&*download.path)),
    };
    let state = provider.state.lock().clone();
    let unsaved = state.save_error.as_deref().map(unsaved);
    ListStatus {
        missing: provider.is_awaited(),
        entries: Some(state.list.nodes.len()),
        last_error: state.error,
        warnings: (state.list.describe_skipped().into_iter().chain(unsaved)).collect(),
        ..ListStatus::new(ListKind::Subscription, &provider.config.name, source, copy)
    }
}

fn geodata(rule_set: &RuleSet, kind: GeoKind) -> Option<ListStatus> {
    let (source, categories) = (rule_set.geodata(kind), rule_set.lists().geodata(kind));
    let all = || categories.by_selector.values();
    all().next()?;
    let own = source.file.as_deref();
    let own = own.filter(|_| all().any(|it| it.download == Need::None));
    let download = Some(&source.download).filter(|_| !categories.wanted().is_empty());
    let shown = own.map(|path| path.display().to_string()).into_iter();
    let shown: Vec<_> = shown.chain(download.map(Download::shown_url)).collect();
    let copy = download.map(|it| &*it.path).or(own);
    Some(ListStatus {
        missing: all().any(|it| it.set.is_none()),
        entries: Some(all().map(Category::entries).sum()),
        warnings: categories.problems().map(String::from).collect(),
        ..ListStatus::new(ListKind::Geodata, kind.name(), shown.join(" and "), copy)
    })
}

fn rule_provider(rule_set: &RuleSet, name: &str) -> Option<ListStatus> {
    let list = rule_set.lists().providers.get(name)?;
    let provider = rule_set.provider(name)?;
    let source = match &provider.source {
        ListSource::Inline(_) => "inline".into(),
        ListSource::File { path, .. } => path.display().to_string(),
        ListSource::Http(download) => download.shown_url(),
    };
    let skipped = (list.content.as_ref()).and_then(|content| content.tally.describe_skipped());
    Some(ListStatus {
        missing: list.content.is_none(),
        entries: Some(list.entries()),
        warnings: list.damage.clone().into_iter().chain(skipped).collect(),
        ..ListStatus::new(ListKind::RuleProvider, name, source, provider.path())
    })
}

fn dashboard(download: &Download) -> ListStatus {
    let (folder, kind) = (&download.path, ListKind::Dashboard);
    let status = |source, file: &str| {
        ListStatus::new(kind, Fetches::DASHBOARD, source, Some(&folder.join(file)))
    };
    match Dashboard::inspect(folder) {
        Dashboard::Missing => ListStatus {
            missing: true,
            ..status(download.shown_url(), Receipt::FILE)
        },
        Dashboard::Own => ListStatus {
            bytes: None,
            ..status(folder.display().to_string(), "index.html")
        },
        Dashboard::Downloaded(receipt) => ListStatus {
            bytes: Some(receipt.bytes),
            ..status(download.shown_url(), Receipt::FILE)
        },
    }
}

fn note_dead_rules(all: &mut [ListStatus], rule_set: &RuleSet) {
    let keys = all.iter().map(|list| (list.kind, list.name.clone()));
    let places: HashMap<_, usize> = keys.zip(0..).collect();
    let lists = rule_set.lists();
    for rule in rule_set.rules() {
        let mut lacking = Vec::new();
        lists.for_each_missing(&rule.condition, &mut |missing| {
            let key = match missing {
                Missing::List(name) => (ListKind::RuleProvider, name.to_owned()),
                Missing::Geodata(kind) => (ListKind::Geodata, kind.name().to_owned()),
            };
            let place = places.get(&key).filter(|place| !lacking.contains(*place));
            lacking.extend(place.copied());
        });
        for place in lacking {
            let list = &mut all[place];
            list.dead_rule_count += 1;
            if list.dead_rules.len() < MAX_NAMED_RULES {
                list.dead_rules.push(rule.to_string());
            }
        }
    }
}

fn seconds(time: SystemTime) -> Option<u64> {
    Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
}
