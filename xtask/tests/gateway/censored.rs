//! A household behind a censor, with the files that its people start from.

use std::time::{Duration, Instant};

use xtask::lab::*;

/// From the gateway's start to the first blocked page, with nothing cached.
const FIRST_PAGE: Duration = Duration::from_secs(15);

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

#[test]
fn a_template_with_only_lan_added_opens_blocked_sites_on_its_first_boot() {
    let home = Household::new();
    let files = home.template_files();
    let unlisted = "forum.example";
    home.blocked_site(unlisted);
    let mut browser = home.browser().unwrap();

    let started = Instant::now();
    let gateway = home.start_gateway(&Household::template());
    wait_until("curl to open a blocked site", || {
        home.curl(BLOCKED_SITE, &[]).ok() == Some(NODE_ADDRESS.v4)
    });
    let seen = Household::browse(&mut browser, BLOCKED_SITE);
    assert_eq!(seen.unwrap(), NODE_ADDRESS.v4);
    assert!(started.elapsed() < stretch(FIRST_PAGE));

    // Until the geodata has come, the last rule takes the home site too.
    wait_until("the home site to see the client", || {
        home.curl(HOME_SITE, &["-4"]).ok() == Some(CLIENT.v4)
    });
    assert_eq!(home.curl(HOME_SITE, &["-6"]).unwrap(), CLIENT.v6);
    assert_eq!(files.routes("geosite.dat").len(), 1);
    assert_eq!(home.curl(unlisted, &[]).unwrap(), NODE_ADDRESS.v4);

    wait_until("the lists to be in force", || {
        let rule = |name: &str| gateway.cli(&["explain", name]).unwrap();
        rule("www.ads.example").contains("REJECT") && rule(BLOCKED_SITE).contains("RULE-SET")
    });
    let listed = "new.blocked.example";
    home.blocked_site(listed);
    let seen = Household::browse(&mut browser, listed);
    assert_eq!(seen.unwrap(), NODE_ADDRESS.v4);
    assert_eq!(home.lying_resolver.heard(listed), []);
}

#[test]
fn a_subscription_arrives_though_it_is_to_come_through_its_own_nodes() {
    let home = Household::new();
    let kind = "    type: http\n";
    let yaml = Household::template().replacen(kind, &format!("{kind}    proxy: ♻️ 自动\n"), 1);
    assert_ne!(yaml, Household::template());
    let _gateway = home.start_gateway(&yaml);
    wait_until("curl to open a blocked site", || {
        home.curl(BLOCKED_SITE, &[]).ok() == Some(NODE_ADDRESS.v4)
    });
}

#[test]
fn a_blocked_list_arrives_though_the_first_group_is_on_a_dead_node() {
    let home = Household::new();
    let _files = home.template_files();
    let gateway = home.start_gateway(&format!(
        "
lan: {{interfaces: [{LAN_INTERFACE}]}}
proxy-providers:
  panel: {{type: http, url: 'https://provider.example.com/subscribe'}}
proxy-groups:
  - {{name: manual, type: select, use: [panel], default-selected: '剩余流量：87.5 GB'}}
rule-providers:
  ads: {{type: http, behavior: domain, url: 'https://files.example/geosite/ads.mrs'}}
rules: ['RULE-SET,ads,REJECT', 'MATCH,DIRECT']"
    ));
    wait_within(patience() * 3, "the list to be in force", || {
        let explained = gateway.cli(&["explain", "www.ads.example"]).unwrap();
        explained.contains("RULE-SET,ads")
    });
}

#[test]
fn the_first_config_of_the_readme_opens_a_blocked_site() {
    let readme = include_str!("../../../README.md");
    let (_, rest) = readme.split_once("```yaml\n").unwrap();
    opens_a_blocked_site(rest.split_once("```").unwrap().0);
}

#[test]
fn the_config_in_the_package_opens_a_blocked_site_once_it_has_a_link() {
    let shipped = include_str!("../../../configs/openwrt/config.yaml");
    // The lab has an address of its own for the public resolvers, which only the node can reach.
    let shipped = shipped.replace("1.1.1.1", &far(54).v4.to_string());
    opens_a_blocked_site(&shipped.replace("# - anytls://", "- anytls://"));
}

#[test]
fn the_subscription_example_opens_a_blocked_site() {
    opens_a_blocked_site(include_str!("../../../configs/subscription.yaml"));
}

#[track_caller]
fn opens_a_blocked_site(yaml: &str) {
    let home = Household::new();
    let _gateway = home.start_gateway(&yaml.replace("br-lan", LAN_INTERFACE));
    assert_eq!(home.curl(BLOCKED_SITE, &[]).unwrap(), NODE_ADDRESS.v4);
    assert_eq!(home.lying_resolver.heard(BLOCKED_SITE), []);
}
