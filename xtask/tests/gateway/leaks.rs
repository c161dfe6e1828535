//! Ways in which a flow that is meant for a node could reach the WAN, and states that could go
//! unnoticed. All run under OpenWrt's ruleset with NAT.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use xtask::lab::*;

use crate::doctor::detail;
use crate::household::*;

fn watched(attach: Attach) -> Home {
    let home = Home::new(attach);
    home.load_fw4("");
    home.watch_for_leaks();
    home
}

#[test]
fn a_scan_does_not_displace_a_handshake_that_is_late() {
    let mut home = watched(Attach::Preferred);
    home.interfaces = "lan0, guest0";
    let scanner = home.plug_in("guest0", 1);
    let Lab { lan, router, .. } = &home.lab;
    // The firewall would hide a leak, by dropping what it has not seen open.
    router.nft("insert rule inet fw4 forward accept");
    let _gateway = home.start();
    lan.nft("table inet late { chain c { type filter hook output priority 0; tcp flags ack / syn,ack drop; }; }");
    let flows =
        [ORIGIN.v4, ORIGIN.v6].map(|origin| lan.connect((origin, Service::Echo.port())).unwrap());

    scanner.nft("table ip deaf { chain c { type filter hook input priority 0; drop; }; }");
    let probe = scanner.udp_for(ORIGIN_B.v4);
    scanner.run(|| {
        for port in 10_000..15_000 {
            let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).unwrap();
            socket
                .connect(&SocketAddr::new(ORIGIN.v4, port).into())
                .unwrap_err();
            probe.send_to(b"?", (ORIGIN_B.v4, port)).unwrap();
        }
    });
    assert!(home.counter("dropped_syn_flood") > 0);

    lan.nft("delete table inet late");
    for mut flow in flows {
        flow.write_all(b"a secret").unwrap();
        flow.read_exact(&mut [0; 8]).unwrap();
    }
    assert_route(lan, ORIGIN, Route::Tunnel);
    assert_eq!(home.leaks(), 0);
}

#[test]
fn a_call_that_went_on_during_a_stop_is_proxied_again() {
    let home = watched(Attach::Preferred);
    let gateway = home.start();
    let calls = [ORIGIN.v4, ORIGIN.v6].map(|origin| (home.lab.lan.udp_for(origin), origin));
    let talk = || {
        for (call, origin) in calls.iter().chain(&calls) {
            udp_echo_on(call, *origin, 100).unwrap();
        }
    };
    talk();
    assert!(gateway.stop().success());
    talk();
    assert_eq!(home.leaks(), 4);
    let _gateway = home.start();
    talk();
    assert_eq!(home.leaks(), 4);
}

#[test]
fn a_restart_lets_nothing_out() {
    for attach in attachments() {
        let mut home = watched(attach);
        home.lan_keys = "firewall: obey, router: true";
        let Lab { lan, router, .. } = &home.lab;
        let gateway = home.start();
        let call = lan.udp_for(ORIGIN.v4);
        udp_echo_on(&call, ORIGIN.v4, 100).unwrap();

        // As the init script does, and then procd.
        gateway.signal(Signal::SIGUSR2);
        assert!(gateway.stop().success());
        call.send_to(b"voice", (ORIGIN.v4, Service::Recorder.port()))
            .unwrap();
        knock(lan);
        knock(router);
        assert_route(lan, [ORIGIN_B.v4], Route::Router);

        let _gateway = home.start();
        udp_echo_on(&call, ORIGIN.v4, 100).unwrap();
        assert_route(router, ORIGIN, Route::Tunnel);
        assert_eq!(home.leaks(), 0);
    }
}

