//! Proxy providers: downloads, the copy on disk, and updates under traffic.

use std::fmt::Write as _;
use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, sleep};
use std::time::Duration;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use xtask::lab::*;

use crate::groups::{goes_through, overview};

const PANEL: Dual = far(81);

/// A provider's HTTPS site. `/token-hunter2` redirects to `/list`.
struct Panel(Arc<Mutex<PanelState>>);

#[derive(Default)]
struct PanelState {
    answer: Vec<u8>,
    /// How each came, and its head.
    requests: Vec<(Route, String)>,
}

impl Panel {
    fn start(lab: &Lab) -> Self {
        let listener = lab.internet.listen((PANEL.v4, 443));
        let tls = Arc::new(lab.ca.issue(&[&PANEL.v4.to_string()]).server_config());
        let state = Arc::<Mutex<PanelState>>::default();
        let shared = Arc::downgrade(&state);
        listener.set_nonblocking(true).unwrap();
        thread::spawn(move || {
            while let Some(state) = shared.upgrade() {
                let Ok((stream, peer)) = listener.accept() else {
                    sleep(Duration::from_millis(1));
                    continue;
                };
                stream.set_nodelay(true).unwrap();
                let connection = rustls::ServerConnection::new(tls.clone()).unwrap();
                // The gateway may be killed at any moment.
                let _ = Self::answer(
                    &state,
                    Route::of(peer.ip()),
                    rustls::StreamOwned::new(connection, stream),
                );
            }
        });
        Self(state)
    }

    fn answer(
        state: &Mutex<PanelState>,
        route: Route,
        mut stream: impl Read + Write,
    ) -> io::Result<()> {
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head = lines
            .take_while(|line| !line.is_empty())
            .collect::<Vec<_>>()
            .join("\n");
        let mut state = state.lock().unwrap();
        let answer = if head.starts_with("GET /list ") {
            &state.answer[..]
        } else {
            b"HTTP/1.1 302 Found\r\nLocation: list\r\nContent-Length: 0\r\n\r\n"
        };
        let answer = answer.to_vec();
        state.requests.push((route, head));
        drop(state);
        stream.write_all(&answer)
    }

    /// `head` is the status and any headers.
    fn serve(&self, head: &str, body: impl AsRef<[u8]>) {
        let head = format!(
            "HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n",
            body.as_ref().len()
        );
        self.0.lock().unwrap().answer = [head.as_bytes(), body.as_ref()].concat();
    }

    fn last_request(&self) -> (Route, String) {
        self.0.lock().unwrap().requests.last().unwrap().clone()
    }
}

fn link(server: &Server, name: &str) -> String {
    format!(
        "anytls://{PASSWORD}@{}?sni={NODE_NAME}#{name}\n",
        server.endpoint()
    )
}

fn links(server: &Server, count: usize) -> String {
    (0..count)
        .map(|index| link(server, &format!("n{index}")))
        .collect()
}

fn provider(more: &str) -> String {
    let url = format!("https://{}/token-hunter2", PANEL.v4);
    format!("proxy-providers: {{sub: {{type: http, url: '{url}', path: sub.txt, {more}}}}}\n")
}

