//! `anytls-gateway status`.

mod screen;
mod watch;

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::json::print_json;
use super::layout;
use crate::control::{self, Audit, Request, Status};
use crate::datapath;
use screen::Screen;

/// How long a mismatch must last. The maps lag the daemon by up to a second.
const LASTING: Duration = Duration::from_secs(3);
const LOOK_GAP: Duration = Duration::from_millis(250);
const MISMATCH_EXIT: u8 = 3;

#[derive(Args)]
#[command(after_help = "\
Exits with 1 if the gateway is not running, and 3 if the audit finds a lasting mismatch.

Examples:
  anytls-gateway status
  anytls-gateway status --watch
  anytls-gateway status --json | jq .nodes")]
#[expect(clippy::struct_excessive_bools, reason = "they are flags")]
pub struct Options {
    /// Print everything as JSON; with --watch, one line a second
    #[arg(long)]
    json: bool,
    /// Redraw every second, with rate graphs, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// List every node and device, even if they do not fit the screen
    #[arg(short, long, conflicts_with = "watch")]
    all: bool,
    /// Do not compare the sessions with the BPF map and the kernel's sockets
    #[arg(long)]
    no_audit: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    status: &'a Status,
    audit: Option<&'a Audit>,
}

pub fn run(out: &mut impl Write, socket: &Path, options: &Options) -> Result<ExitCode> {
    if options.watch {
        return watch::run(out, socket, options.json);
    }
    let audit = (!options.no_audit).then(|| audit(socket)).transpose();
    let status: Status = control::ask(socket, &Request::Status).map_err(with_block)?;
    // The status matters most when the daemon is too short of descriptors to be audited.
    let (audit, failure) = match audit {
        Ok(audit) => (audit, None),
        Err(error) => (None, Some(error.context("the audit failed"))),
    };
    let (status, audit) = (&status, audit.as_ref());
    if options.json {
        print_json(out, &Report { status, audit })?;
    } else {
        let (rows, width) = layout::terminal_size().unwrap_or(layout::USUAL_SIZE);
        // One row is for the prompt.
        let height = if options.all {
            usize::MAX
        } else {
            rows.saturating_sub(1)
        };
        let screen = Screen {
            status,
            audit,
            history: &[],
            width,
            height,
        };
        writeln!(out, "{}", screen.lines().join("\n"))?;
    }
    match (failure, audit) {
        (Some(error), _) => Err(error),
        (_, Some(audit)) if !audit.mismatches.is_empty() => Ok(MISMATCH_EXIT.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

fn with_block(error: anyhow::Error) -> anyhow::Error {
    match datapath::left_behind() {
        Some(block) => anyhow::anyhow!("{error:#}\n{block}"),
        None => error,
    }
}

/// Looks until every mismatch has gone once, or some have lasted.
fn audit(socket: &Path) -> Result<Audit> {
    let mut audit: Audit = control::ask(socket, &Request::Audit)?;
    let start = Instant::now();
    while !audit.mismatches.is_empty() && start.elapsed() < LASTING {
        std::thread::sleep(LOOK_GAP);
        let suspects: HashSet<_> = audit.mismatches.into_iter().collect();
        audit = control::ask(socket, &Request::Audit)?;
        audit.mismatches.retain(|found| suspects.contains(found));
    }
    Ok(audit)
}
