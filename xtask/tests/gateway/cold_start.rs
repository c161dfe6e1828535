//! Starting on a router that is not ready, or not fit.

use xtask::lab::*;

use crate::household::*;

#[test]
fn with_no_wan_it_says_so_and_recovers() {
    let home = Home::new(Attach::Preferred);
    let Lab { lan, router, .. } = &home.lab;
    router.ip("route delete default\nroute delete ::/0");
    let gateway = home.start();
    assert!(lan.echo(ORIGIN.v4).is_err());
    gateway.wait_log("is the WAN up?");

    router.default_route(ISP);
    wait_until("a proxied flow", || lan.echo(ORIGIN.v4).is_ok());
    assert_served(lan);
}

#[test]
fn with_no_dns_it_says_so_and_recovers() {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway_to(server.node().set("server", NODE_NAME));
    assert!(lab.lan.echo(ORIGIN.v4).is_err());
    gateway.wait_log("is DNS working?");

    lab.internet
        .ip(&format!("address add {}/32 dev lo", RESOLVER.v4));
    let record = format!("--host-record={NODE_NAME},{}", server.address().v4);
    let listen = format!("--listen-address={}", RESOLVER.v4);
    let options = [
        "--no-daemon",
        "--conf-file=/dev/null",
        "--no-resolv",
        "--local=/test/",
    ];
    let _resolver = lab.internet.spawn(
        "dnsmasq",
        &[&options[..], &["-z", &listen, &record]].concat(),
    );
    wait_until("a proxied flow", || lab.lan.echo(ORIGIN.v4).is_ok());
}

/// To the gateway, a clock that is behind and a certificate from the future are the same thing.
#[test]
fn with_a_wrong_clock_it_says_so_and_recovers() {
    let home = Home::new(Attach::Preferred);
    let Lab { lan, ca, .. } = &home.lab;
    home.server
        .set_identity(&ca.issue_with(&[NODE_NAME], |certificate| {
            certificate.not_before = rcgen::date_time_ymd(3000, 1, 1);
        }));
    let gateway = home.start();
    assert!(lan.echo(ORIGIN.v4).is_err());
    gateway.wait_log("is the clock right?");
    // The router's own traffic, such as NTP, needs no tunnel.
    assert_route(&home.lab.router, ORIGIN, Route::Router);

    home.server.set_identity(&ca.issue(&[NODE_NAME]));
    wait_until("a proxied flow", || lan.echo(ORIGIN.v4).is_ok());
}

#[test]
fn it_needs_neither_the_kernels_btf_nor_a_mounted_bpffs() {
    let home = Home::new(Attach::Preferred);
    let router = &home.lab.router;
    router
        .sh("umount /sys/fs/bpf; [ ! -d /sys/kernel/btf ] || mount -t tmpfs none /sys/kernel/btf");
    let gateway = home.start();
    assert_served(&home.lab.lan);
    assert_eq!(home.counter("proxied_flows"), 4);
    gateway.stop();

    // With nowhere to mount it, only the pins are missing.
    router.sh("umount /sys/fs/bpf; mount -t tmpfs -o ro none /sys/fs");
    let gateway = home.start();
    gateway.wait_log("the maps are not pinned");
    assert_served(&home.lab.lan);
}

#[test]
fn a_missing_privilege_is_named_with_its_remedy() {
    let home = Home::new(Attach::Preferred);
    let config = home.lab.write("config.yaml", home.config());
    let (binary, config) = (gateway_binary(), config.display());
    let run = format!(
        "setpriv --bounding-set -net_admin {} run -c {config}",
        binary.display()
    );
    let gateway = home.lab.router.spawn("sh", &["-c", &format!("exec {run}")]);
    assert!(!gateway.wait_exit().success());
    let complaint = gateway.wait_log("lacks CAP_NET_ADMIN");
    assert!(complaint.contains("run as root"), "{complaint}");
}