fn start(lab: &Lab, yaml: &str) -> Gateway {
    lab.spawn_gateway(yaml, |command| {
        _ = command.env("SSL_CERT_FILE", lab.ca.path());
    })
    .ready()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_url_is_enough_and_its_quota_and_skipped_entries_show() {
    let lab = Lab::new();
    let (server, panel) = (lab.server(), Panel::start(&lab));
    let list = link(&server, "%F0%9F%87%AF%F0%9F%87%B5") + "ss://x@h:1\n";
    let head = "200 OK\r\nContent-Encoding: gzip\r\nSubscription-Userinfo: upload=1024; download=1024; total=1048576; expire=1";
    panel.serve(head, gzip(&list));
    let gateway = start(&lab, &config(&[], &provider("header: {X-Token: [one]}")));
    gateway.wait_log("provider sub now has 1 nodes");
    assert!(goes_through(&lab, &server));
    let (route, request) = panel.last_request();
    assert!(
        route == Route::Router
            && request.contains("X-Token: one")
            && request.contains("User-Agent: clash.meta"),
        "{request}"
    );

    let listed = gateway.cli(&["nodes"]).unwrap();
    for expected in [
        "🇯🇵",
        "2.0 KiB of 1.0 MiB",
        "expired",
        "skipped 1: the link is for another protocol",
    ] {
        assert!(listed.contains(expected), "{expected}: {listed}");
    }
    let copy = lab.dir().join("sub.txt");
    assert_eq!(fs::read_to_string(&copy).unwrap(), list);
    let before = copy.metadata().unwrap();
    assert_eq!(before.mode() & 0o777, 0o600);
    gateway.cli(&["nodes", "update"]).unwrap();
    assert_eq!(
        copy.metadata().unwrap().modified().unwrap(),
        before.modified().unwrap()
    );

    let mut doctor = gateway.command();
    doctor
        .args(["doctor", "-c"])
        .arg(gateway.config_path())
        .env("SSL_CERT_FILE", lab.ca.path());
    let report = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    assert!(
        report.lines().any(|line| line.starts_with("ok")
            && line.contains("🇯🇵")
            && line.contains("heartbeat")),
        "{report}"
    );
    assert_eq!(report.matches("skipped 1").count(), 1, "{report}");
    let shown = [gateway.log(), overview(&gateway).to_string(), report].concat();
    assert!(!shown.contains("hunter2") && !shown.contains(PASSWORD));
}

#[test]
fn the_copy_serves_until_a_good_list_comes() {
    let lab = Lab::new();
    let [old, new] = [lab.server(), lab.server()];
    let copy = lab.write("sub.txt", link(&old, "old"));
    let gateway = start(
        &lab,
        &config(&[], &provider("interval: 1, size-limit: 100000")),
    );
    gateway.wait_log("provider sub is not updated, and keeps its 1 nodes");
    let mut open = lab.lan.echo(ORIGIN.v4).unwrap();

    let panel = Panel::start(&lab);
    for (head, body, complaint) in [
        ("500 Oops", link(&new, "new").into_bytes(), "answered 500"),
        ("200 OK", b"<html>Log in</html>".to_vec(), "web page"),
        ("200 OK", Vec::new(), "the list is empty"),
        (
            "200 OK",
            gzip(vec![b'\n'; 200_000]),
            "larger than 100000 bytes",
        ),
        (
            "302 Found\r\nLocation: /list",
            Vec::new(),
            "redirects more than",
        ),
        (
            "302 Found\r\nLocation: http://203.0.113.81/",
            Vec::new(),
            "to plain http",
        ),
    ] {
        panel.serve(head, body);
        assert!(gateway.cli(&["nodes", "update", "sub"]).is_err());
        gateway.wait_log(complaint);
        assert_eq!(fs::read_to_string(&copy).unwrap(), link(&old, "old"));
        assert!(goes_through(&lab, &old));
    }
    panel.serve("200 OK", link(&new, "new"));
    wait_until("the new list", || goes_through(&lab, &new));
    echo_on(&mut open, 64).unwrap();
    drop(open);
    gateway.wait_stat("dialers", 1);
}

#[test]
fn a_download_goes_through_a_node_when_told_to_or_when_the_site_is_blocked() {
    let lab = Lab::new();
    let (server, panel) = (lab.server(), Panel::start(&lab));
    panel.serve("200 OK", links(&server, 1));
    let gateway = start(&lab, &config(&[server.node()], &provider("proxy: node")));
    gateway.wait_log("now has 1 nodes");
    assert_eq!(panel.last_request().0, Route::Tunnel);

    lab.router
        .ip(&format!("route add unreachable {}", PANEL.v4));
    panel.serve("200 OK", links(&server, 2));
    gateway
        .reload(&config(&[server.node()], &provider("")))
        .unwrap();
    gateway.wait_log("now has 2 nodes");

    panel.serve("200 OK", links(&server, 3));
    let moved = provider("interval: 0").replace("token-hunter2", "another");
    gateway.reload(&config(&[server.node()], &moved)).unwrap();
    gateway.wait_log("now has 3 nodes");
}

#[test]
fn two_hundred_updates_under_traffic_leave_nothing_behind() {
    let lab = Lab::new();
    let (server, panel) = (lab.server(), Panel::start(&lab));
    let list = |round: usize| {
        let changing = link(&server, "changing")
            .replace('#', &format!("&idle_session_timeout={}#", 100 + round));
        panel.serve("200 OK", link(&server, "steady") + &changing);
    };
    list(0);
    let groups = "proxy-groups: [{name: g, type: load-balance, strategy: round-robin, use: [sub]}]";
    let gateway = start(
        &lab,
        &config(&[], &(provider("override: {min-idle-session: 0}") + groups)),
    );
    gateway.wait_log("now has 2 nodes");
    let mut open = [(); 2].map(|()| lab.lan.echo(ORIGIN.v4).unwrap());
    // Sessions come and go with demand, and hold one descriptor each.
    let others = || {
        (gateway.descriptors() as u64)
            .saturating_sub(gateway.stat("sessions") + gateway.stat("active_streams"))
    };
    let before = others();
    assert_eq!(gateway.stat("dialers"), 2);

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                lab.lan.download(ORIGIN.v4, 1000).unwrap();
                sleep(Duration::from_millis(20));
            }
        });
        let updated = (1..=200).try_for_each(|round| {
            list(round);
            gateway.cli(&["nodes", "update"]).map(drop)
        });
        done.store(true, Ordering::Relaxed);
        updated.unwrap();
    });
    for flow in &mut open {
        echo_on(flow, 64).unwrap();
    }
    drop(open);
    (0..2).for_each(|_| lab.lan.download(ORIGIN.v4, 1).unwrap());
    gateway.wait_stat("active_streams", 0);
    gateway.wait_stat("dialers", 2);
    wait_until("descriptors to be as before", || others() <= before);
}

