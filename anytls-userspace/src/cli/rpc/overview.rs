//! What becomes of the household's traffic now, and why.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use super::service;
use crate::config::uci::{Settings, Uci, UciMode};
use crate::config::{Input, Mode, NO_NODE, Warnings};
use crate::control::{self, ListKind, Request, Status};
use crate::{datapath, outbound};

/// These have calls of their own, or grow with the traffic.
const LEFT_OUT: [&str; 4] = ["nodes", "session_list", "devices", "lists"];

#[derive(Default, Serialize)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "they are the answer's fields"
)]
struct Overview {
    state: &'static str,
    cause: Option<&'static str>,
    detail: Option<String>,
    enabled: bool,
    mode: &'static str,
    configured: bool,
    running: bool,
    starts_at_boot: bool,
    version: &'static str,
    node: Option<String>,
    group: Option<String>,
    latency_ms: Option<u32>,
    missing_lists: Vec<String>,
    status: Value,
}

pub fn describe(uci: &Uci, socket: &Path) -> Result<Value> {
    let settings = uci.read_settings().ok();
    let mut overview = Overview {
        enabled: settings.as_ref().is_none_or(Settings::is_enabled),
        configured: true,
        running: !control::is_stopped(socket),
        starts_at_boot: service::starts_at_boot(),
        version: env!("CARGO_PKG_VERSION"),
        ..Overview::default()
    };
    if overview.running {
        let status = control::ask(socket, &Request::Status)?;
        overview.note_running(&status, &control::ask(socket, &Request::Nodes)?)?;
    } else {
        overview.note_stopped(uci);
    }
    // Whoever has set nothing up starts in simple mode.
    let mode = settings.and_then(|it| {
        let in_use = overview.configured.then(|| it.mode());
        it.chosen_mode().or(in_use)
    });
    overview.mode = match mode {
        Some(UciMode::File) => "file",
        _ => "simple",
    };
    Ok(serde_json::to_value(overview)?)
}

impl Overview {
    fn note_stopped(&mut self, uci: &Uci) {
        let error = Input::Uci(uci.clone()).load(&mut Warnings::default()).err();
        self.configured = error.as_ref().is_none_or(|it| it.cause() != NO_NODE);
        self.detail = error.filter(|_| self.configured).map(|it| it.to_string());
        self.state = datapath::left_behind().map_or("direct", |_| "blocked");
        self.cause = Some(match self {
            Self { enabled: false, .. } => "disabled",
            Self {
                configured: false, ..
            } => "unconfigured",
            Self {
                detail: Some(_), ..
            } => "bad_config",
            _ => "stopped",
        });
    }

    fn note_running(&mut self, status: &Status, exits: &outbound::Overview) -> Result<()> {
        let group = |name: &str| exits.groups.iter().find(|it| it.name == name);
        self.group = group(&status.main_exit).map(|it| it.name.clone());
        let mut end = &status.main_exit;
        while let Some(member) = group(end).and_then(|it| it.now.as_ref()) {
            end = member;
        }
        let node = exits.nodes.iter().find(|it| it.name == *end);
        self.node = node.map(|it| it.name.clone());
        self.latency_ms = node.and_then(|it| it.latency_ms);
        // A `load-balance` group has no single node.
        let is_down = node.map_or_else(
            || group(end).is_none_or(|it| !it.alive),
            |it| it.alive == Some(false),
        );

        let mut interfaces = status.interfaces.iter();
        (self.state, self.cause, self.detail) = if status.config_error.is_some() {
            ("last_good", Some("bad_config"), status.config_error.clone())
        } else if interfaces.clone().all(|it| it.attached.is_none()) {
            let problem =
                interfaces.find_map(|it| Some(format!("{}: {}", it.name, it.problem.as_ref()?)));
            ("direct", Some("no_interface"), problem)
        } else if status.mode == Mode::Direct || end == "DIRECT" {
            ("direct", Some("direct_selected"), None)
        } else if exits.nodes.is_empty() {
            let error = exits.providers.iter().find_map(|it| it.last_error.clone());
            ("failing", Some("no_nodes"), error)
        } else if is_down {
            let error = node.and_then(|it| it.last_error.clone());
            ("failing", Some("nodes_down"), error)
        } else {
            ("proxying", None, None)
        };
        self.missing_lists = (status.lists.iter())
            .filter(|it| {
                it.missing && !matches!(it.kind, ListKind::Subscription | ListKind::Dashboard)
            })
            .map(|it| it.name.clone())
            .collect();
        self.status = serde_json::to_value(status)?;
        if let Some(fields) = self.status.as_object_mut() {
            fields.retain(|name, _| !LEFT_OUT.contains(&name.as_str()));
        }
        Ok(())
    }
}
