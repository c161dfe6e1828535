//! What `--json` prints.

use std::io::Write;

use anyhow::Result;

use crate::text;

pub fn print_json(out: &mut impl Write, value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value)?;
    Ok(writeln!(out, "{}", text::inert_json(&json))?)
}