#[test]
fn a_restart_into_another_layout_lets_nothing_out() {
    let home = watched(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    // The firewall would hide a leak, by dropping what it has not seen open.
    router.nft("insert rule inet fw4 forward accept");
    let gateway = home.start();
    let mut flow = lan.echo(ORIGIN.v4).unwrap();
    // The device sleeps through the restart, and so misses the end of its connection.
    lan.nft("table ip nap { chain c { type filter hook input priority 0; drop; }; }");
    let settings = map_id(&home.lab, &gateway, "anytls_settings");
    gateway.signal(Signal::SIGUSR2);
    assert!(gateway.wait_exit().success());
    // The layout's version is among these.
    let zeros = "0 ".repeat(16);
    router.sh(&format!(
        "bpftool map update id {settings} key 0 0 0 0 value {zeros}"
    ));

    let _gateway = home.start();
    lan.nft("delete table ip nap");
    flow.write_all(b"a secret").unwrap();
    let woken = flow.read(&mut [0]).unwrap_err();
    assert_eq!(woken.kind(), std::io::ErrorKind::ConnectionReset);
    assert_eq!(home.leaks(), 0);
}

#[test]
fn a_reload_that_the_kernel_refuses_is_not_applied_later() {
    let mut home = watched(Attach::Preferred);
    home.interfaces = "lan0, guest0";
    let gateway = home.start();
    let rules = map_id(&home.lab, &gateway, "anytls_rules");
    (home.lab.router).sh(&format!("bpftool map freeze id {rules}"));
    (home.interfaces, home.on_failure) = ("guest0", "block");
    let refusal = gateway.reload(&home.config().replace(",REJECT", ",DIRECT"));
    assert!(refusal.unwrap_err().to_string().contains("not reloaded"));

    // A change in the network makes the gateway write its settings again.
    let _guest = home.plug_in("guest0", 1);
    wait_serving(&gateway, "guest0", 1);
    assert_route(&home.lab.lan, ORIGIN, Route::Tunnel);
    assert_refused(home.lab.lan.route(ORIGIN_C.v4));
    assert_eq!(home.leaks(), 0);
    gateway.kill();
    assert_route(&home.lab.lan, [ORIGIN.v4], Route::Router);
}

#[test]
fn a_daemon_that_is_stuck_is_ended() {
    let home = watched(Attach::Preferred);
    let gateway = home.start();
    gateway.signal(Signal::SIGSTOP);
    wait_within(Duration::from_secs(30), "its end", || {
        gateway.exit_status().is_some()
    });
    assert_route(&home.lab.lan, [ORIGIN.v4], Route::Router);
}

#[test]
fn a_block_that_is_left_behind_is_named() {
    let mut home = watched(Attach::Preferred);
    home.on_failure = "block";
    let gateway = home.start();
    assert!(gateway.stop().success());
    let status = || gateway.cli(&["status"]).unwrap_err().to_string();
    for said in [status(), detail(&home, "block")] {
        assert!(
            said.contains("dropping proxied traffic on lan0") && said.contains("cleanup"),
            "{said}"
        );
    }
    gateway.cli(&["cleanup"]).unwrap();
    assert!(!status().contains("dropping"));
}

/// A device behind a new `guest0`, which is a bridge.
fn behind_a_new_bridge(home: &Home) -> Host {
    let (router, device) = (&home.lab.router, Host::new());
    router.sh("ip link delete guest0 || true; ip link delete port0 || true");
    router.link("port0", &device, "eth0");
    router.ip("link add guest0 up type bridge\nlink set port0 master guest0");
    home.number("guest0", &device, "eth0", 1);
    device
}

/// The owner can still reach the router, and so the packets for the origin have reached it too.
#[track_caller]
fn assert_blocked(home: &Home, device: &Host) {
    for own in in_subnet(1, 1) {
        let ssh = home.lab.router.listen((own, 0));
        device.connect(ssh.local_addr().unwrap()).unwrap();
    }
    knock(device);
    assert_eq!(home.leaks(), 0);
}

fn blocking_guests() -> Home {
    let mut home = watched(Attach::Preferred);
    (home.interfaces, home.on_failure) = ("guest0", "block");
    (home.lab.router).nft("insert rule inet fw4 input iifname guest0 accept");
    home
}

#[test]
fn a_block_holds_from_boot_even_with_a_broken_file() {
    let home = blocking_guests();
    let before = home.lab.router.sh("nft list ruleset");
    let gateway = home.start();
    assert!(gateway.stop().success());
    // As a reboot would.
    gateway.cli(&["cleanup"]).unwrap();
    assert_eq!(home.lab.router.sh("nft list ruleset"), before);

    let broken = home.config().replace("MATCH,node", "MATCH,nod");
    let path = home.lab.write("config.yaml", &broken);
    (gateway.cli(&["prepare", "-c", path.to_str().unwrap()])).unwrap();
    let device = behind_a_new_bridge(&home);
    assert_blocked(&home, &device);
    assert_route(&home.lab.lan, [ORIGIN_B.v4], Route::Router);
    let status = gateway.cli(&["status"]).unwrap_err().to_string();
    assert!(status.contains("is dropping all that the LAN"), "{status}");

    let _gateway = home.lab.gateway(&broken);
    assert_route(&device, ORIGIN, Route::Tunnel);
    assert_route(&device, [ORIGIN_B.v4], Route::Router);
    assert_eq!(home.leaks(), 0);
}

#[test]
fn a_block_holds_across_a_recreated_bridge_until_it_is_lifted() {
    let mut home = blocking_guests();
    let _first = behind_a_new_bridge(&home);
    let gateway = home.start();
    // As when the firewall is stopped. The next look at the network brings the table back.
    home.lab.router.nft("delete table inet anytls_gateway");
    gateway.cli(&["reload"]).unwrap();

    gateway.signal(Signal::SIGSTOP);
    let device = behind_a_new_bridge(&home);
    assert_blocked(&home, &device);
    gateway.signal(Signal::SIGCONT);
    wait_serving(&gateway, "guest0", 2);
    assert_route(&device, [ORIGIN_B.v4], Route::Router);

    // Programs that a crash has left still pass what is direct.
    gateway.kill();
    let path = gateway.config_path().to_str().unwrap();
    gateway.cli(&["prepare", "-c", path]).unwrap();
    assert_route(&device, [ORIGIN_B.v4], Route::Router);
    let device = behind_a_new_bridge(&home);
    assert_blocked(&home, &device);

    home.on_failure = "direct";
    home.start().kill();
    assert_route(&behind_a_new_bridge(&home), [ORIGIN.v4], Route::Router);
}

#[test]
fn another_socket_does_not_give_a_second_daemon_the_kernel() {
    let home = watched(Attach::Preferred);
    let gateway = home.start();
    let mut flow = home.lab.lan.echo(ORIGIN.v4).unwrap();
    let socket = ["--socket", "/run/other.sock"];
    let second = home
        .lab
        .spawn_gateway(&home.config(), |command| _ = command.args(socket));
    assert!(!second.wait_exit().success());
    assert!(second.log().contains("already running"), "{}", second.log());
    let refusal = gateway.cli(&["cleanup", socket[0], socket[1]]).unwrap_err();
    assert!(refusal.to_string().contains("already running"), "{refusal}");
    echo_on(&mut flow, 100).unwrap();
    assert_eq!(gateway.log_lines("it is back"), [""; 0]);
}

#[test]
fn a_rule_that_names_a_private_network_or_nat64_is_honoured_short_of_our_own() {
    let mut home = watched(Attach::Preferred);
    home.interfaces = "lan0, guest0";
    let guest = home.plug_in("guest0", 1);
    let Lab { lan, internet, .. } = &home.lab;
    let [office, modem, translated] =
        ["10.9.0.5", "192.168.100.1", "64:ff9b::cb00:710a"].map(|it| it.parse::<IpAddr>().unwrap());
    for address in [office, modem, translated] {
        internet.ip(&format!("address add {address} dev lo"));
    }
    let is_proxied = |address: IpAddr| {
        lan.echo(address).unwrap();
        let target = SocketAddr::new(address, Service::Echo.port()).to_string();
        home.server.targets().contains(&target)
    };
    let gateway = home.start();
    assert_eq!([office, modem, translated].map(is_proxied), [false; 3]);

    let rules = "IP-CIDR,10.0.0.0/8,node\n  - IP-CIDR,10.0.1.2/32,node\n  - IP-CIDR6,64:ff9b::/96,node\n  - MATCH";
    gateway
        .reload(&home.config().replace("MATCH", rules))
        .unwrap();
    assert_eq!(
        [office, modem, translated].map(is_proxied),
        [true, false, true]
    );
    home.lab.router.nft("add rule inet fw4 user accept");
    let printer = guest.listen((in_subnet(1, 2).v4, 631));
    lan.connect(printer.local_addr().unwrap()).unwrap();
    assert_eq!(printer.accept().unwrap().1.ip(), CLIENT.v4);
}

#[test]
fn a_node_is_exempt_only_once_it_has_served_and_never_against_a_rule() {
    let home = watched(Attach::Preferred);
    let Lab { lan, internet, .. } = &home.lab;
    let node = home.server.endpoint();
    let dummy = (home.server.node().named("dummy"))
        .set("server", ORIGIN_B.v4.to_string())
        .set("port", Service::Peer.port());
    let with_rule = |rule: &str| {
        let group = "proxy-groups: [{name: all, type: fallback, proxies: [node, dummy]}]";
        let rest = format!("{group}\nrules: [{rule} 'MATCH,all']");
        config(&[home.server.node(), dummy.clone()], &rest)
    };
    let gateway = home.lab.gateway(&with_rule(""));
    gateway.cli(&["nodes", "test"]).ok();
    lan.echo(ORIGIN.v4).unwrap();
    wait_exempt(&home.lab, 1);
    assert_route(lan, [ORIGIN_B.v4], Route::Tunnel);

    let beside = internet.bind_udp(node);
    lan.udp_for(node.ip()).send_to(b"?", node).unwrap();
    assert_eq!(
        Route::of(beside.recv_from(&mut [0]).unwrap().1.ip()),
        Route::Tunnel
    );

    let rule = |target| format!("'IP-CIDR,{}/32,{target}',", node.ip());
    gateway.reload(&with_rule(&rule("REJECT"))).unwrap();
    assert_refused(lan.connect(node).map_err(Into::into));
    for named in [&*rule("node"), "'DOMAIN,site.example,REJECT',"] {
        gateway.reload(&with_rule("")).unwrap();
        wait_exempt(&home.lab, 1);
        gateway.reload(&with_rule(named)).unwrap();
        wait_exempt(&home.lab, 0);
    }
}

#[test]
fn warnings_reach_syslog_with_their_level() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "lan0, wan0";
    let path = home.lab.dir().join("log");
    let syslog = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    syslog.set_read_timeout(Some(patience())).unwrap();
    let _gateway = (home.lab).spawn_gateway(&home.config(), |it| {
        it.env("ANYTLS_GATEWAY_SYSLOG", &path);
    });
    let mut lines = std::iter::repeat_with(|| {
        let mut line = [0; 1000];
        let length = syslog.recv(&mut line).unwrap();
        String::from_utf8_lossy(&line[..length]).into_owned()
    });
    for (text, start) in [
        ("is the WAN", "<28>anytls-gateway["),
        ("is ready", "<30>anytls-gateway["),
    ] {
        let line = lines.find(|line| line.contains(text)).unwrap();
        assert!(line.starts_with(start), "{line}");
    }
}

