//! UDP over TCP version 2, unconnected: each datagram is `address | port | length | data`.

use std::net::{IpAddr, SocketAddr};

use crate::net::Address;

const MAGIC_NAME: &str = "sp.v2.udp-over-tcp.arpa";
const MAX_IP_HEADER: usize = 1 + 16 + 2 + 2;

/// The first bytes of a UDP stream. Servers route on `first`, and take its address family.
pub fn encode_request(out: &mut Vec<u8>, first: SocketAddr) {
    Address::new(MAGIC_NAME, 0)
        .expect("the name is short")
        .encode(out);
    out.push(0);
    Address::Ip(first).encode(out);
}

/// What goes in front of one datagram.
pub struct Header {
    bytes: [u8; MAX_IP_HEADER],
    length: usize,
}

impl Header {
    pub fn new(peer: SocketAddr, data_length: u16) -> Self {
        let mut header = Self {
            bytes: [0; MAX_IP_HEADER],
            length: 0,
        };
        match peer.ip() {
            IpAddr::V4(ip) => header.put(&[0]).put(&ip.octets()),
            IpAddr::V6(ip) => header.put(&[1]).put(&ip.octets()),
        };
        header
            .put(&peer.port().to_be_bytes())
            .put(&data_length.to_be_bytes());
        header
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    fn put(&mut self, part: &[u8]) -> &mut Self {
        self.bytes[self.length..][..part.len()].copy_from_slice(part);
        self.length += part.len();
        self
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Parsed<'a> {
    /// `peer` is `None` if the server gave a name; `size` includes the header.
    Datagram {
        peer: Option<SocketAddr>,
        data: &'a [u8],
        size: usize,
    },
    /// At least this many more bytes belong to the datagram.
    Needs(usize),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown address type {0} in a UDP stream")]
pub struct BadAddressType(pub u8);

/// Parses the datagram at the front of `input`.
pub fn parse(input: &[u8]) -> Result<Parsed<'_>, BadAddressType> {
    let address_end = match *input {
        [] | [2] => return Ok(Parsed::Needs(1)),
        [0, ..] => 1 + 4,
        [1, ..] => 1 + 16,
        [2, length, ..] => 2 + usize::from(length),
        [other, ..] => return Err(BadAddressType(other)),
    };
    let data_start = address_end + 4;
    let Some(&[p0, p1, l0, l1]) = input.get(address_end..data_start) else {
        return Ok(Parsed::Needs(data_start - input.len()));
    };
    let size = data_start + usize::from(u16::from_be_bytes([l0, l1]));
    let Some(data) = input.get(data_start..size) else {
        return Ok(Parsed::Needs(size - input.len()));
    };
    let address = &input[1..address_end];
    let ip = match input[0] {
        0 => <[u8; 4]>::try_from(address).ok().map(IpAddr::from),
        1 => <[u8; 16]>::try_from(address).ok().map(IpAddr::from),
        _ => None,
    };
    let peer = ip.map(|ip| SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([p0, p1])));
    Ok(Parsed::Datagram { peer, data, size })
}

/// The peer and data of the whole datagrams at the front of `input`.
pub fn datagrams(mut input: &[u8]) -> impl Iterator<Item = (Option<SocketAddr>, &[u8])> {
    std::iter::from_fn(move || {
        let Ok(Parsed::Datagram { peer, data, size }) = parse(input) else {
            return None;
        };
        input = &input[size..];
        Some((peer, data))
    })
}
