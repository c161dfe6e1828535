//! The HTTP API's guards and limits.

use std::io::{Read, Write};
use std::os::unix::fs::symlink;

use xtask::lab::*;

use crate::support::*;

const ON_LAN: &str = "external-controller: 192.0.2.1:9090\n";

fn start(rest: &str) -> (Lab, Server, Gateway) {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&config(&[server.node()], rest));
    (lab, server, gateway)
}

fn from_lan(lab: &Lab) -> Api {
    Api::new(&lab.lan, (ROUTER.v4, 9090))
}

#[test]
fn it_is_off_by_default_and_follows_reloads() {
    let (lab, server, gateway) = start("");
    let reload = |rest: &str| gateway.reload(&config(&[server.node()], rest));
    let is_off = || lab.router.ss("-lt").is_empty();
    assert!(is_off());
    assert!(reload(ON_LAN).unwrap().contains("without a `secret`"));
    assert!(is_off());

    reload(&format!("{ON_LAN}secret: first")).unwrap();
    let first = from_lan(&lab).with("Authorization: Bearer first");
    let mut feed = first.websocket("/traffic").unwrap();
    let changed = config(&[server.node()], &format!("{ON_LAN}secret: second"));
    std::fs::write(gateway.config_path(), changed).unwrap();
    assert_eq!(first.status("PUT", "/configs", ""), 204);
    assert_eq!(first.status("GET", "/version", ""), 401);
    assert!(feed.nth(20).is_none(), "the old secret still has its feed");

    reload("").unwrap();
    assert!(is_off());
}

#[test]
fn a_taken_port_does_not_stop_the_gateway() {
    let lab = Lab::new();
    let server = lab.server();
    let squatter = lab.router.listen(([127, 0, 0, 1], 9090));
    let gateway = lab.gateway(&config(&[server.node()], CONTROLLER));
    gateway.wait_log("cannot listen on 127.0.0.1:9090");
    lab.lan.echo(ORIGIN.v4).unwrap();
    drop(squatter);
    gateway.wait_log("HTTP API listens");
    local_api(&lab).json("/version");
}

#[test]
fn only_the_whole_secret_opens_it() {
    let (lab, _server, gateway) = start(&format!("{ON_LAN}secret: open+sesame\nlog-level: debug"));
    let api = from_lan(&lab);
    for path in [
        "/",
        "/metrics",
        "/proxies",
        "/nothing",
        "/version?token=open%2Bsesame",
    ] {
        assert_eq!(api.status("GET", path, ""), 401, "{path}");
    }
    for wrong in [
        "Bearer open",
        "Bearer open+sesame2",
        "Bearer",
        "Basic open+sesame",
    ] {
        let api = api.with(&format!("Authorization: {wrong}"));
        assert_eq!(api.status("DELETE", "/connections", ""), 401, "{wrong}");
    }
    assert_eq!(api.websocket("/traffic?token=open").err(), Some(401));
    assert!(api.websocket("/traffic?token=open%2Bsesame").is_ok());

    let api = api.with("Authorization: Bearer open+sesame");
    let shown = ["/configs", "/proxies", "/metrics"]
        .map(|path| api.call("GET", path, "").body)
        .concat();
    for text in [shown, gateway.log(), gateway.status().to_string()] {
        assert!(
            !text.contains("sesame") && !text.contains(PASSWORD),
            "{text}"
        );
    }
}

