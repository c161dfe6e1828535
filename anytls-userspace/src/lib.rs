//! The `anytls-gateway` daemon and command line. See `docs/architecture.md` for the layers.

mod anytls;
mod config;
mod datapath;
mod route;
mod stats;

/// Runs the command line.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
