use tempfile::tempdir;

use super::*;
use crate::route::data::tests::samples;
pub use crate::route::data::tests::{geoip, geosite};

fn with_geodata(geosite: &[u8], geoip: &[u8], rules: &[&str]) -> Result<RuleSet, String> {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("geosite.dat"), geosite).unwrap();
    fs::write(dir.path().join("geoip.dat"), geoip).unwrap();
    router_in(dir.path(), rules, "")
}

fn with_list(behavior: &str, content: impl AsRef<[u8]>) -> Result<RuleSet, String> {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("list"), content).unwrap();
    let more = format!("rule-providers: {{l: {{type: file, behavior: {behavior}, path: list}}}}");
    router_in(dir.path(), &["RULE-SET,l,a", "MATCH,b"], &more)
}

#[test]
fn categories_and_attributes_select_their_entries() {
    let rules = [
        "GEOSITE,Ads,REJECT",
        "GEOSITE,shop@CN,DIRECT",
        "GEOSITE,shop,a",
        "GEOIP,NEAR,a",
        "GEOIP,far,REJECT-DROP",
        "MATCH,b",
    ];
    let rule_set = with_geodata(&geosite(), &geoip(), &rules[..4]).unwrap();
    let names = "a.banners.example ad1.example x.shop.example b.example x.b.example";
    assert_eq!(rule_set.decide(&flow("x.b.example", 1)).rule, Some(4));
    assert_eq!(targets(&rule_set, names), "REJECT REJECT DIRECT a DIRECT");
    let rule_set = with_geodata(&geosite(), &geoip(), &rules).unwrap();
    let addresses = "203.0.113.127 2001:db8:f::1 203.0.113.128";
    assert_eq!(targets(&rule_set, addresses), "a a REJECT-DROP");
}

#[test]
fn damaged_files_are_errors_that_name_the_rule() {
    let fault = |site: &[u8], rule| with_geodata(site, &geosite(), &[rule]).unwrap_err();
    let whole = geosite();
    assert!(fault(&whole, "GEOIP,shop,a").contains("geoip.dat is damaged"));
    for damaged in [&whole[..whole.len() - 1], b"<html>", b""] {
        let error = fault(damaged, "GEOSITE,ads,a");
        assert!(error.starts_with("line 4: rules[1]: `GEOSITE,ads,a`: "));
        assert!(error.contains("geosite.dat is damaged"));
    }
}

#[test]
fn a_missing_category_matches_nothing_even_when_negated() {
    let rules = ["GEOSITE,shp,a", "GEOSITE,shop@us,a", "GEOIP,!us,REJECT"];
    let rule_set = with_geodata(&geosite(), &geoip(), &rules).unwrap();
    assert_eq!(targets(&rule_set, "b.example 192.0.2.1"), "DIRECT DIRECT");
    let [warning] = &rule_set.warnings()[..] else {
        panic!("{:?}", rule_set.warnings());
    };
    assert!(warning.contains("has no category `shp` (did you mean `shop`?)"));
    assert!(warning.contains("attribute of `shop@us`") && warning.contains("category `us`"));
}

#[test]
fn everything_that_awaits_its_download_makes_one_warning() {
    let provider = |n| format!("  l{n}: {{type: http, behavior: domain, url: 'http://a/{n}'}}\n");
    let providers: String = (0..100).map(provider).collect();
    let more = format!("geodata: {{geosite: none.dat}}\nrule-providers:\n{providers}");
    let mut rules: Vec<_> = (0..100).map(|n| format!("RULE-SET,l{n},a")).collect();
    rules.extend(["GEOSITE,cn,a".into(), "IP-ASN,64496,a".into()]);
    let rules: Vec<_> = rules.iter().map(String::as_str).collect();
    let rule_set = router_in(Path::new("/nonexistent"), &rules, &more).unwrap();
    let warnings = rule_set.warnings();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].contains("downloaded: geosite, asn, `l0`, "));
    assert!(warnings[0].ends_with(", and 94 more"));
}

