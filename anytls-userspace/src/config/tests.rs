use std::fmt::Write as _;
use std::fs;
use std::path::Path;

use super::nodes::entry::{NodeReader, Origin};
use super::reader::Document;
use super::*;
use crate::net::tls::Trust;

const LAN: &str = "lan: {interfaces: [br-lan]}\n";
const NODE: &str = "proxies:\n  - name: a\n    server: a.example\n    port: 443\n";

fn loaded(text: &str) -> Loaded {
    parse(text, Path::new("")).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

fn load_file(path: &Path) -> Result<Config, Error> {
    load::load(path, &mut Warnings::default())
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
            let mut warnings = Warnings::default();
            load::load(&path, &mut warnings).unwrap_or_else(|error| panic!("{error}"));
            assert_eq!(warnings.lines(), [""; 0], "{}", path.display());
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
    let saved = tempfile::NamedTempFile::new().unwrap();
    fs::write(&saved, clean).unwrap();
    let expected = load_file(saved.path()).unwrap();
    fs::write(&saved, untidy).unwrap();
    assert_eq!(load_file(saved.path()).unwrap(), expected);

    let utf16: Vec<u8> = untidy.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&saved, utf16).unwrap();
    assert_eq!(load_file(saved.path()).unwrap(), expected);
}

#[test]
fn lines_may_end_in_a_lone_carriage_return() {
    let text = file("shared: &s 1\ncolour: blue\n");
    let warnings = loaded(&text.replace('\n', "\r")).warnings;
    assert_eq!(warnings, loaded(&text).warnings);
    assert!(warnings[0].ends_with(": `colour (line 8)`"), "{warnings:?}");
}

#[test]
fn json_may_escape_an_emoji_as_two_halves() {
    let text = r#"{"mixed-port": 1, "proxies": [{"name": "\ud83c\uddef\uD83C\uDDF5 \u6771\u4eac",
        "server": "h", "port": 1, "password": "\\ud83c\\uddef\/"}]}"#;
    let node = loaded(text).config.nodes.remove(0);
    assert_eq!(&*node.name, "🇯🇵 東京");
    assert_eq!(node.password.expose(), r"\ud83c\uddef/");
    let plain = loaded(&format!(r"{LAN}{NODE}    password: \ud83c\uddef"));
    assert_eq!(plain.config.nodes[0].password.expose(), r"\ud83c\uddef");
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
    assert_eq!(node.tls.trust, Trust::Pin([[0xab; 32]].into()));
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
        ("    reality-opts: {public-key: x}\n", "reality-opts.public-key: REALITY needs"),
        ("rule: []\n", "line 7: unknown key `rule`; did you mean `rules`?"),
        ("    rules: []\n", "it is a top-level key"),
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
        "    skip-cert-verify: true\n  - anytls://p@b.example?insecure=1&fp=safari#b\n\
         colour: blue\nrules: ['IP-CIDR,203.0.113.0/24,a']\n",
    );
    let Loaded { config, warnings } = loaded(&text);
    assert_eq!(warnings.len(), 4, "{warnings:?}");
    assert!(warnings[0].contains("skip-cert-verify") && warnings[0].ends_with("`a`, `b`"));
    assert!(warnings[1].contains("MATCH"));
    assert!(warnings[2].ends_with("`colour (line 9)`"));
    assert!(warnings[3].contains("client-fingerprint"));
    assert_eq!(config.rules.list[1].target, Target::Direct);
}

#[test]
fn one_run_reports_every_error_once_and_none_that_follows_from_another() {
    let text = file(
        "    udp: maybe
  - {name: b, server: 'h:1', port: 0, password: p}
log-level: loud
x-group: &group {type: url-test, tolerance: much}
proxy-groups:
  - {<<: *group, name: one, proxies: [b, nobody]}
  - {<<: *group, name: two, use: [nothing]}
  - {name: three, type: best, proxies: [a]}
rules:
  - DST-PORT,http,three
  - DOMAIN,a.example,b
  - MATCH,elsewhere
dns: {enable: true, nameserver: ['203.0.113']}
",
    );
    let message = failure(&text);
    let places = message.lines().map(|line| line.split(": ").nth(1).unwrap());
    assert_eq!(
        places.collect::<Vec<_>>().join(" "),
        "proxies[1].udp proxies[2].server proxies[2].port log-level proxy-groups[1].tolerance \
         proxy-groups[1].proxies[2] proxy-groups[2].use[1] proxy-groups[3].type rules[1] rules[3] \
         dns.nameserver[1]",
        "{message}"
    );
    let flood = failure(&file(&format!("rules:\n{}", "- MATCH,b\n".repeat(9000))));
    assert_eq!(flood.lines().count(), 51);
    assert!(flood.ends_with("there may be more errors"));
}

