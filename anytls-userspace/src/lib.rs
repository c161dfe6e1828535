//! The `anytls-gateway` daemon and command line. See `docs/architecture.md` for the layers.

mod anytls;
mod cli;
mod config;
mod control;
mod cores;
mod daemon;
mod datapath;
mod dns;
mod file;
mod flow;
mod flows;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod inbound;
mod logging;
mod memory;
mod net;
mod outbound;
mod route;
mod sniff;
mod stats;
mod text;

#[cfg(fuzzing)]
pub use fuzzing::{FUZZ_TARGETS, FuzzTarget};

/// Runs the command line.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
