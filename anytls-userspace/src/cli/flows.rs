//! `anytls-gateway flows`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use ipnet::IpNet;

use super::failed;
use super::json::print_json;
use super::layout::{self, Cell, Column, age, bytes, count};
use crate::control::{self, DeviceStatus, FailedFlowStatus, FlowStatus, Request};

/// So many fit in one request.
const IDS_AT_ONCE: usize = 2000;
/// On a narrower terminal, each flow takes two lines.
const WIDE: usize = 120;

#[derive(Args)]
#[command(
    args_conflicts_with_subcommands = true,
    after_help = "\
Flows that the kernel forwards directly never reach the daemon, and are not listed.

Examples:
  anytls-gateway flows --sort bytes
  anytls-gateway flows --device 192.168.1.23 --name example.org
  anytls-gateway flows --failed --name example.org
  anytls-gateway flows close 17 18
  anytls-gateway flows close --node tokyo"
)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    filter: Filter,
    /// List the flows that have failed lately, newest first, each with its cause
    #[arg(long, conflicts_with = "sort")]
    failed: bool,
    /// Put the oldest or the largest first
    #[arg(long, value_enum, default_value_t = Order::Age)]
    sort: Order,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// End flows, chosen by id or by filter; TCP clients see a reset
    Close {
        /// As `flows` lists them
        #[arg(value_name = "ID")]
        ids: Vec<u64>,
        #[command(flatten)]
        filter: Filter,
        /// End every flow
        #[arg(long, conflicts_with_all = ["ids", "Filter"])]
        all: bool,
        /// Print the ids that were closed as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Age,
    Bytes,
}

/// A flow must pass all that are given.
#[derive(Args, Default, PartialEq)]
struct Filter {
    /// Only from this address, prefix, MAC or DHCP name
    #[arg(long, value_parser = filled)]
    device: Option<String>,
    /// Only to this address or prefix
    #[arg(long, value_name = "ADDRESS", value_parser = prefix)]
    destination: Option<IpNet>,
    /// Only to this port
    #[arg(long)]
    port: Option<u16>,
    /// Only to names that contain this text
    #[arg(long, value_name = "TEXT", value_parser = filled)]
    name: Option<String>,
    /// Only by rules that contain this text
    #[arg(long, value_name = "TEXT", value_parser = filled)]
    rule: Option<String>,
    /// Only through this node or group, or DIRECT
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only on this session
    #[arg(long, value_name = "ID")]
    session: Option<u64>,
    /// Only TCP or only UDP
    #[arg(long, value_parser = ["tcp", "udp"])]
    network: Option<String>,
}

