//! The demo's first part: a mihomo template on its first boot behind a censor.

use std::net::IpAddr;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::heading::heading;
use crate::lab::{BLOCKED_SITE, Browser, CLIENT, HOME_SITE, Household, NODE_ADDRESS, wait_until};
use crate::shell;

pub fn show(binary: &Path) -> Result<()> {
    heading("A household behind a censor, in network namespaces");
    let home: Household = Household::new();
    home.template_files();
    let answer: Vec<IpAddr> = home.lan.resolve(BLOCKED_SITE);
    println!("its resolvers say that {BLOCKED_SITE} is at {answer:?}, which is false");
    // A browser is too large a download to force on a newcomer.
    let browser = shell::which(Browser::PROGRAM.0).map(|_| home.browser());
    let browser: Option<Browser> = browser.transpose()?;

    heading("The gateway starts with a mihomo template, `lan` added and nothing cached");
    let started: Instant = Instant::now();
    let gateway = home.start_gateway_from(binary, &Household::template());
    let report = |client: &str, site: &str, seen: &str| {
        let seconds: f32 = started.elapsed().as_secs_f32();
        println!("{seconds:4.1} s  {client} opens {site}, which sees {seen}");
    };
    let curl_until = |site: &str, seen: IpAddr| {
        wait_until(site, || home.curl(site, &["-4"]).ok() == Some(seen));
    };
    curl_until(BLOCKED_SITE, NODE_ADDRESS.v4);
    report("curl", BLOCKED_SITE, "the node");
    if let Some(mut browser) = browser {
        let seen: IpAddr = Household::browse(&mut browser, BLOCKED_SITE)?;
        ensure!(seen == NODE_ADDRESS.v4, "{BLOCKED_SITE} saw {seen}");
        report("Chromium", BLOCKED_SITE, "the node");
    }
    curl_until(HOME_SITE, CLIENT.v4);
    report("curl", HOME_SITE, "the device itself");
    print!("router# anytls-gateway lists\n{}", gateway.cli(&["lists"])?);
    Ok(())
}
