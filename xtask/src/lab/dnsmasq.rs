//! The resolver that OpenWrt's clients ask.

use super::{Host, Lab, Process, on_lan};

impl Lab {
    /// On every address's port 53, as on OpenWrt. It knows `printer.lan`.
    pub fn dnsmasq(&self, host: &Host, settings: &str) -> Process {
        let printer = on_lan(50).v4;
        let usual = "keep-in-foreground\nlog-facility=-\nuser=root\ngroup=root\npid-file\nno-hosts";
        let text = format!("{usual}\nlocal=/lan/\nhost-record=printer.lan,{printer}\n{settings}\n");
        let file = self.write(&format!("dnsmasq-{}.conf", fastrand::u32(..)), text);
        let process = host.spawn("dnsmasq", &[&format!("--conf-file={}", file.display())]);
        process.wait_log("started");
        process
    }
}
