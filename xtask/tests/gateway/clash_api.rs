//! The Clash API: what it does, and its shapes beside those of a running mihomo.

use std::io::{BufRead, BufReader, Write};

use serde_json::{Value, json};
use xtask::lab::*;

use crate::support::*;

/// Both programs read this, with lists beside it.
fn shared_config(lab: &Lab, server: &Server) -> Value {
    let node = |name: &str| {
        json!({
            "name": name, "type": "anytls", "server": server.address().v4, "port": NODE_PORT,
            "password": PASSWORD, "skip-cert-verify": true, "udp": true,
        })
    };
    lab.write(
        "nodes.yaml",
        json!({"proxies": [node("listed")]}).to_string(),
    );
    lab.write("list.yaml", "payload:\n  - a.test\n");
    json!({
        "external-controller": "127.0.0.1:9090",
        "lan": {"interfaces": [LAN_INTERFACE]},
        "proxies": [node("a"), node("b")],
        "proxy-providers": {"sub": {"type": "file", "path": "nodes.yaml"}},
        "rule-providers": {"list": {"type": "file", "behavior": "domain", "path": "list.yaml"}},
        "proxy-groups": [
            {"name": "pick", "type": "select", "proxies": ["a", "b", "auto", "DIRECT"]},
            {"name": "auto", "type": "fallback", "proxies": ["a"], "use": ["sub"], "url": page()},
        ],
        "rules": [
            "RULE-SET,list,b", "DOMAIN-SUFFIX,b.test,b", "SRC-IP-CIDR,192.0.2.99/32,DIRECT",
            "IP-CIDR6,2001:db8:9::/48,REJECT", "DST-PORT,25,REJECT", "NETWORK,udp,a", "MATCH,pick",
        ],
    })
}

fn page() -> String {
    format!("http://{}:{}/", ORIGIN.v4, Service::Http.port())
}

fn start() -> (Lab, Server, Gateway, Api) {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway(&shared_config(&lab, &server).to_string());
    let api = local_api(&lab);
    (lab, server, gateway, api)
}

/// Every field of ours must be one of theirs, with the same type.
#[track_caller]
fn assert_fits(ours: &Value, theirs: &Value, place: &str) {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            for (key, value) in ours {
                let other = theirs
                    .get(key)
                    .unwrap_or_else(|| panic!("mihomo has no {place}.{key}"));
                assert_fits(value, other, &format!("{place}.{key}"));
            }
        }
        (Value::Array(ours), Value::Array(theirs)) => {
            for (ours, theirs) in ours.iter().zip(theirs) {
                assert_fits(ours, theirs, &format!("{place}[]"));
            }
        }
        _ => assert!(
            std::mem::discriminant(ours) == std::mem::discriminant(theirs),
            "{place} is {ours}, but {theirs} in mihomo"
        ),
    }
}

