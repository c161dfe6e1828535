//! The flag that names the config file.

use std::path::PathBuf;

use clap::Args;

use crate::config::Input;

#[derive(Args, Default)]
pub struct ConfigFile {
    /// The config file [default: /etc/anytls-gateway/config.yaml; on OpenWrt, as UCI says]
    #[arg(short = 'c', long = "config", value_name = "FILE")]
    path: Option<PathBuf>,
}

impl ConfigFile {
    pub fn input(&self) -> Input {
        self.path.clone().map_or_else(Input::usual, Input::File)
    }
}
