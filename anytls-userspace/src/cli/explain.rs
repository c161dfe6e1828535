//! `explain`: which rule a flow would meet, where it would go, and how earlier ones have failed.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use super::failed;
use super::json::print_json;
use crate::config::{self, Input, Mode, Network};
use crate::control::{self, FailedFlowStatus, FlowStatus, Request};
use crate::daemon::Setup;
use crate::net::{UrlParts, class};
use crate::route::{Decider, ExplainRequest, Explanation, Router};
use crate::text::Printable;

/// `flows --failed` has the rest.
const FAILURES_SHOWN: usize = 3;

#[derive(Args, Default)]
pub struct Options {
    /// A name or an address; the port is 443 unless given
    #[arg(value_name = "HOST[:PORT]", value_parser = destination)]
    destination: (String, u16),
    /// The client's address; the running gateway then knows its MAC address and interface
    #[arg(long, value_name = "IP")]
    from: Option<IpAddr>,
    /// The client's MAC address
    #[arg(long, value_parser = config::parse_mac)]
    mac: Option<[u8; 6]>,
    /// The client's LAN interface [default: the first]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// The name's address, instead of looking it up where a rule needs it
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// A UDP flow instead of TCP
    #[arg(long)]
    udp: bool,
    /// Go by this file instead of asking the running gateway
    #[arg(short = 'c', long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    explanation: Explanation,
    /// Newest first.
    failures: Vec<FailedFlowStatus>,
}

pub fn run(out: &mut impl Write, socket: &Path, options: &Options) -> Result<ExitCode> {
    let report = investigate(socket, options)?;
    if options.json {
        print_json(out, &report)?;
    } else {
        print(out, &report)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// What `--json` prints.
pub fn report(
    socket: &Path,
    host: &str,
    from: Option<IpAddr>,
    udp: bool,
) -> Result<serde_json::Value> {
    let options = Options {
        destination: destination(host)?,
        from,
        udp,
        ..Options::default()
    };
    Ok(serde_json::to_value(investigate(socket, &options)?)?)
}

fn investigate(socket: &Path, options: &Options) -> Result<Report> {
    let (host, port) = &options.destination;
    let literal = host.parse().ok();
    let question = ExplainRequest {
        name: literal.is_none().then(|| host.clone()),
        address: literal.or(options.address),
        port: *port,
        network: if options.udp {
            Network::Udp
        } else {
            Network::Tcp
        },
        from: options.from,
        mac: options.mac,
        interface: options.interface.clone(),
    };
    let offline = match &options.config {
        Some(path) => Some(Setup::load(&Input::File(path.clone()))?),
        None if control::is_stopped(socket) => {
            let setup = Setup::load(&Input::usual());
            Some(setup.context("the gateway is not running, and -c names no other file")?)
        }
        None => None,
    };
    let (explanation, mut failures): (_, Vec<FailedFlowStatus>) = match offline {
        Some(setup) => (by_config(setup, question), Vec::new()),
        None => (
            control::ask(socket, &Request::Explain(question))?,
            control::ask(socket, &Request::FailedFlows)?,
        ),
    };
    failures.retain(|FailedFlowStatus { flow, .. }| {
        options.from.is_none_or(|from| from == flow.source.ip())
            && (is_to_site(flow, &explanation) || literal.is_some() && flow.address == literal)
    });
    Ok(Report {
        explanation,
        failures,
    })
}

/// On any port, and to any name below it: a page fails when one of its parts does.
fn is_to_site(flow: &FlowStatus, site: &Explanation) -> bool {
    let dotted = |name: &str| format!(".{}", name.trim_end_matches('.').to_ascii_lowercase());
    match (&flow.name, &site.name) {
        (Some(name), Some(site)) => dotted(name).ends_with(&dotted(site)),
        _ => site.address.is_some() && flow.address == site.address,
    }
}

fn by_config(
    Setup {
        config, rule_set, ..
    }: Setup,
    mut question: ExplainRequest,
) -> Explanation {
    let first = config.lan.and_then(|lan| lan.interfaces.into_iter().next());
    question.interface = question.interface.or(first);
    let router = Router::new(rule_set);
    let ruled = config.rules.private_destinations();
    let is_local = |to: SocketAddr| {
        class::is_never_public(to.ip()) && !ruled.iter().any(|it| it.contains(&to.ip()))
    };
    if router.explain(&question, is_local).needs_address {
        let addresses = question.name.clone().and_then(resolve);
        question.choose_address(addresses.unwrap_or_default());
    }
    router.explain(&question, is_local)
}

fn print(out: &mut impl Write, report: &Report) -> Result<()> {
    let found = &report.explanation;
    let host = match (&found.name, found.address) {
        (Some(name), Some(address)) => format!("{name} ({address})"),
        (name, address) => (name.clone().or(address.map(|it| it.to_string()))).unwrap_or_default(),
    };
    let network = match found.network {
        Network::Tcp => "TCP",
        Network::Udp => "UDP",
    };
    let rule = match (&found.rule, found.rule_number) {
        (Some(rule), Some(number)) => format!("{rule} (number {number})"),
        _ if found.mode == Mode::Rule => "none".into(),
        _ => format!("none (the mode is {})", found.mode.name()),
    };
    let exit = match &found.target {
        same if *same == found.exit => same.clone(),
        group => format!("{} (through {group})", found.exit),
    };
    let decider = match found.decided_by {
        Decider::Kernel => "kernel",
        Decider::Daemon => "daemon",
    };
    let mut line = |label: &str, text: &str| writeln!(out, "{label:<11} {}", Printable(text));
    line(
        "flow:",
        &format!("{network} to {host}, port {}", found.port),
    )?;
    line("rule:", &rule)?;
    line("exit:", &exit)?;
    line("decided by:", &format!("{decider} ({})", found.reason))?;
    if found.needs_address {
        let note = "the name did not resolve, and its address could change this: give --address";
        line("note:", note)?;
    }
    for failure in report.failures.iter().take(FAILURES_SHOWN) {
        line("failed:", &failed::sentence(failure))?;
    }
    if let more @ 1.. = report.failures.len().saturating_sub(FAILURES_SHOWN) {
        line(
            "failed:",
            &format!("{more} more, which `flows --failed` lists"),
        )?;
    }
    Ok(())
}

/// The system's resolver has no timeout of its own.
fn resolve(name: String) -> Option<Vec<IpAddr>> {
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || answer.send((name, 0).to_socket_addrs()));
    let found = answered
        .recv_timeout(ExplainRequest::RESOLVE_LIMIT)
        .ok()?
        .ok()?;
    Some(found.map(|found| found.ip()).collect())
}

/// Also takes a pasted URL.
fn destination(text: &str) -> Result<(String, u16)> {
    let url = UrlParts::of(text);
    let text = url.authority;
    let usual = if url.has_scheme("http") { 80 } else { 443 };
    if let Ok(both) = text.parse::<SocketAddr>() {
        return Ok((both.ip().to_string(), both.port()));
    }
    if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok((address.to_string(), usual));
    }
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => (
            name,
            port.parse().ok().context("expected a port up to 65535")?,
        ),
        None => (text, usual),
    };
    let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(
        (1..=254).contains(&name.len()) && name.bytes().all(is_valid),
        "expected a host name or an address; write other alphabets as `xn--` names"
    );
    Ok((name.into(), port))
}