#[test]
fn keys_that_change_no_route_are_warnings_at_most() {
    let provider = |keys| {
        format!(
            "proxy-providers: {{p: {{type: file, path: x, {keys}}}}}\n\
                                   proxy-groups: [{{name: g, type: select, use: [p]}}]"
        )
    };
    #[rustfmt::skip]
    let cases = [
        ("RuleProviders: &x {type: http}\nrule-providers: {}".into(), ""),
        ("RuleProviders: &x {type: http}".into(), "but `rule-providers` would"),
        ("shared:\n  a: 1\n  b: &b {type: http}".into(), ""),
        ("authentication: ['']".into(), ""),
        ("    uuid: hunter2\n    up: 10".into(), "have no effect: `uuid (line 7)`, `up (line 8)`"),
        ("log-levle: debug".into(), "but `log-level` would"),
        ("rule: [x]\nrules: ['MATCH,a']".into(), "`rule (line 7)`"),
        (provider("health-check: {enable: true, method: HEAD}"), "`method (line 7)`"),
        (provider("override: {client-fingerprint: safari}"), "`client-fingerprint`"),
        ("rules: ['DOMAIN-SUFFIX,中国,GLOBAL', 'DST-PORT,1,PASS', 'MATCH,COMPATIBLE']".into(), ""),
        ("rules: ['DOMAIN,b.example/x,a', 'MATCH,a']".into(), "so they never match"),
        ("rules: ['DOMAIN,b.example,a,force-remote-dns', 'MATCH,a']".into(), "an option"),
        ("rules: ['DSCP,4,a', 'IN-TYPE,TUN,a', 'MATCH,a']".into(), "`DSCP,4,a`, `IN-TYPE,TUN,a`"),
        ("external-controller: 0.0.0.0:9090".into(), "the API and its dashboard are off"),
    ];
    for (more, expected) in cases {
        let Loaded { config, warnings } = loaded(&file(&more));
        assert_eq!(
            warnings.len(),
            usize::from(!expected.is_empty()),
            "{warnings:?}"
        );
        assert!(warnings.concat().contains(expected), "{warnings:?}");
        assert!(config.controller.is_none() && config.mixed.users.is_empty());
    }
}

#[test]
fn keep_alive_times_may_be_negative_or_have_units() {
    for (text, seconds) in [
        ("-1", None),
        ("0s", None),
        ("15", Some(15)),
        ("10m", Some(600)),
        ("86400", Some(32_767)),
    ] {
        let config = loaded(&file(&format!("keep-alive-idle: {text}"))).config;
        let idle = config.keep_alive.idle;
        assert_eq!(idle.map(|it| it.as_secs()), seconds, "{text}");
    }
}

#[test]
fn name_servers_load_as_templates_spell_them() {
    for dns in [
        "{enable: true}",
        "{enable: true, nameserver: ['127.0.0.1#lo']}",
        "{enable: true, nameserver: ['https://203.0.113.1/dns-query#h3']}",
        "{enable: true, nameserver: ['https://203.0.113.1/dns-query#a&h3=true']}",
    ] {
        let config = loaded(&file(&format!("dns: {dns}"))).config;
        assert!(config.dns.service.is_some(), "{dns}");
    }
}

#[test]
fn nodes_of_other_protocols_make_one_warning_however_many() {
    let mut text = file("");
    for index in 0..5000 {
        let kind = ["ss", "vmess"][index % 2];
        writeln!(
            text,
            "  - {{name: n{index}, type: {kind}, server: h, port: 1}}"
        )
        .unwrap();
    }
    let Loaded { config, warnings } = loaded(&text);
    assert_eq!((config.nodes.len(), warnings.len()), (1, 1));
    assert!(warnings[0].ends_with("`n11` and 4988 more"), "{warnings:?}");
}

#[test]
fn an_indented_file_loads_and_a_line_left_of_it_is_named() {
    let indented = |text: &str| format!("# title\n  {}", text.replace('\n', "\n  "));
    assert_eq!(loaded(&indented(&file(""))).config.nodes.len(), 1);
    let appended = format!("{}\n{LAN}", indented(&file("")[LAN.len()..]));
    let message = failure(&appended);
    assert!(
        message.starts_with("line 8: this line is indented less"),
        "{message}"
    );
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
    assert!(failure(&"[".repeat(400_000)).contains("nested too deeply"));
    assert!(failure(&"#".repeat(5 << 20)).contains("larger than 4 MiB"));
    let endless = load_file(Path::new("/dev/zero")).unwrap_err().to_string();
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
