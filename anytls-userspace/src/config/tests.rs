use std::fmt::Write as _;
use std::fs;
use std::path::Path;

use super::reader::Document;
use super::*;
use crate::net::tls::Trust;

const LAN: &str = "lan: {interfaces: [br-lan]}\n";
const NODE: &str = "proxies:\n  - name: a\n    server: a.example\n    port: 443\n";

fn loaded(text: &str) -> Loaded {
    parse(text, Path::new("")).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

fn failure(text: &str) -> String {
    parse(text, Path::new("")).expect_err(text).to_string()
}

/// A complete file of six lines, and then `more`.
fn file(more: &str) -> String {
    format!("{LAN}{NODE}    password: hunter2\n{more}")
}

fn link(link: &str) -> Node {
    let text = format!("{LAN}proxies:\n  - {link}\n");
    loaded(&text).config.nodes.remove(0)
}

#[test]
fn every_example_loads_without_warnings() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs");
    let mut count = 0;
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|ending| ending == "yaml") {
            let loaded = load(&path).unwrap_or_else(|error| panic!("{error}"));
            assert_eq!(loaded.warnings, [""; 0], "{}", path.display());
            count += 1;
        }
    }
    assert!(count >= 2);
}

#[test]
fn a_minimal_file_gets_the_defaults() {
    let config = loaded(&file("")).config;
    let node = &config.nodes[0];
    assert!(node.udp && node.client_metadata.starts_with("anytls-gateway/"));
    assert_eq!(node.tls.server_name.to_str(), "a.example");
    assert_eq!(node.tls.trust, Trust::SystemRoots);
    assert_eq!(config.udp_timeout.as_secs(), 300);
    assert_eq!(config.rules.list.len(), 1);
    assert_eq!(config.rules.list[0].target, Target::Proxy("a".into()));
}

#[test]
fn passwords_are_kept_as_typed() {
    let long = "9".repeat(50);
    for typed in [
        "007", "1e5", "0x10", "true", "1.50", "+1", "1_0", "null", "~", ".inf", &long,
    ] {
        for text in [
            format!("{LAN}{NODE}    password: {typed}\n"),
            format!("{LAN}{NODE}    password: !<str> {typed}\n"),
            format!("x-p: &p {typed}\n{LAN}{NODE}    password: *p\n"),
            format!("x-p: &p {{password: {typed}, port: 1}}\n{LAN}{NODE}    <<: [*p]\n"),
        ] {
            let node = loaded(&text).config.nodes.remove(0);
            assert_eq!((node.password.expose(), node.port), (typed, 443));
        }
    }
}

#[test]
fn an_untidy_file_reads_like_a_clean_one() {
    let clean = file("\nrules:\n  - IP-CIDR,203.0.113.9/24,DIRECT\n  - MATCH,a\n");
    let untidy = "\u{feff}---\r\nlan:\r\n  interfaces: br-lan\r\nlog-level:\r\nproxies:\r\n  - \r\n  \
        - {name: a, type: AnyTLS, server: a.example, port: '443', password: \"hunter2\", sni: ''}\r\n\
        rules:\r\n  - ip-cidr , 203.0.113.9/24 , direct\r\n  - match, a\r\n";
    let expected = loaded(&clean).config;
    assert_eq!(loaded(untidy).config, expected);

    let saved = tempfile::NamedTempFile::new().unwrap();
    let utf16: Vec<u8> = untidy.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&saved, utf16).unwrap();
    assert_eq!(load(saved.path()).unwrap().config, expected);
}

#[test]
fn nodes_override_top_level_defaults() {
    let text = file(
        "    max-sessions: 3\n    routing-mark: 0\n  - anytls://p@b.example\nmax-sessions: 9\n\
         min-idle-session: 5\nrouting-mark: 0x100\nidle-session-timeout: 1m30s\ndisable-reuse: yes\n",
    );
    let nodes = loaded(&text).config.nodes;
    let summary = |node: &Node| {
        let mark = node.socket.routing_mark.map(u32::from);
        (node.pool.max_sessions, node.pool.min_idle, mark)
    };
    assert_eq!(summary(&nodes[0]), (3, Some(3), None));
    assert_eq!(summary(&nodes[1]), (9, Some(5), Some(256)));
    assert_eq!(nodes[1].pool.idle_timeout.as_secs(), 90);
    assert!(!nodes[0].pool.reuse);
}