#[test]
fn a_thousand_nodes_are_checked_a_few_at_a_time_and_get_no_pools() {
    let lab = Lab::new();
    let silent = lab.internet.listen((PANEL.v4, NODE_PORT));
    let list = (0..1000).fold(String::new(), |mut list, index| {
        let _ = writeln!(list, "anytls://p@{}:{NODE_PORT}#n{index}", PANEL.v4);
        list
    });
    lab.write("sub.txt", list);
    let rest = "proxy-providers: {sub: {type: file, path: sub.txt}}";
    let gateway = start(&lab, &config(&[], rest));
    let checks = || {
        lab.router
            .connections_to((PANEL.v4, NODE_PORT).into())
            .len()
    };
    wait_until("checks to start", || checks() >= 6);
    for _ in 0..10 {
        assert!(checks() <= 12);
        sleep(Duration::from_millis(100));
    }
    drop(silent);
    wait_within(patience() * 2, "every node to be checked", || {
        overview(&gateway)["nodes"][999]["alive"] == json!(false)
    });
    assert_eq!(gateway.stat("dialers"), 0);

    let server = lab.server();
    lab.write("sub.txt", links(&server, 3));
    wait_within(patience() * 2, "the file to be read again", || {
        gateway.log().contains("now has 3 nodes")
    });
    assert!(goes_through(&lab, &server));
}

#[test]
fn a_kill_while_saving_loses_neither_the_list_nor_the_selection() {
    let lab = Lab::new();
    let (server, panel) = (lab.server(), Panel::start(&lab));
    let lists = [links(&server, 200), links(&server, 201)];
    lab.write("sub.txt", &lists[0]);
    let yaml = format!(
        "mixed-port: 7890\nproxy-groups: [{{name: g, type: select, use: [sub]}}]\n{}",
        provider("interval: 0")
    );
    start(&lab, &yaml)
        .cli(&["nodes", "select", "g", "n1"])
        .unwrap();
    for round in 0..12 {
        let gateway = start(&lab, &yaml);
        let group = &overview(&gateway)["groups"][0];
        assert!(
            group["now"] == "n1" || group["now"] == "n2",
            "{}",
            group["now"]
        );
        assert!(lists.contains(&fs::read_to_string(lab.dir().join("sub.txt")).unwrap()));
        assert!(group["members"].as_array().unwrap().len() >= 200);

        let saving = lab.dir().join(["sub.txt.new", "state.json.new"][round % 2]);
        let _ = fs::remove_file(&saving);
        thread::scope(|scope| {
            scope.spawn(|| {
                let save = |turn: &usize| {
                    panel.serve("200 OK", &lists[turn % 2]);
                    let select = ["nodes", "select", "g", ["n1", "n2"][turn % 2]];
                    gateway
                        .cli(&["nodes", "update"])
                        .and(gateway.cli(&select))
                        .is_ok()
                };
                (0..2000).take_while(save).count()
            });
            let deadline = std::time::Instant::now() + patience() * 3;
            while !saving.exists() && std::time::Instant::now() < deadline {
                thread::yield_now();
            }
            gateway.kill();
            assert!(std::time::Instant::now() < deadline, "no save was seen");
        });
    }
}
