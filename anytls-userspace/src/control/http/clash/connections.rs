//! `/connections`: the flows that the daemon carries.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use hyper::body::Bytes;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::rules::clash_type;
use crate::control::View;
use crate::control::flows::network_name;
use crate::control::http::call::Call;
use crate::control::http::guard::is_websocket;
use crate::control::http::reply::{self, Problem, Reply, Response};
use crate::control::http::{Api, feed};
use crate::control::process::resident_bytes;
use crate::flow::InboundKind;
use crate::flows::Record;

/// Past this, the oldest are left out; `flows` lists them all.
const MAX_LISTED: usize = 8192;

pub async fn list(api: &Api, call: Call) -> Reply {
    let view = api.view.clone();
    if !is_websocket(call.request.headers()) {
        return Ok(reply::whole(reply::JSON, snapshot(view).await?));
    }
    let interval = call
        .query("interval")
        .map_or(Ok(1000), |it| it.parse::<u64>());
    let interval = interval.map_err(|_| Problem::invalid("`interval` is in milliseconds"))?;
    let ticks = feed::ticks(Duration::from_millis(interval.clamp(250, 3_600_000)));
    feed::send(api, call, ticks.then(move |()| snapshot(view.clone())))
}

pub fn close_all(view: &View) -> Response {
    view.flows.all().iter().for_each(|flow| flow.close());
    reply::done()
}

/// A flow that is not there counts as closed, as it does in mihomo.
pub fn close(view: &View, id: &str) -> Response {
    view.close_flows(id.parse().ok().as_slice());
    reply::done()
}

async fn snapshot(view: Arc<View>) -> Result<Bytes, Problem> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Snapshot<'a> {
        download_total: u64,
        upload_total: u64,
        memory: u64,
        connections: Connections<'a>,
    }
    let made = view.aside(|view| {
        reply::json_line(&Snapshot {
            download_total: view.counters.bytes_down.get(),
            upload_total: view.counters.bytes_up.get(),
            memory: resident_bytes(),
            connections: Connections(view),
        })
    });
    made.await.map_err(Problem::unavailable)?
}

/// Written one at a time, since a tree of them all would take ten times the memory of its text.
struct Connections<'a>(&'a View);

impl Serialize for Connections<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let flows = self.0.flows.all();
        let newest = &flows[flows.len().saturating_sub(MAX_LISTED)..];
        out.collect_seq(newest.iter().map(|flow| connection(self.0, flow)))
    }
}

fn connection(view: &View, record: &Record) -> Value {
    let flow = &record.metadata;
    let chain = match record.node() {
        Some(node) => view.exits.chain(&record.exit, &node),
        None => vec![record.exit.clone()],
    };
    let (kind, inbound) = match flow.inbound_kind {
        InboundKind::Lan => ("TProxy", "lan"),
        InboundKind::Http => ("HTTP", "mixed-port"),
        InboundKind::Socks => ("Socks5", "mixed-port"),
    };
    let (rule, now) = (record.rule.as_ref(), SystemTime::now());
    json!({
        "id": record.id.to_string(),
        "metadata": {
            "network": network_name(flow.network),
            "type": kind,
            "inboundName": inbound,
            "sourceIP": flow.source.ip(),
            "sourcePort": flow.source.port().to_string(),
            "destinationIP": flow.address.map(|it| it.to_string()).unwrap_or_default(),
            "destinationPort": flow.port.to_string(),
            "host": record.name().unwrap_or_default(),
            "dnsMode": "normal",
            "sniffHost": "",
            "process": "",
            "processPath": "",
            "remoteDestination": "",
        },
        "upload": record.bytes_up.get(),
        "download": record.bytes_down.get(),
        "start": super::timestamp(now.checked_sub(record.opened.elapsed()).unwrap_or(now)),
        "chains": chain.iter().rev().map(|name| &**name).collect::<Vec<_>>(),
        "rule": rule.map(|rule| clash_type(rule.kind)).unwrap_or_default(),
        "rulePayload": rule.map(|rule| &*rule.payload).unwrap_or_default(),
    })
}