#[test]
fn links_in_the_wild() {
    let node = link(
        "anytls://p%40ss+%2F@[2001:db8::1]?peer=x.example&allowInsecure=1&alpn=h2%2Chttp/1.1\
         &type=tcp&headerType=none&security=tls&idle_session_timeout=45s&group=x#%E6%9D%B1%20a",
    );
    assert_eq!((&*node.name, node.password.expose()), ("東 a", "p@ss+/"));
    assert_eq!((&*node.server, node.port), ("2001:db8::1", 443));
    assert_eq!(node.tls.server_name.to_str(), "x.example");
    assert_eq!(node.tls.alpn, ["h2", "http/1.1"]);
    assert_eq!(node.tls.trust, Trust::Anything);
    assert_eq!(node.pool.idle_timeout.as_secs(), 45);

    let pin = "aB:".repeat(32);
    let node = link(&format!(
        "ANYTLS://u:a/b@c@h.example:8443/?peer=no.example&sni=yes.example&hpkp={pin}&insecure=1"
    ));
    assert_eq!(&*node.name, "h.example:8443");
    assert_eq!(node.password.expose(), "u:a/b@c");
    assert_eq!(node.tls.server_name.to_str(), "yes.example");
    assert_eq!(node.tls.trust, Trust::Pin([0xab; 32]));
}

#[test]
fn errors_give_the_place_and_the_fix_but_no_password() {
    #[rustfmt::skip]
    let cases = [
        ("    snii: x\n", "line 7: proxies[1]: unknown key `snii`; did you mean `sni`?"),
        ("    udp: maybe\n", "line 7: proxies[1].udp: expected `true` or `false`"),
        ("    port: 1\n", "line 7: proxies[1]: `port` appears twice"),
        ("    fingerprint: chrome\n", "belongs in `client-fingerprint`"),
        ("    ca-file: /nonexistent\n", "line 7: proxies[1].ca-file: `/nonexistent`: cannot read"),
        ("    reality-opts: {public-key: x}\n", "REALITY is not supported"),
        ("rule: []\n", "line 7: unknown key `rule`; did you mean `rules`?"),
        ("on-failure: blok\n", "did you mean `block`?"),
        ("rules:\n\t- MATCH,a\n", "line 8: the line is indented with a tab"),
        ("```\n", "line 7: the line is a Markdown code fence"),
        ("mode:\u{a0}rule\nrules: []\n", "look-alike of a space"),
        ("rules:\n  - MATCH，a\n", "use plain ASCII commas"),
        ("rules:\n  - MATCH,b\n", "line 8: rules[1]: `MATCH,b`: no node or group is named `b`"),
        ("rules:\n  - anytls://hunter2@h\n", "line 8: rules[1]: `anytls://...`"),
        ("  - anytls://hunter2@h.example#a\n", "line 7: proxies[2]: two nodes are named `a`"),
        ("  - anytls://hunter2@h.example:99999\n", "line 7: proxies[2]: the link's port: expected"),
        ("  - anytls://hunter2#x@h.example\n", "write `#` as %23"),
        ("  - anytls://hunter2@2001:db8::1\n", "square brackets"),
        ("  - anytls://hunter2@h.example?security=reality\n", "REALITY"),
        ("  - trojan://hunter2@h.example\n", "another protocol"),
        ("  - {server: h, port: 1, pasword: hunter2}\n", "did you mean `password`?"),
        ("  - {server: h, port: 1, password: x,hunter2}\n", "quote values that hold a comma"),
        ("  - {server: h, port: 1, password: *hunter2}\n", "line 7: a value starts with `*`"),
        ("  - {server: h, port: 1, password: !hunter2 }\n", "line 7: a value starts with `!`"),
        ("  - {server: h, port: 1, password: &hunter2 }\n", "password: is empty"),
        ("  - {server: h, port: 1, password: !!int hunter2}\n", "line 7"),
        ("  - {server: h, port: 1, password: @hunter2}\n", "single quotes"),
    ];
    for (more, expected) in cases {
        let message = failure(&file(more));
        assert!(message.contains(expected), "{more}: {message}");
        assert!(!message.contains("hunter2"), "{message}");
    }
    assert!(failure(&format!("{LAN}proxies:\n")).starts_with("no node is configured yet"));
    assert!(failure("").starts_with("no node is configured yet"));
}

