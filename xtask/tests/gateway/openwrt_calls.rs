//! The calls that the web page makes, against the running daemon.

use serde_json::{Value, json};
use xtask::lab::*;

use crate::household::{assert_refused, assert_route};
use crate::openwrt_service::{YAML, installed, link, simple};

const TOKEN: &str = "subscription-token";
const DASHBOARD_SECRET: &str = "dashboard-secret";

/// The text at `key` in each entry of a list.
fn each<'a>(list: &'a Value, key: &str) -> Vec<&'a str> {
    let entries = list.as_array().unwrap_or_else(|| panic!("no list: {list}"));
    entries.iter().filter_map(|it| it[key].as_str()).collect()
}

#[test]
fn the_page_sees_and_steers_nodes_and_devices_and_no_read_call_gives_a_secret() {
    let lab = Lab::new();
    let (tokyo, osaka, openwrt) = (lab.server(), lab.server(), installed(&lab));
    let call = |method: &str, arguments: Value| openwrt.call(method, &arguments);
    let job = |method: &str, arguments: Value| {
        assert_eq!(call(method, arguments), json!({"job": method}));
        openwrt.finish(method)
    };
    assert_eq!(call("nodes", json!({}))["nodes"], json!([]));
    assert_eq!(openwrt.finish("test")["result"], Value::Null);
    let error = job("test", json!({}))["error"].to_string();
    assert!(error.contains("not running"), "{error}");

    let site = lab.website("provider.example", far(80));
    site.put("nodes", link(&osaka, "osaka, <b>"));
    let subscription = format!(
        "option state_dir /run/state\n\
         config subscription\noption name provider\noption url 'http://{}/nodes?t={TOKEN}'\n",
        far(80).v4
    );
    openwrt.apply(&simple(&tokyo, &subscription)).unwrap();
    let nodes = wait_for("the subscription", || {
        Some(call("nodes", json!({}))).filter(|it| it["nodes"][1].is_object())
    });
    assert_eq!(each(&nodes["nodes"], "name"), ["tokyo", "osaka, <b>"]);
    assert_eq!(nodes["main"], "Proxy");

    let selection = json!({"group": "Proxy", "member": "tokyo"});
    assert_eq!(call("select", selection), json!({}));
    assert!(call("select", json!({"group": "none"}))["error"].is_string());
    assert_eq!(openwrt.wait_state("proxying", None)["node"], "tokyo");
    assert_eq!(lab.router.sh("ls /run/state"), "proxies\nstate.json\n");
    assert_route(&lab.lan, [ORIGIN.v4], Route::Tunnel);
    assert!(osaka.targets().is_empty());

    let devices = call("devices", json!({}));
    let mac = each(&devices["devices"], "mac")[0];
    let apply_policy = |policy: &str| {
        let device = format!("{subscription}config device\noption mac {mac}\n{policy}");
        openwrt.apply(&simple(&tokyo, &device)).unwrap()
    };
    apply_policy("option policy direct");
    assert_route(&lab.lan, ORIGIN, Route::Direct);
    apply_policy("option policy block");
    assert_refused(lab.lan.route(ORIGIN.v4));
    let printed = apply_policy("option policy node\noption node gone");
    assert!(printed.contains("another stands in"), "{printed}");
    assert_route(&lab.lan, [ORIGIN.v4], Route::Tunnel);
    apply_policy("option policy node\noption node 'osaka, <b>'");
    assert_route(&lab.lan, [ORIGIN.v4], Route::Tunnel);
    assert!(!osaka.targets().is_empty());
    let question = json!({"host": "https://example.org/a", "from": CLIENT.v4});
    assert_eq!(call("explain", question)["exit"], "osaka, <b>");
    assert!(call("explain", json!({"host": "a;b"}))["error"].is_string());

    let tested = job("test", json!({}));
    assert_eq!(each(&tested["result"]["results"], "name").len(), 2);
    assert!(tested["result"]["results"][0]["latency_ms"].is_u64());
    site.put("nodes", link(&osaka, "a") + "\n" + &link(&osaka, "b"));
    let updated = job("update", json!({"name": "provider"}));
    assert_eq!(updated["result"]["lists"][0]["entries"], 2);
    assert_eq!(
        each(&call("lists", json!({}))["lists"], "name"),
        ["provider"]
    );
    let doctor = job("doctor", json!({}));
    assert!(each(&doctor["result"]["checks"], "subject").contains(&"node tokyo, heartbeat"));

    tokyo.stop();
    assert!(lab.router.route(ORIGIN.v4).is_err());
    job("test", json!({"name": "tokyo"}));
    openwrt.wait_state("failing", Some("nodes_down"));
    assert!(each(&call("failures", json!({}))["failures"], "exit").contains(&"Proxy"));

    let log = openwrt.procd.log().replace('\n', "\nanytls-gateway: ");
    let login = "luci: accepted login on /admin/services/anytls-gateway/log";
    openwrt.write("/run/syslog", &format!("{}\n{login}\n", log.repeat(500)));
    let lines = call("log", json!({}))["lines"].take();
    assert_eq!(lines.as_array().unwrap().len(), 500);
    assert_ne!(lines[499], login);
    assert_eq!(
        call("networks", json!({}))["networks"][1],
        json!({"name": "wan", "device": WAN_INTERFACE, "wan": true})
    );
    let reads = [
        "overview", "nodes", "lists", "devices", "networks", "failures", "log",
    ];
    let answers = reads.map(|method| call(method, json!({})));
    let all = json!([answers, tested, updated, doctor]).to_string();
    assert!(!all.contains(PASSWORD) && !all.contains(TOKEN), "{all}");
}

