use std::path::Path;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};

use super::collector::{MAX_NAME, MAX_NODES, MAX_SPARES, too_many_entries};
use super::*;
use crate::config::{self, Error, NodeDefaults};
use crate::net::tls::{Browser, EchSource, RealityKey, Trust};

const LINKS: &str = include_str!("samples/links.txt");
const CLASH: &str = include_str!("samples/clash.yaml");
const SING_BOX: &str = include_str!("samples/sing-box.json");

fn parse(text: impl AsRef<[u8]>) -> Result<NodeList, Error> {
    Preparation::default().parse(text.as_ref())
}

fn prepared(keys: &str, text: &str) -> Result<NodeList, Error> {
    let file = format!("mixed-port: 1\nproxy-providers: {{p: {{type: file, path: x, {keys}}}}}");
    config::parse(&file, Path::new(""))?.config.providers[0]
        .preparation
        .parse(text.as_bytes())
}

fn names(list: &NodeList) -> Vec<&str> {
    list.nodes.iter().map(|node| &*node.name).collect()
}

#[test]
fn every_format_gives_the_same_nodes_and_counts_the_rest() {
    let expected = parse(LINKS).unwrap();
    assert_eq!(names(&expected), ["🇯🇵 東京", "v6"]);
    let passwords: Vec<_> = expected
        .nodes
        .iter()
        .map(|it| it.password.expose())
        .collect();
    assert_eq!(passwords, ["p@ss", "007"]);

    let standard = BASE64_STANDARD.encode(LINKS);
    let wrapped = standard
        .as_bytes()
        .chunks(76)
        .collect::<Vec<_>>()
        .join(&b"\r\n"[..]);
    let by_line: Vec<_> = LINKS
        .lines()
        .map(|line| BASE64_STANDARD.encode(line))
        .collect();
    for text in [
        LINKS.replace('\n', "\r\n"),
        format!("\u{feff}STATUS=fine\n\n# remark\n{LINKS}"),
        standard,
        String::from_utf8(wrapped).unwrap(),
        by_line.join("\n"),
        BASE64_URL_SAFE_NO_PAD.encode(LINKS),
        CLASH.into(),
        CLASH.replace('\n', "\r\n"),
        CLASH.replace("\n  ", "\n"),
        BASE64_STANDARD.encode(CLASH),
        CLASH.replace('\n', "\r"),
        SING_BOX.into(),
        format!(
            "// \"東\n{}",
            SING_BOX.replace(r#""direct"}"#, r#""direct", "x": "\"//,]",}, /* ] */"#)
        ),
    ] {
        let list = parse(&text).unwrap_or_else(|error| panic!("{error}: {text}"));
        assert_eq!(list.nodes, expected.nodes, "{text}");
        let skipped = list.describe_skipped().unwrap();
        assert_eq!(skipped.matches("1 (").count(), 3, "{skipped}");
        assert!(
            skipped.contains("REALITY") && skipped.contains("port: expected"),
            "{skipped}"
        );
        assert!(!skipped.contains("hunter2"));
    }
}

#[test]
fn an_entry_that_is_not_even_yaml_costs_only_itself() {
    for damaged in ["x\n\t, y: {", "@hunter2", "*hunter2", "\"hunter2"] {
        let list = parse(CLASH.replacen("hunter2", damaged, 1)).unwrap();
        assert_eq!(names(&list), ["🇯🇵 東京", "v6"]);
        assert_eq!(list.skipped.len(), 3);
    }
}

#[test]
fn anchors_flow_style_and_json_are_clash_files_too() {
    for text in [
        "x: &x {type: anytls, port: 1, password: p}\nproxies:\n  - {<<: *x, name: a, server: h}\n",
        "proxies: [\n  {name: a, type: anytls, server: h, port: 1, password: p}\n]",
        r#"{"proxies": [{"name": "a", "type": "anytls", "server": "h", "port": 1, "password": "p"}]}"#,
    ] {
        assert_eq!(names(&parse(text).unwrap()), ["a"]);
    }
}

#[test]
fn what_is_no_list_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "empty"),
        ("proxies: []", "empty"),
        ("\n<!DOCTYPE html><a href=anytls://p@h>", "web page"),
        (r#"{"message": "token hunter2 is invalid"}"#, "no `proxies`"),
        (r#"{"outbounds": "hunter2"}"#, "not valid sing-box JSON"),
        ("token hunter2 has expired!", "neither"),
        ("vmess://hunter2", "no usable node: skipped 1"),
    ] {
        let message = parse(text).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn a_provider_has_no_say_about_files_or_the_router() {
    let node = "type: anytls, server: h, port: 1, password: p";
    let list = parse(format!(
        "proxies:\n- {{name: a, {node}, ca-file: ca.pem}}\n\
         - {{name: \"b\\e[2J{}\", {node}, routing-mark: 5, interface-name: lo, max-sessions: 9999, min-idle-session: 9999}}",
        "東".repeat(99)
    )).unwrap();
    assert!(list.skipped[0].0.contains("may not name a local file"));
    let [node] = &list.nodes[..] else {
        panic!("{list:?}")
    };
    assert!(node.name.starts_with("b [2J東") && node.name.len() <= MAX_NAME);
    assert_eq!(node.socket, NodeDefaults::default().socket);
    assert_eq!(
        (node.pool.max_sessions, node.pool.min_idle),
        (512, Some(MAX_SPARES))
    );

    let text = SING_BOX.replace(r#""alpn""#, r#""certificate_path": "ca.pem", "alpn""#);
    assert_eq!(names(&parse(text).unwrap()), ["🇯🇵 東京"]);
}

#[test]
fn filters_see_the_providers_names_and_overrides_win() {
    let text = "anytls://p@h?insecure=1&udp=0&min_idle_session=0#HK-1\nanytls://p@h#HK-expired\nanytls://p@h#US-1";
    let list = prepared(
        r"filter: ^HK, exclude-filter: expired, override: {udp: true, skip-cert-verify: false, routing-mark: 7,
          min-idle-session: 2, additional-prefix: 'A ', proxy-name: [{pattern: '-(\d)', target: ' no. $1'}]}",
        text,
    ).unwrap();
    assert_eq!(names(&list), ["A HK no. 1"]);
    let node = &list.nodes[0];
    assert!(node.udp && node.tls.trust == Trust::SystemRoots && list.warnings.lines().is_empty());
    assert_eq!(
        (node.socket.routing_mark.map(u32::from), node.pool.min_idle),
        (Some(7), Some(2))
    );
    assert!(
        prepared("filter: JP", text)
            .unwrap_err()
            .cause()
            .contains("none of its 3 nodes")
    );
}

#[test]
fn a_filter_that_would_backtrack_for_ever_just_works() {
    let notice = "please renew your subscription before the end of the month to keep your nodes!";
    let text = format!("anytls://p@h#{notice}\nanytls://p@h#fast HK");
    let list = prepared(r"filter: '^(\w+\s?)*HK$'", &text).unwrap();
    assert_eq!(names(&list), ["fast HK"]);
}

#[test]
fn zero_spares_from_a_provider_mean_the_default() {
    let text = "anytls://p@h?min_idle_session=0";
    let spares = |keys| prepared(keys, text).unwrap().nodes[0].pool.min_idle;
    assert_eq!(spares(""), None);
    assert_eq!(spares("override: {min-idle-session: 0}"), Some(0));
}

#[test]
fn nested_brackets_are_refused_before_they_are_parsed() {
    let brackets = "[".repeat(200_000) + &"]".repeat(200_000);
    for text in [
        format!("proxies: {brackets}"),
        format!("proxies:\n- {brackets}"),
    ] {
        let message = parse(text).unwrap_err().to_string();
        assert!(message.contains("nested too deeply"), "{message}");
    }
}

#[test]
fn a_list_has_a_limit() {
    let list = parse("anytls://p@h\n".repeat(MAX_NODES + 2)).unwrap();
    assert_eq!((list.nodes.len(), list.skipped[0].1), (MAX_NODES, 2));
    for flood in [
        format!(r#"{{"outbounds": [{}0]}}"#, "0,".repeat(200_000)),
        format!("proxies:\n{}", "- x\n".repeat(200_000)),
    ] {
        assert_eq!(parse(flood), Err(too_many_entries()));
    }
}

#[test]
fn damaged_lists_never_panic() {
    let mut random = fastrand::Rng::with_seed(6);
    let alphabet = b"[]{}:,&*!#-'\"\n\t %@=/\xff";
    let mut refused = 0;
    for sample in [LINKS, CLASH, SING_BOX].repeat(150) {
        let mut bytes = sample.as_bytes().to_vec();
        for _ in 0..3 {
            let at = random.usize(..bytes.len());
            bytes[at] = alphabet[random.usize(..alphabet.len())];
        }
        refused += usize::from(parse(bytes).is_err());
    }
    assert!((30..300).contains(&refused), "{refused}");
}

fn from_link(query: &str) -> Result<config::Node, Error> {
    let file = format!("mixed-port: 1\nproxies: ['anytls://p@h.example:1?{query}#a']");
    Ok(config::Node::clone(
        &config::parse(&file, Path::new(""))?.config.nodes[0],
    ))
}

/// The same node from a link, from mihomo's keys and from sing-box's.
fn in_each_format(query: &str, keys: &str, tls: &str) -> config::Node {
    let clash = format!(
        "proxies: [{{name: a, type: anytls, server: h.example, port: 1, password: p, {keys}}}]"
    );
    let sing_box = format!(
        r#"{{"outbounds": [{{"type": "anytls", "tag": "a", "server": "h.example", "server_port": 1,
            "password": "p", "tls": {{"enabled": true, {tls}}}}}]}}"#
    );
    let node = from_link(query).unwrap();
    for text in [clash, sing_box] {
        assert_eq!(*parse(&text).unwrap().nodes[0], node, "{text}");
    }
    node
}

