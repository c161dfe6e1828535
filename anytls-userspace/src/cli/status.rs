//! `anytls-gateway status`.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use crate::control::{self, Request, Status};
use crate::text::Printable;

#[derive(Args)]
pub struct Options {
    /// Print everything as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(out: &mut impl Write, socket: &Path, options: &Options) -> Result<ExitCode> {
    let status: Status = control::ask(socket, &Request::Status)?;
    if options.json {
        super::print_json(out, &status)?;
        return Ok(ExitCode::SUCCESS);
    }
    let counts = &status.stats;
    writeln!(
        out,
        "anytls-gateway {}, up {} s",
        status.version, status.uptime_seconds
    )?;
    writeln!(
        out,
        "dialers {}, sessions {}, idle_sessions {}, active_streams {}",
        counts.dialers, counts.sessions, counts.idle_sessions, counts.active_streams
    )?;
    for node in &status.nodes {
        write!(
            out,
            "{}: {} sessions, {} streams",
            Printable(&node.name),
            node.sessions,
            node.active_streams
        )?;
        match &node.last_error {
            Some(error) => writeln!(out, "; last error: {}", Printable(error))?,
            None => writeln!(out)?,
        }
    }
    Ok(ExitCode::SUCCESS)
}
