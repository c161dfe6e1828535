//! UDP over TCP version 2: datagrams inside a stream.

use std::net::{IpAddr, SocketAddr};

use crate::net::Address;

const MAGIC_NAME: &str = "sp.v2.udp-over-tcp.arpa";
const MAX_IP_HEADER: usize = 1 + 16 + 2 + 2;

/// How a stream frames its datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// `address | port | length | data`, to and from any peer.
    Unconnected,
    /// `length | data`, to the request's destination.
    Connected,
}

impl Framing {
    /// Servers disagree on how to label the replies of a name, so a name gets a connected stream.
    pub fn of(destination: &Address) -> Self {
        match destination {
            Address::Ip(_) => Self::Unconnected,
            Address::Name(..) => Self::Connected,
        }
    }
}

/// The first bytes of a UDP stream. Servers route on `destination`, and take its address family.
pub fn encode_request(out: &mut Vec<u8>, destination: &Address) {
    Address::new(MAGIC_NAME, 0)
        .expect("the name is short")
        .encode(out);
    out.push((Framing::of(destination) == Framing::Connected).into());
    destination.encode(out);
}

/// What goes in front of one datagram.
pub struct Header {
    bytes: [u8; MAX_IP_HEADER],
    length: usize,
}

impl Header {
    /// A connected stream names no peer.
    pub fn new(peer: Option<SocketAddr>, data_length: u16) -> Self {
        let mut header = Self {
            bytes: [0; MAX_IP_HEADER],
            length: 0,
        };
        if let Some(peer) = peer {
            match peer.ip() {
                IpAddr::V4(ip) => header.put(&[0]).put(&ip.octets()),
                IpAddr::V6(ip) => header.put(&[1]).put(&ip.octets()),
            };
            header.put(&peer.port().to_be_bytes());
        }
        header.put(&data_length.to_be_bytes());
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
    /// `peer` is `None` on a connected stream, or if the server gave a name;
    /// `size` includes the header.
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
pub fn parse(framing: Framing, input: &[u8]) -> Result<Parsed<'_>, BadAddressType> {
    let peer_end = match *input {
        _ if framing == Framing::Connected => 0,
        [] | [2] => return Ok(Parsed::Needs(1)),
        [0, ..] => 1 + 4 + 2,
        [1, ..] => 1 + 16 + 2,
        [2, length, ..] => 2 + usize::from(length) + 2,
        [other, ..] => return Err(BadAddressType(other)),
    };
    let data_start = peer_end + 2;
    let Some(&[l0, l1]) = input.get(peer_end..data_start) else {
        return Ok(Parsed::Needs(data_start - input.len()));
    };
    let size = data_start + usize::from(u16::from_be_bytes([l0, l1]));
    let Some(data) = input.get(data_start..size) else {
        return Ok(Parsed::Needs(size - input.len()));
    };
    let peer = parse_peer(&input[..peer_end]);
    Ok(Parsed::Datagram { peer, data, size })
}

fn parse_peer(input: &[u8]) -> Option<SocketAddr> {
    let (host, port) = input.split_last_chunk()?;
    let ip = match host {
        [0, ip @ ..] => IpAddr::from(<[u8; 4]>::try_from(ip).ok()?),
        [1, ip @ ..] => IpAddr::from(<[u8; 16]>::try_from(ip).ok()?),
        _ => return None,
    };
    Some((ip.to_canonical(), u16::from_be_bytes(*port)).into())
}

/// The peer and data of the whole datagrams at the front of `input`.
pub fn datagrams(
    framing: Framing,
    mut input: &[u8],
) -> impl Iterator<Item = (Option<SocketAddr>, &[u8])> {
    std::iter::from_fn(move || {
        let Ok(Parsed::Datagram { peer, data, size }) = parse(framing, input) else {
            return None;
        };
        input = &input[size..];
        Some((peer, data))
    })
}
