//! `anytls-gateway nodes`.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::{Args, Subcommand};
use console::Style;

use super::json::print_json;
use super::layout::{self, Cell, Column, age, bytes};
use crate::control::{self, Request};
use crate::outbound::{
    GroupInfo, GroupKind, NodeInfo, Overview, ProviderInfo, Quota, TestOptions, TestResult,
};
use crate::text::Printable;

#[derive(Args)]
#[command(after_help = "\
Examples:
  anytls-gateway nodes
  anytls-gateway nodes select Proxy 'Tokyo 2'
  anytls-gateway nodes test auto --url https://example.org/
  anytls-gateway nodes update")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON, with every group's members
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// List groups, nodes and providers (the default)
    List {
        /// Only this group and its members
        group: Option<String>,
    },
    /// Send a group's new flows to one member, until further notice
    Select {
        group: String,
        #[arg(required_unless_present = "clear")]
        member: Option<String>,
        /// Let the group choose by itself again
        #[arg(long, conflicts_with = "member")]
        clear: bool,
    },
    /// Measure latency now; fails if nothing answers
    Test {
        /// A node or a group [default: every node]
        name: Option<String>,
        /// Ask for this page through each node [default: the group's `url`, or only a heartbeat]
        #[arg(long)]
        url: Option<String>,
        /// How long each may take [default: the group's `timeout`, or 5000]
        #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=30_000))]
        timeout: Option<u64>,
    },
    /// Download or read a provider's list now
    Update {
        /// [default: every provider]
        provider: Option<String>,
    },
}

