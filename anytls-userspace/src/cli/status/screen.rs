//! The status as one screen.

use std::cmp::Reverse;

use console::{Style, style};

use crate::cli::layout::{self, Cell, Column, age, bytes, count};
use crate::cli::{devices, lists};
use crate::control::{Audit, NodeStatus, Status};
use crate::datapath::Interface;
use crate::dns::Blindness;
use crate::outbound::NodeState;
use crate::stats::Rate;
use crate::text::Printable;

const LABEL_WIDTH: usize = 9;
/// An error that is this fresh, in seconds, moves its node up the list.
const RECENT: u64 = 300;
/// For the devices' gap, heading and rows, however many nodes there are.
const DEVICE_LINES: usize = 5;
const LIST_LINES: usize = 7;
const WARNING_LINES: usize = 3;
const MAX_MISMATCHES: usize = 3;

pub struct Screen<'a> {
    pub status: &'a Status,
    pub audit: Option<&'a Audit>,
    /// Oldest first; empty for no graphs.
    pub history: &'a [Rate],
    pub width: usize,
    pub height: usize,
}

impl Screen<'_> {
    pub fn lines(&self) -> Vec<String> {
        let mut lines = self.summary();
        let devices = devices::table(&self.status.devices, self.width);
        let devices = section(devices.into_iter().map(|line| vec![line]).collect());
        let wanted = devices.len().min(DEVICE_LINES);
        let room = self.height.saturating_sub(lines.len() + wanted);
        lines.extend(fit(section(self.nodes()), room, "node"));
        lines.extend(fit(
            devices,
            self.height.saturating_sub(lines.len()),
            "device",
        ));
        lines.truncate(self.height);
        lines
            .iter()
            .map(|line| layout::cut(line, self.width))
            .collect()
    }

    fn summary(&self) -> Vec<String> {
        let Status {
            stats: it, process, ..
        } = self.status;
        let mut lines = vec![format!(
            "{} {}   up {}   mode {}   pid {}",
            style("anytls-gateway").bold(),
            Printable(&self.status.version),
            age(self.status.uptime_seconds),
            self.status.mode.name(),
            it.pid
        )];
        lines.extend(self.lan());
        lines.push(self.rate("Down", it.bytes_down, |rate| rate.bytes_down_per_second));
        lines.push(self.rate("Up", it.bytes_up, |rate| rate.bytes_up_per_second));
        lines.push(labelled(
            "Pools",
            &format!(
                "dialers {}   sessions {}   idle_sessions {}   active_streams {}",
                it.dialers, it.sessions, it.idle_sessions, it.active_streams
            ),
        ));
        lines.push(labelled(
            "Flows",
            &format!(
                "{} open   {} of {} streams failed   {} of {} dials failed",
                self.status.open_flows, it.stream_failures, it.streams, it.dial_failures, it.dials
            ),
        ));
        lines.extend(self.status.dns.map(|dns| {
            labelled(
                "DNS",
                &format!(
                    "{} queries   {} from the cache   {} rejected   {} failed",
                    dns.queries, dns.cache_hits, dns.rejected, dns.failures
                ),
            )
        }));
        lines.extend(self.names());
        lines.extend(self.lists());
        lines.extend(self.warnings());
        lines.extend(self.memory());
        let close_wait = self
            .audit
            .map(|audit| format!("   CLOSE_WAIT {}", audit.close_wait));
        lines.push(labelled(
            "Process",
            &format!(
                "memory {}   descriptors {} of {}{}",
                bytes(process.resident_bytes),
                process.descriptors,
                process.descriptor_limit,
                close_wait.unwrap_or_default()
            ),
        ));
        lines.extend(
            self.audit
                .into_iter()
                .flat_map(|audit| self.findings(audit)),
        );
        lines
    }

    /// Only what there is to say.
    fn names(&self) -> impl Iterator<Item = String> {
        let it = self.status;
        let (known, refused) = (it.fake_addresses, it.fake_addresses_refused);
        let fake = (known > 0 || refused > 0).then(|| {
            let text = format!("{known} addresses   {refused} queries found no room");
            labelled("Fake IP", &text)
        });
        let nodes = it.nodes_without_ipv6.join(", ");
        let ipv6 = (!nodes.is_empty()).then(|| labelled("No IPv6", &Printable(&nodes).to_string()));
        let bypassed = (it.dns.filter(|dns| dns.bypassed))
            .map(|_| labelled("No DNS", &Blindness::NoQueries.to_string()));
        [bypassed, fake, ipv6].into_iter().flatten()
    }

    fn lan(&self) -> Vec<String> {
        let describe = |lan: &Interface| match (&lan.problem, lan.attached) {
            (Some(problem), _) => format!("{}: {problem}", lan.name),
            (None, Some(method)) => {
                format!("{} ({})", lan.name, format!("{method:?}").to_lowercase())
            }
            (None, None) => format!("{} (not attached)", lan.name),
        };
        let unserved = self
            .status
            .routed_interfaces
            .iter()
            .filter(|it| it.problem.is_some());
        let interfaces: Vec<_> = self.status.interfaces.iter().chain(unserved).collect();
        let described: Vec<_> = interfaces.iter().copied().map(describe).collect();
        let text = if described.is_empty() {
            "none".into()
        } else {
            described.join(", ")
        };
        let is_well = interfaces
            .iter()
            .all(|it| it.attached.is_some() && it.problem.is_none());
        let style = if is_well {
            Style::new()
        } else {
            Style::new().red()
        };
        let lines = layout::wrap(&text, self.width.saturating_sub(LABEL_WIDTH));
        let labels = std::iter::once("LAN").chain(std::iter::repeat(""));
        let lines = labels.zip(lines);
        lines
            .map(|(label, line)| labelled(label, &style.apply_to(line).to_string()))
            .collect()
    }

    fn lists(&self) -> Vec<String> {
        let all = &self.status.lists;
        let overall = (!all.is_empty()).then(|| labelled("Lists", &lists::overall(all)));
        let troubles = all.iter().filter_map(|list| {
            let text = format!("{}: {}", lists::label(list), lists::trouble(list)?);
            let lines = layout::wrap(&text, self.width.saturating_sub(LABEL_WIDTH)).into_iter();
            let line = |line| labelled("", &style(line).yellow().to_string());
            Some(lines.map(line).collect())
        });
        let room = if self.height == usize::MAX {
            usize::MAX
        } else {
            LIST_LINES
        };
        let troubles = fit(troubles.collect(), room, "list");
        overall.into_iter().chain(troubles).collect()
    }

    /// On one screen they share a few lines, and one that is cut short ends in `~`.
    fn warnings(&self) -> Vec<String> {
        let of_lists = self.status.lists.iter().flat_map(|list| {
            lists::other_warnings(list).map(|it| format!("{}: {it}", lists::label(list)))
        });
        let texts: Vec<String> = (self.status.warnings.iter().cloned().chain(of_lists)).collect();
        let room = if self.height == usize::MAX {
            usize::MAX
        } else {
            WARNING_LINES
        };
        let each = (room / texts.len().max(1)).max(1);
        let width = self.width.saturating_sub(LABEL_WIDTH);
        let entries = texts.iter().map(|text| {
            let mut lines = layout::wrap(text, width);
            if lines.len() > each {
                lines[each - 1] = layout::cut(&lines[each - 1..].join(" "), width);
            }
            let labels = std::iter::once("Warning").chain(std::iter::repeat(""));
            let line = |(label, line)| labelled(label, &style(line).yellow().to_string());
            labels.zip(lines).take(each).map(line).collect()
        });
        fit(entries.collect(), room, "warning")
    }

    fn memory(&self) -> Vec<String> {
        let it = &self.status.memory;
        let [used, budget, maps, sockets] = [
            it.used_bytes,
            it.budget_bytes,
            it.map_bytes,
            it.socket_bytes,
        ]
        .map(bytes);
        let usage = format!("{used} of {budget}   maps {maps}   sockets {sockets}");
        let width = self.width.saturating_sub(LABEL_WIDTH);
        let trouble = it.trouble().map(|text| layout::wrap(&text, width));
        let trouble = trouble.into_iter().flatten();
        let trouble = trouble.map(|line| labelled("", &style(line).yellow().to_string()));
        std::iter::once(labelled("Budget", &usage))
            .chain(trouble)
            .collect()
    }

    fn rate(&self, label: &str, total: u64, pick: fn(&Rate) -> u64) -> String {
        let now = bytes(pick(&self.status.rate));
        let line = labelled(label, &format!("{now:>8}/s {:>9} in all", bytes(total)));
        let room = self
            .width
            .saturating_sub(console::measure_text_width(&line) + 18);
        let shown = &self.history[self.history.len().saturating_sub(room)..];
        let Some(peak) = shown.iter().map(pick).max() else {
            return line;
        };
        let graph = style(graph(shown.iter().map(pick), peak)).cyan();
        format!("{line}  {graph:>room$} peak {}/s", bytes(peak))
    }

    fn findings(&self, audit: &Audit) -> Vec<String> {
        let map = audit
            .map_entries
            .map(|entries| format!(", {entries} in the BPF map"));
        let verdict = match audit.mismatches.len() {
            0 => style("ok").green(),
            _ => style("MISMATCH").red().bold(),
        };
        let mut lines = vec![labelled(
            "Audit",
            &format!(
                "{verdict}: {}{}, {} to nodes",
                count(audit.sessions, "session"),
                map.unwrap_or_default(),
                count(audit.node_sockets, "socket")
            ),
        )];
        let mismatches = audit
            .mismatches
            .iter()
            .map(|it| vec![labelled("", &it.to_string())]);
        let room = if self.height == usize::MAX {
            usize::MAX
        } else {
            MAX_MISMATCHES
        };
        lines.extend(fit(mismatches.collect(), room, "finding"));
        lines
    }

    /// The heading, then each node's lines: those in trouble first, the unused ones last.
    fn nodes(&self) -> Vec<Vec<String>> {
        use Column::{Number, Text};
        let mut nodes: Vec<_> = self.status.nodes.iter().collect();
        nodes.sort_by_key(|node| {
            let erring = node.last_error_age_seconds.is_some_and(|age| age < RECENT);
            let in_use = node.active_streams + node.waiting_flows > 0;
            Reverse((
                in_use,
                node.down || erring,
                node.state != NodeState::Untried,
            ))
        });
        let columns = [
            Text("NODE"),
            Text("STATE"),
            Number("SESSIONS"),
            Number("IDLE"),
            Number("STREAMS"),
            Number("RTT"),
            Number("DOWN"),
            Number("UP"),
        ];
        let rows = nodes.iter().map(|node| node_row(node)).collect();
        let errors = std::iter::once(Vec::new()).chain(nodes.iter().map(|it| self.last_error(it)));
        let lines = layout::table(columns, rows, self.width)
            .into_iter()
            .zip(errors);
        lines
            .map(|(row, error)| [vec![row], error].concat())
            .collect()
    }

    fn last_error(&self, node: &NodeStatus) -> Vec<String> {
        let (Some(error), Some(seconds)) = (&node.last_error, node.last_error_age_seconds) else {
            return Vec::new();
        };
        let text = format!("{} ago: {error}", age(seconds));
        let lines = layout::wrap(&text, self.width.saturating_sub(2)).into_iter();
        lines
            .map(|line| format!("  {}", style(line).yellow()))
            .collect()
    }
}

