//! `anytls-gateway lists`, and what `status` and `doctor` say about the same files.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::Result;
use clap::{Args, Subcommand};
use console::{Style, style};

use super::json::print_json;
use super::layout::{self, Cell, Column, age, bytes, count};
use crate::control::{self, Fetches, ListKind, ListStatus, Request};
use crate::daemon::Setup;

#[derive(Args)]
#[command(after_help = "\
Examples:
  anytls-gateway lists
  anytls-gateway lists update geosite
  anytls-gateway lists --json | jq '.[] | select(.missing)'")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Download or read again now; fails if any of them does
    Update {
        /// A name that `lists` shows [default: all]
        name: Option<String>,
    },
}

pub fn run(out: &mut impl Write, socket: &Path, options: Options) -> Result<ExitCode> {
    let is_update = options.action.is_some();
    let request = match options.action {
        Some(Action::Update { name }) => Request::UpdateLists(name),
        None => Request::Lists,
    };
    let lists: Vec<ListStatus> = control::ask(socket, &request)?;
    if options.json {
        print_json(out, &lists)?;
    } else if lists.is_empty() {
        writeln!(out, "the config refers to no lists")?;
    } else {
        let width = layout::terminal_size().map_or(usize::MAX, |(_, width)| width);
        writeln!(out, "{}", table(&lists, width).join("\n"))?;
    }
    let is_unfinished = |list: &ListStatus| list.last_error.is_some() || list.updating;
    Ok(if is_update && lists.iter().any(is_unfinished) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// What the gateway lacks for want of it and why, or why it is out of date.
pub fn trouble(list: &ListStatus) -> Option<String> {
    let error = list.last_error.as_deref();
    if !list.missing {
        return error.map(|error| format!("its last update failed: {error}"));
    }
    let effect = match (list.kind, list.dead_rules.first()) {
        (ListKind::Subscription, _) => "it has no nodes, so flows that need them fail".into(),
        (_, None) => "it is missing".into(),
        (_, Some(rule)) => match list.dead_rule_count {
            1 => format!("the rule {rule} lacks its data"),
            all => format!("{rule} and {} lack their data", count(all - 1, "more rule")),
        },
    };
    let pending = if list.updating {
        "it is being downloaded"
    } else {
        "it has not been downloaded"
    };
    let cause = error.or(list.warnings.first().map(String::as_str));
    Some(format!("{effect}: {}", cause.unwrap_or(pending)))
}

/// Those that [`trouble`] does not give as its cause.
pub fn other_warnings(list: &ListStatus) -> impl Iterator<Item = &String> {
    let is_first_told = list.missing && list.last_error.is_none();
    list.warnings.iter().skip(usize::from(is_first_told))
}

/// What the files on disk show, or else what a running gateway knows about the same lists.
pub fn survey(setup: &Setup, socket: &Path) -> Vec<ListStatus> {
    let fetches = Fetches::default();
    fetches.set_dashboard(setup.config.dashboard.clone());
    let mut lists = control::describe_lists(setup.providers.all(), &setup.rule_set, &fetches);
    let running: Vec<ListStatus> = control::ask(socket, &Request::Lists).unwrap_or_default();
    for known in running {
        let is_same = |list: &&mut ListStatus| {
            (list.kind, &list.name, &list.source) == (known.kind, &known.name, &known.source)
        };
        if let Some(list) = lists.iter_mut().find(is_same) {
            *list = known;
        }
    }
    lists
}

pub fn label(list: &ListStatus) -> String {
    match list.kind {
        ListKind::Geodata | ListKind::Dashboard => list.name.clone(),
        ListKind::Subscription => format!("provider {}", list.name),
        ListKind::RuleProvider => format!("rule provider {}", list.name),
    }
}

/// Such as `12 entries, 1.2 KiB, 3h12m old, from lists.example.com`.
pub fn summary(list: &ListStatus) -> String {
    let parts = [
        list.entries.map(|entries| match list.kind {
            ListKind::Subscription => format!("{entries} nodes"),
            _ => format!("{entries} entries"),
        }),
        list.bytes.map(bytes),
        age_of(list).map(|age| format!("{age} old")),
        Some(format!("from {}", list.source)),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// One line for them all, such as `21 of 23 in use   1.2 MiB   oldest 3h12m`.
pub fn overall(lists: &[ListStatus]) -> String {
    let ready = lists.iter().filter(|list| !list.missing).count();
    let size = bytes(lists.iter().filter_map(|list| list.bytes).sum());
    let dated = lists.iter().filter(|list| list.updated.is_some());
    let oldest = dated.min_by_key(|list| list.updated).and_then(age_of);
    let oldest = oldest.map(|age| format!("   oldest {age}"));
    let (all, oldest) = (lists.len(), oldest.unwrap_or_default());
    format!("{ready} of {all} in use   {size}{oldest}")
}

fn age_of(list: &ListStatus) -> Option<String> {
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs();
    Some(age(now.saturating_sub(list.updated?)))
}

fn table(lists: &[ListStatus], width: usize) -> Vec<String> {
    use Column::{Number, Text};
    let columns = [
        Text("NAME"),
        Text("TYPE"),
        Text("STATE"),
        Number("ENTRIES"),
        Number("SIZE"),
        Number("AGE"),
        Text("SOURCE"),
    ];
    let mut rows = layout::table(columns, lists.iter().map(row).collect(), width).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (list, row) in lists.iter().zip(rows) {
        lines.push(row);
        for note in trouble(list).iter().chain(other_warnings(list)) {
            let wrapped = layout::wrap(note, width.saturating_sub(2)).into_iter();
            lines.extend(wrapped.map(|line| format!("  {}", style(line).yellow())));
        }
    }
    lines
}

fn row(list: &ListStatus) -> [Cell; 7] {
    let state = match list {
        ListStatus { updating: true, .. } => Cell::styled("updating", Style::new().yellow()),
        ListStatus { missing: true, .. } => Cell::styled("missing", Style::new().red()),
        _ if list.last_error.is_some() => Cell::styled("stale", Style::new().yellow()),
        _ => Cell::styled("ok", Style::new().green()),
    };
    let or_dash = |text: Option<String>| Cell::from(text.as_deref().unwrap_or("-"));
    [
        (&list.name).into(),
        list.kind.name().into(),
        state,
        or_dash(list.entries.map(|entries| entries.to_string())),
        or_dash(list.bytes.map(bytes)),
        or_dash(age_of(list)),
        (&list.source).into(),
    ]
}
