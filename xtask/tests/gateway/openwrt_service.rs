//! The package's init script and migration under busybox, with UCI and the real daemon.

use serde_json::json;
use xtask::lab::*;

use crate::household::{assert_refused, assert_route};

pub const SETTINGS: &str = "/etc/config/anytls-gateway";
pub const YAML: &str = "/etc/anytls-gateway/config.yaml";
const PID: &str = "/var/run/anytls-gateway.pid";
const MIGRATE: &str = "busybox sh /etc/uci-defaults/anytls-gateway";

pub fn link(server: &Server, name: &str) -> String {
    format!(
        "anytls://{PASSWORD}@{}/?sni={NODE_NAME}#{name}",
        server.endpoint()
    )
}

/// Simple mode with one node. `main` has more lines for the main section, and maybe more sections.
pub fn simple(server: &Server, main: &str) -> String {
    let (link, dns) = (link(server, "tokyo"), RESOLVER.v4);
    format!(
        "config node\noption link '{link}'\nconfig gateway main\nlist proxy_dns {dns}\n{main}\n"
    )
}

/// As the package manager leaves it, with nothing configured.
pub fn installed(lab: &Lab) -> OpenWrt {
    let openwrt = lab.openwrt();
    lab.router.sh(MIGRATE);
    openwrt.service("enable").unwrap();
    let printed = openwrt.service("start").unwrap();
    assert!(printed.contains("no node is configured yet"), "{printed}");
    assert_eq!(openwrt.read("/run/syslog"), "");
    openwrt
}

#[test]
fn a_link_starts_it_a_change_cuts_no_flow_and_the_switch_lifts_a_block() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    let overview = openwrt.wait_state("direct", Some("unconfigured"));
    assert_eq!(overview["mode"], "simple");
    assert_eq!(lab.router.sh(&format!("stat -c %a {SETTINGS}")), "600\n");

    openwrt.apply(&simple(&server, "")).unwrap();
    openwrt.wait_state("proxying", None);
    assert_route(&lab.lan, ORIGIN, Route::Tunnel);

    let (mut flow, pid) = (lab.lan.echo(ORIGIN.v4).unwrap(), openwrt.read(PID));
    let lists = format!(
        "option on_failure block\nlist direct_domain {}\nlist block_domain {}",
        ORIGIN_B.v4, ORIGIN_C.v4
    );
    openwrt.apply(&simple(&server, &lists)).unwrap();
    assert_route(&lab.lan, [ORIGIN_B.v4], Route::Direct);
    assert_refused(lab.lan.route(ORIGIN_C.v4));

    let error = openwrt
        .apply(&simple(&server, "list network wan"))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("anytls-gateway.main.network: `wan` is a WAN"),
        "{error}"
    );
    for action in ["start", "restart"] {
        openwrt.service(action).unwrap_err();
    }
    openwrt.wait_state("last_good", Some("bad_config"));
    echo_on(&mut flow, 100).unwrap();
    assert_eq!(openwrt.read(PID), pid);

    openwrt.service("stop").unwrap();
    openwrt.wait_state("blocked", Some("bad_config"));
    openwrt.service("start").unwrap_err();
    // As after a power cut. The block is back before the daemon is.
    lab.router.sh("/usr/bin/anytls-gateway cleanup");
    openwrt.procd.signal(Signal::SIGSTOP);
    openwrt.service("boot").unwrap();
    openwrt.wait_state("blocked", Some("bad_config"));
    openwrt.procd.signal(Signal::SIGCONT);
    let overview = openwrt.wait_state("last_good", Some("bad_config"));
    assert!(overview["detail"].to_string().contains("is a WAN"));
    assert_route(&lab.lan, [ORIGIN_B.v4], Route::Direct);
    assert_route(&lab.lan, [ORIGIN.v4], Route::Tunnel);

    openwrt
        .apply(&simple(&server, "option enabled 0\noption dns wrong"))
        .unwrap();
    assert_eq!(
        openwrt.wait_state("direct", Some("disabled"))["running"],
        false
    );
    assert_route(&lab.lan, ORIGIN, Route::Direct);
    openwrt.apply(&simple(&server, "")).unwrap();
    openwrt.wait_state("proxying", None);
    openwrt
        .apply("config gateway main\noption mode simple")
        .unwrap();
    openwrt.wait_state("direct", Some("unconfigured"));
}

