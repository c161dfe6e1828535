//! The ICMP error with which a host says that nothing listens on a UDP port.

use std::net::{IpAddr, SocketAddr};

const UDP: u8 = 17;
const HOP_LIMIT: u8 = 64;

/// About a datagram with `length` bytes of data. It quotes what a client needs to find its socket.
pub fn message(client: SocketAddr, remote: SocketAddr, length: usize) -> Option<Vec<u8>> {
    let length = u16::try_from(length + 8).ok()?;
    let udp = [client.port(), remote.port(), length, 0].map(u16::to_be_bytes);
    let udp = udp.as_flattened();
    Some(match (client.ip(), remote.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [high, low] = length.checked_add(20)?.to_be_bytes();
            let start = [0x45, 0, high, low, 0, 0, 0x40, 0, HOP_LIMIT, UDP, 0, 0];
            let ip = summed([&start[..], &from.octets(), &to.octets()].concat(), 10);
            summed([&[3, 3, 0, 0, 0, 0, 0, 0], &ip[..], udp].concat(), 2)
        }
        // The kernel adds this one's checksum.
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let [high, low] = length.to_be_bytes();
            let start = [
                1, 4, 0, 0, 0, 0, 0, 0, 0x60, 0, 0, 0, high, low, UDP, HOP_LIMIT,
            ];
            [&start, &from.octets(), &to.octets(), udp].concat()
        }
        _ => return None,
    })
}

/// Puts the internet checksum of `bytes`, whose length is even, at `offset`.
fn summed(mut bytes: Vec<u8>, offset: usize) -> Vec<u8> {
    let words = bytes.as_chunks().0.iter().map(|it| u16::from_be_bytes(*it));
    let sum = words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    bytes[offset..][..2].copy_from_slice(&(!sum).to_be_bytes());
    bytes
}
