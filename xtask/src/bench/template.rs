//! The whole cost of a public mihomo template, beside mihomo on the same file.

use std::fs;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::results::{Measure, Readings};
use super::stage::{Running, in_parallel};
use super::{Contender, Stage, kernel};
use crate::lab::{
    LAN_INTERFACE, ORIGIN_B, RESOLVER, ROUTER, Route, Website, dns_query, tools, wait_within,
};
use crate::publish::real;

/// A page asks six hosts of each. Real geodata has the first two abroad, and the last in China.
const SITES: [&str; 3] = ["google.com", "github.com", "qq.com"];
const HOSTS: usize = 6;
const FILE_BYTES: usize = 50_000;
const PAGES: usize = 100;
const REGIONS: [&str; 5] = ["HK", "TW", "JP", "SG", "US"];
const NODES: usize = 50;
/// For downloads and the first health checks.
const SETTLE: Duration = Duration::from_secs(4);

pub fn whole_cost(binary: &Path, who: Contender, file: &Path) -> Result<Readings> {
    if who == Contender::SingBox {
        return Ok(Vec::new());
    }
    let stage = Stage::new(binary);
    let (resolver, site) = (stage.lab.name_server(), publish(&stage)?);
    let names = SITES.map(|site| (0..HOSTS).map(move |host| format!("host{host}.{site}")));
    let names: Vec<String> = names.into_iter().flatten().collect();
    for name in &names {
        resolver.set(name, site.address());
    }
    let config = point_at_lab(file).with_context(|| format!("cannot use {}", file.display()))?;
    let start = || {
        let began = Instant::now();
        let gateway = start(&stage, who, config.clone());
        wait_within(Duration::from_mins(1), "a page through a node", || {
            fetch(&stage, &names[0]).is_ok() && site.routes("file").pop() == Some(Route::Tunnel)
        });
        let seconds = began.elapsed().as_secs_f64();
        sleep(SETTLE);
        (gateway, seconds)
    };
    // The first start downloads what the second finds on disk.
    drop(start());
    let (gateway, seconds) = start();
    let (rest, earlier) = (gateway.rss_mib(), site.routes("file").len());

    let before = kernel::machine_cpu_seconds()?;
    let (cpu, ()) = gateway.cpu_for(|| (0..PAGES).try_for_each(|_| load_page(&stage, &names)))?;
    let machine = kernel::machine_cpu_seconds()? - before;
    let routes = site.routes("file").split_off(earlier);
    let proxied = routes.iter().filter(|it| **it == Route::Tunnel).count();
    ensure!(
        proxied == PAGES * HOSTS * 2,
        "{proxied} of {} requests were proxied, and two thirds should be",
        routes.len()
    );
    let per_page = |seconds: f64| seconds * 1e3 / real(PAGES);
    let readings = [
        ("Template: seconds from a start to a proxied page", seconds),
        ("Template: resident memory at rest, MiB", rest),
        (
            "Template: peak resident memory, MiB",
            real(gateway.peak_rss_kib()) / 1024.0,
        ),
        ("Template: CPU ms for a page of 18 flows", per_page(cpu)),
        ("Template: the same, whole machine", per_page(machine)),
    ];
    Ok((readings.map(|(title, value)| (Measure::plain(title), value))).into())
}

/// A site with the pages' file, a subscription and real geodata.
fn publish(stage: &Stage) -> Result<Website> {
    let site = stage.lab.website("site.test", ORIGIN_B);
    site.put("file", vec![b'x'; FILE_BYTES]);
    site.put("geoip.dat", fs::read(tools::geoip())?);
    site.put("geosite.dat", fs::read(tools::geosite())?);
    let nodes = (0..NODES)
        .zip(REGIONS.iter().cycle())
        .map(|(index, region)| {
            let node = stage.server.node().set("name", format!("{region} {index}"));
            format!(
                "  - {}\n",
                node.without("ca-file").set("skip-cert-verify", true)
            )
        });
    site.put(
        "subscription",
        "proxies:\n".to_owned() + &nodes.collect::<String>(),
    );
    Ok(site)
}

/// The file, with the lab's hosts in place of public ones, and without `tun` and a dashboard.
fn point_at_lab(file: &Path) -> Result<Value> {
    let mut yaml: serde_yaml::Value = serde_yaml::from_str(&fs::read_to_string(file)?)?;
    yaml.apply_merge()?;
    let mut config = serde_json::to_value(yaml)?;
    let keys = config.as_object_mut().context("it is no config")?;
    ensure!(
        !keys.contains_key("rule-providers"),
        "the lab has geodata, but no lists for `rule-providers`"
    );
    keys.retain(|key, _| key != "tun" && !key.starts_with("external-ui"));
    let url = |file: &str| json!(format!("http://{}/{file}", ORIGIN_B.v4));
    config["geodata-mode"] = json!(true);
    config["geox-url"] = json!({"geoip": url("geoip.dat"), "geosite": url("geosite.dat")});
    for servers in ["nameserver", "default-nameserver"] {
        config["dns"][servers] = json!([RESOLVER.v4]);
    }
    let providers = config["proxy-providers"].as_object_mut().into_iter();
    for (name, provider) in providers.flatten() {
        provider["url"] = url(&format!("subscription?{name}"));
        provider["health-check"]["url"] = url("generate_204");
    }
    for group in config["proxy-groups"].as_array_mut().into_iter().flatten() {
        if group["type"] != "select" {
            group["url"] = url("generate_204");
        }
    }
    Ok(config)
}

fn start(stage: &Stage, who: Contender, mut config: Value) -> Running {
    if who == Contender::Mihomo {
        return Running::Peer(stage.lab.mihomo_gateway_on(config));
    }
    config["lan"] = json!({"interfaces": [LAN_INTERFACE]});
    stage.start_ours(&config.to_string())
}

fn load_page(stage: &Stage, names: &[String]) -> Result<()> {
    let waiting = std::sync::Mutex::new(names.iter());
    let next = || waiting.lock().ok()?.next();
    let fetch_next = |_| fetch(stage, next().context("a name for each flow")?);
    in_parallel(HOSTS, names.len(), fetch_next).map(drop)
}

/// Asks the router for the name, and then the site for its file.
fn fetch(stage: &Stage, name: &str) -> Result<()> {
    let (socket, mut answer) = (stage.lab.lan.udp_for(ROUTER.v4), [0; 512]);
    socket.send_to(&dns_query(1, name), (ROUTER.v4, 53))?;
    let length = socket.recv(&mut answer)?;
    let address = Ipv4Addr::from(*answer[..length].last_chunk::<4>().context("no answer")?);
    let mut stream = stage.lab.lan.connect((address, 80))?;
    stream.write_all(format!("GET /file HTTP/1.1\r\nHost: {name}\r\n\r\n").as_bytes())?;
    let length = stream.read_to_end(&mut Vec::with_capacity(2 * FILE_BYTES))?;
    ensure!(length > FILE_BYTES, "{name} sent only {length} bytes");
    Ok(())
}