pub fn run(out: &mut impl Write, socket: &Path, options: Options) -> Result<ExitCode> {
    let Options { action, json } = options;
    let overview = || control::ask::<Overview>(socket, &Request::Nodes);
    let width = layout::terminal_size().map_or(usize::MAX, |(_, width)| width);
    let (value, lines, succeeded) = match action.unwrap_or(Action::List { group: None }) {
        Action::List { group } => {
            let mut overview = overview()?;
            let built_in: Vec<String> = match group {
                Some(name) => narrow(&mut overview, &name)?,
                None => Vec::new(),
            };
            (
                serde_json::to_value(&overview)?,
                list(&overview, &built_in, width),
                true,
            )
        }
        Action::Select { group, member, .. } => {
            control::ask::<()>(
                socket,
                &Request::Select {
                    group: group.clone(),
                    member,
                },
            )?;
            let found = overview()?.groups.into_iter().find(|it| it.name == group);
            let now = found.as_ref().and_then(|it| it.now.as_deref());
            let line = format!("{group} now uses {}", now.unwrap_or("no single member"));
            (
                serde_json::to_value(&found)?,
                vec![Printable(&line).to_string()],
                true,
            )
        }
        Action::Test { name, url, timeout } => {
            let probe = TestOptions {
                url,
                timeout: timeout.map(Duration::from_millis),
            };
            let results: Vec<TestResult> = control::ask(socket, &Request::Test { name, probe })?;
            let answered = results.iter().any(|result| result.error.is_none());
            (
                serde_json::to_value(&results)?,
                test_table(&results, width),
                answered,
            )
        }
        Action::Update { provider } => {
            let providers = update(socket, provider, overview)?;
            let succeeded = providers
                .iter()
                .all(|provider| provider.last_error.is_none());
            (
                serde_json::to_value(&providers)?,
                provider_table(&providers, width),
                succeeded,
            )
        }
    };
    if json {
        print_json(out, &value)?;
    } else {
        writeln!(out, "{}", lines.join("\n"))?;
    }
    Ok(if succeeded {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn update(
    socket: &Path,
    only: Option<String>,
    overview: impl Fn() -> Result<Overview>,
) -> Result<Vec<ProviderInfo>> {
    let known: Vec<_> = overview()?
        .providers
        .into_iter()
        .map(|it| it.name)
        .collect();
    anyhow::ensure!(!known.is_empty(), "the config has no `proxy-providers`");
    let names = only.map_or(known, |name| vec![name]);
    for name in &names {
        control::ask::<()>(socket, &Request::UpdateProvider(name.clone()))?;
    }
    Ok(overview()?
        .providers
        .into_iter()
        .filter(|it| names.contains(&it.name))
        .collect())
}

/// Returns the group's members that are neither nodes nor groups, such as DIRECT.
fn narrow(overview: &mut Overview, name: &str) -> Result<Vec<String>> {
    let Some(group) = overview.groups.iter().find(|group| group.name == name) else {
        anyhow::bail!("no group is named `{name}`");
    };
    let mut members = group.members.clone();
    overview
        .groups
        .retain(|group| group.name == name || members.contains(&group.name));
    overview.nodes.retain(|node| members.contains(&node.name));
    overview.providers.clear();
    let groups = overview.groups.iter().map(|group| &group.name);
    let listed: BTreeSet<&String> = groups
        .chain(overview.nodes.iter().map(|node| &node.name))
        .collect();
    members.retain(|member| !listed.contains(member));
    Ok(members)
}

fn list(overview: &Overview, built_in: &[String], width: usize) -> Vec<String> {
    use Column::{Number, Text};
    let Overview {
        groups,
        nodes,
        providers,
    } = overview;
    let group_columns = [
        Text("GROUP"),
        Text("TYPE"),
        Text("NOW"),
        Text("STATE"),
        Number("LATENCY"),
        Number("MEMBERS"),
    ];
    let node_columns = [
        Text("NODE"),
        Text("STATE"),
        Number("LATENCY"),
        Number("SESSIONS"),
        Number("IDLE"),
        Number("STREAMS"),
        Text("LAST ERROR"),
    ];
    let built_in =
        (built_in.iter()).map(|name| [name, "built in", "-", "-", "-", "-", ""].map(Cell::from));
    let node_rows: Vec<[Cell; 7]> = nodes.iter().map(node_row).chain(built_in).collect();
    let tables = [
        layout::table(group_columns, groups.iter().map(group_row).collect(), width),
        layout::table(node_columns, node_rows, width),
        provider_table(providers, width),
    ];
    let filled: Vec<_> = tables.into_iter().filter(|lines| lines.len() > 1).collect();
    filled.join(&String::new())
}

fn group_row(group: &GroupInfo) -> [Cell; 6] {
    let kind = match group.kind {
        GroupKind::Select => "select",
        GroupKind::UrlTest => "url-test",
        GroupKind::Fallback => "fallback",
        GroupKind::LoadBalance => "load-balance",
    };
    let now = group.now.as_deref().unwrap_or("-");
    let now = match &group.selected {
        Some(selected) if selected != now => format!("{now} (in place of {selected})"),
        Some(_) if group.kind != GroupKind::Select => format!("{now} (selected)"),
        _ => now.into(),
    };
    [
        (&group.name).into(),
        kind.into(),
        now.into(),
        state(Some(group.alive)),
        latency(group.latency_ms),
        group.members.len().to_string().into(),
    ]
}

fn node_row(node: &NodeInfo) -> [Cell; 7] {
    let error = node.last_error.as_ref().zip(node.last_error_age_seconds);
    let error = error.map(|(error, seconds)| format!("{} ago: {error}", age(seconds)));
    [
        (&node.name).into(),
        state(node.alive),
        latency(node.latency_ms),
        node.sessions.to_string().into(),
        node.idle_sessions.to_string().into(),
        node.active_streams.to_string().into(),
        error.unwrap_or_default().into(),
    ]
}

fn provider_table(providers: &[ProviderInfo], width: usize) -> Vec<String> {
    use Column::{Number, Text};
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_secs());
    let row =
        |provider: &ProviderInfo| {
            let quota = provider.quota.map(
                |Quota {
                     upload,
                     download,
                     total,
                     ..
                 }| {
                    let total = if total == 0 {
                        "no limit".into()
                    } else {
                        bytes(total)
                    };
                    format!("{} of {total}", bytes(upload.saturating_add(download)))
                },
            );
            let expiry = provider.quota.and_then(|quota| quota.expire).map(|time| {
                match time.checked_sub(now) {
                    Some(left) => format!("in {}", age(left)),
                    None => "expired".into(),
                }
            });
            let updated = provider
                .updated
                .map(|time| format!("{} ago", age(now.saturating_sub(time))));
            [
                Some(provider.name.clone()),
                Some(provider.nodes.len().to_string()),
                updated,
                quota,
                expiry,
            ]
            .map(|text| text.as_deref().unwrap_or("-").into())
        };
    let columns = [
        Text("PROVIDER"),
        Number("NODES"),
        Text("UPDATED"),
        Text("USED"),
        Text("EXPIRES"),
    ];
    let mut lines = layout::table(columns, providers.iter().map(row).collect(), width);
    for ProviderInfo {
        name,
        skipped,
        last_error,
        ..
    } in providers
    {
        let skipped = skipped
            .iter()
            .map(|it| format!("{name}: skipped {}: {}", it.count, it.reason));
        let failed = last_error
            .iter()
            .map(|error| format!("{name}: not updated: {error}"));
        lines.extend(
            skipped
                .chain(failed)
                .flat_map(|note| layout::wrap(&note, width)),
        );
    }
    lines
}

fn test_table(results: &[TestResult], width: usize) -> Vec<String> {
    let columns = [
        Column::Text("NAME"),
        Column::Number("LATENCY"),
        Column::Text("ERROR"),
    ];
    let rows = results.iter().map(|result| {
        [
            (&result.name).into(),
            latency(result.latency_ms),
            result.error.as_deref().unwrap_or("").into(),
        ]
    });
    layout::table(columns, rows.collect(), width)
}

fn state(alive: Option<bool>) -> Cell {
    match alive {
        Some(true) => Cell::styled("up", Style::new().green()),
        Some(false) => Cell::styled("down", Style::new().red()),
        None => "untried".into(),
    }
}

fn latency(milliseconds: Option<u32>) -> Cell {
    milliseconds.map_or_else(|| "-".into(), |it| format!("{it} ms").into())
}