#[test]
fn every_flavour_of_mmdb_gives_the_same_answers() {
    for country in [samples::COUNTRY, samples::METADB, samples::SING_DB] {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join("Country.mmdb"), country).unwrap();
        fs::write(dir.path().join("ASN.mmdb"), samples::ASN).unwrap();
        let rules = ["IP-ASN,64497,REJECT", "GEOIP,XA,a", "GEOIP,xb,b"];
        let rule_set = router_in(dir.path(), &rules, "geodata-mode: false").unwrap();
        assert_eq!(rule_set.warnings(), [""; 0]);
        let hosts = "203.0.113.127 2001:db8:f::1 203.0.113.128 198.51.100.7 192.0.2.1 ::cb00:7101";
        assert_eq!(targets(&rule_set, hosts), "a a b REJECT DIRECT DIRECT");

        let rules = ["SRC-IP-ASN,AS64497,a", "IP-ASN,64496,b,src"];
        let rule_set = router_in(dir.path(), &rules, "").unwrap();
        assert_eq!(targets(&rule_set, "198.51.100.7"), "b");
    }
}

#[test]
fn mihomo_lists_match_what_their_text_does() {
    for content in [samples::DOMAIN_TEXT, samples::DOMAIN_MRS] {
        let rule_set = with_list("domain", content).unwrap();
        assert_eq!(rule_set.warnings(), [""; 0]);
        assert_eq!(rule_set.lists().providers["l"].entries(), 5);
        let listed = "a.example b.example x.x.b.example x.x.c.example x.d.example e.x.example";
        assert_eq!(targets(&rule_set, listed), "a a a a a a");
        let others = "x.a.example xb.example c.example d.example x.x.d.example e.x.x.example";
        assert_eq!(targets(&rule_set, others), "b b b b b b");
    }
    for content in [samples::IPCIDR_TEXT, samples::IPCIDR_MRS] {
        let rule_set = with_list("ipcidr", content).unwrap();
        let listed = "203.0.113.0 203.0.113.191 198.51.100.7 2001:db8:f:ffff::";
        assert_eq!(targets(&rule_set, listed), "a a a a");
        let others = "203.0.113.192 198.51.100.8 2001:db8:10::";
        assert_eq!(targets(&rule_set, others), "b b b");
    }
}

#[test]
fn sing_box_rules_mean_the_same_in_each_form() {
    for content in [samples::RULES_JSON, samples::RULES_V1, samples::RULES_V2] {
        let rule_set = with_list("classical", content).unwrap();
        let listed = "a.example b.example x.x.b.example x.c.example my-word.example ad1.example \
            203.0.113.127 2001:db8:f::1 either.example";
        assert_eq!(targets(&rule_set, listed), "a a a a a a a a a");
        let others = "x.a.example xb.example c.example 203.0.113.128 port.example app.example \
            not.example udp.example elsewhere.example";
        assert_eq!(targets(&rule_set, others), "b b b b b b b b b");
        for (host, port, target) in [
            ("port.example", 22, "a"),
            ("port.example", 65535, "a"),
            ("port.example", 7999, "b"),
            ("not.example", 80, "a"),
            ("other.example", 22, "b"),
        ] {
            let decided = rule_set.decide(&flow(host, port)).target.name();
            assert_eq!(decided, target, "{host}:{port}");
        }
        assert!(rule_set.warnings()[0].contains("skipped 1 of"));
    }
}

#[test]
fn text_that_the_first_release_kept_for_an_mrs_url_still_loads() {
    let dir = tempdir().unwrap();
    fs::create_dir(dir.path().join("rules")).unwrap();
    let by_url = "rules/cbd598f2fbd5f6bcd2038b31f6a54772";
    for (key, copy) in [("", by_url), ("path: l.mrs", "l.mrs.list")] {
        fs::write(dir.path().join(copy), "a.example").unwrap();
        let list = "type: http, behavior: domain, format: mrs, url: 'http://a.example/l.mrs'";
        let more = format!("rule-providers: {{l: {{{list}, {key}}}}}");
        let rule_set = router_in(dir.path(), &["RULE-SET,l,a", "MATCH,b"], &more).unwrap();
        assert_eq!(targets(&rule_set, "a.example"), "a");

        let (provider, mut mrs) = (rule_set.provider("l").unwrap(), samples::DOMAIN_MRS);
        let kept = rule_set.keep_list(provider, provider.path().unwrap(), &mut mrs);
        let rule_set = rule_set.with_updates(vec![kept.unwrap().update]).unwrap();
        assert_eq!(targets(&rule_set, "b.example"), "a");
        assert!(!dir.path().join(copy).exists());
    }
}

