use std::fs;

use super::*;
use crate::outbound::saved::Selections;
use crate::outbound::subscription::parse_quota;

#[test]
fn a_mihomo_file_loads_and_whatever_moves_traffic_is_named() {
    let (table, warnings) = load(include_str!(
        "../../config/subscription/samples/mihomo.yaml"
    ))
    .unwrap();
    assert_eq!(members(&table, "节点选择"), "自动,香港,美国,直连,[home] JP");
    assert_eq!(members(&table, "自动"), "🇭🇰 香港 1,[home] JP");
    assert_eq!(members(&table, "香港"), "🇭🇰 香港 1");
    let mut shortcuts: Vec<_> = table.shortcuts(|_| None).into_iter().collect();
    shortcuts.sort_by(|one, other| one.0.cmp(&other.0));
    let expected = [
        ("Ads", Target::Reject),
        ("Local", Target::Direct),
        ("直连", Target::Direct),
    ];
    assert_eq!(
        shortcuts,
        expected.map(|(name, target)| (name.into(), target))
    );

    for lacking in ["`tun`", "`🇺🇸 US ss`", "ShadowTLS"] {
        assert!(
            warnings.concat().contains(lacking),
            "{lacking}: {warnings:#?}"
        );
    }
    for ending in [
        "are refused: `美国`, `🇺🇸 US ss`",
        "go to `DIRECT`: `Games`",
        "the next that has nodes: `Video`",
        "`PROCESS-NAME,aria2c,直连`",
        "skipped 1 (the type `vmess` is not supported)",
    ] {
        assert!(
            warnings.iter().any(|it| it.ends_with(ending)),
            "{ending}: {warnings:#?}"
        );
    }
    assert!(!warnings.concat().contains("hunter2"));
}

#[test]
fn mistakes_in_groups_are_errors_with_a_place() {
    let deep: Vec<_> = (0..17)
        .map(|n| format!("{{name: g{n}, type: select, proxies: [g{}]}}", n + 1))
        .collect();
    let deep = deep.join(",").replace("g17", "a");
    #[rustfmt::skip]
    let cases = [
        ("{name: g, type: select, proxies: [h]}, {name: h, type: fallback, proxies: [a, g]}", "cycle: `g` > `h` > `g`"),
        ("{name: g, type: select, proxies: [g]}", "cycle: `g` > `g`"),
        (&deep, "nested more than 16 deep"),
        ("{name: a, type: select, proxies: [b]}", "two groups or nodes are named `a`"),
        ("{name: g, type: select, proxies: [DIRCET]}", "did you mean `DIRECT`?"),
        ("{name: g, type: select, use: [p]}", "no proxy provider is named `p`"),
        ("{name: g, type: urltest, proxies: [a]}", "did you mean `url-test`?"),
        ("{name: g, type: select, proxys: [a]}", "did you mean `proxies`?"),
        ("{name: g, type: select}", "has no members"),
        ("{name: g, type: fallback, proxies: [a], url: example.org}", "expected a URL"),
    ];
    for (groups, expected) in cases {
        let message = load(&file(groups)).err().expect(groups).to_string();
        assert!(
            message.starts_with("line 3: proxy-groups[") && message.contains(expected),
            "{message}"
        );
    }
}

#[test]
fn names_are_made_unique_and_unchanged_nodes_are_taken_over() {
    let text = |password: &str| {
        let links = ["#a", "#x", "#x", "#g", "#direct", "", "#x (2)"]
            .map(|name| format!("'anytls://p@h{name}'"));
        let payload = format!("[{}, 'anytls://{password}@h#y']", links.join(","));
        file("{name: g, type: select, use: [p]}")
            + &format!("proxy-providers: {{p: {{type: inline, payload: {payload}}}}}")
    };
    let (old, _) = load(&text("old")).unwrap();
    assert_eq!(
        members(&old, "g"),
        "a (2),x,x (2),g (2),direct (2),h,x (2) (2),y"
    );

    let config = config::parse(&text("new"), Path::new("")).unwrap().config;
    let lists = Providers::load(&config, &mut Warnings::default()).unwrap();
    let new = ExitTable::build(&Sources::new(&config, lists.0), &old);
    let replaced: Vec<_> = old
        .nodes()
        .filter(|node| !new.holds(node))
        .map(|it| &*it.node.name)
        .collect();
    assert_eq!(replaced, ["y"]);
}

