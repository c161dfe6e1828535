//! Geodata, rule lists and the dashboard arrive by themselves, and their absence shows.

use std::fmt::Write as _;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use xtask::lab::*;

use crate::rules::{explain, with_rules};
use crate::support::*;

const FILES: Dual = far(80);
const CHUNKED: &str = "200 OK\r\nTransfer-Encoding: chunked";
const SUBSCRIPTION: &str =
    "proxy-providers: {sub: {type: http, url: 'https://provider.example.com/subscribe'}}";

fn list(gateway: &Gateway, name: &str) -> Value {
    let all: Vec<Value> =
        serde_json::from_str(&gateway.cli(&["lists", "--json"]).unwrap()).unwrap();
    let found = all.into_iter().find(|list| list["name"] == name);
    found.unwrap_or_else(|| panic!("{name} is not listed"))
}

#[track_caller]
fn wait_for_lists(gateway: &Gateway) {
    wait_within(patience() * 3, "every list to arrive", || {
        let status = gateway.status();
        let mut lists = status["lists"].as_array().unwrap().iter();
        lists.all(|list| list["missing"] == false && list["updating"] == false)
    });
}

fn rule_for(gateway: &Gateway, name: &str) -> Value {
    explain(gateway, &[name, "--address", "203.0.113.10"])["rule"].clone()
}

