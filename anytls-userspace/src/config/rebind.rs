//! `dns.rebind-protection`, and the settings of OpenWrt's dnsmasq that it starts from.

use std::path::Path;

use super::uci::syntax::{self, Section};

const DNSMASQ_FILE: &str = "/etc/config/dhcp";

/// What is exempt from the protection.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RebindProtection {
    /// Zones whose names may have private addresses, in lower case.
    pub zones: Vec<String>,
    /// Whether loopback addresses pass, as DNS blocklists for mail need.
    pub allows_loopback: bool,
}

/// `None` if it is off. `wanted` is the key's value.
pub(super) fn read(wanted: Option<bool>) -> Option<RebindProtection> {
    // dnsmasq does not start with a file that `uci` cannot read.
    let sections = syntax::read_foreign(Path::new(DNSMASQ_FILE));
    choose(wanted, &sections.unwrap_or_default())
}

/// Goes by the first `dnsmasq` section.
fn choose(wanted: Option<bool>, sections: &[Section]) -> Option<RebindProtection> {
    let dnsmasq = sections.iter().find(|it| it.kind == "dnsmasq");
    let is_on = dnsmasq.is_some_and(|it| it.flag("rebind_protection") != Some(false));
    let zones = dnsmasq.iter().flat_map(|it| it.words("rebind_domain"));
    let zones = zones
        .flat_map(|it| it.split('/'))
        .map(|zone| zone.trim_matches('.'));
    let zones = zones.filter(|zone| !zone.is_empty());
    wanted.unwrap_or(is_on).then(|| RebindProtection {
        zones: zones.map(str::to_ascii_lowercase).collect(),
        allows_loopback: dnsmasq.and_then(|it| it.flag("rebind_localhost")) == Some(true),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const STOCK: &str = "\r\nconfig dnsmasq\r\n\toption rebind_protection '1' # on\n\
        \toption rebind_localhost 1\n\tlist rebind_domain '/Plex.direct/'\n\
        \t#list rebind_domain example.lan\n\nconfig dhcp 'lan'\n\toption rebind_protection '0'\n";

    #[test]
    fn the_default_is_dnsmasqs_and_the_key_overrides_it() {
        let choose = |wanted, text: &str| choose(wanted, &syntax::parse(text).unwrap());
        let expected = RebindProtection {
            zones: vec!["plex.direct".into()],
            allows_loopback: true,
        };
        let off = STOCK.replace("protection '1'", "protection '0'");
        assert_eq!(choose(None, STOCK), Some(expected.clone()));
        assert_eq!(choose(Some(true), &off), Some(expected));
        assert_eq!(
            choose(None, "config dnsmasq"),
            Some(RebindProtection::default())
        );
        for (wanted, uci) in [(None, &*off), (Some(false), STOCK), (None, "")] {
            assert_eq!(choose(wanted, uci), None);
        }
    }
}
