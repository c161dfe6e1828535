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
    for attach in ATTACHMENTS {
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
    gateway.reload(&good).unwrap();
    assert_eq!(gateway.status()["warnings"], serde_json::json!([]));
}
