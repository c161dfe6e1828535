//! UCI's settings as the config that they make.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::{Uci, networks, option_of};
use crate::config::{
    Config, Error, Firewall, GeoKind, Input, ListSource, NodeSource, OnFailure, Warnings,
};

const NODE: &str = "config node\noption link 'anytls://hunter2@a.example#a'\n";
const NETWORK: &str = "config interface loopback\noption device lo
    config interface lan\noption device br-lan
    config interface guest\noption type bridge
    config interface iot\noption device @lan.7
    config interface vpn\noption proto wireguard
    config interface radio
    config interface loop\noption device @loop
    config interface wan6\noption device @lan
    config interface fibre\noption device eth1\noption proto pppoe
    config interface modem\noption device eth1
    config interface lte\noption device wwan0";
const FIREWALL: &str =
    "config zone\noption name lan\noption masq 1\noption input ACCEPT\nlist network lan
    config zone\noption name wan\noption network 'wan fibre'
    config zone\noption name backup\noption masq 1\nlist network lte";
const YAML: &str = "lan: {interfaces: [eth9], firewall: obey}\non-failure: block\n\
    proxies: ['anytls://p@b.example#b', 'anytls://p@c.example#c']\n";

fn etc(settings: &str, yaml: &str) -> TempDir {
    let etc = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("config/network", NETWORK),
        ("config/firewall", FIREWALL),
        ("config/anytls-gateway", settings),
        ("anytls-gateway/config.yaml", yaml),
    ] {
        crate::file::replace(&etc.path().join(name), text.as_bytes()).unwrap();
    }
    etc
}

fn load_from(etc: &Path) -> Result<(Config, Vec<String>), Error> {
    let mut warnings = Warnings::default();
    let config = Input::Uci(Uci::under(etc)).load(&mut warnings)?;
    Ok((config, warnings.lines()))
}

/// `settings` goes on from the head of the main section.
fn load(settings: &str, yaml: &str) -> Result<(Config, Vec<String>), Error> {
    load_from(etc(&format!("config gateway main\n{settings}"), yaml).path())
}

fn rules(config: &Config) -> Vec<String> {
    config.rules.list.iter().map(ToString::to_string).collect()
}

#[test]
fn networks_get_their_devices_and_every_kind_of_wan_is_known() {
    let found = networks::read(&etc("", "").path().join("config")).unwrap();
    let shown = found.iter().map(|it| {
        let device = it.device.as_deref().unwrap_or("-");
        format!("{}={device}{}", it.name, if it.wan { "!" } else { "" })
    });
    assert_eq!(
        shown.collect::<Vec<_>>().join(" "),
        "lan=br-lan guest=br-guest iot=br-lan.7 vpn=vpn radio=- loop=- \
         wan6=br-lan! fibre=eth1! modem=eth1! lte=wwan0!"
    );
    let (config, warnings) = load(&format!("option network 'guest gone vpn'\n{NODE}"), "").unwrap();
    assert_eq!(config.lan.unwrap().interfaces, ["br-guest", "vpn"]);
    assert!(warnings[0].ends_with("not served: `gone`"), "{warnings:?}");
}

#[test]
fn one_link_makes_what_the_shipped_file_makes() {
    let shipped = include_str!("../../../../configs/openwrt/config.yaml");
    let shipped = shipped.replace("proxies:\n", "proxies:\n  - anytls://hunter2@a.example#a\n");
    let (by_file, _) = load("", &shipped).unwrap();
    let (simple, warnings) = load(NODE, "not: [read").unwrap();
    assert_eq!(warnings, [""; 0]);
    assert_eq!(rules(&simple), ["MATCH,Proxy"]);
    assert_eq!(
        (simple.lan, simple.dns, simple.nodes, simple.on_failure),
        (by_file.lan, by_file.dns, by_file.nodes, by_file.on_failure)
    );
}

