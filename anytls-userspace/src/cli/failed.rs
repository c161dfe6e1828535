//! Failed flows, as `flows --failed` and `explain` show them.

use std::net::SocketAddr;

use super::layout::{self, Column, age};
use crate::control::{FailedFlowStatus, FlowStatus};

/// A row for each flow, with the cause under it.
pub fn table(
    flows: &[FailedFlowStatus],
    device: impl Fn(&FlowStatus) -> String,
    width: usize,
) -> Vec<String> {
    use Column::{Number, Text};
    let columns = [
        Number("AGO"),
        Number("TIMES"),
        Text("NET"),
        Text("DEVICE"),
        Text("DESTINATION"),
        Text("RULE"),
        Text("NODE"),
        Number("AFTER"),
    ];
    let rows = flows.iter().map(|failed| {
        [
            age(failed.seconds_ago),
            failed.count.to_string(),
            failed.flow.network.clone(),
            device(&failed.flow),
            destination(failed),
            failed.flow.rule.clone().unwrap_or_else(|| "-".into()),
            node(failed).into(),
            duration(failed.duration_ms),
        ]
        .map(Into::into)
    });
    let mut rows = layout::table(columns, rows.collect(), width).into_iter();
    let mut lines = Vec::from_iter(rows.next());
    for (row, failed) in rows.zip(flows) {
        lines.push(row);
        let cause = layout::wrap(&failed.error, width.saturating_sub(2));
        lines.extend(cause.iter().map(|line| format!("  {line}")));
    }
    lines
}

/// The same facts as one sentence, which is not yet escaped.
pub fn sentence(failed: &FailedFlowStatus) -> String {
    let times = match failed.count {
        1 => String::new(),
        count => format!(" ({count} times in {})", age(failed.first_seconds_ago)),
    };
    format!(
        "{} ago{times}, {} from {} to {} via {}, after {}: {}",
        age(failed.seconds_ago),
        failed.flow.network.to_uppercase(),
        failed.flow.source.ip(),
        destination(failed),
        node(failed),
        duration(failed.duration_ms),
        failed.error
    )
}

fn destination(FailedFlowStatus { flow, .. }: &FailedFlowStatus) -> String {
    match (&flow.name, flow.address) {
        (None, Some(address)) => SocketAddr::new(address, flow.port).to_string(),
        (name, _) => format!("{}:{}", name.as_deref().unwrap_or_default(), flow.port),
    }
}

fn node(FailedFlowStatus { flow, .. }: &FailedFlowStatus) -> &str {
    flow.node.as_ref().unwrap_or(&flow.exit)
}

fn duration(milliseconds: u64) -> String {
    match milliseconds {
        ..1000 => format!("{milliseconds} ms"),
        1000..60_000 => format!("{}.{} s", milliseconds / 1000, milliseconds / 100 % 10),
        _ => age(milliseconds / 1000),
    }
}
