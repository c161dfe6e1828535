//! A household behind a censor, with the files that its people start from.

use xtask::lab::*;

#[test]
fn without_the_gateway_the_censor_blocks_by_name_and_by_address() {
    let home = Household::new();
    let name = "news.example";
    let truth = home.blocked_site(name).address();
    // The router, the ISP's resolver, and the one that is honest with the node.
    for resolver in [ROUTER, RESOLVER, far(54)].into_iter().flatten() {
        let ask = |kind| home.lan.resolve(&format!("@{resolver} {kind} {name}"));
        assert_eq!(
            [ask("A"), ask("AAAA")],
            [[FALSE_ADDRESS.v4], [FALSE_ADDRESS.v6]]
        );
    }
    assert_eq!(home.honest_resolver.heard(name), []);

    let by_address = [
        format!("{name}:443:{}", truth.v4),
        format!("{name}:443:[{}]", truth.v6),
    ];
    for options in [
        &[][..],
        &["--resolve", &by_address[0]],
        &["--resolve", &by_address[1]],
    ] {
        wait_until("the censor to drop an attempt", || {
            let before = home.censored_packets();
            let options = [options, &["--connect-timeout", "0.3"]].concat();
            home.curl(name, &options).unwrap_err();
            home.censored_packets() > before
        });
    }
    assert_eq!(home.curl(HOME_SITE, &["-4"]).unwrap(), CLIENT.v4);
    assert_eq!(home.curl(HOME_SITE, &["-6"]).unwrap(), CLIENT.v6);
}

#[test]
fn the_mixed_port_example_opens_a_blocked_site() {
    let home = Household::new();
    let _gateway = home.start_gateway(include_str!("../../../configs/mixed-port.yaml"));
    let ca = home.ca.path().display();
    let page = home.router.sh(&format!(
        "curl -sS --cacert {ca} -x socks5h://127.0.0.1:7890 https://{BLOCKED_SITE}/"
    ));
    assert_eq!(page, format!("hello, {}\n", NODE_ADDRESS.v4));
}
