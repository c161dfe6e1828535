//! `dns.rebind-protection`, and the settings of OpenWrt's dnsmasq that it starts from.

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
    let text = std::fs::read(DNSMASQ_FILE).unwrap_or_default();
    choose(wanted, &String::from_utf8_lossy(&text))
}

/// Goes by the file's first `dnsmasq` section.
fn choose(wanted: Option<bool>, uci: &str) -> Option<RebindProtection> {
    let lines = uci.lines().map(|line| {
        let words = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        words
            .map(|word| word.trim_matches(['\'', '"']))
            .collect::<Vec<_>>()
    });
    let mut lines = lines.skip_while(|words| !words.starts_with(&["config", "dnsmasq"]));
    let mut is_on = lines.next().is_some();
    let mut protection = RebindProtection::default();
    let is_true = |value: &str| matches!(value, "1" | "on" | "true" | "yes" | "enabled");
    for words in lines.take_while(|words| words.first() != Some(&"config")) {
        match words[..] {
            ["option", "rebind_protection", value] => is_on = is_true(value),
            ["option", "rebind_localhost", value] => protection.allows_loopback = is_true(value),
            ["list", "rebind_domain", zones] => {
                let zones = zones.split('/').map(|zone| zone.trim_matches('.'));
                let zones = zones.filter(|zone| !zone.is_empty());
                protection.zones.extend(zones.map(str::to_ascii_lowercase));
            }
            _ => {}
        }
    }
    wanted.unwrap_or(is_on).then_some(protection)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STOCK: &str = "\r\nconfig dnsmasq\r\n\toption rebind_protection '1' # on\n\
        \toption rebind_localhost 1\n\tlist rebind_domain '/Plex.direct/'\n\
        \t#list rebind_domain example.lan\n\nconfig dhcp 'lan'\n\toption rebind_protection '0'\n";

    #[test]
    fn the_default_is_dnsmasqs_and_the_key_overrides_it() {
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
