//! Where a connection goes: an address or a name, with a port.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Ip(SocketAddr),
    Name(HostName, u16),
}

/// A name that fits its length byte.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostName(Box<str>);

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Address {
    /// An address literal or a name; `None` if the name is empty or over 255 bytes.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        match host.parse() {
            Ok(ip) => Some(Self::Ip(SocketAddr::new(ip, port))),
            Err(_) => (1..=255)
                .contains(&host.len())
                .then(|| Self::Name(HostName(host.into()), port)),
        }
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Ip(address) => address.port(),
            Self::Name(_, port) => *port,
        }
    }

    /// Appends it in SOCKS5's form, which AnyTLS uses too.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Ip(address) => {
                match address.ip() {
                    IpAddr::V4(ip) => out.extend([1].into_iter().chain(ip.octets())),
                    IpAddr::V6(ip) => out.extend([4].into_iter().chain(ip.octets())),
                }
                out.extend(address.port().to_be_bytes());
            }
            Self::Name(HostName(name), port) => {
                out.extend([3, u8::try_from(name.len()).unwrap_or(u8::MAX)]);
                out.extend(name.bytes().chain(port.to_be_bytes()));
            }
        }
    }
}

/// A host name with its labels in other alphabets as DNS carries them, after `xn--`.
pub fn to_ascii(name: &str) -> Option<String> {
    let label = |label: &str| {
        if label.is_ascii() {
            return Some(label.to_owned());
        }
        let is_word = label.chars().all(|c| c.is_alphanumeric() || c == '-');
        let label = (is_word && label.chars().count() < 64).then(|| label.to_lowercase())?;
        Some(format!("xn--{}", punycode::encode(&label).ok()?))
    };
    let labels: Option<Vec<_>> = name.split('.').map(label).collect();
    Some(labels?.join("."))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Name(HostName(name), port) => write!(f, "{name}:{port}"),
        }
    }
}
