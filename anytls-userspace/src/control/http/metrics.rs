//! `/metrics`, in Prometheus's text format.
//!
//! Labels come from the config and from the program's own words, never from traffic.

use std::fmt::{Display, Write};

use anytls_common::stats::Stats;

use super::reply::{self, Reply};
use crate::control::process::Process;
use crate::control::{MemoryStatus, NodeStatus, View};
use crate::datapath::{self, Interface};
use crate::dns;
use crate::stats::{Counters, Failures, Histogram};
use crate::text::Printable;

pub fn report(view: &View) -> Reply {
    let mut page = Page::default();
    page.daemon(&view.counters.snapshot(), &view.counters);
    page.single(
        "open_flows",
        "Flows that the daemon carries.",
        view.flows.count(),
    );
    page.single(
        "uptime_seconds",
        "Time since the start.",
        view.started.elapsed().as_secs(),
    );
    page.family(
        "build_info",
        "The running version.",
        "version",
        [(env!("CARGO_PKG_VERSION"), 1)],
    );
    let nodes = view.exits.reports().into_iter();
    page.nodes(
        &nodes
            .filter(|(report, _)| !report.retired)
            .map(Into::into)
            .collect::<Vec<_>>(),
    );
    if let Some(datapath) = &view.datapath {
        page.interfaces(&datapath.interfaces());
        if let Ok(counters) = datapath.counters() {
            page.kernel(&counters);
        }
    }
    if let Some(report) = view.dns.report() {
        page.dns(&report);
    }
    page.memory(&view.memory.status());
    page.process(Process::measure());
    let body = reply::budgeted(page.0)?;
    Ok(reply::whole(
        "text/plain; version=0.0.4; charset=utf-8",
        body,
    ))
}

#[derive(Default)]
struct Page(String);

impl Page {
    #[rustfmt::skip]
    fn daemon(&mut self, it: &Stats, counters: &Counters) {
        for (name, value, help) in [
            ("dialers", it.dialers, "Nodes with a pool, retired ones that still drain included."),
            ("sessions", it.sessions, "Established sessions, idle ones included."),
            ("idle_sessions", it.idle_sessions, "Sessions that wait for a flow."),
            ("active_streams", it.active_streams, "Streams that are open on a session."),
            ("dials_in_flight", it.dials_in_flight, "Sessions that are being dialled."),
            ("buffered_bytes", it.buffered_bytes, "Memory that holds bytes on their way."),
            ("udp_flows", it.udp_flows, "Open UDP flows."),
            ("tasks", it.tasks, "The daemon's live tasks."),
            ("dials_total", it.dials, "Dials begun."),
            ("streams_total", it.streams, "Flows handed to a node."),
            ("stream_retries_total", it.stream_retries, "Streams started again on another session."),
            ("up_bytes_total", it.bytes_up, "Payload sent to nodes."),
            ("down_bytes_total", it.bytes_down, "Payload received from nodes."),
            ("udp_dropped_total", it.udp_dropped, "Datagrams that the daemon dropped."),
            ("flows_shed_total", it.flows_shed, "Flows shed because too many were open, or memory was short."),
        ] {
            self.single(name, help, value);
        }
        self.failures("dial_failures_total", "Dials that gave no session.", &counters.dial_failures);
        self.failures("stream_failures_total", "Flows that a node failed.", &counters.stream_failures);
        self.failures("dead_sessions_total", "Sessions that were lost.", &counters.dead_sessions);
        self.histogram("dial_seconds", "Time to resolve, connect and finish TLS.", &counters.dial_time);
        self.histogram("first_byte_seconds", "Time to the first reply through a node.", &counters.first_byte_time);
    }

    #[rustfmt::skip]
    fn nodes(&mut self, nodes: &[NodeStatus]) {
        let mut each = |name, help, pick: fn(&NodeStatus) -> u64| {
            self.family(name, help, "node", nodes.iter().map(|it| (&it.name, pick(it))));
        };
        each("node_down", "1 if the node's dials keep failing.", |it| it.down.into());
        each("node_sessions", "The node's sessions.", |it| it.sessions as u64);
        each("node_idle_sessions", "The node's idle sessions.", |it| it.idle_sessions as u64);
        each("node_active_streams", "The node's open streams.", |it| it.active_streams as u64);
        each("node_waiting_flows", "Flows that wait for a session.", |it| it.waiting_flows as u64);
        each("node_up_bytes_total", "Payload sent to the node.", |it| it.bytes_up);
        each("node_down_bytes_total", "Payload received from the node.", |it| it.bytes_down);
        let seconds = |ms| std::time::Duration::from_millis(ms).as_secs_f64();
        let known = nodes.iter().filter_map(|it| Some((&it.name, seconds(it.round_trip_ms?))));
        self.family("node_round_trip_seconds", "Smoothed time of a heartbeat.", "node", known);
    }

