//! One entry of a list of DNS servers, in mihomo's syntax.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use nix::net::if_::if_nametoindex;
use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;

use super::reader::{Error, Value, Warnings, quote};
use super::target::{ExitNames, Target};
use crate::net::UrlParts;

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
    /// Whether a lookup from home goes where the rules send this server, instead of direct.
    pub follows_rules: bool,
    /// The interface to leave by. `via` is then DIRECT.
    pub interface: Option<Box<str>>,
    /// Sent with each query, for the server to answer as if we were there.
    pub client_subnet: Option<IpNet>,
    /// For HTTPS: `user:password`.
    pub credentials: Option<Box<str>>,
    /// The types of query that get an empty answer in place of this server's.
    pub disabled_types: Vec<u16>,
    pub verify: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Udp,
    Tcp,
    Tls,
    Http,
    Https,
}

/// Reads lists of servers.
pub(super) struct ServerReader<'a> {
    /// The names that may follow a `#`.
    pub exits: &'a ExitNames,
    pub warnings: &'a mut Warnings,
}

const MAX_SERVERS: usize = 32;
const FORMS: &str = "write an address, or a udp://, tcp://, tls:// or https:// URL";
pub(super) const NO_HTTP3: &str = "DNS goes over HTTP/2";
const RESPONSE_CODES: [&str; 6] = [
    "success",
    "format_error",
    "server_failure",
    "name_error",
    "not_implemented",
    "refused",
];