#[test]
fn a_selection_starts_past_a_providers_announcements() {
    let start_with = |own: &str, servers: &[&str], more: &str| {
        let links = servers.iter().map(|it| format!("'anytls://p@{it}'"));
        let payload = links.collect::<Vec<_>>().join(",");
        let (table, _) = load(&format!(
            "mixed-port: 1\nproxies: [{own}]
proxy-providers: {{p: {{type: inline, payload: [{payload}]}}}}
proxy-groups: [{{name: g, type: select, include-all: true{more}}}]"
        ))
        .unwrap();
        table.get("g").unwrap().first_end().to_owned()
    };
    let start = |own: &str, servers: &[&str]| start_with(own, servers, "");
    let mixed = ["127.0.0.1#quota", "0.0.0.0#expiry", "h#real"];
    assert_eq!(start("", &mixed), "real");
    assert_eq!(start_with("", &mixed, ", default-selected: gone"), "real");
    assert_eq!(start("", &mixed[..2]), "quota");
    assert_eq!(start("'anytls://p@127.0.0.1#own'", &mixed), "own");
}

#[test]
fn providers_that_cannot_serve_are_warnings_while_another_can() {
    let providers = "proxy-providers:
  blank: {type: http, url: ''}
  slot: {type: http, url: your link here}
  chained: {type: http, url: 'https://h/a', override: {dialer-proxy: a}}
  one: {type: http, url: 'https://h/1', path: /nonexistent}
  two: {type: http, url: 'https://h/2', path: /nonexistent}";
    let text = file("{name: g, type: select, include-all: true}") + providers;
    let (_, warnings) = load(&text).unwrap();
    let subjects = warnings.iter().map(|it| it.rsplit_once(": ").unwrap().1);
    assert!(
        subjects.eq(["`blank`, `slot`", "`chained`", "`two`"]),
        "{warnings:?}"
    );
}

#[test]
fn all_groups_together_look_at_a_bounded_number_of_nodes() {
    let links: Vec<_> = (0..1100).map(|n| format!("'anytls://p@h#n{n}'")).collect();
    let groups = (0..1000).map(|n| format!("{{name: g{n}, type: select, use: [p, p]}}"));
    let text = file(&groups.collect::<Vec<_>>().join(","))
        + &format!(
            "proxy-providers: {{p: {{type: inline, payload: [{}]}}}}",
            links.join(",")
        );
    let config = config::parse(&text, Path::new("")).unwrap().config;
    let providers = vec![Provider::load(config.providers[0].clone()).into()];
    let table = ExitTable::build(&Sources::new(&config, providers), &ExitTable::default());
    assert!(table.groups.iter().all(|it| it.members.len() == 1000));
    assert!(table.warnings().lines()[0].contains("only at their first 1000 nodes"));
}

#[test]
fn a_lone_subscription_is_a_complete_config_but_a_missing_file_is_not() {
    let text = |source: &str| {
        format!("mixed-port: 1\nproxy-providers: {{p: {{{source}, path: /nonexistent}}}}")
    };
    let (table, warnings) = load(&text("type: http, url: 'https://h/'")).unwrap();
    assert_eq!(
        (members(&table, "auto"), warnings),
        (String::new(), Vec::new())
    );
    let message = load(&text("type: file")).err().unwrap().to_string();
    assert!(
        message.starts_with("provider `p`: /nonexistent: cannot read"),
        "{message}"
    );
}

#[test]
fn selections_come_back_and_a_file_that_we_cannot_read_is_put_aside() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.json");
    let restored = || {
        let selections = Selections::default();
        selections.restore(path.clone());
        selections
    };
    for unreadable in [
        r#"{"version": 2, "selections": {"g": "b"}}"#,
        "{\"version\"",
    ] {
        fs::write(&path, unreadable).unwrap();
        let selections = restored();
        assert_eq!(selections.get("g"), None);
        selections.set("g", Some("東京"));
        selections.save().unwrap();
        assert_eq!(restored().get("g").unwrap(), "東京");
        assert_eq!(
            fs::read_to_string(folder.path().join("state.json.unreadable")).unwrap(),
            unreadable
        );
    }
}

#[test]
fn quotas_as_panels_write_them() {
    let expected = Quota {
        upload: 1,
        download: 2,
        total: 107_374_182_400,
        expire: None,
    };
    for header in [
        "upload=1; download=2; total=107374182400",
        "Upload=1;download=2.0;total=1.073741824e11;expire=",
        "total=107374182400; upload=1; download=2; expire=0",
    ] {
        assert_eq!(parse_quota(header), Some(expected), "{header}");
    }
    assert_eq!(parse_quota("upload=-1; total=NaN; expire=1e99"), None);
}
