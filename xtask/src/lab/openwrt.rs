//! The package, installed on the lab's router, with stand-ins for OpenWrt's service manager.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Host, LAN_INTERFACE, Lab, Process, WAN_INTERFACE, gateway_binary, wait_for};
use crate::package;

/// Keeps the instance running, as procd does.
const PROCD: &str = r#"while sleep 0.05; do
    instance=$(cat /run/procd/instance) && [ -n "$instance" ] || continue
    setpriv --pdeathsig KILL $instance &
    echo $! > /var/run/anytls-gateway.pid
    wait
    rm /var/run/anytls-gateway.pid
done"#;

pub struct OpenWrt {
    router: Host,
    /// Its log is the gateway's.
    pub procd: Process,
}

impl Lab {
    /// Unpacks the package over the router's own view of `/etc` and `/usr`, and runs no script.
    pub fn openwrt(&self) -> OpenWrt {
        let network = format!(
            "config interface lan\n option device {LAN_INTERFACE}\n\
             config interface wan\n option device {WAN_INTERFACE}\n"
        );
        let logread = "#!/bin/sh\ngrep -e \"$2\" /run/syslog || true\n";
        let files = package::installed(b"")
            .with("etc/rc.common", 0o755, include_str!("rc.common"))
            .with("etc/config/network", 0o644, network)
            .with("usr/sbin/logread", 0o755, logread);
        let router = self.router.clone();
        (router.run_with_files(|| files.write(Path::new("/run/upper")))).expect("a tmpfs");
        router.sh(&format!(
            "ln -sf '{}' /run/upper/usr/bin/anytls-gateway
             cp /etc/hosts /etc/resolv.conf /run/upper/etc
             mkdir /run/upper/etc/rc.d /run/procd && touch /run/procd/instance /run/syslog
             for top in etc usr; do
                 mkdir -p /run/work/$top
                 mount -n -t overlay overlay /$top \
                     -o lowerdir=/$top,upperdir=/run/upper/$top,workdir=/run/work/$top
             done",
            gateway_binary().display()
        ));
        let mut procd = router.command("sh");
        procd.args(["-c", PROCD]);
        let procd = Process::spawn(procd);
        let openwrt = OpenWrt { router, procd };
        let ca = std::fs::read_to_string(self.ca.path()).expect("the lab's authority");
        openwrt.write("/etc/ssl/certs/ca-certificates.crt", &ca);
        openwrt
    }
}

impl OpenWrt {
    pub fn write(&self, path: &str, text: &str) {
        (self.router.run_with_files(|| std::fs::write(path, text))).expect("a writable file");
    }

    /// Empty if there is no such file.
    pub fn read(&self, path: &str) -> String {
        (self.router.run_with_files(|| std::fs::read_to_string(path))).unwrap_or_default()
    }

    pub fn service(&self, action: &str) -> Result<String> {
        (self.router).try_sh(&format!("/etc/init.d/anytls-gateway {action}"))
    }

    /// Saves UCI's settings, and fires the service's trigger, which it must have.
    pub fn apply(&self, settings: &str) -> Result<String> {
        self.write("/etc/config/anytls-gateway", settings);
        let triggers = self.read("/run/procd/triggers");
        assert!(
            triggers.lines().any(|it| it == "anytls-gateway"),
            "no trigger"
        );
        self.service("reload")
    }

    /// Calls the plugin as rpcd does.
    pub fn call(&self, method: &str, arguments: &Value) -> Value {
        let mut plugin = self.router.command("/usr/libexec/rpcd/anytls-gateway");
        plugin
            .args(["call", method])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut child = plugin.spawn().expect("the plugin");
        let input = child.stdin.as_mut().expect("a pipe");
        input
            .write_all(arguments.to_string().as_bytes())
            .expect("a reader");
        let output = child.wait_with_output().expect("the plugin's end");
        serde_json::from_slice(&output.stdout).expect("an answer in JSON")
    }

    /// Waits for a job's end, and gives its state.
    #[track_caller]
    pub fn finish(&self, job: &str) -> Value {
        wait_for("the job's end", || {
            Some(self.call("job", &json!({"name": job}))).filter(|it| it["running"] == false)
        })
    }

    /// Waits until the overview has this state and cause, and gives all of it.
    #[track_caller]
    pub fn wait_state(&self, state: &str, cause: Option<&str>) -> Value {
        wait_for(&format!("{state}, {cause:?}"), || {
            let overview = self.call("overview", &json!({}));
            (overview["state"] == state && overview["cause"] == json!(cause)).then_some(overview)
        })
    }
}