#[test]
fn the_lans_queries_are_answered_when_the_routers_own_go_direct() {
    let (config, warnings) = load(&format!("option router 0\n{NODE}"), "").unwrap();
    assert!(config.dns.service.unwrap().intercept_router);
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn devices_come_first_then_the_narrowest_entries_then_the_preset() {
    let settings = format!(
        "option preset bypass_country\noption country IR
         list block_domain '*.Example.org 203.0.113.0/24'\nlist direct_domain a.example.org
         list proxy_domain 203.0.113.7\n{NODE}
         config device\noption mac 02-00-00-00-00-0A\noption policy node\noption node a
         config device\noption mac 02:00:00:00:00:0b
         config device\noption mac 02:00:00:00:00:0c\noption policy block\noption enabled 0"
    );
    assert_eq!(
        rules(&load(&settings, "").unwrap().0),
        [
            "SRC-MAC,02:00:00:00:00:0a,a",
            "DOMAIN-SUFFIX,a.example.org,DIRECT",
            "DOMAIN-SUFFIX,example.org,REJECT",
            "IP-CIDR,203.0.113.7/32,Proxy",
            "IP-CIDR,203.0.113.0/24,REJECT",
            "DOMAIN-SUFFIX,ir,DIRECT",
            "GEOIP,ir,DIRECT",
            "MATCH,Proxy",
        ]
    );
    for (preset, last) in [
        ("bypass_country", "MATCH,Proxy"),
        ("blocked_only", "MATCH,DIRECT"),
    ] {
        for dns in ["real", "fake", "off"] {
            let settings = format!("option preset {preset}\noption dns {dns}\n{NODE}");
            let (config, warnings) = load(&settings, "").unwrap();
            assert_eq!(warnings, [""; 0]);
            assert_eq!(rules(&config).last().unwrap(), last);
            assert_eq!(config.rules.global.name(), "Proxy");
            assert_eq!(config.dns.service.is_some(), dns != "off");
            assert_eq!(config.dns.fake_ip().is_some(), dns == "fake");
        }
    }
}

#[test]
fn in_file_mode_only_what_is_set_replaces_the_files_own() {
    let etc = etc("config gateway main\noption enabled 1", YAML);
    let file = Input::File(Uci::under(etc.path()).yaml);
    assert_eq!(
        load_from(etc.path()).unwrap().0,
        file.load(&mut Warnings::default()).unwrap()
    );

    let settings = format!(
        "option mode file\nlist network guest\noption router 1\noption on_failure direct\n{NODE}\
         config device\noption mac 02:00:00:00:00:0a\noption policy node\noption node later"
    );
    let (config, warnings) = load(&settings, YAML).unwrap();
    // The device's group does not become the file's first, which would take everything.
    assert_eq!(
        rules(&config),
        [
            "SRC-MAC,02:00:00:00:00:0a,device 02:00:00:00:00:0a",
            "MATCH,b"
        ]
    );
    let lan = config.lan.unwrap();
    assert_eq!(lan.interfaces, ["br-guest"]);
    assert_eq!(
        (lan.firewall, lan.router, config.on_failure),
        (Firewall::Obey, true, OnFailure::Direct)
    );
    assert_eq!(
        warnings,
        ["these UCI settings count only in simple mode: `node`"]
    );

    let port_only = "mixed-port: 7890\nproxies: ['anytls://p@b.example']";
    assert_eq!(load("", port_only).unwrap().0.lan, None);
    let lan = load("option mode file", port_only).unwrap().0.lan;
    assert_eq!(lan.unwrap().interfaces, ["br-lan"]);
    let error = load("list network lan", &format!("{YAML}udp-timeout: x")).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("config.yaml: line 4: udp-timeout"),
        "{error}"
    );
}

