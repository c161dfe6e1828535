//! `mixed-port`, with curl as its client.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use xtask::lab::*;

use crate::support::*;

const PROXY: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7890);
const KINDS: [&str; 4] = [
    "-x socks5://",
    "-x socks5h://",
    "-x http://",
    "-p -x http://",
];

fn yaml(server: &Server, more: &str) -> String {
    format!(
        "mixed-port: {}\nproxies: [{}]\n{more}\n",
        PROXY.1,
        server.node()
    )
}

/// The way that each request to the origins took. `proxy` starts with one of [`KINDS`].
fn curl(host: &Host, proxy: &str, origins: &[&str]) -> Result<Vec<Route>> {
    let urls: Vec<_> = origins
        .iter()
        .map(|it| format!("http://{it}:{}/", Service::Http.port()))
        .collect();
    let script = format!(
        "curl -fsS -m {} --noproxy '' {proxy}:{} {}",
        patience().as_secs(),
        PROXY.1,
        urls.join(" ")
    );
    let route = |line: &str| Ok(Route::of(line.trim_start_matches("hello, ").parse()?));
    host.try_sh(&script)?.lines().map(route).collect()
}

#[test]
fn curl_follows_the_rules_through_every_kind_of_proxy() {
    let lab = Lab::new();
    let server = lab.server();
    let rules = "rules: ['DOMAIN,ads.test,REJECT', 'IP-CIDR,203.0.113.11/32,DIRECT,no-resolve', 'MATCH,node']";
    let _gateway = lab.gateway(&yaml(&server, rules));
    for kind in KINDS {
        let proxy = format!("{kind}127.0.0.1");
        let routes = curl(
            &lab.router,
            &proxy,
            &["203.0.113.10", "203.0.113.11", "[2001:db8:f::a]"],
        );
        assert_eq!(
            routes.unwrap(),
            [Route::Tunnel, Route::Router, Route::Tunnel],
            "{kind}"
        );
    }
    for kind in &KINDS[1..] {
        let proxy = format!("{kind}127.0.0.1");
        assert_eq!(
            curl(&lab.router, &proxy, &["Site.test"]).unwrap(),
            [Route::Tunnel]
        );
        assert!(curl(&lab.router, &proxy, &["ads.test"]).is_err());
    }
    assert_eq!(
        server
            .targets()
            .iter()
            .filter(|it| it.starts_with("site.test:"))
            .count(),
        3
    );
    assert!(lab.lan.connect((ROUTER.v4, PROXY.1)).is_err());
}

#[test]
fn a_reload_opens_it_to_the_lan_behind_a_password() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&yaml(&server, ""));
    let open = "allow-lan: true\nauthentication: ['me:s3:cret']\nskip-auth-prefixes: [127.0.0.1]\n";
    assert_eq!(
        gateway.reload(&yaml(&server, open)).unwrap().trim(),
        "reloaded"
    );
    let works = |host, proxy: String| curl(host, &proxy, &["203.0.113.10"]).is_ok();
    for kind in KINDS {
        assert!(
            works(&lab.lan, format!("{kind}me:s3%3Acret@{}", ROUTER.v4)),
            "{kind}"
        );
        assert!(
            !works(&lab.lan, format!("{kind}me:s3@{}", ROUTER.v4)),
            "{kind}"
        );
        assert!(!works(&lab.lan, format!("{kind}{}", ROUTER.v4)), "{kind}");
        assert!(works(&lab.router, format!("{kind}127.0.0.1")), "{kind}");
    }
    gateway
        .reload(&yaml(
            &server,
            &format!("{open}lan-disallowed-ips: [{}]", CLIENT.v4),
        ))
        .unwrap();
    assert!(!works(
        &lab.lan,
        format!("-x http://me:s3%3Acret@{}", ROUTER.v4)
    ));
    assert!(works(
        &lab.lan,
        format!("-x http://me:s3%3Acret@[{}]", ROUTER.v6)
    ));
    assert!(!gateway.log().contains("cret"));
}

#[test]
fn an_origin_gets_the_request_but_nothing_that_was_for_the_proxy() {
    let lab = Lab::new();
    let server = lab.server();
    let _gateway = lab.gateway(&yaml(&server, "authentication: ['me:pw']"));
    let listener = lab.internet.listen((ORIGIN.v4, 8080));
    let mut client = lab.router.connect(PROXY).unwrap();
    let head = "Host: other\r\nProxy-Authorization: Basic bWU6cHc=\r\nProxy-Connection: keep-alive\r\nX-odd: 1\r\nContent-Length: 4";
    write!(
        client,
        "POST http://{}:8080/a?b HTTP/1.1\r\n{head}\r\n\r\nbody",
        ORIGIN.v4
    )
    .unwrap();
    let mut origin = accept(&listener);
    let request = read_through(&mut origin, "body");
    assert!(
        request.starts_with("POST /a?b HTTP/1.1\r\nHost: 203.0.113.10:8080\r\n"),
        "{request}"
    );
    assert!(
        request.contains("X-odd: 1") && !request.contains("Proxy"),
        "{request}"
    );
    origin
        .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone")
        .unwrap();
    read_through(&mut client, "done");

    // The same connection goes on, with bytes sent ahead of the tunnel's answer.
    let port = Service::Echo.port();
    write!(
        client,
        "CONNECT {}:{port} HTTP/1.1\r\nProxy-Authorization: Basic bWU6cHc=\r\n\r\nearly",
        ORIGIN.v4
    )
    .unwrap();
    assert!(read_through(&mut client, "\r\n\r\nearly").starts_with("HTTP/1.1 200"));
}

