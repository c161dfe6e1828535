use tempfile::tempdir;

use super::*;

fn message(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let [low, high] = u16::try_from(body.len() << 1).unwrap().to_le_bytes();
    [&[number << 3 | 2, low >> 1 | 0x80, high][..], &body].concat()
}

/// `geosite.dat` with the categories `ads` and `shop`.
pub fn geosite() -> Vec<u8> {
    let domain = |kind: u8, value: &str, attribute: &str| {
        let attribute = message(3, &[&message(1, &[attribute.as_bytes()]), &[0x10, 1]]);
        message(
            2,
            &[&[8, kind], &message(2, &[value.as_bytes()]), &attribute],
        )
    };
    let ads = [domain(0, "banner", "x"), domain(1, r"^ad\d\.", "x")].concat();
    let shop = [domain(2, "Shop.example", "cn"), domain(3, "b.example", "x")].concat();
    let category = |code: &[u8], entries| message(1, &[&message(1, &[code]), entries]);
    [category(b"ADS", &ads), category(b"SHOP", &shop)].concat()
}

/// `geoip.dat` with the category `near`, and `far` for every other address.
pub fn geoip() -> Vec<u8> {
    let prefix = |octets: &[u8], bits| message(2, &[&message(1, &[octets]), &[0x10, bits]]);
    let v6 = 0x2001_0db8_000f_u128 << 80;
    let near = [prefix(&[203, 0, 113, 0], 25), prefix(&v6.to_be_bytes(), 48)].concat();
    let far = message(1, &[&message(1, &[b"FAR"]), &near, &[0x18, 1]]);
    [message(1, &[&message(1, &[b"NEAR"]), &near]), far].concat()
}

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
fn wrong_categories_and_files_are_errors_that_name_the_rule() {
    let fault = |site: &[u8], rule| with_geodata(site, &geosite(), &[rule]).unwrap_err();
    let whole = geosite();
    let unknown = fault(&whole, "GEOSITE,shp,a");
    assert!(unknown.starts_with("line 4: rules[1]: `GEOSITE,shp,a`: "));
    assert!(unknown.ends_with("has no category `shp`; did you mean `shop`?"));
    assert!(fault(&whole, "GEOSITE,shop@us,a").contains("attribute"));
    assert!(fault(&whole, "GEOIP,shop,a").contains("geoip.dat is damaged"));
    for damaged in [&whole[..whole.len() - 1], b"<html>", b""] {
        assert!(fault(damaged, "GEOSITE,ads,a").contains("geosite.dat is damaged"));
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
    assert!((100..300).contains(&refused), "{refused}");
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
    let keep = |list: &str| rule_set.keep_list(config::Behavior::Classical, &path, list.as_bytes());
    assert!(keep("DST-PORT,25").unwrap());

    let pair = |n| format!("AND,((DST-PORT,{n}-9999),(SRC-PORT,{}))", 2 * n);
    let huge: Vec<_> = (0..1100).map(pair).collect();
    let error = keep(&huge.join("\n")).unwrap_err().to_string();
    assert!(error.contains("entries in the kernel"), "{error}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "DST-PORT,25");
}
