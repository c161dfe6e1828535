//! `/configs`: the mode, the log's level, and reloading.

use std::net::SocketAddr;

use serde::Deserialize;
use serde_json::json;
use tracing::info;
use tracing::level_filters::LevelFilter;

use crate::config::{LOG_LEVELS, Mode};
use crate::control::http::call::Call;
use crate::control::http::reply::{self, Problem, Reply};
use crate::control::{Command, View};
use crate::logging;

pub fn show(view: &View, mixed: Option<SocketAddr>) -> Reply {
    let bound = mixed.map(|it| it.ip()).filter(|it| !it.is_unspecified());
    reply::json(&json!({
        "mode": view.router.rule_set().mode(),
        "log-level": level_name(logging::level()),
        "mixed-port": mixed.map_or(0, |it| it.port()),
        "allow-lan": mixed.is_some_and(|it| !it.ip().is_loopback()),
        "bind-address": bound.map_or("*".into(), |it| it.to_string()),
        "ipv6": true,
        "port": 0,
        "socks-port": 0,
        "redir-port": 0,
        "tproxy-port": 0,
        "tun": {"enable": false},
    }))
}

/// Both last until the config is reloaded.
pub async fn change(view: &View, call: Call) -> Reply {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "kebab-case")]
    struct Change {
        mode: Option<String>,
        log_level: Option<String>,
    }
    let change: Change = call.json().await?;
    let mode = change
        .mode
        .map(|it| choose(&it, &Mode::NAMES))
        .transpose()?;
    let level = change
        .log_level
        .map(|it| choose(&it, &LOG_LEVELS))
        .transpose()?;
    if let Some(mode) = mode {
        view.commands.run(Command::SetMode(mode)).await?;
        info!("the HTTP API set the mode to {}", mode.name());
    }
    if let Some(level) = level {
        logging::set_level(level);
    }
    Ok(reply::done())
}

pub async fn reload(view: &View, call: Call) -> Reply {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Source {
        path: String,
        payload: String,
    }
    let Source { path, payload } = call.json().await?;
    // A payload could name any file as a list or a certificate, so it is as bad as a path.
    if !path.is_empty() || !payload.is_empty() {
        return Err(Problem::invalid(
            "only the gateway's own config file can be loaded",
        ));
    }
    let reloaded = view.commands.run(Command::Reload).await;
    reloaded.map_err(|refusal| Problem::invalid(refusal.to_string()))?;
    Ok(reply::done())
}

pub fn level_name(level: LevelFilter) -> &'static str {
    let known = LOG_LEVELS.iter().find(|(_, known)| *known == level);
    known.map_or("info", |(name, _)| name)
}

pub fn choose<T: Copy>(word: &str, choices: &[(&str, T)]) -> Result<T, Problem> {
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(word));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        Problem::invalid(format!("expected one of {}", names.join(", ")))
    })
}