impl ServerReader<'_> {
    /// `follows_rules` is for the servers that do not say so themselves.
    pub fn list(
        &mut self,
        list: Option<Value<'_>>,
        follows_rules: bool,
    ) -> Result<Vec<NameServer>, Error> {
        let mut servers = Vec::new();
        for entry in list.map(Value::list).transpose()?.into_iter().flatten() {
            if servers.len() == MAX_SERVERS {
                return Err(entry.error(format!("more than {MAX_SERVERS} servers")));
            }
            let server = self.server(entry.word()?, follows_rules);
            servers.push(server.map_err(|error| entry.place(error))?);
        }
        Ok(servers)
    }

    /// A list of servers that the tunnel depends on.
    pub fn direct_list(&mut self, list: Option<Value<'_>>) -> Result<Vec<NameServer>, Error> {
        let servers = self.list(list, false)?;
        for server in &servers {
            if let NameServer::Remote(remote) = server
                && matches!(remote.via, Some(Target::Proxy(_)))
            {
                let why = "the tunnel depends on these DNS servers, so they are asked directly";
                self.warnings.about(&remote.to_string(), why);
            }
        }
        Ok(servers)
    }

    fn server(&mut self, text: &str, follows_rules: bool) -> Result<NameServer, Error> {
        let url = UrlParts::of(text);
        let rest = url.authority;
        let scheme = if url.scheme.is_empty() {
            "udp"
        } else {
            url.scheme
        };
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "udp" if rest == "system" => return Ok(NameServer::System),
            "system" | "dhcp" => return Ok(NameServer::System),
            "rcode" => {
                let code = (0..).zip(RESPONSE_CODES).find(|(_, name)| *name == rest);
                let expected = || format!("expected one of {}", RESPONSE_CODES.join(", "));
                let (code, _) = code.ok_or_else(|| Error::new(expected()))?;
                return Ok(NameServer::Fixed(code));
            }
            "udp" => (Protocol::Udp, 53),
            "tcp" => (Protocol::Tcp, 53),
            "tls" => (Protocol::Tls, 853),
            "http" => (Protocol::Http, 80),
            "https" => (Protocol::Https, 443),
            "quic" => {
                self.warnings.lacking("quic://", "DNS goes over TLS");
                (Protocol::Tls, 853)
            }
            _ => return Err(Error::new("this kind of DNS server is unknown").fix(FORMS)),
        };
        let mark = if url.query.is_empty() { "" } else { "?" };
        let path = &*format!("{}{mark}{}", url.path, url.query);
        let credentials = url.user.unwrap_or_default();
        let is_valid = !path.starts_with('?')
            && path.bytes().all(|byte| byte.is_ascii_graphic())
            && (protocol.is_http() || (path.len() <= 1 && credentials.is_empty()));
        let (host, port) = host_and_port(&url, default_port)
            .filter(|_| is_valid)
            .ok_or_else(|| Error::new("expected a DNS server").fix(FORMS))?;
        let credentials = percent_decode_str(credentials).decode_utf8_lossy();
        let mut remote = Remote {
            path: if path.is_empty() { "/dns-query" } else { path }.into(),
            credentials: (!credentials.is_empty()).then(|| credentials.into()),
            follows_rules,
            ..Remote::new(protocol, &host.to_ascii_lowercase(), port)
        };
        for option in url.fragment.split('&').filter(|option| !option.is_empty()) {
            self.option(&percent_decode_str(option).decode_utf8_lossy(), &mut remote)?;
        }
        Ok(NameServer::Remote(remote.into()))
    }

    fn option(&mut self, option: &str, remote: &mut Remote) -> Result<(), Error> {
        let is_proxy = self.exits.contains(option);
        let Some((key, value)) = option.split_once('=').filter(|_| !is_proxy) else {
            match option {
                "RULES" if !is_proxy => remote.follows_rules = true,
                "h3" if !is_proxy => self.warnings.lacking("#h3", NO_HTTP3),
                _ => self.exit(option, remote)?,
            }
            return Ok(());
        };
        let disabled_type = match key {
            "disable-ipv4" => Some(1),
            "disable-ipv6" => Some(28),
            _ => (key.strip_prefix("disable-qtype-")).and_then(|it| it.parse().ok()),
        };
        match key {
            _ if disabled_type.is_some() => {
                (remote.disabled_types).extend(disabled_type.filter(|_| value == "true"));
            }
            "skip-cert-verify" => remote.verify = value != "true",
            "ecs" => {
                let subnet = (value.parse()).or_else(|_| value.parse::<IpAddr>().map(IpNet::from));
                let expected = |_| Error::new("`ecs` takes a prefix such as 203.0.113.0/24");
                remote.client_subnet = Some(subnet.map_err(expected)?.trunc());
            }
            "h3" if value == "true" => self.warnings.lacking("#h3", NO_HTTP3),
            // A client's own subnet is never passed on, so there is none to override.
            "ecs-override" | "h3" => {}
            _ => (self.warnings).about(key, "these options of DNS servers are ignored"),
        }
        Ok(())
    }

    /// As in mihomo, a name that is no exit's is an interface's.
    fn exit(&mut self, name: &str, remote: &mut Remote) -> Result<(), Error> {
        let error = match self.exits.target(name) {
            Ok(target) if target.rejects() => {
                let error = Error::new(format!("no query can leave through {}", quote(name)));
                return Err(error.fix("write `rcode://success` for an empty answer"));
            }
            Ok(target) => {
                remote.via = Some(target);
                return Ok(());
            }
            Err(error) => error,
        };
        remote.via = Some(Target::Direct);
        let is_loopback = remote.ip().is_some_and(|ip| ip.is_loopback());
        remote.interface = (!is_loopback).then(|| name.into());
        if is_loopback || if_nametoindex(name).is_ok() {
            return Ok(());
        }
        let could_be_interface = name.len() < 16 && name.bytes().all(|it| it.is_ascii_graphic());
        if !could_be_interface || self.exits.closest(name).is_some() {
            return Err(error);
        }
        let why = "no node, group or interface has these names, so the DNS servers that name them \
                   fail until such an interface appears";
        self.warnings.about(name, why);
        Ok(())
    }
}

impl Protocol {
    pub fn is_http(self) -> bool {
        matches!(self, Self::Http | Self::Https)
    }
}

impl Remote {
    pub fn udp(address: SocketAddr) -> Self {
        Self::new(Protocol::Udp, &address.ip().to_string(), address.port())
    }

    pub fn new(protocol: Protocol, host: &str, port: u16) -> Self {
        Self {
            protocol,
            host: host.into(),
            port,
            path: "".into(),
            via: None,
            follows_rules: false,
            interface: None,
            client_subnet: None,
            credentials: None,
            disabled_types: Vec::new(),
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
            Protocol::Http => "http",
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

fn host_and_port<'a>(url: &UrlParts<'a>, default_port: u16) -> Option<(&'a str, u16)> {
    // An IPv6 address may come without brackets.
    let (host, port) = match url.host_and_port().unwrap_or((url.authority, "")) {
        (host, "") => (host, default_port),
        (host, port) => (host, port.parse().ok()?),
    };
    (port != 0 && ServerName::try_from(host).is_ok()).then_some((host, port))
}
