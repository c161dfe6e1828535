//! `cargo xtask dashboard`: zashboard, served by the gateway, in a browser on the lab's LAN.

use std::io::{ErrorKind, Read};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::lab::{
    Api, Browser, Lab, ORIGIN, ORIGIN_B, ROUTER, Server, Service, config, echo_on, tools,
    wait_until,
};
use crate::shell;
use crate::subject::Subject;

const PORT: u16 = 9090;
const SECRET: &str = "lab-secret";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    shell::require(&[Browser::PROGRAM, ("unzip", "unzip")])?;
    let binary = args.subject.prepare_as_root(false)?;
    let shots = shell::target_dir().join("dashboard");
    std::fs::create_dir_all(&shots)?;

    let lab = Lab::new();
    let mut unzip = Command::new("unzip");
    shell::run(
        unzip
            .arg("-q")
            .arg(tools::dashboard_zip())
            .arg("-d")
            .arg(lab.dir()),
    )?;
    let server = lab.server();
    let _gateway = lab
        .spawn_gateway_from(&binary, &yaml(&lab, &server), |_| {})
        .ready();
    let mut busy = lab.lan.echo(ORIGIN.v4)?;
    std::thread::scope(|scope| {
        let (_running, finished) = std::sync::mpsc::channel::<()>();
        scope.spawn(move || {
            let pause = Duration::from_millis(100);
            while finished.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                echo_on(&mut busy, fastrand::usize(20_000..60_000)).expect("an undisturbed flow");
            }
        });
        drive(&lab, &shots)
    })?;
    println!("the screenshots are in {}", shots.display());
    Ok(())
}

fn yaml(lab: &Lab, server: &Server) -> String {
    let listed = server
        .node()
        .named("seoul")
        .without("ca-file")
        .set("skip-cert-verify", true);
    lab.write("sub.yaml", format!("proxies: [{listed}]"));
    let rest = format!(
        "external-controller: {}:{PORT}
secret: {SECRET}
external-ui: dist
proxy-providers:
  sub: {{type: file, path: sub.yaml}}
proxy-groups:
  - {{name: manual, type: select, proxies: [tokyo, osaka, auto]}}
  - {{name: auto, type: fallback, proxies: [tokyo], use: [sub], url: 'http://{}:{}/'}}
rules: ['IP-CIDR,{1}/32,auto', 'MATCH,manual']",
        ROUTER.v4,
        ORIGIN.v4,
        Service::Http.port()
    );
    config(
        &["tokyo", "osaka"].map(|name| server.node().named(name)),
        &rest,
    )
}

fn drive(lab: &Lab, shots: &Path) -> Result<()> {
    let (host, api) = (ROUTER.v4, Api::new(&lab.lan, (ROUTER.v4, PORT)));
    let api = api.with(&format!("Authorization: Bearer {SECRET}"));
    let page = |name: &str| format!("http://{host}:{PORT}/ui/#/{name}");
    let shot = |name: &str| shots.join(name).with_extension("png");
    // Neither Chromium nor the page is to look for anything but the gateway.
    let no_names = format!("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}");
    let mut browser = Browser::open(&lab.lan, &lab.dir().join("profile"), &[&no_names])?;

    println!("it logs in, and shows the nodes");
    browser.visit(&page(&format!(
        "setup?hostname={host}&port={PORT}&secret={SECRET}"
    )))?;
    browser.wait_text("/manual[^]*auto/");
    browser.click(&with_text("manual"))?;

    println!("it switches a node");
    browser.click(&with_text("osaka"))?;
    wait_until("the switch", || {
        api.json("/proxies/manual")["now"] == "osaka"
    });
    let mut doomed = lab.lan.echo(ORIGIN_B.v4)?;
    let listed = api.json("/connections").to_string();
    ensure!(
        listed.contains(&json!(["osaka", "manual"]).to_string()),
        "not through osaka: {listed}"
    );
    browser.screenshot(&shot("proxies"))?;

    println!("it shows live traffic");
    browser.visit(&page("overview"))?;
    browser.wait_text(r"/[1-9]\d\d\s*[kK]B\/s/");
    browser.screenshot(&shot("overview"))?;

    println!("it lists connections, and closes one");
    browser.visit(&page("connections"))?;
    browser.wait_text(&format!("/{}/", ORIGIN_B.v4));
    browser.screenshot(&shot("connections"))?;
    let rows = "[...document.querySelectorAll('tr')]";
    browser.click(&format!(
        "{rows}.find(row => row.innerText.includes('{}')).querySelector('button')",
        ORIGIN_B.v4
    ))?;
    let ending = doomed.read(&mut [0]).map_err(|error| error.kind());
    ensure!(
        ending == Err(ErrorKind::ConnectionReset),
        "the flow was not cut: {ending:?}"
    );

    println!("it shows the rules, the log and the settings");
    for (name, pattern) in [
        ("rules", "/IPCIDR/"),
        ("logs", "/reloaded/"),
        ("settings", "/anytls-gateway/"),
    ] {
        browser.visit(&page(name))?;
        if name == "logs" {
            ensure!(
                api.status("PUT", "/configs", "") == 204,
                "the reload failed"
            );
        }
        browser.wait_text(pattern);
        browser.screenshot(&shot(name))?;
    }
    // It looks for its own updates on the internet, which the lab does not have.
    browser
        .exceptions
        .retain(|it| !it.contains("Failed to fetch"));
    ensure!(
        browser.exceptions.is_empty(),
        "the page threw {:#?}",
        browser.exceptions
    );
    Ok(())
}

/// Finds the first visible element whose own text is `text`.
fn with_text(text: &str) -> String {
    format!(
        "[...document.querySelectorAll('body *')].find(it =>
            !it.childElementCount && it.checkVisibility() && it.textContent.trim() == '{text}')"
    )
}
