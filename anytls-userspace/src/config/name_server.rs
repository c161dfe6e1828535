//! One entry of a list of DNS servers, in mihomo's syntax.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;

use super::{Error, Target, Warnings, quote, rules};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NameServer {
    Remote(Arc<Remote>),
    /// Whichever the system has at the moment.
    System,
    /// Answers every question with this response code and no record.
    Fixed(u8),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Remote {
    pub protocol: Protocol,
    /// A host name, or an address without brackets.
    pub host: Box<str>,
    pub port: u16,
    /// For HTTPS. It may identify an account.
    pub path: Box<str>,
    /// Overrides the exit of the name that is asked for.
    pub via: Option<Target>,
    pub verify: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Udp,
    Tcp,
    Tls,
    Https,
}

const FORMS: &str = "write an address, or a udp://, tcp://, tls:// or https:// URL";
const RESPONSE_CODES: [&str; 6] = [
    "success",
    "format_error",
    "server_failure",
    "name_error",
    "not_implemented",
    "refused",
];

impl NameServer {
    pub(super) fn parse(
        text: &str,
        proxies: &[Arc<str>],
        warnings: &mut Warnings,
    ) -> Result<Self, Error> {
        let (text, options) = text.split_once('#').unwrap_or((text, ""));
        let (scheme, rest) = text.split_once("://").unwrap_or(("udp", text));
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "udp" if rest == "system" => return Ok(Self::System),
            "system" | "dhcp" => return Ok(Self::System),
            "rcode" => {
                let code = (0..).zip(RESPONSE_CODES).find(|(_, name)| *name == rest);
                let expected = || format!("expected one of {}", RESPONSE_CODES.join(", "));
                return Ok(Self::Fixed(code.ok_or_else(|| Error::new(expected()))?.0));
            }
            "udp" => (Protocol::Udp, 53),
            "tcp" => (Protocol::Tcp, 53),
            "tls" => (Protocol::Tls, 853),
            "https" => (Protocol::Https, 443),
            "quic" => {
                warnings.about(
                    text,
                    "there is no DNS over QUIC, so these are asked over TLS",
                );
                (Protocol::Tls, 853)
            }
            _ => return Err(Error::new("this kind of DNS server is unknown").fix(FORMS)),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let is_path = path.bytes().all(|byte| byte.is_ascii_graphic())
            && (protocol == Protocol::Https || path.len() <= 1);
        let (host, port) = host_and_port(authority, default_port)
            .filter(|_| is_path)
            .ok_or_else(|| Error::new("expected a DNS server").fix(FORMS))?;
        let mut remote = Remote {
            protocol,
            host: host.to_ascii_lowercase().into(),
            port,
            path: if path.is_empty() { "/dns-query" } else { path }.into(),
            via: None,
            verify: true,
        };
        for option in options.split('&').filter(|option| !option.is_empty()) {
            let option = percent_decode_str(option).decode_utf8_lossy();
            match option.split_once('=') {
                Some(("skip-cert-verify", value)) => remote.verify = value != "true",
                Some((key, _)) => warnings.about(key, "these options of DNS servers are ignored"),
                None if option == "RULES" => {}
                None => remote.via = Some(exit(&option, proxies)?),
            }
        }
        Ok(Self::Remote(remote.into()))
    }
}

impl Remote {
    pub fn udp(address: SocketAddr) -> Self {
        Self {
            protocol: Protocol::Udp,
            host: address.ip().to_string().into(),
            port: address.port(),
            path: "".into(),
            via: None,
            verify: true,
        }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// The host and port, as in a URL.
    pub fn authority(&self) -> String {
        match self.ip() {
            Some(ip) => SocketAddr::new(ip, self.port).to_string(),
            None => format!("{}:{}", self.host, self.port),
        }
    }
}

impl fmt::Display for NameServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Remote(remote) => remote.fmt(f),
            Self::System => f.write_str("system"),
            Self::Fixed(code) => write!(f, "rcode://{}", RESPONSE_CODES[usize::from(*code)]),
        }
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.protocol {
            Protocol::Udp => "udp",
            Protocol::Tcp => "tcp",
            Protocol::Tls => "tls",
            Protocol::Https => "https",
        };
        write!(f, "{scheme}://{}", self.authority())
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn host_and_port(authority: &str, default_port: u16) -> Option<(&str, u16)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, port.parse().ok()?)
        }
        _ => (authority, default_port),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    (port != 0 && ServerName::try_from(host).is_ok()).then_some((host, port))
}

fn exit(name: &str, proxies: &[Arc<str>]) -> Result<Target, Error> {
    let target = rules::target(name, proxies)?;
    if target.rejects() {
        let error = Error::new(format!("no query can leave through {}", quote(name)));
        return Err(error.fix("write `rcode://success` for an empty answer"));
    }
    Ok(target)
}
