use super::*;

#[test]
fn each_type_matches_what_it_says() {
    let mut usual = flow("203.0.113.9", 443);
    usual.name = Some("WWW.Example.org.".into());
    usual.mac = Some([0, 0, 0x5e, 0, 0x53, 0xab]);
    usual.interface = Some("guest0".into());
    #[rustfmt::skip]
    let cases = [
        ("DOMAIN,www.example.ORG", "DOMAIN,example.org"),
        ("domain-suffix , example.org", "DOMAIN-SUFFIX,ample.org"),
        ("DOMAIN-SUFFIX,.www.example.org.", "DOMAIN-SUFFIX,a.www.example.org"),
        ("DOMAIN-KEYWORD,W.ex", "DOMAIN-KEYWORD,orgs"),
        ("DOMAIN-WILDCARD,*.ex?mple.*", "DOMAIN-WILDCARD,?.example.org"),
        (r"DOMAIN-REGEX,^w{1,3}\.E", r"DOMAIN-REGEX,^w{1,2}\."),
        (r"DOMAIN-REGEX,^(?!ad).*\.org$", r"DOMAIN-REGEX,(?<!www)\.example"),
        ("IP-CIDR,203.0.113.8/31", "IP-CIDR6,::/0"),
        ("IP-CIDR,203.0.113.9", "GEOIP,lan"),
        ("SRC-IP-CIDR,192.0.2.0/24", "SRC-IP-CIDR,203.0.113.0/24"),
        ("SRC-MAC,00-00-5E-00-53-AB", "SRC-MAC,00:00:5e:00:53:ac"),
        ("DST-PORT,80/400-443", "DST-PORT,444-40000"),
        ("SRC-PORT,40000", "SRC-PORT,443"),
        ("NETWORK,TCP", "NETWORK,udp"),
        ("IN-NAME,lan0/guest0", "IN-NAME,lan0"),
        ("AND,((NETWORK,tcp), (DST-PORT,443))", "AND,((NETWORK,tcp),(DST-PORT,80))"),
        (r"OR,((DST-PORT,1),(DOMAIN-REGEX,(\(|org)$))", "OR,((DST-PORT,1),(NETWORK,udp))"),
        ("NOT,((PROCESS-NAME,curl))", "NOT,((AND,((IP-CIDR,0.0.0.0/0,no-resolve))))"),
    ];
    for (hit, miss) in cases {
        let rule_set = rule_set(&[&format!("{miss},b"), &format!("{hit},a"), "MATCH,b"]);
        assert_eq!(rule_set.decide(&usual).rule, Some(1), "{hit} or {miss}");
    }
}

#[test]
fn the_very_rule_is_named_within_a_long_run() {
    let mut rules: Vec<_> = (0..600).map(|n| format!("DOMAIN,{n}.example,a")).collect();
    rules.push("IP-CIDR,203.0.113.0/24,a,no-resolve".into());
    rules.push("DOMAIN-SUFFIX,example,a".into());
    let rule_set = rule_set(&rules.iter().map(String::as_str).collect::<Vec<_>>());
    let rule = |host| rule_set.decide(&flow(host, 443)).rule.unwrap();
    let hosts = ["7.example", "599.example", "203.0.113.1", "x.example", "x"];
    assert_eq!(hosts.map(rule), [7, 599, 600, 601, 602]);
    assert_eq!(
        rule_set.rules()[600].to_string(),
        "IP-CIDR,203.0.113.0/24,a"
    );
}

#[test]
fn a_name_is_wanted_only_where_it_could_change_the_target() {
    let rule_set = rule_set(&[
        "DST-PORT,22,DIRECT",
        "AND,((DOMAIN,x.example),(DST-PORT,443)),b",
        "DOMAIN,y.example,a",
        "IP-CIDR,198.51.100.0/24,DIRECT",
        "MATCH,a",
    ]);
    let depends = |host, port| rule_set.depends_on_name(&flow(host, port));
    assert!(!depends("198.51.100.1", 22) && !depends("203.0.113.1", 80));
    assert!(depends("198.51.100.1", 80) && depends("203.0.113.1", 443));
}

#[test]
fn a_name_is_resolved_only_for_a_rule_that_allows_it() {
    let rule_set = rule_set(&[
        "IP-CIDR,198.51.100.0/24,REJECT,no-resolve",
        "DOMAIN,x.example,b",
        "IP-CIDR,203.0.113.0/24,DIRECT",
        "MATCH,a",
    ]);
    assert!(!rule_set.needs_address(&flow("x.example", 443)));
    assert!(rule_set.needs_address(&flow("y.example", 443)));
    assert!(!rule_set.needs_address(&flow("203.0.113.1", 443)));
    assert_eq!(targets(&rule_set, "y.example 198.51.100.1"), "a REJECT");
}