fn read_through(stream: &mut impl Read, ending: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(ending) {
        let mut byte = [0];
        stream
            .read_exact(&mut byte)
            .unwrap_or_else(|error| panic!("{error} after {text:?}"));
        text.push(byte[0].into());
    }
    text
}

#[test]
fn socks_udp_works_until_its_connection_closes() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&yaml(
        &server,
        "rules: ['IP-CIDR,203.0.113.11/32,DIRECT', 'MATCH,node']",
    ));
    let mut control = lab.router.connect(PROXY).unwrap();
    control
        .write_all(&[5, 1, 0, 5, 3, 0, 1, 0, 0, 0, 0, 0, 0])
        .unwrap();
    let mut answer = [0; 12];
    control.read_exact(&mut answer).unwrap();
    assert_eq!(answer[..10], [5, 0, 5, 0, 0, 1, 127, 0, 0, 1]);
    let relay = SocketAddr::new(
        IpAddr::V4(PROXY.0),
        u16::from_be_bytes([answer[10], answer[11]]),
    );

    let socket = lab.router.bind_udp((PROXY.0, 0));
    for (host, route) in [(10, Route::Tunnel), (11, Route::Router)] {
        let header = [
            &[0, 0, 0, 1, 203, 0, 113, host][..],
            &Service::Peer.port().to_be_bytes(),
        ]
        .concat();
        socket.send_to(&header[..6], relay).unwrap();
        socket
            .send_to(&[&header[..], b"who am I?"].concat(), relay)
            .unwrap();
        let mut reply = [0; 100];
        let length = socket.recv(&mut reply).unwrap();
        let seen = str::from_utf8(reply[..length].strip_prefix(&header[..]).unwrap()).unwrap();
        assert_eq!(
            Route::of(seen.trim().parse::<SocketAddr>().unwrap().ip()),
            route
        );
    }
    assert_eq!(gateway.stat("udp_dropped"), 2);
    drop(control);
    gateway.wait_stat("udp_flows", 0);
}

#[test]
fn it_runs_without_root_and_its_user_can_steer_it() {
    let lab = Lab::new();
    let server = lab.server();
    // The build folder may be closed to other users.
    let binary = lab.dir().join("gateway");
    lab.router.sh(&format!(
        "cp {} {}",
        gateway_binary().display(),
        binary.display()
    ));
    std::fs::set_permissions(lab.dir(), PermissionsExt::from_mode(0o777)).unwrap();
    let config = lab.write(
        "config.yaml",
        yaml(
            &server,
            "proxy-groups: [{name: g, type: select, proxies: [node, DIRECT]}]",
        ),
    );
    let as_nobody = |args: &[&str]| {
        let mut command = lab.router.command("setpriv");
        command
            .args([
                "--reuid=65534",
                "--regid=65534",
                "--clear-groups",
                "--pdeathsig=KILL",
            ])
            .arg(&binary)
            .args(args);
        command
            .env_remove("XDG_RUNTIME_DIR")
            .env_remove("ANYTLS_GATEWAY_SOCKET")
            .env("TMPDIR", lab.dir());
        command
    };
    let gateway = Process::spawn(as_nobody(&["run", "-c", config.to_str().unwrap()]));
    gateway.wait_log("gateway is ready");
    let route = || curl(&lab.router, "-x socks5://127.0.0.1", &["203.0.113.10"]).unwrap();
    assert_eq!(route(), [Route::Tunnel]);
    for args in [
        &["status"][..],
        &["reload"],
        &["nodes", "select", "g", "DIRECT"],
    ] {
        xtask::shell::read(&mut as_nobody(args)).unwrap();
    }
    assert_eq!(route(), [Route::Router]);
    assert!(gateway.stop().success());
    assert_eq!(gateway.log_lines("WARN"), [""; 0]);
}

#[test]
fn only_the_router_itself_reaches_its_loopback_through_the_port() {
    let lab = Lab::new();
    let more = "allow-lan: true\nexternal-controller: 127.0.0.1:9090\nrules: ['MATCH,DIRECT']";
    let _gateway = lab.gateway(&yaml(&lab.server(), more));
    for host in ["127.0.0.1", "localhost"] {
        let ask = |from: &Host, proxy: IpAddr| {
            let (limit, port) = (patience().as_secs(), PROXY.1);
            from.try_sh(&format!("curl -fsS -m {limit} --noproxy '' -x socks5h://{proxy}:{port} http://{host}:9090/version"))
        };
        ask(&lab.router, PROXY.0.into()).unwrap();
        ask(&lab.lan, ROUTER.v4).unwrap_err();
    }
}

#[test]
fn a_whole_https_url_is_fetched_over_tls_as_openwrts_wget_expects() {
    let lab = Lab::new();
    let server = lab.server();
    let site = lab.website(&ORIGIN.v4.to_string(), ORIGIN);
    site.put("index", "packages");
    let trust =
        |command: &mut std::process::Command| _ = command.env("SSL_CERT_FILE", lab.ca.path());
    let _gateway = lab.spawn_gateway(&yaml(&server, ""), trust).ready();
    let get = |host: String| {
        let mut stream = lab.router.connect(PROXY).unwrap();
        write!(
            stream,
            "GET https://{host}/index HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n"
        )
        .unwrap();
        std::io::read_to_string(stream).unwrap()
    };
    let page = get(ORIGIN.v4.to_string());
    assert!(
        page.starts_with("HTTP/1.1 200") && page.ends_with("packages"),
        "{page}"
    );
    // The certificate is not for this address.
    assert!(get(format!("[{}]", ORIGIN.v6)).starts_with("HTTP/1.1 502"));
    assert_eq!(site.routes("index"), [Route::Tunnel]);
}