#[test]
fn a_missing_lan_is_a_warning_only_once_the_router_has_booted() {
    let mut home = Home::new(Attach::Preferred);
    home.interfaces = "br-lan";
    for (uptime, level) in [(10, "INFO"), (1000, "WARN")] {
        let script = format!(
            "#!/bin/sh
             exec unshare --time --monotonic=$(({uptime} - $(cut -d. -f1 /proc/uptime))) \\
                 --kill-child '{}' \"$@\"",
            gateway_binary().display()
        );
        let path = home.lab.write("at-uptime", script);
        home.lab.router.sh(&format!("chmod +x {}", path.display()));
        let gateway = (home.lab).spawn_gateway_from(&path, &home.config(), |_| {});
        let line = gateway.wait_log("br-lan does not exist");
        assert!(line.contains(level), "{line}");
        gateway.kill();
        wait_until("the gateway to end", || gateway.cli(&["cleanup"]).is_ok());
    }
}

#[test]
fn the_last_good_config_serves_when_a_start_finds_the_file_broken() {
    let home = watched(Attach::Preferred);
    let gateway = home.start();
    let good = home.config().replace(",REJECT", ",DIRECT");
    gateway.reload(&good).unwrap();
    let broken = good.replace("MATCH,node", "MATCH,nod");
    gateway.reload(&broken).unwrap_err();
    assert!(gateway.stop().success());

    let gateway = home.lab.gateway(&broken);
    assert_route(&home.lab.lan, ORIGIN, Route::Tunnel);
    assert_route(&home.lab.lan, [ORIGIN_C.v4], Route::Router);
    let warning = gateway.status()["warnings"][0].to_string();
    assert!(
        warning.contains("last good config") && warning.contains("nod"),
        "{warning}"
    );
    let screen = gateway.cli(&["status", "--no-audit"]).unwrap();
    assert!(screen.contains("`nod`"), "{screen}");
    gateway.reload(&good).unwrap();
    assert_eq!(gateway.status()["warnings"], serde_json::json!([]));
}
