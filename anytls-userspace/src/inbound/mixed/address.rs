//! Destinations as clients write them.

use std::net::IpAddr;

use crate::net::Address;

/// A name or an address, as a client may give it.
pub fn destination(host: &str, port: u16) -> Option<Address> {
    let host = host
        .trim_matches(['[', ']'])
        .trim_end_matches('.')
        .to_ascii_lowercase();
    match Address::new(&host, port).filter(|_| host.bytes().all(|byte| byte.is_ascii_graphic()))? {
        Address::Ip(address) => Some(Address::Ip((address.ip().to_canonical(), port).into())),
        name @ Address::Name(..) => Some(name),
    }
}

/// The length of the SOCKS5 address that `input` starts with, with its type and port.
pub fn address_length(input: &[u8]) -> Option<usize> {
    match input {
        [1, ..] => Some(1 + 4 + 2),
        [3, length, ..] => Some(2 + usize::from(*length) + 2),
        [4, ..] => Some(1 + 16 + 2),
        _ => None,
    }
}

/// The address at the front of `input`, and what follows it.
pub fn split_address(input: &[u8]) -> Option<(Address, &[u8])> {
    let (address, rest) = input.split_at_checked(address_length(input)?)?;
    let (host, port) = address.split_last_chunk()?;
    let port = u16::from_be_bytes(*port);
    let ip = match host {
        [1, ip @ ..] => IpAddr::from(<[u8; 4]>::try_from(ip).ok()?),
        [4, ip @ ..] => IpAddr::from(<[u8; 16]>::try_from(ip).ok()?),
        _ => return Some((destination(str::from_utf8(&host[2..]).ok()?, port)?, rest)),
    };
    Some((Address::Ip((ip.to_canonical(), port).into()), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_come_back_whole_and_only_whole() {
        for host in ["203.0.113.1", "2001:db8::1", "a.example", &"x".repeat(255)] {
            let address = Address::new(host, 443).unwrap();
            let mut bytes = Vec::new();
            address.encode(&mut bytes);
            assert!((0..bytes.len()).all(|cut| split_address(&bytes[..cut]).is_none()));
            bytes.push(9);
            assert_eq!(split_address(&bytes), Some((address, &[9][..])));
        }
        for bad in [
            &b"\x03\x00\x00\x50"[..],
            b"\x03\x02a\n\x00\x50",
            b"\x03\x01\xff\x00\x50",
            b"\x02abcdef",
        ] {
            assert_eq!(split_address(bad), None);
        }
    }
}