#[test]
fn every_format_has_browsers_reality_and_ech() {
    let key = BASE64_URL_SAFE_NO_PAD.encode([0xfb; 32]);
    let node = in_each_format(
        &format!("sid=0012&security=reality&fp=firefox&pbk={key}&insecure=1"),
        &format!(
            "client-fingerprint: Firefox, reality-opts: {{public-key: '{key}', short-id: 0012}}"
        ),
        &format!(
            r#""utls": {{"enabled": true, "fingerprint": "firefox"}},
            "reality": {{"enabled": true, "public_key": "{key}", "short_id": "0012"}}"#
        ),
    );
    let expected = RealityKey {
        public_key: [0xfb; 32],
        short_id: [0, 0x12, 0, 0, 0, 0, 0, 0],
    };
    assert_eq!(node.tls.trust, Trust::Reality(expected.into()));
    assert_eq!(node.browser, Some(Browser::Firefox));

    let list = [
        b"\0\x36\xfe\x0d\0\x32\0\0\x20\0\x20",
        &[0xfb; 32][..],
        b"\0\x04\0\x01\0\x01\0\x03a.b\0\0",
    ]
    .concat();
    let text = BASE64_STANDARD.encode(&list);
    let node = in_each_format(
        &format!("ech={text}"),
        &format!("ech-opts: {{enable: true, config: '{text}'}}"),
        &format!(
            r#""ech": {{"enabled": true,
                "config": ["-----BEGIN ECH CONFIGS-----", "{text}", "-----END ECH CONFIGS-----"]}}"#
        ),
    );
    assert_eq!(node.ech, Some(EchSource::List(list.into())));

    let node = in_each_format(
        "ech=keys.example%2Bhttps://dns.example/dns-query",
        "ech-opts: {enable: true, config: '', query-server-name: keys.example}",
        r#""ech": {"enabled": true, "query_server_name": "keys.example"}"#,
    );
    assert_eq!(node.ech, Some(EchSource::Dns(Some("keys.example".into()))));

    let plain = in_each_format(
        "sid=12&ech=0&fp=none",
        "ech-opts: {enable: false}, reality-opts: {public-key: '', short-id: ''}",
        r#""reality": {"short_id": "12"}, "utls": {"enabled": false, "fingerprint": "chrome"}"#,
    );
    assert_eq!(plain, from_link("security=tls").unwrap());
    assert_eq!((plain.browser, plain.ech), (None, None));

    for (query, words) in [
        (format!("pbk={key}&sid=123"), "even number"),
        (format!("pbk={key}&sid={}", "12".repeat(9)), "16 at most"),
        (format!("pbk={key}&ech=1"), "cannot use ECH"),
        ("ech=AAAA".into(), "damaged"),
    ] {
        let message = from_link(&query).unwrap_err().to_string();
        assert!(
            message.contains(words) && !message.contains(&key),
            "{message}"
        );
    }
}

