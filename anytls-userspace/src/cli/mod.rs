//! The command line.

mod config_file;
mod devices;
mod doctor;
mod explain;
mod failed;
mod flows;
mod json;
mod layout;
mod lists;
mod nodes;
mod rpc;
mod status;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use self::config_file::ConfigFile;
use crate::config::{Input, NO_NODE};
use crate::control::{self, InstanceLock, Request};
use crate::daemon::{self, NameKeeper, Setup};
use crate::text::Printable;
use crate::{datapath, logging};

/// An eBPF-assisted transparent AnyTLS proxy for routers
#[derive(Parser)]
#[command(
    name = "anytls-gateway",
    version,
    after_help = "\
Examples:
  anytls-gateway check -c config.yaml    validate a config
  anytls-gateway run -c config.yaml      run it
  anytls-gateway status --watch          is it healthy?
  anytls-gateway flows --sort bytes      who is using it?
  anytls-gateway doctor                  why does it not work?

Colours are used only on a terminal, and never if NO_COLOR is set."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The daemon's control socket [default for root: /var/run/anytls-gateway/control.sock]
    #[arg(
        long,
        global = true,
        value_name = "PATH",
        env = "ANYTLS_GATEWAY_SOCKET"
    )]
    socket: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway in the foreground; SIGHUP reloads, SIGTERM stops
    #[command(after_help = "Example:\n  anytls-gateway run -c config.yaml")]
    Run(ConfigFile),
    /// Validate a config file, without root or a network
    #[command(
        after_help = "Example:\n  anytls-gateway check -c config.yaml && anytls-gateway reload"
    )]
    Check(ConfigFile),
    /// Show what the running gateway is doing, and check it for leaks
    Status(status::Options),
    /// List the flows that the gateway carries or that have failed, or close some
    Flows(Box<flows::Options>),
    /// Show each LAN device's traffic, direct and proxied
    Devices(devices::Options),
    /// List groups, nodes and providers; select, test or update them
    Nodes(nodes::Options),
    /// Show the rule lists, geodata and other files in use; update them
    Lists(lists::Options),
    /// Make the running gateway read its config again; open flows continue
    Reload,
    /// Put `on-failure: block` in force ahead of the gateway, as its service does at boot
    Prepare(ConfigFile),
    /// Remove all kernel state that a stopped gateway has left, lifting `on-failure: block`
    Cleanup,
    /// Check this system and each node, and say how to fix what fails
    Doctor(doctor::Options),
    /// Show which rule a flow would meet, where it would go, and who decides
    #[command(after_help = "\
Examples:
  anytls-gateway explain example.org
  anytls-gateway explain 203.0.113.7:53 --udp --from 192.168.1.20")]
    Explain(explain::Options),
    /// Print a completion script for a shell
    #[command(after_help = "\
Examples:
  source <(anytls-gateway completions bash)
  anytls-gateway completions fish > ~/.config/fish/completions/anytls-gateway.fish")]
    Completions { shell: Shell },
    /// Serve the web page, as a plugin of `rpcd`
    #[command(subcommand, hide = true)]
    Rpc(rpc::Action),
    /// For the init script: print why UCI says not to run, or nothing
    #[command(hide = true)]
    WhyOff,
}

pub fn main() -> ExitCode {
    let Cli { command, socket } = Cli::parse();
    let out = &mut io::stdout();
    let is_daemon = matches!(command, Command::Run(_));
    let socket = socket.map_or_else(|| control::default_socket(is_daemon), Ok);
    let outcome = socket.and_then(|socket| match command {
        Command::Run(file) => run(&file.input(), &socket),
        Command::Check(file) => check(out, &file.input()),
        Command::Rpc(action) => rpc::run(out, &socket, action),
        Command::WhyOff => why_off(out),
        Command::Status(options) => status::run(out, &socket, &options),
        Command::Flows(options) => flows::run(out, &socket, &options),
        Command::Devices(options) => devices::run(out, &socket, &options),
        Command::Completions { shell } => completions(out, shell),
        Command::Explain(options) => explain::run(out, &socket, &options),
        Command::Nodes(options) => nodes::run(out, &socket, options),
        Command::Lists(options) => lists::run(out, &socket, options),
        Command::Reload => reload(out, &socket),
        Command::Prepare(file) => prepare(out, &file.input()),
        Command::Cleanup => cleanup(out, &socket),
        Command::Doctor(options) => doctor::run(out, &socket, &options),
    });
    outcome.unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error
            .downcast_ref()
            .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        for (index, line) in format!("{error:#}").lines().enumerate() {
            let _ = writeln!(
                io::stderr(),
                "{}{}",
                if index == 0 { "error: " } else { "  " },
                Printable(line)
            );
        }
        ExitCode::FAILURE
    })
}

fn run(config: &Input, socket: &Path) -> Result<ExitCode> {
    logging::start()?;
    let outcome = daemon::run(config, socket);
    logging::flush();
    outcome.map(|()| ExitCode::SUCCESS)
}

fn check(out: &mut impl Write, input: &Input) -> Result<ExitCode> {
    let setup = Setup::load(input)?;
    print_warnings(out, &setup.warnings)?;
    writeln!(out, "{} is valid", input.path().display())?;
    Ok(ExitCode::SUCCESS)
}

/// Settings that cannot be read switch nothing off, so that the last good ones can serve.
fn why_off(out: &mut impl Write) -> Result<ExitCode> {
    let input = Input::usual();
    let Input::Uci(uci) = &input else {
        return Ok(ExitCode::SUCCESS);
    };
    let Ok(settings) = uci.read_settings() else {
        return Ok(ExitCode::SUCCESS);
    };
    // With a last good config to fall back on, a file with no node counts as a mistake.
    let is_blank = || daemon::load_config(&input).is_err_and(|error| error.cause() == NO_NODE);
    if !settings.is_enabled() {
        writeln!(out, "it is switched off: `enabled` is 0 in UCI")?;
    } else if settings.lacks_nodes() || is_blank() {
        let yaml = uci.yaml.display();
        writeln!(out, "{NO_NODE}: add one on its page in LuCI, or in {yaml}")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn reload(out: &mut impl Write, socket: &Path) -> Result<ExitCode> {
    let warnings: Vec<String> =
        control::ask(socket, &Request::Reload).map_err(|error| error.context("not reloaded"))?;
    print_warnings(out, &warnings)?;
    writeln!(out, "reloaded")?;
    Ok(ExitCode::SUCCESS)
}

fn prepare(out: &mut impl Write, input: &Input) -> Result<ExitCode> {
    if datapath::prepare(&daemon::load_config(input)?)? {
        writeln!(out, "the LAN is blocked until the gateway serves it")?;
    } else {
        writeln!(out, "the config asks for no block")?;
    }
    Ok(ExitCode::SUCCESS)
}

fn cleanup(out: &mut impl Write, socket: &Path) -> Result<ExitCode> {
    let _lock = InstanceLock::take(socket)?;
    for path in NameKeeper::paths(socket) {
        let _ = std::fs::remove_file(path);
    }
    match datapath::cleanup()? {
        0 => writeln!(out, "nothing was left in the kernel")?,
        _ => writeln!(
            out,
            "removed all kernel state; the LAN is forwarded directly"
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

fn completions(out: &mut impl Write, shell: Shell) -> Result<ExitCode> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "anytls-gateway", &mut script);
    out.write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

fn print_warnings(out: &mut impl Write, warnings: &[String]) -> io::Result<()> {
    warnings
        .iter()
        .try_for_each(|warning| writeln!(out, "warning: {}", Printable(warning)))
}