#[test]
fn a_name_alone_gets_the_verdict_that_neither_leaks_nor_breaks() {
    let rule_set = rule_set(&[
        "SRC-MAC,00:00:5e:00:53:01,DIRECT",
        "AND,((NETWORK,udp),(DOMAIN-SUFFIX,example)),REJECT",
        "AND,((DOMAIN,web.example),(DST-PORT,80)),DIRECT",
        "AND,((DOMAIN,web.example),(DST-PORT,443)),b",
        "AND,((DOMAIN,ok.ads.example),(DST-PORT,443)),DIRECT",
        "DOMAIN-SUFFIX,ads.example,REJECT",
        "MATCH,a",
    ]);
    let target = |name, client| rule_set.decide_name(name, client).target.name();
    let names = ["web.example", "ads.example", "ok.ads.example", "x.example"];
    let found = names.map(|name| target(name, None));
    assert_eq!(found, ["b", "REJECT", "DIRECT", "a"]);
    let television = Asker {
        address: [192, 0, 2, 9].into(),
        mac: Some([0, 0, 0x5e, 0, 0x53, 1]),
        interface: None,
    };
    assert_eq!(target("ads.example", Some(&television)), "DIRECT");

    let only_some = super::rule_set(&["IP-CIDR,203.0.113.0/24,a", "MATCH,REJECT"]);
    assert_eq!(only_some.decide_name("x.example", None).target.name(), "a");
}

#[test]
fn a_mode_overrides_the_rules() {
    let rules = ["DOMAIN,x.example,REJECT", "DST-PORT,1,b", "MATCH,DIRECT"];
    let global = router_in(Path::new(""), &rules, "mode: Global").unwrap();
    assert_eq!(targets(&global, "x.example 203.0.113.1"), "b b");
    assert_eq!(global.decide_name("x.example", None).rule, None);
    assert!(!global.depends_on_name(&flow("203.0.113.1", 443)));
    assert_eq!(
        targets(&global.with_mode(Mode::Direct), "x.example"),
        "DIRECT"
    );
    assert_eq!(
        targets(&global.with_mode(Mode::Rule), "x.example"),
        "REJECT"
    );
}

#[test]
fn a_bad_rule_is_named_with_its_fault() {
    let deep = format!("{}NETWORK,tcp{},a", "NOT,((".repeat(17), "))".repeat(17));
    #[rustfmt::skip]
    let cases = [
        ("DOMAIN-SUFIX,x.example,a", "did you mean `DOMAIN-SUFFIX`?"),
        ("DOMAIN,x.example", "expected `DOMAIN,VALUE,TARGET`"),
        ("DOMAIN,x.example,y.example,a", "no node or group is named `y.example`"),
        ("DOMAIN-REGEX,(x,a", "bad regular expression"),
        ("DOMAIN-REGEX,(a{999}){999},a", "bad regular expression"),
        ("IP-CIDR,203.0.113.0/33,a", "expected a prefix"),
        ("IP-CIDR,203.0.113.0/24,no-resolve", "no node or group"),
        ("SRC-MAC,00:00:5e:00:53,a", "expected a MAC address"),
        ("DST-PORT,443-80,a", "expected ports"),
        ("NETWORK,icmp,a", "expected `tcp` or `udp`"),
        ("RULE-SET,ads,a", "no rule provider is named `ads`"),
        ("AND,((NETWORK,tcp),(DST-PORT,1),a", "parentheses"),
        ("NOT,((NETWORK,tcp),(DST-PORT,1)),a", "exactly one"),
        (&deep, "more than 16 deep"),
        ("MATCH", "expected `MATCH,TARGET`"),
        ("SUB-RULE,(NETWORK,tcp),x", "no list named `x`"),
        ("IP-ASN,cn,a", "expected the number"),
    ];
    for (rule, fault) in cases {
        let error = router_in(Path::new("/nonexistent"), &["NETWORK,udp,a", rule], "");
        let error = error.expect_err(rule);
        assert!(error.starts_with("line 5: rules[2]: `"), "{error}");
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn damaged_rules_never_panic() {
    let sample = r"AND,((OR,((DOMAIN-REGEX,^a\.(b|c){1,2}$),(DST-PORT,1-2/3))),(GEOIP,lan,src)),a";
    let mut random = fastrand::Rng::with_seed(2);
    let mut refused = 0;
    for _ in 0..500 {
        let mut text: Vec<_> = sample.chars().collect();
        let at = random.usize(..text.len());
        text[at] = random
            .choice("(),\\ é-/{[a".chars().collect::<Vec<_>>())
            .unwrap();
        let rule = String::from_iter(text);
        refused += usize::from(router_in(Path::new(""), &[&rule], "").is_err());
    }
    assert!((100..500).contains(&refused), "{refused}");
}
