//! What the rules say about a name before it has an address.

use super::*;

#[test]
fn a_lookup_is_needed_only_where_an_address_could_change_the_answer() {
    // The rules for `x.example`, with whether it meets an address rule and needs an address.
    for (rules, expected) in [
        (
            "DOMAIN,x.example,a IP-CIDR,192.0.2.0/24,DIRECT MATCH,a",
            (false, false),
        ),
        (
            "IP-CIDR,192.0.2.0/24,DIRECT,no-resolve MATCH,a",
            (false, false),
        ),
        ("IP-CIDR,192.0.2.0/24,REJECT MATCH,a", (false, false)),
        ("DST-PORT,22,DIRECT MATCH,a", (false, false)),
        (
            "AND,((DOMAIN,x.example),(DST-PORT,443)),a IP-CIDR,192.0.2.0/24,a MATCH,DIRECT",
            (false, false),
        ),
        ("IP-CIDR,192.0.2.0/24,b MATCH,a", (true, false)),
        (
            "IP-CIDR,192.0.2.0/24,a IP-CIDR,10.0.0.0/8,DIRECT,no-resolve MATCH,a",
            (true, true),
        ),
        (
            "IP-CIDR,192.0.2.0/24,DIRECT DOMAIN,x.example,a MATCH,a",
            (true, true),
        ),
        ("IP-CIDR,192.0.2.0/24,DIRECT MATCH,a", (true, true)),
        ("IP-CIDR,192.0.2.0/24,a MATCH,DIRECT", (true, true)),
        ("NOT,((IP-CIDR,192.0.2.0/24)),a MATCH,DIRECT", (true, true)),
        ("IP-CIDR,192.0.2.0/24,DIRECT MATCH,REJECT", (true, true)),
    ] {
        let list: Vec<_> = rules.split(' ').collect();
        let verdict = rule_set(&list).judge_name("x.example", None);
        assert_eq!(
            (verdict.meets_address_rule, verdict.needs_address),
            expected,
            "{rules}"
        );
    }
}

#[test]
fn a_looked_up_address_matches_only_the_no_resolve_rules_after_the_lookup() {
    let rule_set = rule_set(&[
        "IP-CIDR,127.0.0.0/8,DIRECT,no-resolve",
        "IP-CIDR,192.0.2.0/24,DIRECT",
        "IP-CIDR,198.51.100.0/24,b,no-resolve",
        "MATCH,a",
    ]);
    assert_eq!(rule_set.judge_name("x.example", None).target.name(), "a");
    for (address, expected) in [
        ("127.0.0.1", "a"),
        ("192.0.2.1", "DIRECT"),
        ("198.51.100.1", "b"),
        ("none", "a"),
    ] {
        let flow = Metadata {
            address: address.parse().ok(),
            ..flow("x.example", 443)
        };
        let for_query = rule_set.decide_resolved("x.example", None, flow.address);
        let for_flow = rule_set.decide_after_lookup(&flow).target;
        assert_eq!([for_query.name(), for_flow.name()], [expected; 2]);
    }
}

#[test]
fn the_lookup_keeps_its_place_among_prefixes_that_share_a_target() {
    let entries = [
        "IP-CIDR,127.0.0.0/8,no-resolve",
        "IP-CIDR,192.0.2.0/24",
        "DOMAIN,y.example",
        "IP-CIDR,198.51.100.0/24,no-resolve",
    ];
    let list = format!(
        "rule-providers: {{l: {{type: inline, behavior: classical, payload: {entries:?}}}}}"
    );
    let in_list = router_in(Path::new(""), &["RULE-SET,l,DIRECT", "MATCH,a"], &list).unwrap();
    let in_rules = rule_set(&[
        "IP-CIDR,127.0.0.0/8,DIRECT,no-resolve",
        "IP-CIDR,192.0.2.0/24,DIRECT",
        "DOMAIN,y.example,DIRECT",
        "IP-CIDR,198.51.100.0/24,DIRECT,no-resolve",
        "MATCH,a",
    ]);
    for rule_set in [in_list, in_rules] {
        let target = |address: &str| {
            let found = rule_set.decide_resolved("x.example", None, address.parse().ok());
            found.name()
        };
        assert_eq!(
            ["127.0.0.1", "192.0.2.1", "198.51.100.1"].map(target),
            ["a", "DIRECT", "DIRECT"]
        );
    }
}
