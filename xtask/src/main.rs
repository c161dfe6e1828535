//! `cargo xtask`: every developer task, one subcommand each.

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Developer commands")]
enum Task {
    /// Print the folder that holds downloaded and locally built tools
    ToolsDir,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::ToolsDir => {
            println!("{}", xtask::shell::tools_dir().display());
            Ok(())
        }
    }
}