#[test]
fn a_slow_call_answers_at_once_and_runs_only_once() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    openwrt.apply(&simple(&server, "")).unwrap();
    openwrt.wait_state("proxying", None);
    // The job cannot end while the daemon is held.
    lab.router
        .sh("kill -STOP $(cat /var/run/anytls-gateway.pid)");
    assert_eq!(openwrt.call("test", &json!({})), json!({"job": "test"}));
    assert_eq!(
        openwrt.call("job", &json!({"name": "test"}))["running"],
        true
    );
    let again = openwrt.call("test", &json!({}));
    assert_eq!(again["error"], "the job `test` is still running");
    lab.router
        .sh("kill -CONT $(cat /var/run/anytls-gateway.pid)");
    assert_eq!(
        each(&openwrt.finish("test")["result"]["results"], "name"),
        ["tokyo"]
    );

    openwrt.service("stop").unwrap();
    openwrt.service("disable").unwrap();
    assert_eq!(
        openwrt.wait_state("direct", Some("stopped"))["starts_at_boot"],
        false
    );
    openwrt.call("restart", &json!({}));
    assert_eq!(openwrt.finish("restart")["result"], json!({}));
    assert_eq!(openwrt.wait_state("proxying", None)["starts_at_boot"], true);
}

#[test]
fn settings_and_files_are_checked_before_they_are_saved() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    let call = |method: &str, arguments: Value| openwrt.call(method, &arguments);
    let main = json!({".type": "gateway", ".name": "main", ".index": 0, "network": ["lan"]});
    assert_eq!(
        call("check_settings", json!({"sections": [main]}))["ok"],
        true
    );
    let node = json!({".type": "node", ".name": "cfg01", "link": "anytls://host"});
    let verdict = call("check_settings", json!({"sections": [main, node]}));
    let error = &verdict["errors"][0];
    assert_eq!(
        json!([verdict["ok"], error["section"], error["option"]]),
        json!([false, "cfg01", "link"])
    );

    let shipped = call("read_file", json!({}))["text"].clone();
    assert!(shipped.to_string().contains("proxies:"));
    let good = format!("proxies:\n  - {}\n", server.node());
    let bad = json!({"text": good.clone() + "rules:\n  - MATCH,nod\n"});
    for method in ["check_file", "write_file"] {
        assert_eq!(call(method, bad.clone())["errors"][0]["line"], 4);
    }
    assert_eq!(call("check_file", json!({"text": good}))["ok"], true);
    assert_eq!(openwrt.read(YAML), shipped);

    let settings = format!(
        "config gateway main\noption mode file\noption state_dir /run/state\n\
         option dashboard 1\noption dashboard_secret {DASHBOARD_SECRET}\n"
    );
    lab.router
        .sh("mkdir -p /run/state/ui && echo board > /run/state/ui/index.html");
    openwrt.apply(&settings).unwrap();
    assert!(call("write_file", json!({}))["error"].is_string());
    openwrt.write("/var/run/anytls-gateway.upload", &good);
    assert_eq!(call("write_file", json!({}))["ok"], true);
    assert_eq!(openwrt.finish("reload")["result"], json!({}));
    let overview = openwrt.wait_state("proxying", None);
    assert_route(&lab.lan, [ORIGIN.v4], Route::Tunnel);
    assert_eq!(openwrt.read(YAML), good);
    assert_eq!(openwrt.read("/var/run/anytls-gateway.upload"), "");

    assert_eq!(
        call("dashboard", json!({})),
        json!({"port": 9090, "secret": DASHBOARD_SECRET, "path": "/ui/"})
    );
    assert_eq!(
        lab.lan
            .sh(&format!("curl -sS http://{}:9090/ui/", ROUTER.v4)),
        "board\n"
    );
    assert!(!overview.to_string().contains(DASHBOARD_SECRET));
}