/// The `doctor` check with this subject.
fn check(gateway: &Gateway, subject: &str) -> Value {
    let mut doctor = gateway.command();
    let doctor = doctor.args(["doctor", "--json", "-c"]);
    let output = doctor.arg(gateway.config_path()).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut checks = report["checks"].as_array().unwrap().iter();
    let found = checks.find(|check| check["subject"] == subject);
    found.unwrap_or_else(|| panic!("{report:#}")).clone()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Answers the next request with `head` and `body`, and returns the request in lower case.
fn serve(listener: &TcpListener, head: &str, body: &[u8]) -> String {
    let mut stream = accept(listener);
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\n\r\n");
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
    request.join("\n").to_lowercase()
}

#[test]
fn real_geodata_comes_from_the_default_source_and_only_its_used_part_is_kept() {
    let home = Household::new();
    let github = home.blocked_site("github.com");
    github.put("geosite.dat", fs::read(tools::geosite()).unwrap());
    github.put("geoip.dat", fs::read(tools::geoip()).unwrap());
    let yaml = |more: &str| {
        let groups = "proxy-groups: [{name: g, type: url-test, use: [sub]}]";
        let rules = "'GEOSITE,cn,DIRECT', 'GEOSITE,geolocation-!cn,g', 'GEOIP,CN,DIRECT'";
        let rules = format!("rules: [{more} {rules}, 'MATCH,DIRECT']");
        let rest = format!("{CONTROLLER}geodata-mode: true\n{SUBSCRIPTION}\n{groups}\n{rules}");
        config(&[], &rest)
    };
    let gateway = home.start_gateway(&yaml(""));
    let at_start = gateway.rss_kib();
    gateway.wait_log("downloading geosite from https://github.com/MetaCubeX/");
    wait_for_lists(&gateway);
    let peak = gateway.peak_rss_kib();
    println!("resident: {at_start} KiB at the start, {peak} KiB at the peak");
    assert_eq!(rule_for(&gateway, "www.baidu.com"), "GEOSITE,cn,DIRECT");
    assert_eq!(explain(&gateway, &["1.2.4.8"])["rule"], "GEOIP,CN,DIRECT");
    let kept = ["geosite", "geoip"].map(|name| list(&gateway, name)["bytes"].as_u64().unwrap());
    println!("kept: {kept:?} bytes");
    assert!(kept[0] < 1_500_000 && kept[1] < 100_000);

    gateway.reload(&yaml("'GEOSITE,openai,REJECT',")).unwrap();
    wait_for_lists(&gateway);
    assert_eq!(rule_for(&gateway, "openai.com"), "GEOSITE,openai,REJECT");
    let requests = || ["geosite.dat", "geoip.dat"].map(|file| github.routes(file).len());
    assert_eq!(requests(), [2, 1]);
    gateway.stop();

    let gateway = home.start_gateway(&yaml(""));
    assert_eq!(rule_for(&gateway, "www.baidu.com"), "GEOSITE,cn,DIRECT");
    github.put("geoip.dat", "<html>");
    assert!(gateway.cli(&["lists", "update", "geoip"]).is_err());
    assert_eq!(requests(), [2, 2]);
    assert_eq!(explain(&gateway, &["1.2.4.8"])["rule"], "GEOIP,CN,DIRECT");
}

#[test]
fn a_hundred_lists_on_a_blocked_site_arrive_at_the_first_start() {
    let home = Household::new();
    let site = home.blocked_site("lists.example");
    let mut rest =
        format!("{SUBSCRIPTION}\nproxy-groups: [{{name: g, type: url-test, use: [sub]}}]");
    let mut rules = Vec::new();
    rest.push_str("\nrule-providers:\n");
    for index in 0..100 {
        site.put(&index.to_string(), format!("+.site{index}.example"));
        let url = format!("https://lists.example/{index}");
        let _ = writeln!(
            rest,
            "  l{index}: {{type: http, behavior: domain, url: '{url}'}}"
        );
        rules.push(format!("RULE-SET,l{index},g"));
    }
    rules.push("MATCH,DIRECT".into());
    let gateway = home.start_gateway(&config(&[], &format!("{rest}rules: {}", json!(rules))));
    let began = std::time::Instant::now();
    wait_for_lists(&gateway);
    println!("all in force after {:?}", began.elapsed());
    assert_eq!(rule_for(&gateway, "site99.example"), "RULE-SET,l99,g");
    assert_eq!(
        gateway.log_lines("until they have been downloaded").len(),
        1
    );
    // Only the first few have tried the way that is blocked.
    assert!(home.censored_packets() < 100);
}

#[test]
fn a_users_own_geodata_is_only_read_and_a_list_can_ask_for_more() {
    let lab = Lab::new();
    let (server, site) = (lab.server(), lab.website("files.example", FILES));
    let category = |code: &str, name: &str| {
        let field = |tag: u8, body: &[u8]| [&[tag, body.len().try_into().unwrap()], body].concat();
        let entry = [&[8, 2], &field(0x12, name.as_bytes())[..]].concat();
        field(
            0x0a,
            &[field(0x0a, code.as_bytes()), field(0x12, &entry)].concat(),
        )
    };
    let own = lab.write("GeoSite.dat", category("MINE", "mine.example"));
    let published = [
        category("MINE", "x.example"),
        category("MORE", "more.example"),
    ];
    site.put("geosite.dat", published.concat());
    site.put("list", "GEOSITE,more");
    let base = format!("http://{}", FILES.v4);
    let rest = format!(
        "{CONTROLLER}geox-url: {{geosite: '{base}/geosite.dat'}}\n\
         rule-providers: {{l: {{type: http, behavior: classical, url: '{base}/list'}}}}"
    );
    let rules = ["GEOSITE,mine,REJECT".into(), "RULE-SET,l,DIRECT".into()];
    let gateway = lab.gateway(&with_rules(&server, &rules, &rest));
    gateway.wait_log("geosite is updated");
    assert_eq!(rule_for(&gateway, "mine.example"), "GEOSITE,mine,REJECT");
    assert_eq!(rule_for(&gateway, "more.example"), "RULE-SET,l,DIRECT");

    site.put("geosite.dat", category("MORE", "new.example"));
    assert_eq!(local_api(&lab).status("POST", "/configs/geo", ""), 204);
    assert_eq!(rule_for(&gateway, "new.example"), "RULE-SET,l,DIRECT");
    assert_eq!(fs::read(own).unwrap(), category("MINE", "mine.example"));

    let misspelt = with_rules(&server, &["GEOSITE,moore,REJECT".into()], &rest);
    gateway.reload(&misspelt).unwrap();
    gateway.wait_log("has no category `moore` (did you mean `more`?)");
    let status = gateway.cli(&["status"]).unwrap();
    assert!(status.contains("GEOSITE,moore,REJECT lacks"), "{status}");
}

#[test]
fn downloads_behave_as_a_browsers_do() {
    let lab = Lab::new();
    let (server, listener) = (lab.server(), lab.internet.listen((FILES.v4, 80)));
    let source = format!("url: 'http://{}/a/hunter2', proxy: DIRECT", FILES.v4);
    let rest =
        format!("rule-providers: {{l: {{type: http, behavior: domain, interval: 1, {source}}}}}");
    let gateway = lab.gateway(&with_rules(&server, &["RULE-SET,l,DIRECT".into()], &rest));
    let redirect = "302 Found\r\nLocation: ../b\r\nSet-Cookie: pass=1; Path=/";
    serve(&listener, redirect, b"");
    let request = serve(&listener, "203 OK\r\nETag: \"v1\"", &gzip(b"a.example"));
    assert!(request.starts_with("get /b ") && request.contains("cookie: pass=1"));
    gateway.wait_log("`l` is updated");
    let request = serve(&listener, "304 Not Modified", b"");
    assert!(request.contains("if-none-match: \"v1\""), "{request}");

    let packed = gzip(b"b.example");
    for (head, body, complaint) in [
        (
            "200 OK\r\nContent-Length: 99",
            &b"b.example\n"[..],
            "end of file",
        ),
        (
            "200 OK",
            &packed[..packed.len() - 4],
            "gzip data is damaged",
        ),
        (CHUNKED, b"a\r\nb.example\n\r\n", "unexpected EOF"),
        ("206 Partial Content", b"b.example\n", "answered 206"),
    ] {
        serve(&listener, head, body);
        gateway.wait_log(complaint);
        assert_eq!(rule_for(&gateway, "a.example"), "RULE-SET,l,DIRECT");
    }
    let shown = list(&gateway, "l");
    assert_eq!(shown["source"], FILES.v4.to_string());
    assert_eq!((&shown["bytes"], &shown["entries"]), (&json!(9), &json!(1)));
    let shown = gateway.cli(&["lists"]).unwrap();
    assert!(
        shown.contains("206") && !shown.contains("hunter2"),
        "{shown}"
    );
}

#[test]
fn credentials_follow_a_redirect_only_to_their_own_server() {
    let lab = Lab::new();
    let [own, other] = [80, 81].map(|port| lab.internet.listen((FILES.v4, port)));
    let (server, host) = (lab.server(), FILES.v4);
    let source = format!("url: 'http://me:hunter2@{host}/', header: {{Cookie: [given=1]}}");
    let rest = format!("rule-providers: {{l: {{type: http, behavior: domain, {source}}}}}");
    let gateway = lab.gateway(&with_rules(&server, &["RULE-SET,l,DIRECT".into()], &rest));
    for location in ["/moved".into(), format!("//{host}:81/")] {
        let request = serve(&own, &format!("307 Moved\r\nLocation: {location}"), b"");
        assert!(request.contains("authorization: basic") && request.contains("given=1"));
    }
    let body = b"2;x=y\r\na.\r\n7\r\nexample\r\n0\r\nTrailer: z\r\n\r\n";
    let request = serve(&other, CHUNKED, body);
    assert!(!request.contains("authorization") && !request.contains("given=1"));
    gateway.wait_log("`l` is updated");
    assert_eq!(rule_for(&gateway, "a.example"), "RULE-SET,l,DIRECT");
}

#[test]
fn with_full_or_read_only_flash_downloads_serve_from_memory() {
    let lab = Lab::new();
    let (server, site) = (lab.server(), lab.website("files.example", FILES));
    let names = (0..20_000).fold(String::new(), |mut names, index| {
        let _ = writeln!(names, "n{index}.example");
        names
    });
    site.put("list", names);
    site.put("geosite.dat", fs::read(tools::geosite()).unwrap());
    site.put(
        "nodes",
        format!("anytls://{PASSWORD}@{}#n", server.endpoint()),
    );
    let (dir, base) = (lab.dir().display(), format!("http://{}", FILES.v4));
    lab.router.sh(&format!(
        "cd {dir}; mkdir rules geodata proxies; mount -t tmpfs -o size=16k flash rules
         mount -t tmpfs -o ro flash geodata; mount -t tmpfs -o ro flash proxies"
    ));
    let rest = format!(
        "geox-url: {{geosite: '{base}/geosite.dat'}}\n\
         proxy-providers: {{sub: {{type: http, url: '{base}/nodes'}}}}\n\
         rule-providers: {{l: {{type: http, behavior: domain, url: '{base}/list'}}}}"
    );
    let rules = ["RULE-SET,l,DIRECT".into(), "GEOSITE,openai,REJECT".into()];
    let yaml = with_rules(&server, &rules, &rest);
    let gateway = lab.gateway(&yaml);
    assert!(
        gateway
            .wait_log("`l` is used from memory")
            .contains("No space")
    );
    assert!(
        gateway
            .wait_log("geosite is used from memory")
            .contains("Read-only")
    );
    gateway.wait_log("provider sub is used from memory");
    gateway.reload(&yaml).unwrap();
    assert_eq!(list(&gateway, "sub")["entries"], 1);
    assert_eq!(rule_for(&gateway, "n19999.example"), "RULE-SET,l,DIRECT");
    assert_eq!(rule_for(&gateway, "openai.com"), "GEOSITE,openai,REJECT");
    assert_eq!(site.routes("list").len(), 1);
    assert_eq!(lab.router.sh(&format!("ls -A {dir}/rules")).trim(), "");
    for command in [&["lists"][..], &["status", "--all", "--no-audit"]] {
        let shown = gateway.cli(command).unwrap();
        assert_eq!(shown.matches("it is only in memory").count(), 3, "{shown}");
    }
    assert_eq!(check(&gateway, "geosite")["warning"], true);
}

#[test]
fn a_configs_warnings_show_until_a_reload_removes_their_cause() {
    let lab = Lab::new();
    let server = lab.server();
    let doubtful = "colour: blue\nexternal-controller: 0.0.0.0:9090";
    let gateway = lab.gateway(&config(&[server.node()], doubtful));
    let screen = gateway.cli(&["status", "--no-audit"]).unwrap();
    let warnings: Vec<_> = screen
        .lines()
        .filter(|it| it.starts_with("Warning"))
        .collect();
    assert_eq!(warnings.len(), 2, "{screen}");
    assert!(warnings[0].contains("the API and its dashboard are off"));
    assert!(warnings[1].contains("`colour"), "{screen}");
    assert!(lab.router.ss("-lt sport 9090").is_empty());
    let path = gateway.config_path().to_str().unwrap();
    let report = gateway.cli(&["doctor", "-c", path]).unwrap();
    assert_eq!(report.matches("warn config: ").count(), 2, "{report}");

    // A refused file's warnings are not those of the config in force.
    assert!(
        gateway
            .reload("mixed-port: 7890\nproxies: ['anytls://p@h.example']")
            .is_err()
    );
    assert_eq!(gateway.status()["warnings"].as_array().unwrap().len(), 2);
    gateway.reload(&config(&[server.node()], "")).unwrap();
    assert_eq!(gateway.status()["warnings"], json!([]));
}

#[test]
fn what_is_missing_at_the_first_start_shows_with_its_cause() {
    let lab = Lab::new();
    let (server, site) = (lab.server(), lab.website("files.example", FILES));
    let silent = lab.internet.listen((FILES.v4, 81));
    let base = format!("http://{}", FILES.v4);
    let rest = format!(
        "proxy-providers: {{sub: {{type: http, url: '{base}:81/hunter2'}}}}\n\
         proxy-groups: [{{name: g, type: select, use: [sub]}}]\n\
         rule-providers: {{l: {{type: http, behavior: domain, format: mrs, url: '{base}/l.mrs', \
         proxy: DIRECT}}}}\nrules: ['RULE-SET,l,REJECT', 'MATCH,g']"
    );
    let gateway = lab.gateway(&config(&[], &rest));
    let status = || {
        let screen = gateway.cli(&["status", "--no-audit"]).unwrap();
        assert!(!screen.contains("hunter2"));
        screen.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    // The server has not said a word yet.
    gateway.wait_log("provider sub has no nodes until it is downloaded");
    assert!(status().contains("flows that need them fail: it is being downloaded"));
    serve(&silent, "502 Bad Gateway", b"");
    let dead = "the rule RULE-SET,l,REJECT lacks its data: the server answered 404 Not Found";
    wait_until("both causes", || {
        status().contains("fail: the server answered 502") && status().contains(dead)
    });
    let found = check(&gateway, "rule provider l");
    assert_eq!(
        (&found["ok"], &found["detail"]),
        (&json!(false), &json!(dead))
    );

    let (text, compiled) = (lab.write("l.txt", "+.ads.example"), lab.dir().join("l.mrs"));
    let mut mihomo = lab.internet.command(tools::mihomo());
    let mihomo = mihomo.args(["convert-ruleset", "domain", "text"]);
    xtask::shell::read(mihomo.arg(text).arg(&compiled)).unwrap();
    site.put("l.mrs", fs::read(compiled).unwrap());
    gateway.cli(&["lists", "update", "l"]).unwrap();
    assert_eq!(rule_for(&gateway, "x.ads.example"), "RULE-SET,l,REJECT");
    assert_eq!(check(&gateway, "rule provider l")["ok"], true);
    let link = format!("anytls://{PASSWORD}@{}#n", server.endpoint());
    serve(&silent, "200 OK", link.as_bytes());
    wait_until("all to be well", || status().contains("2 of 2 in use"));
    assert!(gateway.cli(&["lists", "update", "nothing"]).is_err());
}

#[test]
fn the_dashboard_is_downloaded_served_and_upgraded() {
    let lab = Lab::new();
    let (server, site) = (lab.server(), lab.website("files.example", FILES));
    let publish = |page: &str| {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(page.len() as u64);
        (archive.append_data(&mut header, "dist/index.html", page.as_bytes())).unwrap();
        site.put("ui.tgz", gzip(&archive.into_inner().unwrap()));
    };
    publish("first");
    let rest = format!(
        "{CONTROLLER}external-ui: ui\nexternal-ui-name: board\n\
         external-ui-url: http://{}/ui.tgz",
        FILES.v4
    );
    let yaml = config(&[server.node()], &rest);
    let gateway = lab.gateway(&yaml);
    gateway.wait_log("the dashboard is updated");
    let page = || {
        let browser = "curl -sSfL -H 'Accept: text/html' http://127.0.0.1:9090/";
        lab.router.sh(browser).trim().to_owned()
    };
    assert_eq!(page(), "first");
    assert_eq!(list(&gateway, "dashboard")["bytes"], 5);
    gateway.stop();

    let _gateway = lab.gateway(&yaml);
    publish("second");
    assert_eq!(local_api(&lab).status("POST", "/upgrade/ui", ""), 204);
    assert_eq!((page(), site.routes("ui.tgz").len()), ("second".into(), 2));
    site.put("ui.tgz", "<html>");
    assert_eq!(local_api(&lab).status("POST", "/upgrade/ui", ""), 503);
    assert_eq!(page(), "second");
}
