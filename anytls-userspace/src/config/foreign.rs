//! Top-level keys that nothing here reads. Files made for mihomo are full of them, and must load.

use super::reader::Table;
use super::{Error, Warnings};

/// mihomo's keys, by what happens instead.
#[rustfmt::skip]
const INSTEAD: &[(&[&str], &str)] = &[
    (&["tun"], "`lan` does the intercepting; only `tun.enable` counts, as the default of `lan.router`"),
    (&["redir-port", "tproxy-port", "iptables", "ebpf", "auto-redir"], "`lan` does the intercepting"),
    (&["listeners", "tunnels", "tuic-server", "ss-config", "vmess-config"], "`mixed-port` is the only listener"),
    (&["find-process-mode", "enable-process"], "a router sees no processes"),
    (&["global-ua"], "a provider's `header` sets its User-Agent"),
    (&["ntp"], "the system keeps the clock"),
    (&["script"], "only `rules` decide"),
    (&["external-controller-tls", "external-controller-unix", "external-controller-pipe",
        "external-doh-server", "tls"], "the API is plain HTTP on `external-controller`"),
    (&["unified-delay", "tcp-concurrent", "inbound-tfo",
        "inbound-mptcp", "etag-support", "experimental", "clash-for-android", "cfw-bypass", "cfw-latency-timeout"],
        "these need no tuning"),
];

/// Without these, every name that they define would be an error too.
const DEFINE_NAMES: [&str; 5] = [
    "sub-rules",
    "proxies",
    "proxy-providers",
    "proxy-groups",
    "rule-providers",
];

/// Makes one warning of them all, and an error of what looks like a mistake.
pub(super) fn check(top: &Table<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    let has_proxies = top.entries().any(|(name, _)| name == "proxies");
    for key in top.unknown() {
        let name = key.name();
        if let Some((_, instead)) = INSTEAD.iter().find(|(keys, _)| keys.contains(&name)) {
            warnings.lacking(name, instead);
        } else if key.holds_anchors() {
            if key.suggestion.is_some() {
                key.ignore();
            }
        } else if matches!(name, "proxy" | "Proxy" | "node" | "nodes") && !has_proxies {
            return Err(key.error().fix("did you mean `proxies`?"));
        } else if key.suggestion.is_some_and(|it| DEFINE_NAMES.contains(&it)) {
            return Err(key.error());
        } else if name == "interfaces" {
            top.note(key.error().fix("indent it under `lan`"))?;
        } else {
            key.report()?;
        }
    }
    Ok(())
}
