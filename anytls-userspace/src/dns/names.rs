//! Kinds of name that are not resolved like the rest.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::net::class::is_private;

const LOCAL_ZONES: [&str; 7] = [
    "lan",
    "local",
    "localdomain",
    "localhost",
    "internal",
    "home.arpa",
    "d.f.ip6.arpa",
];

/// Whether only a resolver at home could know it.
pub fn is_local_name(name: &str) -> bool {
    let is_single_label = !name.is_empty() && !name.contains('.');
    is_single_label
        || LOCAL_ZONES.iter().any(|zone| is_within(name, zone))
        || reversed_address(name).is_some_and(|it| it.is_ipv4() && is_private(it))
}

/// Whether it looks like a time server's: `0.openwrt.pool.ntp.org`, `ntp1.example.org`.
pub fn is_time_server(name: &str) -> bool {
    let (first, rest) = name.split_once('.').unwrap_or_default();
    let word = first.trim_end_matches(|c: char| c.is_ascii_digit());
    is_within(name, "ntp.org") || (matches!(word, "ntp" | "time") && rest.contains('.'))
}

pub fn is_within(name: &str, zone: &str) -> bool {
    let rest = name.strip_suffix(zone);
    rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The address that a reverse lookup asks about.
pub fn reversed_address(name: &str) -> Option<IpAddr> {
    if let Some(reversed) = name.strip_suffix(".in-addr.arpa") {
        let reversed: Ipv4Addr = reversed.parse().ok()?;
        return Some(Ipv4Addr::from_bits(reversed.to_bits().swap_bytes()).into());
    }
    let digits = name.strip_suffix(".ip6.arpa").filter(|it| it.len() == 63)?;
    let bits = digits.rsplit('.').try_fold(0, |bits: u128, digit| {
        let value = u8::from_str_radix(digit, 16)
            .ok()
            .filter(|_| digit.len() == 1)?;
        Some(bits << 4 | u128::from(value))
    });
    Some(Ipv6Addr::from_bits(bits?).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookalikes_are_ordinary_names() {
        for name in [
            "printer",
            "printer.lan",
            "a.home.arpa",
            "9.1.168.192.in-addr.arpa",
        ] {
            assert!(is_local_name(name), "{name}");
        }
        for name in [
            "",
            "example.milan",
            "lan.example",
            "192.168.1.9.in-addr.arpa",
        ] {
            assert!(!is_local_name(name), "{name}");
        }
        for name in [
            "0.openwrt.pool.ntp.org",
            "ntp1.example.org",
            "time.example.org",
        ] {
            assert!(is_time_server(name), "{name}");
        }
        for name in ["time.com", "www.time.com", "times.example.org", "nntp.org"] {
            assert!(!is_time_server(name), "{name}");
        }
    }
}
