//! `anytls-gateway devices`.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::json::print_json;
use super::layout::{self, Column, bytes};
use crate::control::{self, DeviceStatus, Request};

#[derive(Args)]
#[command(after_help = "\
Examples:
  anytls-gateway devices
  anytls-gateway devices --json | jq '.[] | {name, proxied_down}'")]
pub struct Options {
    /// Print JSON, with every address of each device
    #[arg(long)]
    json: bool,
}

pub fn run(out: &mut impl Write, socket: &Path, options: &Options) -> Result<ExitCode> {
    let devices: Vec<DeviceStatus> = control::ask(socket, &Request::Devices)?;
    if options.json {
        print_json(out, &devices)?;
    } else if devices.is_empty() {
        writeln!(out, "no device has used the gateway yet")?;
    } else {
        let width = layout::terminal_size().map_or(usize::MAX, |(_, width)| width);
        writeln!(out, "{}", table(&devices, width).join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn table(devices: &[DeviceStatus], width: usize) -> Vec<String> {
    use Column::{Number, Text};
    let columns = [
        Text("DEVICE"),
        Text("MAC"),
        Number("PROXIED DOWN"),
        Number("UP"),
        Number("DIRECT DOWN"),
        Number("UP"),
    ];
    let rows = devices.iter().map(|device| {
        [
            device.label(),
            device.mac.clone().unwrap_or_else(|| "-".into()),
            bytes(device.traffic.proxied_down),
            bytes(device.traffic.proxied_up),
            bytes(device.traffic.direct_down),
            bytes(device.traffic.direct_up),
        ]
        .map(Into::into)
    });
    layout::table(columns, rows.collect(), width)
}
