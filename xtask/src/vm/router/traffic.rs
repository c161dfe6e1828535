//! Every verdict, the firewall, the router's own traffic and a crash.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result};

use super::guest::{BARRED, Course, Session};
use crate::lab::{Node, ORIGIN, ORIGIN_B, ORIGIN_C, Route, Service, config};

pub const TRAFFIC: Course = Course {
    config: with_every_verdict,
    run,
};

fn with_every_verdict(node: Node) -> String {
    let rules = format!(
        "on-failure: block\nrules: ['IP-CIDR,{}/32,DIRECT', 'IP-CIDR6,{}/128,DIRECT', \
         'IP-CIDR,{}/32,REJECT', 'IP-CIDR6,{}/128,REJECT', 'MATCH,node']",
        ORIGIN_B.v4, ORIGIN_B.v6, ORIGIN_C.v4, ORIGIN_C.v6
    );
    config(&[node], &rules).replace("lan:\n", "lan:\n  firewall: obey\n  router: true\n")
}

fn run(guest: &mut Session<'_>) -> Result<()> {
    let lab = guest.lab;
    check_traffic(guest)?;
    let port = Service::Peer.port();
    let shown = guest.ask(&format!("echo $(nc {} {port} </dev/null)", ORIGIN.v4))?;
    let own = shown.lines().find_map(|it| it.parse::<SocketAddr>().ok());
    let own = own.map(|it| Route::of(it.ip()));
    guest.check("the router's own flow", own, Some(Route::Tunnel))?;
    let shown = guest.ask("grep -h jited /proc/$gateway/fdinfo/*")?;
    let compiled: Vec<&str> = shown
        .lines()
        .filter(|it| it.contains("prog_jited"))
        .collect();
    let is_all = !compiled.is_empty() && compiled.iter().all(|it| it.ends_with('1'));
    guest.check("the JIT has compiled every program", is_all, true)?;

    guest.ask("anytls-gateway status; kill -KILL $gateway; wait $gateway || true")?;
    let to = (ORIGIN.v4, Service::Echo.port()).into();
    let attempt = (lab.lan).run(|| TcpStream::connect_timeout(&to, Duration::from_secs(2)));
    let failure = attempt.err().map(|error| error.kind());
    guest.check("after a crash", failure, Some(io::ErrorKind::TimedOut))?;
    let direct = lab.lan.route(ORIGIN_B.v4)?;
    guest.check("a direct flow after a crash", direct, Route::Router)?;
    guest.check("packets that leaked", lab.leaks(), 0)?;

    guest.ask("anytls-gateway cleanup")?;
    guest.check("after `cleanup`", lab.lan.route(ORIGIN.v4)?, Route::Router)
}

fn check_traffic(guest: &mut Session<'_>) -> Result<()> {
    let lan = &guest.lab.lan;
    for (origins, expected) in [(ORIGIN, Route::Tunnel), (ORIGIN_B, Route::Router)] {
        for origin in origins {
            let route = lan.route(origin).context(origin)?;
            guest.check(&format!("TCP to {origin}"), route, expected)?;
            let route = lan.udp_route(origin).context(origin)?;
            guest.check(&format!("UDP to {origin}"), route, expected)?;
        }
    }
    for origin in ORIGIN_C.into_iter().chain(BARRED) {
        let failure = lan.connect((origin, Service::Echo.port())).err();
        let refused = Some(io::ErrorKind::ConnectionRefused);
        let failure = failure.map(|error| error.kind());
        guest.check(&format!("TCP to {origin}"), failure, refused)?;
    }
    for origin in ORIGIN {
        lan.download(origin, 2 << 20)?;
        lan.upload(origin, 2 << 20)?;
        lan.udp_echo(origin, 8000)?;
        guest.pass(&format!("2 MiB each way, and fragments, with {origin}"));
    }
    Ok(())
}