#[test]
fn each_wrong_value_is_refused_once_at_its_option_and_no_secret_is_repeated() {
    let device = "config device\noption mac 02:00:00:00:00:0a\n";
    let subscription = "config subscription\noption url https://a.example/hunter2\noption name x\n";
    for (settings, section, option) in [
        ("option enabled maybe", "main", "enabled"),
        ("option mode yaml", "main", "mode"),
        ("list network modem", "main", "network"),
        ("list network radio", "main", "network"),
        ("option state_dir state", "main", "state_dir"),
        ("option dashboard 1", "main", "dashboard_secret"),
        ("option dashboard_port 70000", "main", "dashboard_port"),
        ("option country china", "main", "country"),
        (
            "list block_domain a.example\nlist block_domain a,DIRECT",
            "main",
            "block_domain",
        ),
        ("list direct_domain 203.0.113.300", "main", "direct_domain"),
        ("list proxy_dns ftp://a.example", "main", "proxy_dns"),
        ("list direct_dns ftp://a.example", "main", "direct_dns"),
        (
            "option dns fake\nlist direct_dns ftp://a.example",
            "main",
            "direct_dns",
        ),
        ("option geoip_url hunter2", "main", "geoip_url"),
        ("config node", "@node[0]", "link"),
        (
            "config node n\noption link https://a.example/hunter2",
            "n",
            "link",
        ),
        (
            "config node n\noption link anytls://hunter2@a.example:0",
            "n",
            "link",
        ),
        (
            "config node n\noption link trojan://hunter2@a.example",
            "n",
            "link",
        ),
        (NODE, "@node[1]", "link"),
        ("config subscription s\noption url hunter2", "s", "url"),
        (
            &format!("{subscription}option exclude '('"),
            "@subscription[0]",
            "exclude",
        ),
        (&subscription.repeat(2), "@subscription[1]", "name"),
        ("config device d\noption mac 1", "d", "mac"),
        (&format!("{device}option policy node"), "@device[0]", "node"),
        (&device.repeat(2), "@device[1]", "mac"),
        ("option on_faliure block", "main", ""),
        ("config devcie d", "d", ""),
        ("config gateway other", "other", ""),
    ] {
        let error = load(&format!("{settings}\n{NODE}"), "").unwrap_err();
        let option = Some(option).filter(|it| !it.is_empty());
        assert_eq!(option_of(&error), Some((section, option)), "{error}");
        let text = error.to_string();
        assert!(!text.contains("hunter2") && !text.contains('\n'), "{text}");
    }
    let error = load("option dns x\noption preset x\nconfig device", "").unwrap_err();
    assert_eq!(error.split().count(), 3);
}

#[test]
fn state_dir_takes_the_downloads_and_leaves_the_users_own_files() {
    let yaml = format!(
        "{YAML}state-dir: /mnt/a
proxy-providers: {{s: {{type: http, url: 'https://a.example', path: ./s.yaml}}}}
rule-providers:
  own: {{type: file, behavior: domain, path: own.txt}}
  far: {{type: http, behavior: domain, url: 'https://a.example/b', path: /opt/far}}"
    );
    for (settings, folder) in [("", "/mnt/a"), ("option state_dir /mnt/b", "/mnt/b")] {
        let (config, _) = load(settings, &yaml).unwrap();
        assert_eq!(config.state_dir, Path::new(folder));
        assert!(matches!(&config.providers[0].source,
            NodeSource::Http(it) if it.path == config.state_dir.join("s.yaml")));
        assert!(
            config
                .rules
                .geodata
                .source(GeoKind::Ip)
                .download
                .path
                .starts_with(folder)
        );
        assert!(matches!(&config.rules.providers[0].source,
            ListSource::File { path, .. } if path.ends_with("anytls-gateway/own.txt")));
        assert!(matches!(&config.rules.providers[1].source,
            ListSource::Http(it) if it.path == Path::new("/opt/far")));
    }
}

#[test]
fn settings_saved_on_windows_read_the_same() {
    let etc = etc(NODE, "");
    let (expected, _) = load_from(etc.path()).unwrap();
    let text = format!("\u{feff}{}", NODE.replace('\n', " \r\n"));
    fs::write(Uci::under(etc.path()).settings, text).unwrap();
    assert_eq!(load_from(etc.path()).unwrap().0, expected);
}