#[test]
fn damaged_geodata_never_panics() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut refused = 0;
    for _ in 0..300 {
        let mut files = [geosite(), geoip()];
        let file = &mut files[random.usize(..2)];
        let at = random.usize(..file.len());
        file[at] = random.u8(..);
        let rules = ["GEOSITE,ads,a", "GEOSITE,shop@cn,a", "GEOIP,far,a"];
        refused += usize::from(with_geodata(&files[0], &files[1], &rules).is_err());
    }
    assert!((50..300).contains(&refused), "{refused}");
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let text = "\u{feff}# caf\u{e9}\r\n\r\nA.example\r\n +.b.example # why\r\n.c.example\r\n\
        // more\r\n*.d.example\r\ne.*.example";
    let yaml = "---\npayload:\n  # note\n  - a.example\n  - '+.b.example'\n  - \".c.example\"\n\
        - '*.d.example' # why\n  -   e.*.example\n";
    let inline = "payload: [a.example, +.b.example, .c.example, '*.d.example', e.*.example]";
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# caf\xe9\n", yaml.as_bytes()].concat();
    let mac = text.replace('\n', "").into();
    for content in [text.into(), yaml.into(), inline.into(), utf16, latin1, mac] {
        let rule_set = with_list("domain", &content).unwrap();
        assert_eq!(rule_set.warnings(), [""; 0]);
        let listed = "a.example b.example x.x.b.example x.x.c.example x.d.example e.x.example";
        assert_eq!(targets(&rule_set, listed), "a a a a a a");
        let others = "x.a.example xb.example c.example d.example x.x.d.example e.x.x.example";
        assert_eq!(targets(&rule_set, others), "b b b b b b");
    }
}

#[test]
fn bad_lines_are_skipped_counted_and_reported() {
    let list = "DOMAIN,a.example\nIP-CIDR,203.0.113.0/99\nip-cidr,203.0.113.0/24,no-resolve\n\
        PROCESS-NAME,x\nUSER-AGENT,x*\nMATCH\nAND,((DST-PORT,443),(DOMAIN,c.example))\n";
    let rule_set = with_list("classical", list).unwrap();
    let hosts = "a.example 203.0.113.1 c.example d.example";
    assert_eq!(targets(&rule_set, hosts), "a a a b");
    let expected = "rule provider `l`: skipped 4 of 7 entries, the first on line 2: ";
    assert!(rule_set.warnings()[0].starts_with(expected));

    let rule_set = with_list("ipcidr", "203.0.113.1\n2001:DB8::/32\nnonsense").unwrap();
    assert_eq!(targets(&rule_set, "203.0.113.1 2001:db8::1 ::1"), "a a b");
}

#[test]
fn what_is_no_list_is_refused_whole() {
    for (content, fault) in [
        ("\n<!DOCTYPE html>\na.example\nb.example", "web page"),
        ("404: Not Found", "make no sense"),
        ("{\"message\": \"rate limit\"}", "`payload` is missing"),
        ("DOMAIN,a.example\nDOMAIN,b.example", "check `behavior`"),
    ] {
        let error = with_list("domain", content).unwrap_err();
        assert!(
            error.contains("`RULE-SET,l,a`") && error.contains(fault),
            "{error}"
        );
    }
}

#[test]
fn inline_lists_are_checked_like_rules() {
    let with = |entries: &str| {
        let list = format!("{{type: inline, behavior: classical, payload: [{entries}]}}");
        let more = format!("rule-providers: {{l: {list}}}");
        router_in(Path::new(""), &["RULE-SET,l,a", "MATCH,b"], &more)
    };
    let rule_set = with("'DOMAIN,a.example'").unwrap();
    assert_eq!(targets(&rule_set, "a.example b.example"), "a b");
    let error = with("'RULE-SET,l'").unwrap_err();
    assert!(error.starts_with("line 6: rule-providers.l.payload[1]: `RULE-SET,l`"));
}

#[test]
fn a_download_too_large_for_the_kernel_does_not_replace_the_copy() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("list");
    let more = "rule-providers: {l: {type: http, behavior: classical, url: 'http://a.example', \
        path: list}}";
    let rule_set = router_in(dir.path(), &["RULE-SET,l,REJECT", "MATCH,a"], more).unwrap();
    let keep = |list: &str| {
        let kept = rule_set.keep_list(rule_set.provider("l").unwrap(), &path, &mut list.as_bytes());
        kept.map(|kept| kept.is_changed)
    };
    assert!(keep("DST-PORT,25").unwrap());

    let pair = |n| format!("AND,((DST-PORT,{n}-9999),(SRC-PORT,{}))", 2 * n);
    let huge: Vec<_> = (0..1100).map(pair).collect();
    let error = keep(&huge.join("\n")).unwrap_err().to_string();
    assert!(error.contains("entries in the kernel"), "{error}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "DST-PORT,25");
}
