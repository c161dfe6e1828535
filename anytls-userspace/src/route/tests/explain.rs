use std::time::Duration;

use super::*;

const RULES: [&str; 5] = [
    "DOMAIN,near.example,DIRECT",
    "DOMAIN,ads.example,b",
    "DOMAIN,far.example,a",
    "IP-CIDR,198.51.100.0/24,DIRECT,no-resolve",
    "MATCH,a",
];

fn router(answers_dns: bool) -> Router {
    let mut rule_set = rule_set(&RULES);
    rule_set.dns_policies = answers_dns.then(Default::default);
    Router::new(rule_set)
}

/// The rule's number, the exit and who decides. Either of the name and the address may be empty.
fn explain(router: &Router, name: &str, address: &str, port: u16) -> String {
    let question = ExplainRequest {
        name: (!name.is_empty()).then(|| name.into()),
        address: address.parse().ok(),
        port,
        network: Network::Tcp,
        from: None,
        mac: None,
        interface: None,
    };
    let found = router.explain(&question, |to| to.ip().is_loopback());
    let doubt = if found.needs_address { "?" } else { "" };
    let number = found.rule_number.unwrap_or(0);
    format!("{number} {} {:?}{doubt}", found.exit, found.decided_by)
}

#[test]
fn with_our_dns_the_kernel_decides_until_an_address_is_shared() {
    let router = router(true);
    assert_eq!(explain(&router, "near.example", "", 443), "1 DIRECT Kernel");
    assert_eq!(explain(&router, "x.example", "", 443), "5 a Daemon?");
    assert_eq!(explain(&router, "", "198.51.100.1", 443), "4 DIRECT Kernel");
    assert_eq!(explain(&router, "", "198.51.100.1", 53), "4 DIRECT Daemon");
    assert_eq!(
        explain(&router, "far.example", "::1", 443),
        "0 DIRECT Kernel"
    );

    let shared = [[203, 0, 113, 1].into()];
    router.learn("near.example", &shared, Duration::ZERO, None);
    assert_eq!(explain(&router, "", "203.0.113.1", 22), "1 DIRECT Kernel");
    router.learn("far.example", &shared, Duration::ZERO, None);
    assert_eq!(explain(&router, "near.example", "", 443), "1 DIRECT Daemon");
}

#[test]
fn without_our_dns_only_web_flows_show_their_names() {
    let router = router(false);
    let far = |port| explain(&router, "far.example", "198.51.100.1", port);
    assert_eq!([far(443), far(22)], ["3 a Daemon", "4 DIRECT Kernel"]);
}

#[test]
fn a_group_that_is_set_to_a_built_in_target_stays_in_the_kernel() {
    let router = router(true);
    assert_eq!(explain(&router, "ads.example", "", 443), "2 b Daemon");
    let shortcuts = [("b".into(), config::Target::Reject)].into();
    router
        .install(
            &router
                .rule_set()
                .with_shortcuts(std::sync::Arc::new(shortcuts)),
        )
        .unwrap();
    router
        .install(&router.rule_set().with_updates(Vec::new()).unwrap())
        .unwrap();
    assert_eq!(explain(&router, "ads.example", "", 443), "2 REJECT Kernel");
}