pub fn run(out: &mut impl Write, socket: &Path, options: &Options) -> Result<ExitCode> {
    let devices: Vec<DeviceStatus> = control::ask(socket, &Request::Devices)?;
    let owners = devices
        .iter()
        .flat_map(|it| it.addresses.iter().map(move |ip| (*ip, it)));
    let owners: HashMap<_, _> = owners.collect();
    let owner = |flow: &FlowStatus| owners.get(&flow.source.ip()).copied();
    let width = layout::terminal_size().map_or(usize::MAX, |(_, width)| width);

    if options.failed {
        let mut flows: Vec<FailedFlowStatus> = control::ask(socket, &Request::FailedFlows)?;
        flows.retain(|it| options.filter.passes(&it.flow, owner(&it.flow)));
        if options.json {
            print_json(out, &flows)?;
        } else if flows.is_empty() {
            writeln!(out, "no failed flows")?;
        } else {
            let rows = failed::table(&flows, |flow| device(flow, owner(flow)), width);
            writeln!(out, "{}", rows.join("\n"))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let mut flows: Vec<FlowStatus> = control::ask(socket, &Request::Flows)?;
    if let Some(Action::Close {
        ids,
        filter,
        all,
        json,
    }) = &options.action
    {
        let is_chosen = *all || !ids.is_empty() || *filter != Filter::default();
        ensure!(
            is_chosen,
            "say which flows to close: their ids, a filter, or --all"
        );
        flows.retain(|it| (ids.is_empty() || ids.contains(&it.id)) && filter.passes(it, owner(it)));
        return close(out, socket, &flows, ids, *json);
    }
    flows.retain(|flow| options.filter.passes(flow, owner(flow)));
    if let Order::Bytes = options.sort {
        flows.sort_by_key(|flow| Reverse(flow.bytes_up + flow.bytes_down));
    }
    if options.json {
        print_json(out, &flows)?;
    } else if flows.is_empty() {
        writeln!(out, "no flows")?;
    } else {
        let rows = flows.iter().map(|flow| row(flow, owner(flow)));
        writeln!(out, "{}", table(rows, width).join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn close(
    out: &mut impl Write,
    socket: &Path,
    flows: &[FlowStatus],
    asked: &[u64],
    json: bool,
) -> Result<ExitCode> {
    let mut closed = Vec::new();
    for some in flows.chunks(IDS_AT_ONCE) {
        let request = Request::CloseFlows(some.iter().map(|flow| flow.id).collect());
        closed.extend(control::ask::<Vec<u64>>(socket, &request)?);
    }
    if json {
        print_json(out, &closed)?;
    } else {
        writeln!(out, "closed {}", count(closed.len(), "flow"))?;
    }
    if let Some(id) = asked.iter().find(|id| !closed.contains(id)) {
        bail!("there is no such flow as {id}; it may have ended");
    }
    Ok(ExitCode::SUCCESS)
}

impl Filter {
    fn passes(&self, flow: &FlowStatus, owner: Option<&DeviceStatus>) -> bool {
        let holds = |wanted: &Option<String>, text: &Option<String>| {
            let text = text.as_deref().unwrap_or_default();
            wanted
                .as_ref()
                .is_none_or(|it| text.to_lowercase().contains(&it.to_lowercase()))
        };
        let is_from = |device: &String| {
            let mut labels = owner.iter().flat_map(|it| [&it.name, &it.mac]).flatten();
            prefix(device).is_ok_and(|prefix| prefix.contains(&flow.source.ip()))
                || labels.any(|label| label.eq_ignore_ascii_case(device))
        };
        let is_through = |node: &String| flow.exit == *node || flow.node.as_ref() == Some(node);
        self.device.as_ref().is_none_or(is_from)
            && self
                .destination
                .is_none_or(|to| flow.address.is_some_and(|it| to.contains(&it)))
            && self.port.is_none_or(|port| port == flow.port)
            && holds(&self.name, &flow.name)
            && holds(&self.rule, &flow.rule)
            && self.node.as_ref().is_none_or(is_through)
            && self
                .session
                .is_none_or(|session| flow.session == Some(session))
            && self
                .network
                .as_ref()
                .is_none_or(|network| *network == flow.network)
    }
}

/// An empty text would match everything, which a script that closes flows cannot have meant.
fn filled(text: &str) -> Result<String, &'static str> {
    (!text.is_empty()).then(|| text.into()).ok_or("it is empty")
}

fn prefix(text: &str) -> Result<IpNet, &'static str> {
    let address = text.parse::<IpAddr>().map(IpNet::from);
    address
        .or_else(|_| text.parse())
        .map_err(|_| "expected an address, or a prefix such as 192.0.2.0/24")
}

fn device(flow: &FlowStatus, owner: Option<&DeviceStatus>) -> String {
    let name = owner.and_then(|owner| owner.name.clone());
    name.unwrap_or_else(|| flow.source.ip().to_string())
}

fn row(flow: &FlowStatus, owner: Option<&DeviceStatus>) -> [String; 11] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
    let destination = flow
        .address
        .map(|address| SocketAddr::new(address, flow.port));
    [
        flow.id.to_string(),
        flow.network.clone(),
        device(flow, owner),
        destination.map_or_else(|| format!(":{}", flow.port), |it| it.to_string()),
        or_dash(flow.name.clone()),
        or_dash(flow.rule.clone()),
        flow.node.clone().unwrap_or_else(|| flow.exit.clone()),
        or_dash(flow.session.map(|session| session.to_string())),
        bytes(flow.bytes_down),
        bytes(flow.bytes_up),
        age(flow.age_seconds),
    ]
}

fn table(rows: impl Iterator<Item = [String; 11]>, width: usize) -> Vec<String> {
    use Column::{Number, Text};
    if width >= WIDE {
        let columns = [
            Number("ID"),
            Text("NET"),
            Text("DEVICE"),
            Text("DESTINATION"),
            Text("NAME"),
            Text("RULE"),
            Text("NODE"),
            Number("SESSION"),
            Number("DOWN"),
            Number("UP"),
            Number("AGE"),
        ];
        return layout::table(
            columns,
            rows.map(|row| row.map(Into::into)).collect(),
            width,
        );
    }
    let columns = [
        Number("ID"),
        Text("DEVICE/RULE"),
        Text("DESTINATION/NAME"),
        Text("NODE/SESSION"),
        Number("DOWN/UP"),
        Number("AGE"),
    ];
    let rows = rows.flat_map(
        |[
            id,
            network,
            device,
            to,
            name,
            rule,
            node,
            session,
            down,
            up,
            age,
        ]| {
            let faint = |text: String| Cell::styled(&text, console::Style::new().dim());
            [
                [id, device, to, node, down, age].map(Into::into),
                [network, rule, name, session, up, String::new()].map(faint),
            ]
        },
    );
    layout::table(columns, rows.collect(), width)
}
