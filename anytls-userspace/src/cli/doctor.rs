//! `anytls-gateway doctor`: checks the system and then each node, with a remedy for each failure.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use tokio::sync::Semaphore;

use super::config_file::ConfigFile;
use super::json::print_json;
use super::lists;
use crate::config::Node;
use crate::control::{self, ListKind, ListStatus, Request, Status};
use crate::daemon::Setup;
use crate::datapath::{self, Problem};
use crate::dns::{Blindness, Bootstrap};
use crate::flow::Error;
use crate::memory::{Limits, MIB};
use crate::net::tls::Trust;
use crate::net::{Resolver, SystemResolver};
use crate::outbound::{Step, examine};
use crate::route::Router;
use crate::text::Printable;

/// The start of 2026, before this program was written. A router with no battery boots earlier.
const EARLIEST_TIME: Duration = Duration::from_hours(490_896);
const NODES_AT_ONCE: usize = 8;
const STEPS: [&str; 5] = ["resolve", "connect", "TLS", "password", "heartbeat"];

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigFile,
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Check {
    subject: String,
    ok: bool,
    /// Worth reading, but no failure.
    warning: bool,
    detail: String,
    remedy: Option<String>,
}

impl Check {
    fn passed(subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            subject: subject.into(),
            ok: true,
            warning: false,
            detail: detail.into(),
            remedy: None,
        }
    }

    fn warned(subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            warning: true,
            ..Self::passed(subject, detail)
        }
    }

    fn failed(
        subject: impl Into<String>,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            subject: subject.into(),
            ok: false,
            warning: false,
            detail: detail.into(),
            remedy: Some(remedy.into()),
        }
    }

    fn print(&self, out: &mut impl Write) -> std::io::Result<()> {
        let mark = match (self.ok, self.warning) {
            (false, _) => "FAIL",
            (true, true) => "warn",
            (true, false) => "ok  ",
        };
        writeln!(
            out,
            "{mark} {}: {}",
            Printable(&self.subject),
            Printable(&self.detail)
        )?;
        self.remedy
            .iter()
            .try_for_each(|remedy| writeln!(out, "     fix: {}", Printable(remedy)))
    }
}

/// What `--json` prints for the usual config.
pub fn report(socket: &Path) -> Result<serde_json::Value> {
    let (mut out, config) = (Vec::new(), ConfigFile::default());
    run(&mut out, socket, &Options { config, json: true })?;
    Ok(serde_json::from_slice(&out)?)
}

