//! `/traffic`, `/memory` and `/logs`.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::configs::{choose, level_name};
use crate::config::LOG_LEVELS;
use crate::control::http::call::Call;
use crate::control::http::reply::{Reply, json_line};
use crate::control::http::{Api, feed};
use crate::control::process::resident_bytes;
use crate::logging::Listener;

const SECOND: Duration = Duration::from_secs(1);

pub fn traffic(api: &Api, call: Call) -> Reply {
    let counters = api.view.counters.clone();
    let messages = feed::ticks(SECOND).map(move |()| {
        let rate = counters.rates.get();
        json_line(&json!({
            "up": rate.bytes_up_per_second,
            "down": rate.bytes_down_per_second,
            "upTotal": counters.bytes_up.get(),
            "downTotal": counters.bytes_down.get(),
        }))
    });
    feed::send(api, call, messages)
}

pub fn memory(api: &Api, call: Call) -> Reply {
    let message = |()| json_line(&json!({"inuse": resident_bytes(), "oslimit": 0}));
    feed::send(api, call, feed::ticks(SECOND).map(message))
}

pub fn logs(api: &Api, call: Call) -> Reply {
    let level = call.query("level").filter(|it| !it.is_empty());
    let level = choose(level.as_deref().unwrap_or("info"), &LOG_LEVELS)?;
    let is_structured = call.query("format").is_some_and(|it| it == "structured");
    let lines = stream::unfold(Listener::new(level), |mut listener| async {
        Some((listener.next().await?, listener))
    });
    let messages = lines.map(move |(level, text)| {
        let level = level_name(level.into());
        json_line(&if is_structured {
            let time = super::timestamp(SystemTime::now());
            json!({"time": time.get(11..19), "level": level, "message": *text, "fields": []})
        } else {
            json!({"type": level, "payload": *text})
        })
    });
    feed::send(api, call, messages)
}