    #[rustfmt::skip]
    fn dns(&mut self, it: &dns::Report) {
        self.single("dns_queries_total", "DNS queries from the LAN.", it.queries);
        self.single("dns_cache_hits_total", "Answers that came from the cache.", it.cache_hits);
        self.single("dns_rejected_total", "Queries that a rule rejected.", it.rejected);
        self.single("dns_failures_total", "Queries that no upstream answered.", it.failures);
        self.single("dns_cache_entries", "Answers in the cache.", it.cache_entries);
    }

    #[rustfmt::skip]
    fn memory(&mut self, it: &MemoryStatus) {
        self.single("memory_budget_bytes", "The memory budget.", it.budget_bytes);
        self.single("memory_used_bytes", "Resident memory, BPF maps and TCP sockets.", it.used_bytes);
        self.single("memory_map_bytes", "BPF maps and programs.", it.map_bytes);
        self.single("memory_socket_bytes", "TCP sockets and their buffers.", it.socket_bytes);
        self.single("memory_refused_total", "Flows and queries refused for lack of memory.", it.refused);
        self.single("memory_reset_total", "Stalled transfers reset for lack of memory.", it.reset);
    }

    fn interfaces(&mut self, interfaces: &[Interface]) {
        let attached = interfaces
            .iter()
            .map(|it| (&it.name, u8::from(it.attached.is_some())));
        self.family(
            "interface_attached",
            "1 if the LAN interface is served.",
            "interface",
            attached,
        );
    }

    /// Goes by the fields' names, so that a new counter appears here by itself.
    fn kernel(&mut self, counters: &datapath::Counters) {
        let fields = serde_json::to_value(counters).unwrap_or_default();
        let fields = || fields.as_object().into_iter().flatten();
        let ending = |end| fields().filter_map(move |(name, n)| Some((name.strip_suffix(end)?, n)));
        let drops = fields().filter_map(|(name, n)| Some((name.strip_prefix("dropped_")?, n)));
        self.family(
            "kernel_flows_total",
            "Flows that the eBPF programs saw.",
            "kind",
            ending("_flows"),
        );
        self.family(
            "kernel_packets_total",
            "Packets that they saw.",
            "kind",
            ending("_packets"),
        );
        self.family(
            "kernel_drops_total",
            "Packets that they dropped.",
            "cause",
            drops,
        );
        self.single(
            "kernel_held_fragments_total",
            "Fragments that came early.",
            counters.held_fragments,
        );
        self.single(
            "kernel_firewall_checks_total",
            "First packets that were sent through the firewall.",
            counters.firewall_checks,
        );
        self.single(
            "kernel_firewall_passes_total",
            "Those that it forwarded.",
            counters.firewall_passes,
        );
    }

    /// Under the names that every exporter uses.
    fn process(&mut self, it: Process) {
        for (name, value, help) in [
            (
                "process_resident_memory_bytes",
                it.resident_bytes,
                "Resident memory.",
            ),
            (
                "process_open_fds",
                it.descriptors as u64,
                "Open descriptors.",
            ),
            (
                "process_max_fds",
                it.descriptor_limit,
                "The limit on descriptors.",
            ),
        ] {
            let _ = writeln!(
                self.0,
                "# HELP {name} {help}\n# TYPE {name} gauge\n{name} {value}"
            );
        }
    }

    fn failures(&mut self, name: &str, help: &str, failures: &Failures) {
        self.family(name, help, "cause", failures.by_cause());
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.declare(name, help, "histogram");
        let mut count = 0;
        for (bound, within) in histogram.buckets() {
            let bound = bound.map_or("+Inf".into(), |it| it.as_secs_f64().to_string());
            let _ = writeln!(self.0, "anytls_{name}_bucket{{le=\"{bound}\"}} {within}");
            count = within;
        }
        let sum = histogram.sum().as_secs_f64();
        let _ = writeln!(
            self.0,
            "anytls_{name}_sum {sum}\nanytls_{name}_count {count}"
        );
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.declare(name, help, kind_of(name));
        let _ = writeln!(self.0, "anytls_{name} {value}");
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        label: &str,
        samples: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>,
    ) {
        self.declare(name, help, kind_of(name));
        for (text, value) in samples {
            let text = label_value(text.as_ref());
            let _ = writeln!(self.0, "anytls_{name}{{{label}=\"{text}\"}} {value}");
        }
    }

    fn declare(&mut self, name: &str, help: &str, kind: &str) {
        let _ = writeln!(
            self.0,
            "# HELP anytls_{name} {help}\n# TYPE anytls_{name} {kind}"
        );
    }
}

fn kind_of(name: &str) -> &'static str {
    if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    }
}

/// Backslashes are doubled first, so that no two names share a label.
fn label_value(text: &str) -> String {
    let text = Printable(&text.replace('\\', "\\\\")).to_string();
    text.replace('\\', "\\\\").replace('"', "\\\"")
}