#[test]
fn a_new_port_or_folder_that_cannot_be_used_is_refused() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    let refused = |port: u16, folder: &str| {
        let main = json!({
            ".type": "gateway", ".name": "main", "mode": "simple", "state_dir": folder,
            "dashboard": "1", "dashboard_port": port, "dashboard_secret": DASHBOARD_SECRET,
        });
        let verdict = openwrt.call("check_settings", &json!({"sections": [main]}));
        each(&verdict["errors"], "option").join(" ")
    };
    let _dnsmasq = lab.dnsmasq(&lab.router, "no-resolv");
    assert_eq!(refused(53, "/proc/data"), "dashboard_port state_dir");
    assert_eq!(refused(9090, &format!("{YAML}/data")), "state_dir");
    lab.router.sh("mkdir /run/disk");
    assert_eq!(refused(9090, "/run/disk/a/b"), "");
    assert_eq!(lab.router.sh("ls -A /run/disk"), "");

    // What is saved stays acceptable, though we hold the port and the folder is of no use.
    let saved = format!(
        "option dashboard 1\noption dashboard_secret {DASHBOARD_SECRET}\noption state_dir /proc/data"
    );
    openwrt.apply(&simple(&server, &saved)).unwrap();
    wait_until("the port", || lab.lan.connect((ROUTER.v4, 9090)).is_ok());
    assert_eq!(refused(9090, "/proc/data"), "");
}

#[test]
fn the_overview_names_the_lists_that_the_rules_lack() {
    let lab = Lab::new();
    let (server, openwrt) = (lab.server(), installed(&lab));
    let _site = lab.website("lists.example", far(80));
    let url = format!("http://{}/absent", far(80).v4);
    let preset = format!(
        "option preset bypass_country\noption country ir\noption geoip_url {url}\n\
         config subscription\noption url {url}"
    );
    for (settings, missing) in [(&*preset, json!(["geoip"])), ("", json!([]))] {
        openwrt.apply(&simple(&server, settings)).unwrap();
        assert_eq!(
            openwrt.wait_state("proxying", None)["missing_lists"],
            missing
        );
    }
}

#[test]
fn the_plugin_lists_the_calls_that_the_manual_has_and_refuses_others() {
    let lab = Lab::new();
    let openwrt = lab.openwrt();
    let listed = lab.router.sh("/usr/libexec/rpcd/anytls-gateway list");
    let listed: serde_json::Map<String, Value> = serde_json::from_str(&listed).unwrap();
    let manual = include_str!("../../../docs/uci.md");
    let tables = &manual[manual.find("| Read call").unwrap()..manual.find("### Jobs").unwrap()];
    let rows = tables
        .lines()
        .filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    let mut documented: Vec<&str> = rows.collect();
    documented.sort_unstable();
    assert_eq!(listed.keys().collect::<Vec<_>>(), documented);

    for (method, arguments, words) in [
        ("nonsense", json!({}), "no such call"),
        ("job", json!({"name": "../control"}), "no such job"),
        ("select", json!({"group": 1}), "not of the types"),
    ] {
        let answer = openwrt.call(method, &arguments);
        assert!(answer["error"].to_string().contains(words), "{answer}");
    }
}
