//! The gateway as a service of OpenWrt's: its init script, and its lines in the system log.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

const NAME: &str = "anytls-gateway";
const INIT_SCRIPT: &str = "/etc/init.d/anytls-gateway";
/// What the script's `enable` makes.
const BOOT_LINK: &str = "/etc/rc.d/S19anytls-gateway";
const MAX_LOG_LINES: usize = 500;

pub fn starts_at_boot() -> bool {
    Path::new(BOOT_LINK).exists()
}

pub fn run(actions: &[&str]) -> Result<Value> {
    for action in actions {
        output(INIT_SCRIPT, &[action])?;
    }
    Ok(json!({}))
}

pub fn log() -> Result<Value> {
    let log = output("logread", &["-e", NAME])?;
    // Our name is also in the page's address, which LuCI logs at a login.
    let is_ours = |line: &&str| line.split(' ').any(|word| word.starts_with(NAME));
    let lines: Vec<&str> = log.lines().filter(is_ours).collect();
    Ok(json!({"lines": lines[lines.len().saturating_sub(MAX_LOG_LINES)..]}))
}

fn output(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
