//! `status --watch`. It changes no terminal mode, so Ctrl-C leaves nothing to restore.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use super::screen::Screen;
use crate::cli::layout;
use crate::control::{self, Request, Status};
use crate::text;

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_HISTORY: usize = 120;
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

pub fn run(out: &mut impl Write, socket: &Path, json: bool) -> Result<ExitCode> {
    let mut history = Vec::new();
    let mut answer = Ok(control::ask::<Status>(socket, &Request::Status)?);
    loop {
        let terminal = layout::terminal_size().filter(|_| !json);
        let (rows, width) = terminal.unwrap_or(layout::USUAL_SIZE);
        let lines = match answer {
            Ok(status) if json => vec![text::inert_json(&serde_json::to_string(&status)?)],
            Ok(status) => {
                history.drain(..history.len().saturating_sub(MAX_HISTORY));
                history.push(status.rate);
                let (status, height) = (&status, rows.saturating_sub(1));
                Screen {
                    status,
                    audit: None,
                    history: &history,
                    width,
                    height,
                }
                .lines()
            }
            Err(error) if json => return Err(error),
            // It may be restarting.
            Err(error) => layout::wrap(&format!("{error:#}; waiting for it"), width),
        };
        let frame = match terminal {
            Some(_) => {
                let lines = lines.join(&format!("\n{CLEAR_LINE}"));
                format!("{HOME}{CLEAR_LINE}{lines}\n{CLEAR_BELOW}")
            }
            None => lines.join("\n") + if json { "\n" } else { "\n\n" },
        };
        out.write_all(frame.as_bytes())?;
        out.flush()?;
        std::thread::sleep(INTERVAL);
        answer = control::ask(socket, &Request::Status);
    }
}
