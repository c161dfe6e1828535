//! `anytls-gateway rpc`: the plugin through which OpenWrt's rpcd serves the web page.
//! `docs/uci.md` describes each call.

mod gateway;
mod jobs;
mod overview;
mod service;
mod settings;

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use self::jobs::Job;
use super::{doctor, explain};
use crate::config::uci::Uci;
use crate::text;

/// ubus carries 1 MiB in a message, in a form that is a little longer than JSON.
const MAX_MESSAGE: usize = 800 << 10;

/// rpcd learns each argument's type from an example.
const METHODS: &str = r#"{
"overview": {}, "nodes": {}, "lists": {}, "devices": {}, "networks": {}, "failures": {}, "log": {},
"explain": {"host": "", "from": "", "udp": true}, "doctor": {}, "job": {"name": ""},
"check_settings": {"sections": []}, "read_file": {}, "check_file": {"text": ""},
"write_file": {"text": ""}, "select": {"group": "", "member": ""}, "test": {"name": ""},
"update": {"name": ""}, "restart": {}, "dashboard": {}
}"#;

#[derive(Subcommand)]
pub enum Action {
    /// Print the calls and their arguments
    List,
    /// Answer a call, whose arguments are JSON on standard input
    Call { method: String },
    /// Do the work of a slow call
    #[command(hide = true)]
    Work { job: Job, name: Option<String> },
}

/// Those of all calls. rpcd adds others.
#[derive(Default, Deserialize)]
struct Arguments {
    name: Option<String>,
    host: Option<String>,
    from: Option<String>,
    udp: Option<bool>,
    group: Option<String>,
    member: Option<String>,
    text: Option<String>,
    sections: Option<Vec<Map<String, Value>>>,
}

pub fn run(out: &mut impl Write, socket: &Path, action: Action) -> Result<ExitCode> {
    match action {
        Action::List => writeln!(out, "{METHODS}")?,
        Action::Call { method } => {
            let answer = read_arguments().and_then(|it| encode(&call(&method, it, socket)?));
            let failed = |error| json!({"error": format!("{error:#}")}).to_string();
            writeln!(out, "{}", text::inert_json(&answer.unwrap_or_else(failed)))?;
        }
        Action::Work { job, name } => job.work(socket, || match job {
            Job::Doctor => doctor::report(socket),
            Job::Test => gateway::test(socket, name),
            Job::Update => gateway::update(socket, name),
            Job::Reload => service::run(&["reload"]),
            Job::Restart => service::run(&["enable", "restart"]),
        })?,
    }
    Ok(ExitCode::SUCCESS)
}

fn read_arguments() -> Result<Arguments> {
    let mut bytes = Vec::new();
    (io::stdin().take(MAX_MESSAGE as u64 + 1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_MESSAGE, "the arguments are too long");
    if bytes.trim_ascii().is_empty() {
        return Ok(Arguments::default());
    }
    // The parser's own message may repeat a value.
    let arguments = serde_json::from_slice(&bytes).ok();
    arguments.context("the arguments are not of the types that `list` gives")
}

fn encode(answer: &Value) -> Result<String> {
    let answer = answer.to_string();
    ensure!(
        answer.len() <= MAX_MESSAGE,
        "the answer is too long for ubus; use the command line"
    );
    Ok(answer)
}

fn call(method: &str, arguments: Arguments, socket: &Path) -> Result<Value> {
    let uci = Uci::under(Path::new("/etc"));
    // A form sends a field that is left blank as empty text.
    let filled = |text: Option<String>| text.filter(|text| !text.is_empty());
    let name = filled(arguments.name);
    match method {
        "overview" => overview::describe(&uci, socket),
        "nodes" => gateway::nodes(socket),
        "lists" => gateway::lists(socket),
        "devices" => gateway::devices(socket),
        "failures" => gateway::failures(socket),
        "networks" => settings::networks(&uci),
        "log" => service::log(),
        "explain" => {
            let host = arguments.host.context("`host` is missing")?;
            let from = filled(arguments.from).map(|it| it.parse()).transpose();
            let from = from.context("`from` is no address")?;
            explain::report(socket, host.trim(), from, arguments.udp == Some(true))
        }
        "job" => Job::named(&name.context("`name` is missing")?)?.state(socket),
        "doctor" => Job::Doctor.start(socket, None),
        "test" => Job::Test.start(socket, name),
        "update" => Job::Update.start(socket, name),
        "restart" => Job::Restart.start(socket, None),
        "select" => {
            let group = arguments.group.context("`group` is missing")?;
            gateway::select(socket, group, filled(arguments.member))
        }
        "check_settings" => {
            let sections = arguments.sections.context("`sections` is missing")?;
            Ok(settings::check_settings(uci, sections))
        }
        "read_file" => settings::read_file(&uci),
        "check_file" => settings::check_file(uci, arguments.text),
        "write_file" => settings::write_file(uci, arguments.text, socket),
        "dashboard" => settings::dashboard(uci),
        _ => bail!("there is no such call"),
    }
}