#[test]
fn answers_have_the_shapes_of_mihomo() {
    let (lab, server, _gateway, ours) = start();
    let mut config = shared_config(&lab, &server);
    config["external-controller"] = json!("127.0.0.1:9091");
    config["mixed-port"] = json!(7890);
    let _mihomo = Peer::Mihomo.start(&lab.router, lab.dir(), &config);
    let theirs = Api::new(&lab.router, ([127, 0, 0, 1], 9091));
    let echo = format!("{}:{}", ORIGIN.v4, Service::Echo.port());
    let _their_flow = wait_for("mihomo to relay", || {
        let mut flow = lab.router.connect(([127, 0, 0, 1], 7890)).ok()?;
        write!(flow, "CONNECT {echo} HTTP/1.1\r\nHost: {echo}\r\n\r\n").ok()?;
        BufReader::new(&flow).read_line(&mut String::new()).ok()?;
        echo_on(&mut flow, 32).ok().map(|()| flow)
    });
    let _our_flow = lab.lan.echo(ORIGIN.v4).unwrap();

    let test = format!("url={}&timeout=20000", page());
    let compare = |path: &str, same: &[&str]| {
        let (ours, theirs) = (ours.json(path), theirs.json(path));
        assert_fits(&ours, &theirs, path);
        for field in same {
            let value = ours.pointer(field);
            assert!(value.is_some(), "{path} has no {field}");
            assert_eq!(value, theirs.pointer(field), "{path} {field}");
        }
    };
    compare("/version", &["/meta"]);
    compare("/configs", &["/mode", "/log-level", "/tun/enable"]);
    let flow = [
        "chains",
        "rule",
        "rulePayload",
        "upload",
        "metadata/destinationPort",
    ];
    let flow = flow.map(|field| format!("/connections/0/{field}"));
    compare("/connections", &flow.each_ref().map(String::as_str));
    compare(&format!("/proxies/a/delay?{test}"), &[]);
    compare(&format!("/group/auto/delay?{test}"), &[]);
    compare(
        &format!("/providers/proxies/sub/listed/healthcheck?{test}"),
        &[],
    );
    compare("/proxies/a", &["/name", "/type", "/udp", "/alive"]);
    compare("/proxies/pick", &["/type", "/all", "/now", "/hidden"]);
    compare(
        "/group/auto",
        &["/type", "/all", "/now", "/fixed", "/testUrl"],
    );
    compare("/proxies", &["/proxies/GLOBAL/all", "/proxies/DIRECT/type"]);
    compare(
        "/providers/proxies",
        &[
            "/providers/sub/vehicleType",
            "/providers/sub/proxies/0/name",
        ],
    );
    compare(
        "/providers/rules",
        &["/providers/list/behavior", "/providers/list/ruleCount"],
    );
    let rules =
        (0..7).flat_map(|it| ["type", "payload", "proxy"].map(|key| format!("/rules/{it}/{key}")));
    compare(
        "/rules",
        &rules
            .collect::<Vec<_>>()
            .iter()
            .map(String::as_str)
            .collect::<Vec<_>>(),
    );

    for path in ["/traffic", "/memory", "/connections"] {
        let [ours, theirs] = [&ours, &theirs].map(|api| api.websocket(path).unwrap().next());
        assert_fits(&ours.unwrap(), &theirs.unwrap(), path);
    }
    for path in ["/logs?level=info", "/logs?level=info&format=structured"] {
        let [ours, theirs] = [&ours, &theirs].map(|api| {
            let mut lines = api.websocket(path).unwrap();
            assert_eq!(api.status("PUT", "/configs", "{}"), 204);
            lines.next().unwrap()
        });
        assert_fits(&ours, &theirs, path);
    }
    for (method, path, body) in [
        ("GET", "/proxies/nothing", ""),
        ("PUT", "/proxies/pick", r#"{"name": "b"}"#),
        ("PUT", "/proxies/pick", r#"{"name": "nothing"}"#),
        ("PUT", "/proxies/pick", "{"),
        ("DELETE", "/proxies/auto", ""),
        ("PUT", "/providers/proxies/sub", ""),
        ("PUT", "/providers/proxies/nothing", ""),
        ("GET", "/providers/proxies/sub/healthcheck", ""),
        ("PUT", "/providers/rules/list", ""),
        ("PUT", "/providers/rules/nothing", ""),
        ("PATCH", "/configs", r#"{"mode": "Rule"}"#),
        ("PATCH", "/configs", r#"{"mode": "nothing"}"#),
        ("DELETE", "/connections/nothing", ""),
        ("DELETE", "/connections", ""),
    ] {
        let [ours, theirs] = [&ours, &theirs].map(|api| api.status(method, path, body));
        assert_eq!(ours, theirs, "{method} {path} {body}");
    }
}

#[test]
fn choices_steer_new_flows_and_connections_close() {
    let (lab, _server, gateway, api) = start();
    let select = |group: &str, name: &str| {
        let body = json!({"name": name}).to_string();
        assert_eq!(api.status("PUT", &format!("/proxies/{group}"), &body), 204);
    };
    let set_mode = |mode: &str| {
        let body = json!({"mode": mode}).to_string();
        assert_eq!(api.status("PATCH", "/configs", &body), 204);
    };
    let mut first = lab.lan.echo(ORIGIN.v4).unwrap();
    select("pick", "b");
    let mut second = lab.lan.echo(ORIGIN.v4).unwrap();
    set_mode("global");
    select("GLOBAL", "auto");
    let mut third = lab.lan.echo(ORIGIN.v4).unwrap();

    let listed = &api.json("/connections")["connections"];
    let chains = [0, 1, 2].map(|index| &listed[index]["chains"]);
    assert_eq!(
        json!(chains),
        json!([["a", "pick"], ["b", "pick"], ["a", "auto"]])
    );
    let path = format!("/connections/{}", listed[0]["id"].as_str().unwrap());
    assert_eq!(api.status("DELETE", &path, ""), 204);
    assert_reset(&mut first);
    echo_on(&mut second, 10).unwrap();
    assert_eq!(api.status("DELETE", "/connections", ""), 204);
    assert_reset(&mut second);
    assert_reset(&mut third);

    set_mode("direct");
    assert_eq!(lab.lan.route(ORIGIN.v4).unwrap(), Route::Direct);
    assert_eq!(
        api.status("PATCH", "/configs", r#"{"mode": "rule", "port": 1}"#),
        400
    );
    assert_eq!(gateway.status()["mode"], "direct");
    std::fs::write(gateway.config_path(), "proxies: 1").unwrap();
    assert_eq!(api.status("PUT", "/configs", ""), 400);
}

#[test]
fn feeds_follow_the_traffic_and_the_log() {
    let (lab, _server, gateway, api) = start();
    let mut flow = lab.lan.echo(ORIGIN.v4).unwrap();
    let mut traffic = api.websocket("/traffic").unwrap().take(30);
    assert!(traffic.any(|it| {
        echo_on(&mut flow, 50_000).unwrap();
        it["down"].as_u64() > Some(10_000) && it["downTotal"].as_u64() > Some(50_000)
    }));

    let mut logs = api.websocket("/logs?level=debug").unwrap();
    abort(flow);
    let about_flow = format!("-> {}:{}", ORIGIN.v4, Service::Echo.port());
    assert!(logs.any(|line| line["type"] == "debug" && line.to_string().contains(&about_flow)));
    assert!(!gateway.log().contains("DEBUG"));

    let mut plain = lab.router.connect(([127, 0, 0, 1], 9090)).unwrap();
    plain.write_all(b"GET /memory HTTP/1.0\r\n\r\n").unwrap();
    let lines = BufReader::new(plain).lines().map(Result::unwrap).take(30);
    assert_eq!(
        lines.filter(|line| line.contains("inuse")).take(2).count(),
        2
    );
}