#[test]
fn an_upgrade_keeps_the_yaml_its_behaviour_and_whether_it_was_enabled() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), lab.openwrt());
    let rules = format!(
        "rules:\n  - IP-CIDR,{},DIRECT\n  - MATCH,node\n",
        ORIGIN_B.v4
    );
    let yaml = include_str!("v0.1.0/openwrt.yaml")
        .replace("br-lan", LAN_INTERFACE)
        .replace("proxies:\n", &format!("proxies:\n  - {}\n", server.node()))
        + &rules;
    openwrt.write(YAML, &yaml);
    let upgrade = |script: &str| lab.router.sh(&format!("export PKG_UPGRADE=1; {script}"));
    let start = format!("{MIGRATE}; /etc/init.d/anytls-gateway start");

    upgrade(&start);
    let overview = openwrt.wait_state("direct", Some("disabled"));
    assert_eq!(
        (&overview["mode"], &overview["starts_at_boot"]),
        (&json!("file"), &json!(true))
    );
    openwrt.service("boot").unwrap();
    assert_eq!(openwrt.read("/run/procd/instance"), "");

    lab.router.sh(&format!("rm {SETTINGS}"));
    upgrade(&start);
    assert_eq!(openwrt.wait_state("proxying", None)["mode"], "file");
    assert_route(&lab.lan, [ORIGIN.v4], Route::Tunnel);
    assert_route(&lab.lan, [ORIGIN_B.v4], Route::Direct);
    // As released, the router's own traffic is left alone.
    assert_route(&lab.router, [ORIGIN.v4], Route::Router);

    // A later upgrade, by apk's hook, leaves the settings alone and starts a new process.
    let (settings, pid) = ("config gateway main\noption router 1\n", openwrt.read(PID));
    openwrt.write(SETTINGS, settings);
    lab.router
        .sh(include_str!("../../../configs/openwrt/hooks/upgraded.sh"));
    openwrt.wait_state("proxying", None);
    assert_ne!(openwrt.read(PID), pid);
    assert_route(&lab.router, [ORIGIN.v4], Route::Tunnel);
    assert_eq!(
        [SETTINGS, YAML].map(|it| openwrt.read(it)),
        [settings, &yaml]
    );
}

#[test]
fn between_a_stop_and_a_start_only_an_upgrade_holds_traffic_back() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    openwrt.apply(&simple(&server, "")).unwrap();
    openwrt.wait_state("proxying", None);
    openwrt.service("stop").unwrap();
    assert_route(&lab.lan, [ORIGIN.v4], Route::Direct);

    openwrt.service("start").unwrap();
    openwrt.wait_state("proxying", None);
    lab.router
        .sh("PKG_UPGRADE=1 /etc/init.d/anytls-gateway stop");
    let waiting = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| lab.lan.route(ORIGIN.v4));
        lab.router
            .sh("PKG_UPGRADE=1 /etc/init.d/anytls-gateway start");
        waiting.join().unwrap()
    });
    assert_eq!(waiting.unwrap(), Route::Tunnel);
}

#[test]
fn the_gateway_serves_while_opkg_downloads_the_rest_of_an_upgrade() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    let functions = "default_prerm() { /etc/init.d/anytls-gateway stop; }
                     default_postinst() { /etc/init.d/anytls-gateway start; }";
    openwrt.write("/usr/lib/functions.sh", functions);
    let upgrade = |hook: &str| {
        lab.router
            .sh(&format!("set +eu; export PKG_UPGRADE=1\n{hook}"))
    };
    openwrt.apply(&simple(&server, "")).unwrap();
    openwrt.wait_state("proxying", None);

    // One that runs goes on running, even if it would not start at boot.
    for action in ["enable", "disable"] {
        openwrt.service(action).unwrap();
        let pid = openwrt.read(PID);
        upgrade(include_str!("../../../configs/openwrt/hooks/removing.sh"));
        assert_route(&lab.router, [ORIGIN.v4], Route::Tunnel);
        upgrade(include_str!("../../../configs/openwrt/hooks/installed.sh"));
        openwrt.wait_state("proxying", None);
        assert_ne!(openwrt.read(PID), pid);
    }
}
