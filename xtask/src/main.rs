//! `cargo xtask`: every developer task, one subcommand each.

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Developer commands")]
enum Task {
    /// Build the eBPF object, then the gateway
    Build(xtask::build::Options),
    /// Print the folder that holds downloaded and locally built tools
    ToolsDir,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Build(options) => xtask::build::run(&options),
        Task::ToolsDir => {
            println!("{}", xtask::shell::tools_dir().display());
            Ok(())
        }
    }
}
