//! `SUB-RULE`, `PASS` and `GLOBAL`. mihomo 1.19 was seen to decide the same on these rules.

use std::fmt::Write as _;
use std::sync::Arc;

use super::*;
use crate::config::{Skip, Target};

const RULES: [&str; 5] = [
    "SUB-RULE,(DST-PORT,1-9),outer",
    "DST-PORT,10,GLOBAL",
    "DST-PORT,11,chosen",
    "MATCH,PASS",
    "DST-PORT,1-11,REJECT",
];
const MORE: &str = "proxy-groups: [{name: chosen, type: select, proxies: [PASS, PASS-RULE, a]}]
sub-rules:
  outer: ['DST-PORT,1,PASS', 'DST-PORT,2,chosen', 'DST-PORT,3,PASS-RULE',
          'SUB-RULE,(DST-PORT,4-5),inner', 'MATCH,b']
  inner: ['DST-PORT,5,a']
";

fn by_port(rule_set: &RuleSet) -> String {
    let target = |port| rule_set.decide(&flow("203.0.113.1", port)).target.name();
    [1, 2, 3, 4, 5, 10, 11, 12].map(target).join(" ")
}

#[test]
fn flows_go_on_where_mihomo_takes_them() {
    let rule_set = router_in(Path::new(""), &RULES, MORE).unwrap();
    assert_eq!(by_port(&rule_set), "REJECT chosen b b a b chosen DIRECT");
    let set_to = |skip| Arc::new([("chosen".into(), Target::Pass(skip))].into());
    let passing = rule_set.with_shortcuts(set_to(Skip::SubRules));
    assert_eq!(by_port(&passing), "REJECT REJECT b b a b REJECT DIRECT");
    assert_eq!(
        by_port(&passing.with_updates(Vec::new()).unwrap()),
        by_port(&passing)
    );
    let skipping = passing.with_shortcuts(set_to(Skip::Rule));
    assert_eq!(by_port(&skipping), "REJECT b b b a b REJECT DIRECT");
    let global = skipping.with_global(Target::Direct);
    assert_eq!(by_port(&global), "REJECT b b b a DIRECT REJECT DIRECT");
}

#[test]
fn explain_names_the_way_to_a_sub_rule() {
    let router = Router::new(router_in(Path::new(""), &RULES, MORE).unwrap());
    let explain = |port| {
        let question = ExplainRequest {
            name: None,
            address: Some([203, 0, 113, 1].into()),
            port,
            network: Network::Tcp,
            from: None,
            mac: None,
            interface: None,
        };
        let found = router.explain(&question, |_| false);
        format!(
            "{} {} {:?}",
            found.rule_number.unwrap(),
            found.rule.unwrap(),
            found.decided_by
        )
    };
    assert_eq!(
        explain(5),
        "1 SUB-RULE,(DST-PORT,1-9),outer > SUB-RULE,(DST-PORT,4-5),inner > DST-PORT,5,a Daemon"
    );
    assert_eq!(explain(1), "5 DST-PORT,1-11,REJECT Kernel");
}

#[test]
fn sub_rules_without_end_are_refused() {
    let enter = |list| format!("'SUB-RULE,(NETWORK,tcp),{list}'");
    // Each list uses the next ten times, which makes 10^15 rules.
    let mut diamond = String::from("  s15: ['MATCH,a']\n");
    for level in 0..15 {
        let uses = vec![enter(format!("s{}", level + 1)); 10].join(",");
        writeln!(diamond, "  s{level}: [{uses}]").unwrap();
    }
    for (lists, cause) in [
        (diamond, "more than 4 MiB once written out"),
        (
            format!("  s0: [{}]", enter("s0".into())),
            "leads back to itself",
        ),
        (
            format!("  s0: [{}]", "'DST-PORT,1,PASS',".repeat(300)),
            "may PASS",
        ),
    ] {
        let more = format!("sub-rules:\n{lists}");
        let error = router_in(Path::new(""), &["SUB-RULE,(NETWORK,tcp),s0"], &more).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