#[test]
fn a_links_pin_counts_under_every_name_and_outranks_insecure() {
    let (plain, colons) = ("ab".repeat(32), ["CD"; 32].join(":"));
    for name in [
        "hpkp",
        "pcs",
        "pinSHA256",
        "pinned-peer-cert-sha256",
        "fingerprint",
        "fp",
    ] {
        let node = from_link(&format!("insecure=1&{name}={plain}~{colons}")).unwrap();
        assert_eq!(node.tls.trust, Trust::Pin([[0xab; 32], [0xcd; 32]].into()));
        assert!(name == "fp" || from_link(&format!("insecure=1&{name}=abcd")).is_err());
    }
    let node = from_link("fingerprint=chrome").unwrap();
    assert_eq!(
        (node.tls.trust, node.browser),
        (Trust::SystemRoots, Some(Browser::Chrome))
    );
}

#[test]
fn an_override_sets_the_browser_but_leaves_reality_alone() {
    let key = BASE64_URL_SAFE_NO_PAD.encode([1; 32]);
    let link = format!("anytls://p@h.example?fp=chrome&pbk={key}");
    for trust in [
        "skip-cert-verify: true".into(),
        format!("fingerprint: {}", "ab".repeat(32)),
    ] {
        let keys = format!("override: {{client-fingerprint: firefox, {trust}}}");
        let node = &prepared(&keys, &link).unwrap().nodes[0];
        assert_eq!(node.browser, Some(Browser::Firefox));
        assert!(matches!(node.tls.trust, Trust::Reality(_)));
    }
}
