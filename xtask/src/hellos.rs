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
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::server::ProducesTickets;
use serde_json::json;

use crate::lab::{
    Browser, Hello, Lab, NODE_NAME, NameServer, ORIGIN, Observer, Process, config, far, wait_within,
};
use crate::shell;
use crate::subject::Subject;

/// Where the tests keep their captures.
pub const CAPTURES: &str = "anytls-userspace/src/net/tls/samples";
/// Hides AES-NI and carry-less multiplication from Chromium's TLS library.
const NO_AES: (&str, &str) = ("OPENSSL_ia32cap", "~0x200000200000000");

/// An `ECHConfigList` for `public.test`. The site has no key for it, as only the hello matters.
const ECH_LIST: &[u8] = b"\0\x3e\xfe\x0d\0\x3a\x01\0\x20\0\x2001234567890123456789012345678901\
                          \0\x04\0\x01\0\x01\0\x0bpublic.test\0\0";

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
        let real = browse(&lab, &names, site, program, None, Wanted::Resumed(HELLOS))?;
        let ours = dial(&lab, &binary, fingerprint, Wanted::Resumed(1));
        for ((real, ours), suffix) in real.iter().zip(&ours).zip(["", "-resumed"]) {
            count += compare(&format!("{name}{suffix}"), &ours[0], real);
            save(&format!("{name}{suffix}"), &real[0])?;
        }
    }
    if args.save && cfg!(target_arch = "x86_64") {
        let wanted = Wanted::Resumed(1);
        let [first, _] = browse(&lab, &names, site, "chromium", Some(NO_AES), wanted)?;
        save("chromium-noaes", &first[0])?;
    }
    names.set_ech(NODE_NAME, ECH_LIST);
    let [_, real] = browse(&lab, &names, site, "chromium", None, Wanted::Ech)?;
    let [_, ours] = dial(&lab, &binary, "chrome", Wanted::Ech);
    count += compare("chromium-ech", &ours[0], &real);
    save("chromium-ech", &real[0])?;
    ensure!(
        count == 0,
        "renew the tables in anytls-userspace/src/net/tls/browser.rs"
    );
    Ok(())
}

/// Prints the fields in which `ours` is unlike any of `real`, and returns their number.
fn compare(name: &str, ours: &Hello, real: &[Hello]) -> usize {
    let differences = real.iter().flat_map(|real| ours.differences(real));
    let differences: BTreeSet<String> = differences.collect();
    let (count, hellos, fields) = (differences.len(), real.len(), real[0].fields().len());
    println!("  {name}: {count} differences in {hellos} hellos of {fields} fields");
    for difference in &differences {
        println!("    {difference}");
    }
    count
}

/// The hellos to wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Resumed(usize),
    Ech,
}

/// A browser's other hellos, and those that are wanted.
fn browse(
    lab: &Lab,
    names: &NameServer,
    site: SocketAddr,
    program: &str,
    variable: Option<(&str, &str)>,
    wanted: Wanted,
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
    let hellos = collect(&observer, wanted, || {});
    browser.stop();
    Ok(hellos)
}

fn dial(lab: &Lab, binary: &Path, fingerprint: &str, wanted: Wanted) -> [Vec<Hello>; 2] {
    let server = lab.server();
    let observer = lab.observer(server.endpoint());
    let ech = json!({"enable": wanted == Wanted::Ech, "config": BASE64_STANDARD.encode(ECH_LIST)});
    let node = server.node().set("client-fingerprint", fingerprint);
    let node = observer.before(node.set("ech-opts", ech));
    let gateway = lab.spawn_gateway_from(binary, &config(&[node], ""), |_| {});
    let (gateway, mut flows) = (gateway.ready(), Vec::new());
    let hellos = collect(&observer, wanted, || flows.push(lab.lan.echo(ORIGIN.v4)));
    gateway.stop();
    hellos
}

fn collect(observer: &Observer, wanted: Wanted, mut prompt: impl FnMut()) -> [Vec<Hello>; 2] {
    let (count, what, is_wanted): (usize, &str, fn(&Hello) -> bool) = match wanted {
        Wanted::Resumed(count) => (count, "hellos that resume", Hello::resumes),
        Wanted::Ech => (1, "a hello that hides the name", |hello| {
            hello.server_name().is_some_and(|name| name != NODE_NAME)
        }),
    };
    let find = |kind: bool| -> Vec<Hello> {
        let hellos = observer.seen().into_iter().map(|it| it.client);
        hellos.filter(|hello| is_wanted(hello) == kind).collect()
    };
    wait_within(Duration::from_mins(3), what, || {
        prompt();
        find(true).len() >= count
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
