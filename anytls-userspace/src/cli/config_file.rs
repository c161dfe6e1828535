//! The flag that names the config file.

use std::path::PathBuf;

use clap::Args;

pub const DEFAULT_CONFIG: &str = "/etc/anytls-gateway/config.yaml";

#[derive(Args)]
pub struct ConfigFile {
    /// The config file
    #[arg(
        short = 'c',
        long = "config",
        value_name = "FILE",
        default_value = DEFAULT_CONFIG
    )]
    pub path: PathBuf,
}
