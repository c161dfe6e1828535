//! `cargo xtask`: every developer task, one subcommand each.

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Developer commands")]
enum Task {
    /// Build the eBPF object, then the gateway
    Build(xtask::build::Options),
    /// Run the gateway between a LAN and an internet made of namespaces
    Demo(xtask::demo::Args),
    /// Run the unit, property, namespace and interoperability tests
    Test(xtask::test::Args),
    /// Drive a Clash dashboard in headless Chromium, and keep screenshots
    Dashboard(xtask::dashboard::Args),
    /// Compare our TLS hellos with those of real browsers
    Hellos(xtask::hellos::Args),
    /// Drive mixed traffic through faults and reloads, then look for leaks
    Soak(xtask::soak::Args),
    /// Run the parsers that face the network under libFuzzer
    Fuzz(xtask::fuzz::Args),
    /// Measure the gateway beside sing-box and mihomo
    Bench(xtask::bench::Args),
    /// Build a static binary and its packages for a router
    Package(xtask::package::Args),
    /// Write a signed feed of the packages, for routers to install and upgrade from
    Feed(xtask::package::feed::Args),
    /// Run the tests on other kernels and processors, under QEMU
    Vm(xtask::vm::Args),
    /// Print the folder that holds downloaded and locally built tools
    ToolsDir,
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Build(options) => xtask::build::run(&options),
        Task::Demo(args) => xtask::demo::run(&args),
        Task::Test(args) => xtask::test::run(&args),
        Task::Dashboard(args) => xtask::dashboard::run(&args),
        Task::Hellos(args) => xtask::hellos::run(&args),
        Task::Soak(args) => xtask::soak::run(&args),
        Task::Fuzz(args) => xtask::fuzz::run(&args),
        Task::Bench(args) => xtask::bench::run(&args),
        Task::Package(args) => xtask::package::run(&args),
        Task::Feed(args) => xtask::package::feed::run(&args),
        Task::Vm(args) => xtask::vm::run(&args),
        Task::ToolsDir => {
            println!("{}", xtask::shell::tools_dir().display());
            Ok(())
        }
    }
}
