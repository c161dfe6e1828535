//! `cargo xtask hellos`: the gateway's TLS hellos beside those of real browsers, in the lab.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustls::server::ProducesTickets;

use crate::lab::{
    Browser, Hello, Lab, NODE_NAME, NameServer, ORIGIN, Observer, Process, config, far, wait_within,
};
use crate::shell;
use crate::subject::Subject;

/// Where the tests keep their captures.
pub const CAPTURES: &str = "anytls-userspace/src/net/tls/samples";
/// Hides AES-NI and carry-less multiplication from Chromium's TLS library.
const NO_AES: (&str, &str) = ("OPENSSL_ia32cap", "~0x200000200000000");

/// Hellos taken from each browser. Firefox pads to 32 bytes, and each ticket is a byte longer.
const HELLOS: usize = 40;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Replace the stored captures with what the browsers send
    #[arg(long)]
    save: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let programs = [
        Browser::PROGRAM,
        ("firefox-esr", "firefox-esr"),
        ("certutil", "libnss3-tools"),
    ];
    shell::require(&programs)?;
    let binary = args.subject.prepare_as_root(false)?;
    let save = |name: &str, hello: &Hello| {
        let path = shell::root().join(CAPTURES).join(format!("{name}.bin"));
        args.save
            .then(|| fs::write(path, &hello.record))
            .transpose()
    };

    let lab = Lab::new();
    let names = lab.name_server();
    let mut tls = lab.ca.issue(&[NODE_NAME]).server_config();
    (tls.ticketer, tls.send_tls13_tickets) = (Arc::new(GrowingTickets::default()), 1);
    let site = lab.website_with(tls, far(60));
    site.put("again.html", "<meta http-equiv=refresh content=0>");
    let site = SocketAddr::new(site.address().v4, 443);
    let mut count = 0;
    for (program, name, fingerprint) in [
        ("chromium", "chromium", "chrome"),
        ("firefox-esr", "firefox", "firefox"),
    ] {
        let version = shell::read(lab.lan.command(program).arg("--version"))?;
        println!("{}", version.trim());
        let real = browse(&lab, &names, site, program, None)?;
        let ours = dial(&lab, &binary, fingerprint);
        for ((real, ours), suffix) in real.iter().zip(&ours).zip(["", "-resumed"]) {
            let differences = real.iter().flat_map(|real| ours[0].differences(real));
            let differences: BTreeSet<String> = differences.collect();
            let (hellos, fields) = (real.len(), real[0].fields().len());
            println!(
                "  {name}{suffix}: {} differences in {hellos} hellos of {fields} fields",
                differences.len()
            );
            for difference in &differences {
                println!("    {difference}");
            }
            count += differences.len();
            save(&format!("{name}{suffix}"), &real[0])?;
        }
    }
    if args.save && cfg!(target_arch = "x86_64") {
        let [first, _] = browse(&lab, &names, site, "chromium", Some(NO_AES))?;
        save("chromium-noaes", &first[0])?;
    }
    ensure!(
        count == 0,
        "renew the tables in anytls-userspace/src/net/tls/browser.rs"
    );
    Ok(())
}

/// A browser's hellos that start afresh, and those that resume.
fn browse(
    lab: &Lab,
    names: &NameServer,
    site: SocketAddr,
    program: &str,
    variable: Option<(&str, &str)>,
) -> Result<[Vec<Hello>; 2]> {
    let observer = lab.observer(site);
    names.set(NODE_NAME, observer.address);
    let home = lab.dir().join(format!("home-{}", observer.address.v4));
    // Chromium looks for its authorities here, and Firefox in its profile.
    let profile = home.join(".pki/nssdb");
    fs::create_dir_all(&profile)?;
    let database = format!("sql:{}", profile.display());
    shell::run(Command::new("certutil").args(["-N", "--empty-password", "-d", &database]))?;
    let trust = ["-A", "-n", "lab", "-t", "C,,", "-d", &database, "-i"];
    shell::run(Command::new("certutil").args(trust).arg(lab.ca.path()))?;

    let mut command = lab.lan.command(program);
    command.env("HOME", &home).envs(variable).arg("--headless");
    if program == "chromium" {
        // Without something to wait for, it would end as soon as the page has loaded.
        command.args(["--no-sandbox", "--disable-gpu", "--remote-debugging-port=0"]);
    } else {
        command.arg("--profile").arg(&profile);
    }
    command.arg(format!("https://{NODE_NAME}/again.html"));
    let browser = Process::spawn(command);
    let hellos = fresh_and_resumed(&observer, HELLOS, || {});
    browser.stop();
    Ok(hellos)
}

fn dial(lab: &Lab, binary: &Path, fingerprint: &str) -> [Vec<Hello>; 2] {
    let server = lab.server();
    let observer = lab.observer(server.endpoint());
    let node = observer.before(server.node().set("client-fingerprint", fingerprint));
    let gateway = lab.spawn_gateway_from(binary, &config(&[node], ""), |_| {});
    let (gateway, mut flows) = (gateway.ready(), Vec::new());
    let hellos = fresh_and_resumed(&observer, 1, || flows.push(lab.lan.echo(ORIGIN.v4)));
    gateway.stop();
    hellos
}

fn fresh_and_resumed(
    observer: &Observer,
    resumed: usize,
    mut prompt: impl FnMut(),
) -> [Vec<Hello>; 2] {
    let find = |resumes: bool| -> Vec<Hello> {
        let hellos = observer.seen().into_iter().map(|it| it.client);
        hellos.filter(|hello| hello.resumes() == resumes).collect()
    };
    wait_within(Duration::from_mins(3), "hellos that resume", || {
        prompt();
        find(true).len() >= resumed
    });
    [false, true].map(find)
}

/// Makes each ticket a byte longer than the last. They hide nothing, as the site has no secrets.
#[derive(Debug, Default)]
struct GrowingTickets(AtomicUsize);

impl ProducesTickets for GrowingTickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        600
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        let padding = vec![0; self.0.fetch_add(1, Ordering::Relaxed) % 64];
        Some([&padding[..], &[1], plain].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        Some(ticket.splitn(2, |byte| *byte == 1).nth(1)?.to_vec())
    }
}