#[test]
fn a_page_of_another_origin_is_refused_even_without_a_secret() {
    let cors = "external-controller-cors: {allow-origins: ['https://board.test']}";
    let (lab, _server, gateway) = start(&format!("{CONTROLLER}{cors}"));
    let api = local_api(&lab);
    for header in [
        "Origin: http://other.test",
        "Origin: http://127.0.0.1:8080",
        "Origin: https://board.test.other.test",
        "Origin: null",
        "Referer: http://other.test/127.0.0.1:9090",
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Site: same-site",
    ] {
        let page = api.with(header);
        let answer = page.call("PATCH", "/configs", r#"{"mode": "direct"}"#);
        assert_eq!(answer.status, 403, "{header}");
        assert!(!answer.head.contains("access-control"), "{answer:?}");
        assert_eq!(page.status("OPTIONS", "/configs", ""), 403, "{header}");
        assert_eq!(page.websocket("/logs").err(), Some(403), "{header}");
    }
    let rebound = api
        .with("Host: other.test:9090")
        .with("Origin: http://other.test:9090");
    assert_eq!(rebound.status("GET", "/connections", ""), 403);
    assert_eq!(gateway.status()["mode"], "rule");

    api.with("Origin: http://127.0.0.1:9090").json("/version");
    api.with("Host: localhost:9090").json("/version");
    let listed = api
        .with("Origin: https://board.test")
        .with("Sec-Fetch-Site: cross-site");
    for (method, status) in [("OPTIONS", 204), ("GET", 200)] {
        let answer = listed.call(method, "/configs", "");
        assert_eq!(answer.status, status);
        assert!(
            answer.head.contains("allow-origin: https://board.test\r"),
            "{answer:?}"
        );
    }
}

#[test]
fn no_file_outside_the_dashboard_can_be_reached() {
    let (lab, server, gateway) = start(&format!("{ON_LAN}secret: s\nexternal-ui: ui"));
    let ui = lab.dir().join("ui");
    std::fs::create_dir_all(ui.join("assets")).unwrap();
    let large = "x".repeat(200_000);
    lab.write("ui/index.html", "<title>board</title>");
    lab.write("ui/assets/a b.js", &large);
    for name in ["private.js", "ui/.hidden.js", "ui/copy.yaml"] {
        lab.write(name, "private");
    }
    symlink("../private.js", ui.join("link.js")).unwrap();
    symlink("..", ui.join("up")).unwrap();
    lab.router.sh(&format!("mkfifo {}/pipe.js", ui.display()));

    let api = from_lan(&lab);
    assert_eq!(api.call("GET", "/ui/", "").body, "<title>board</title>");
    assert!(api.call("GET", "/ui", "").head.contains("location: /ui/"));
    let script = api.call("GET", "/ui/assets/a%20b.js", "");
    assert!(script.body == large && script.head.contains("text/javascript"));
    let tag = script
        .head
        .lines()
        .find_map(|line| line.strip_prefix("etag: "));
    let returning = api.with(&format!("If-None-Match: {}", tag.unwrap()));
    assert_eq!(returning.status("GET", "/ui/assets/a%20b.js", ""), 304);

    let absolute = lab.dir().join("private.js").display().to_string();
    for path in [
        "../private.js",
        "%2e%2e/private.js",
        "assets/..%2f..%2fprivate.js",
        "..%5cprivate.js",
        &absolute,
        &absolute.replace('/', "%2f"),
        "link.js",
        "up/private.js",
        ".hidden.js",
        "copy.yaml",
        "pipe.js",
        "index.html%00.js",
        "assets/",
    ] {
        assert_eq!(api.status("GET", &format!("/ui/{path}"), ""), 404, "{path}");
    }

    let other = config(&[server.node()], "mode: direct");
    let path = lab.write("other.yaml", &other);
    let api = api.with("Authorization: Bearer s");
    for body in [
        serde_json::json!({"path": path}),
        serde_json::json!({"payload": other}),
    ] {
        assert_eq!(
            api.status("PUT", "/configs?force=true", &body.to_string()),
            400
        );
    }
    assert_eq!(gateway.status()["mode"], "rule");
}

#[test]
fn idle_and_numerous_clients_are_bounded_and_hold_nothing_up() {
    let (lab, _server, gateway) = start("external-controller: ':9090'\nsecret: s");
    let api = local_api(&lab).with("Authorization: Bearer s");
    assert_eq!(api.status("PATCH", "/configs", &" ".repeat(70_000)), 413);
    assert_eq!(
        api.with(&format!("X: {}", "x".repeat(20_000)))
            .status("GET", "/", ""),
        431
    );

    let before = gateway.descriptors();
    let mut idlers: Vec<_> = (0..100)
        .flat_map(|_| lab.lan.connect((ROUTER.v4, 9090)))
        .collect();
    for idler in &mut idlers {
        let _ = idler.write_all(b"GET /version HTTP/1.1\r\n");
    }
    gateway.wait_log("too many connections");
    api.json("/version");
    assert!(gateway.descriptors() <= before + 50);
    lab.lan.download(ORIGIN.v4, 1 << 20).unwrap();
    for mut idler in idlers {
        let ending = idler
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert_ne!(
            ending,
            Err(std::io::ErrorKind::WouldBlock),
            "an idler was kept"
        );
    }
    assert_eq!(gateway.log_lines("too many connections").len(), 1);
}

#[test]
fn a_client_that_stops_reading_is_dropped() {
    let lab = Lab::new();
    // Filled first, or a download of the dashboard would hold descriptors too.
    std::fs::create_dir(lab.dir().join("ui")).unwrap();
    let file = std::fs::File::create(lab.dir().join("ui/large.js")).unwrap();
    file.set_len(256 << 20).unwrap();
    let (server, rest) = (lab.server(), format!("{ON_LAN}secret: s\nexternal-ui: ui"));
    let gateway = lab.gateway(&config(&[server.node()], &rest));
    let (descriptors, memory) = (gateway.descriptors(), gateway.rss_kib());
    let mut stalled = lab.lan.connect((ROUTER.v4, 9090)).unwrap();
    stalled
        .write_all(b"GET /ui/large.js HTTP/1.1\r\nHost: router\r\n\r\n")
        .unwrap();
    stalled.read_exact(&mut [0; 1000]).unwrap();
    wait_until("the connection to go", || {
        gateway.descriptors() <= descriptors
    });
    assert!(gateway.peak_rss_kib() < memory + 16 * 1024);
}
