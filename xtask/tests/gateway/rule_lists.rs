//! Rule providers that change while the gateway runs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use xtask::lab::*;

use crate::rules::with_rules;
use crate::support::*;

const LIST_SERVER: Dual = far(80);

fn yaml(server: &Server, source: &str) -> String {
    let providers = format!("rule-providers: {{near: {{behavior: ipcidr, {source}}}}}");
    with_rules(server, &["RULE-SET,near,DIRECT".into()], &providers)
}

fn url(more: &str) -> String {
    let url = format!("http://{}:8080/token-hunter2", LIST_SERVER.v4);
    format!("type: http, url: '{url}', path: lists/near.txt, {more}")
}

/// Answers the next request, and returns the way that it came.
fn serve(listener: &TcpListener, status: &str, body: &str) -> Route {
    let mut stream = accept(listener);
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    assert!(lines.take_while(|line| !line.is_empty()).count() > 1);
    let route = Route::of(stream.peer_addr().unwrap().ip());
    let length = body.len();
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{body}"
    )
    .unwrap();
    route
}

fn routes(lab: &Lab) -> [Route; 2] {
    [ORIGIN.v4, ORIGIN_B.v4].map(|origin| lab.lan.route(origin).unwrap())
}

#[test]
fn a_list_is_refreshed_and_only_ever_by_a_good_one() {
    let lab = Lab::new();
    let server = lab.server();
    let listener = lab.internet.listen((LIST_SERVER.v4, 8080));
    let gateway = lab.gateway(&yaml(&server, &url("interval: 1")));
    gateway.wait_log("match nothing until they have been downloaded: `near`");
    assert_eq!(routes(&lab), [Route::Tunnel; 2]);

    let first = "\u{feff}payload:\r\n  - '203.0.113.10/32'\r\n  - oops\r\n";
    assert_eq!(serve(&listener, "200 OK", first), Route::Tunnel);
    gateway.wait_log("`near` is updated");
    gateway.wait_log("skipped 1 of 2 entries, the first on line 3");
    assert_eq!(routes(&lab), [Route::Direct, Route::Tunnel]);

    for (status, body, complaint) in [
        ("200 OK", "<html>203.0.113.11</html>", "web page"),
        ("200 OK", "", "no entries"),
        ("503 Busy", "203.0.113.11", "503"),
    ] {
        serve(&listener, status, body);
        gateway.wait_log(complaint);
        let copy = fs::read_to_string(lab.dir().join("lists/near.txt"));
        assert_eq!(copy.unwrap(), first);
        assert_eq!(routes(&lab), [Route::Direct, Route::Tunnel]);
    }

    serve(&listener, "200 OK", "203.0.113.11\n");
    wait_until("the new list", || {
        routes(&lab) == [Route::Tunnel, Route::Direct]
    });
    assert!(!gateway.log().contains("hunter2"));
}

#[test]
fn the_last_good_copy_serves_from_the_start_with_no_server() {
    let lab = Lab::new();
    let server = lab.server();
    let listener = lab.internet.listen((LIST_SERVER.v4, 8080));
    let yaml = yaml(&server, &url("proxy: DIRECT"));
    fs::create_dir(lab.dir().join("lists")).unwrap();
    lab.write("lists/near.txt", "<html>");
    let gateway = lab.gateway(&yaml);
    assert_eq!(serve(&listener, "200 OK", "203.0.113.10"), Route::Router);
    gateway.wait_log("`near` is updated");
    gateway.stop();

    drop(listener);
    let gateway = lab.gateway(&yaml);
    assert_eq!(routes(&lab), [Route::Direct, Route::Tunnel]);
    assert_eq!(gateway.log_lines("rule provider"), [""; 0]);
}

#[test]
fn a_file_with_an_interval_is_read_again_when_it_changes() {
    let lab = Lab::new();
    let server = lab.server();
    lab.write("near.txt", "203.0.113.10");
    let gateway = lab.gateway(&yaml(&server, "type: file, path: near.txt, interval: 1"));
    assert_eq!(routes(&lab), [Route::Direct, Route::Tunnel]);
    let replace = |content| {
        fs::rename(lab.write("next.txt", content), lab.dir().join("near.txt")).unwrap();
    };

    replace("<html>");
    gateway.wait_log("the old rule lists stay in use");
    assert_eq!(routes(&lab), [Route::Direct, Route::Tunnel]);
    replace("203.0.113.11");
    gateway.wait_log("`near` is updated");
    assert_eq!(routes(&lab), [Route::Tunnel, Route::Direct]);
}