#[test]
fn doubtful_settings_give_one_warning_each() {
    let text = file(
        "    skip-cert-verify: true\n  - anytls://p@b.example?insecure=1&fp=chrome#b\n\
         colour: blue\nrules: ['IP-CIDR,203.0.113.0/24,a']\n",
    );
    let Loaded { config, warnings } = loaded(&text);
    assert_eq!(warnings.len(), 4, "{warnings:?}");
    assert!(warnings[1].ends_with("`colour`"));
    assert!(warnings[2].contains("skip-cert-verify") && warnings[2].ends_with("`a`, `b`"));
    assert!(warnings[0].contains("client-fingerprint"));
    assert!(warnings[3].contains("MATCH"));
    assert_eq!(config.rules.list[1].target, Target::Direct);
}

#[test]
fn a_ca_file_is_found_beside_the_config_but_not_for_a_subscription() {
    let folder = tempfile::tempdir().unwrap();
    let issued = rcgen::generate_simple_self_signed(["a.example".into()]).unwrap();
    fs::write(folder.path().join("ca.pem"), issued.cert.pem()).unwrap();
    let text = file("    ca-file: ca.pem\n");
    let node = parse(&text, folder.path()).unwrap().config.nodes.remove(0);
    let expected = Trust::Roots([issued.cert.der().clone()].into());
    assert_eq!(node.tls.trust, expected);

    let document = Document::parse("{server: h, port: 1, password: p, ca-file: ca.pem}").unwrap();
    let mut reader = NodeReader {
        defaults: &NodeDefaults::default(),
        origin: Origin::Downloaded,
        warnings: &mut Warnings::default(),
    };
    let error = reader.entry(document.root()).unwrap_err();
    assert!(error.cause().contains("may not name a local file"));
}

#[test]
fn oversized_and_explosive_files_are_refused() {
    let mut bomb = String::from("a0: &a0 [x, x, x, x, x, x, x, x, x]\n");
    for level in 1..12 {
        let aliases = format!("*a{}, ", level - 1).repeat(9);
        writeln!(bomb, "a{level}: &a{level} [{aliases}]").unwrap();
    }
    assert!(failure(&bomb).contains("aliases"));
    let wide = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 16), "*a,".repeat(999));
    assert!(failure(&wide).contains("aliases"));
    assert!(failure("a: &a [*a]").contains("nested too deeply"));
    assert!(failure(&"[".repeat(100_000)).contains("nested too deeply"));
    assert!(failure(&"#".repeat(5 << 20)).contains("larger than 4 MiB"));
    let endless = load(Path::new("/dev/zero")).unwrap_err().to_string();
    assert_eq!(endless, "/dev/zero: the file is larger than 4 MiB");
}

#[test]
fn damaged_files_never_panic() {
    let sample = include_str!("../../../configs/nodes.yaml");
    let alphabet: Vec<_> = "[]{}:,&*!#-'\"\n\t %@é<".chars().collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..400 {
        let mut text: Vec<_> = sample.chars().collect();
        for _ in 0..3 {
            let at = random.usize(..text.len());
            text[at] = alphabet[random.usize(..alphabet.len())];
        }
        refused += usize::from(parse(&String::from_iter(text), Path::new("")).is_err());
    }
    assert!((50..400).contains(&refused), "{refused}");
}