pub fn run(out: &mut impl Write, socket: &Path, options: &Options) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let _entered = runtime.enter();
    let mut checks = Vec::new();
    let mut report = |found: Vec<Check>| {
        if !options.json {
            found.iter().try_for_each(|check| check.print(out))?;
        }
        checks.extend(found);
        std::io::Result::Ok(())
    };

    let setup = Setup::load(&options.config.input());
    report(check_system(&setup))?;
    let turns = Arc::new(Semaphore::new(NODES_AT_ONCE));
    let mut resolver: Arc<dyn Resolver> = Arc::new(SystemResolver);
    let mut nodes = Vec::new();
    if let Ok(setup) = setup {
        report(check_dns(&setup, socket).into_iter().collect())?;
        report(vec![check_memory(&setup, socket)])?;
        let lists = lists::survey(&setup, socket);
        let mut warnings = setup.config_warnings;
        warnings.append(setup.node_warnings);
        let warned = |line: String| Check::warned("config", line);
        report(warnings.lines().into_iter().map(warned).collect())?;
        report(lists.iter().map(check_list).collect())?;
        resolver = Bootstrap::new(&setup.config, Router::new(setup.rule_set).into());
        nodes.extend(setup.config.nodes.into_iter().map(Arc::new));
        for provider in setup.providers.all() {
            nodes.extend(provider.list().nodes.iter().cloned());
        }
    }
    let start = |node| {
        let (turns, resolver) = (turns.clone(), resolver.clone());
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            check_node(node, resolver).await
        })
    };
    for task in nodes.into_iter().map(start).collect::<Vec<_>>() {
        report(runtime.block_on(task)?)?;
    }

    let failures = checks.iter().filter(|check| !check.ok).count();
    match failures {
        _ if options.json => print_json(
            out,
            &serde_json::json!({ "ok": failures == 0, "checks": checks }),
        )?,
        0 => writeln!(out, "all {} checks passed", checks.len())?,
        _ => writeln!(out, "{failures} of {} checks failed", checks.len())?,
    }
    Ok(if failures == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Whether the LAN's flows will have names.
fn check_dns(setup: &Setup, socket: &Path) -> Option<Check> {
    setup.config.lan.as_ref()?;
    let status: Option<Status> = control::ask(socket, &Request::Status).ok();
    let report = status.and_then(|status| status.dns);
    if report.is_some_and(|it| it.bypassed) {
        let found = Blindness::NoQueries;
        return Some(Check::failed("DNS", found.to_string(), found.remedy()));
    }
    match Blindness::expected(setup.config.dns.service.as_ref(), &setup.rule_set) {
        Some(found) => Some(Check {
            remedy: Some(found.remedy().into()),
            ..Check::warned("DNS", found.to_string())
        }),
        None => report.map(|it| Check::passed("DNS", format!("{} queries so far", it.queries))),
    }
}

fn check_memory(setup: &Setup, socket: &Path) -> Check {
    let running: Option<Status> = control::ask(socket, &Request::Status).ok();
    if let Some(trouble) = running.and_then(|status| status.memory.trouble()) {
        let remedy = "raise `memory-budget`, use fewer rule lists, or find the busy device with `anytls-gateway flows`";
        return Check::failed("memory", trouble, remedy);
    }
    let budget = setup.memory_budget;
    let sessions = Limits { budget }.sessions();
    let mut detail = format!("a budget of {} MiB", budget / MIB);
    let nodes = setup.config.nodes.iter().map(|node| &node.pool);
    if nodes
        .chain([&setup.config.defaults.pool])
        .any(|pool| pool.max_sessions > sessions)
    {
        detail = format!("{detail}, which lowers `max-sessions` to {sessions}");
    }
    Check::passed("memory", detail)
}

/// Fails only if traffic lacks the list, and not just for want of a first start.
fn check_list(list: &ListStatus) -> Check {
    let (subject, trouble) = (lists::label(list), lists::trouble(list));
    let is_grave = match list.kind {
        ListKind::Subscription => true,
        ListKind::Dashboard => false,
        _ => list.last_error.is_some() || !list.warnings.is_empty(),
    };
    if let Some(trouble) = trouble.as_ref().filter(|_| list.missing && is_grave) {
        let remedy = "check its URL, start the gateway, and run `anytls-gateway lists update`";
        return Check::failed(subject, trouble, remedy);
    }
    let notes = trouble.iter().chain(lists::other_warnings(list));
    let notes: Vec<&str> = notes.map(String::as_str).collect();
    let summary = lists::summary(list);
    if notes.is_empty() {
        return Check::passed(subject, summary);
    }
    Check::warned(subject, format!("{} ({summary})", notes.join("; ")))
}

fn check_system(setup: &Result<Setup, crate::config::Error>) -> Vec<Check> {
    let mut checks = vec![match setup {
        Ok(_) => Check::passed("config", "valid"),
        Err(error) => Check::failed(
            "config",
            error.to_string(),
            "correct the file; `anytls-gateway check` tries it again",
        ),
    }];
    let config = setup.as_ref().ok().map(|setup| &setup.config);
    // A config that only opens a local port needs nothing of the kernel.
    if config.is_none_or(|config| config.lan.is_some()) {
        checks.extend(
            datapath::probe(config)
                .into_iter()
                .map(|finding| match finding.result {
                    Ok(detail) => Check::passed(finding.subject, detail),
                    Err(Problem { cause, remedy }) => Check::failed(finding.subject, cause, remedy),
                }),
        );
    }
    checks.push(
        if SystemTime::now() < SystemTime::UNIX_EPOCH + EARLIEST_TIME {
            Check::failed(
                "clock",
                "it is in the past, so certificates will be refused",
                CLOCK_REMEDY,
            )
        } else {
            Check::passed("clock", "plausible")
        },
    );
    let needs_roots = config.is_none_or(|config| {
        config
            .nodes
            .iter()
            .any(|node| node.tls.trust == Trust::SystemRoots)
    });
    checks.push(match crate::net::tls::system_roots() {
        Ok(roots) => Check::passed("CA roots", format!("{} found", roots.len())),
        Err(_) if needs_roots => Check::failed(
            "CA roots",
            "none found",
            "install ca-bundle (ca-certificates on Debian)",
        ),
        Err(_) => Check::passed("CA roots", "none found, but no node needs them"),
    });
    checks
}

async fn check_node(node: Arc<Node>, resolver: Arc<dyn Resolver>) -> Vec<Check> {
    let subject = |step: usize| format!("node {}, {}", node.name, STEPS[step.min(STEPS.len() - 1)]);
    let mut checks = Vec::new();
    let outcome = examine(node.clone(), resolver, Arc::default(), |step| {
        let is_doubtful = matches!(step, Step::Secured(Some(_)));
        let detail = match step {
            Step::Resolved(addresses) => addresses
                .iter()
                .map(|address| address.ip().to_string())
                .collect::<Vec<_>>()
                .join(", "),
            Step::Connected(address) => address.to_string(),
            Step::Secured(notice) => {
                let trust = match node.tls.trust {
                    Trust::Anything => "established, with the certificate unchecked",
                    Trust::Reality(_) => "the server has proved its REALITY key",
                    _ => "the certificate is good",
                };
                notice.map_or(trust.into(), |notice| format!("{trust}, but {notice}"))
            }
            Step::Authenticated => "accepted".into(),
            Step::Heartbeat(time) => format!("answered in {} ms", time.as_millis()),
            Step::Silence => {
                "not refused, but not confirmed: a version 1 server answers nothing".into()
            }
        };
        let subject = subject(checks.len());
        checks.push(if is_doubtful {
            Check::warned(subject, detail)
        } else {
            Check::passed(subject, detail)
        });
    });
    if let Err(error) = outcome.await {
        checks.push(Check::failed(
            subject(checks.len()),
            error.to_string(),
            remedy(&error),
        ));
    }
    checks
}

const CLOCK_REMEDY: &str = "set the time (`service sysntpd restart` on OpenWrt)";

fn remedy(error: &Error) -> String {
    match error {
        Error::Resolve(_) => {
            "check the spelling of `server`, and that the router itself can resolve names"
        }
        Error::NoRoute(_) => {
            "bring the WAN up, and check `interface-name`, `routing-mark` and `ip-version`"
        }
        Error::Connect(..) | Error::Unreachable(..) => {
            "check `server` and `port`, and that the server runs and is not blocked"
        }
        Error::Handshake(_) | Error::HandshakeTimeout => {
            "check `port`, `sni` and `alpn`, and any `reality-opts` or `ech-opts`"
        }
        Error::Certificate(_) => {
            "check `sni`; trust a private certificate with `ca-file` or `fingerprint`"
        }
        Error::Clock(_) => {
            return format!("{CLOCK_REMEDY}; if it is right, the server needs a new certificate");
        }
        Error::Password => {
            "check `password`; if the provider admits only some clients, set `client-metadata`"
        }
        Error::Alert(_) => {
            "do what the server's message asks; providers often check `client-metadata`"
        }
        _ => "check that this is an AnyTLS server, and look at its log",
    }
    .into()
}