fn node_row(node: &NodeStatus) -> [Cell; 8] {
    let style = match node.state {
        NodeState::Up => Style::new().green(),
        NodeState::Down => Style::new().red(),
        NodeState::Failing => Style::new().yellow(),
        NodeState::Untried | NodeState::Retired => Style::new().dim(),
    };
    [
        (&node.name).into(),
        Cell::styled(node.state.name(), style),
        node.sessions.to_string().into(),
        node.idle_sessions.to_string().into(),
        node.active_streams.to_string().into(),
        node.round_trip_ms
            .map_or("-".into(), |ms| format!("{ms} ms"))
            .into(),
        bytes(node.bytes_down).into(),
        bytes(node.bytes_up).into(),
    ]
}

fn labelled(label: &str, text: &str) -> String {
    format!("{:LABEL_WIDTH$}{text}", style(label).bold())
}

/// Puts an empty line before a table, or leaves out one that has only its heading.
fn section(mut table: Vec<Vec<String>>) -> Vec<Vec<String>> {
    if table.len() < 2 {
        return Vec::new();
    }
    table.insert(0, vec![String::new()]);
    table
}

/// As many whole entries as `room` lines hold, and a line that counts the rest.
fn fit(entries: Vec<Vec<String>>, room: usize, noun: &str) -> Vec<String> {
    if entries.iter().map(Vec::len).sum::<usize>() <= room {
        return entries.concat();
    }
    let (mut lines, mut left) = (Vec::new(), entries.len());
    for entry in entries {
        if lines.len() + entry.len() >= room {
            break;
        }
        lines.extend(entry);
        left -= 1;
    }
    let more = count(left, &format!("more {noun}"));
    lines.push(
        style(format!("and {more}: see `status --all`"))
            .dim()
            .to_string(),
    );
    lines
}

fn graph(rates: impl Iterator<Item = u64>, peak: u64) -> String {
    // OpenWrt sets no locale, and its users' terminals are UTF-8.
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"].map(|name| std::env::var(name).unwrap_or_default());
    let locale = locale.iter().find(|value| !value.is_empty());
    let bars = if locale.is_none_or(|locale| locale.to_lowercase().contains("utf")) {
        ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█']
    } else {
        ['_', '.', ':', '-', '=', '+', '*', '#']
    };
    let level = |rate: u64| rate.saturating_mul(7).div_ceil(peak.max(1));
    rates
        .map(|rate| bars[level(rate).min(7) as usize])
        .collect()
}
