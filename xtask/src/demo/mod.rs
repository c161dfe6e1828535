//! `cargo xtask demo`: the real gateway between a LAN and an internet, on one machine.

mod censored;
mod heading;

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};

use self::heading::heading;
use crate::lab::{
    CLIENT, Gateway, Lab, ORIGIN, ORIGIN_B, ROUTER, Route, Server, Service, WAN, config, wait_until,
};
use crate::subject::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// Skip the censored household, and leave the plain lab up to explore, until Ctrl-C
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = args.subject.prepare_as_root(false)?;
    if !args.keep {
        censored::show(&binary)?;
    }

    heading("A plain lab: three network namespaces, joined only to each other");
    let lab = Lab::new();
    let server = lab.server();
    println!("lan       {}", CLIENT.v4);
    println!("router    {} on the LAN, {} on the WAN", ROUTER.v4, WAN.v4);
    println!(
        "internet  an AnyTLS server on {}, origins on {} and {}",
        server.endpoint(),
        ORIGIN.v4,
        ORIGIN_B.v4
    );

    heading("The gateway starts on the router");
    let direct = ORIGIN_B.v4;
    let rules = format!("rules:\n  - IP-CIDR,{direct}/32,DIRECT\n  - MATCH,node");
    let yaml = config(&[server.node()], &rules);
    let gateway = lab.spawn_gateway_from(&binary, &yaml, |_| {}).ready();
    print!("{yaml}\n{}", gateway.log());

    send_traffic(&lab)?;
    let _flows = show_counters(&lab, &server, &gateway)?;
    if args.keep {
        return stay(&lab, &binary, &gateway);
    }

    let status = gateway.stop();
    ensure!(status.success(), "the gateway ended with {status}");
    heading("Done: the gateway has stopped, and the namespaces go with this process");
    Ok(())
}

fn send_traffic(lab: &Lab) -> Result<()> {
    heading("The LAN device asks each origin who it sees");
    for (origin, route, words) in [
        (ORIGIN.v4, Route::Tunnel, "the AnyTLS server"),
        (ORIGIN.v6, Route::Tunnel, "the AnyTLS server"),
        (ORIGIN_B.v4, Route::Direct, "the device itself"),
    ] {
        let (tcp, udp) = (lab.lan.seen_by(origin)?, lab.lan.udp_seen_by(origin)?);
        for (protocol, seen) in [("TCP", tcp.ip()), ("UDP", udp.ip())] {
            ensure!(Route::of(seen) == route, "{origin} saw {seen}");
            println!("{protocol} to {origin:<14} sees {seen:<15} {words}");
        }
    }

    heading("Data through the tunnel, with every byte checked");
    lab.lan.download(ORIGIN.v4, 32 << 20)?;
    println!("32 MiB down");
    lab.lan.upload(ORIGIN.v6, 32 << 20)?;
    println!("32 MiB up");
    lab.lan.udp_echo(ORIGIN.v4, 8000)?;
    println!("a datagram of 8,000 bytes, there and back in fragments");
    Ok(())
}

/// Returns the flows that it opened.
fn show_counters(lab: &Lab, server: &Server, gateway: &Gateway) -> Result<Vec<TcpStream>> {
    let flows = (0..3).map(|_| lab.lan.echo(ORIGIN.v4));
    let flows = flows.collect::<Result<Vec<_>>>()?;
    wait_until("the counters to match ss", || {
        let sockets = lab.router.connections_to(server.endpoint()).len() as u64;
        let status = gateway.status();
        let published = |name: &str| status[name] == lab.router.bpf_stat(name);
        status["sessions"] == sockets && published("sessions") && published("streams")
    });

    heading("With three more flows open, `sessions` equals the sockets that ss lists");
    for command in [
        "bpftool map dump pinned /sys/fs/bpf/anytls/anytls_stats".to_owned(),
        format!("ss -nt state established dst {}", server.endpoint()),
    ] {
        println!("router# {command}\n{}", lab.router.sh(&command));
    }
    print!(
        "router# anytls-gateway status\n{}",
        gateway.cli(&["status"])?
    );
    Ok(flows)
}

fn stay(lab: &Lab, binary: &Path, gateway: &Gateway) -> Result<()> {
    for (name, host) in [
        ("lan", &lab.lan),
        ("router", &lab.router),
        ("internet", &lab.internet),
    ] {
        let (net, mounts) = (host.net_path(), host.mount_path());
        let script = format!("#!/bin/sh\nexec nsenter --net={net} --mount={mounts} \"$@\"\n");
        fs::set_permissions(lab.write(name, script), fs::Permissions::from_mode(0o755))?;
    }
    let (dir, binary) = (lab.dir().display(), binary.display());
    heading("Still up. As root in another terminal, try:");
    let (origin, port) = (ORIGIN.v4, Service::Http.port());
    println!("{dir}/lan curl --noproxy '*' http://{origin}:{port}/");
    println!("{dir}/router {binary} status");
    println!("{dir}/router bpftool map dump pinned /sys/fs/bpf/anytls/anytls_sessions");
    println!("{dir}/internet ss -nt");
    println!("tail -f {}", gateway.log_path().display());
    println!("\nThe config is {}.", gateway.config_path().display());
    println!("Ctrl-C removes it all.");
    loop {
        std::thread::park();
    }
}
