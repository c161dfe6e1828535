//! `mixed-port`, and the top-level keys that say who may use it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use super::nodes::node::Secret;
use super::reader::{Error, Rank, Table, Value, Warning, Warnings};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mixed {
    /// Each serves SOCKS5 and HTTP. `[::]` stands for every address of both families.
    pub listen: Vec<SocketAddr>,
    /// Each is `user:password`. With none, no one is asked.
    pub users: Vec<Secret>,
    trusted: Vec<IpNet>,
    allowed: Option<Vec<IpNet>>,
    disallowed: Vec<IpNet>,
}

impl Mixed {
    pub(super) fn read(top: &mut Table<'_>, warnings: &mut Warnings) -> Result<Self, Error> {
        let allow_lan = top.read("allow-lan", Value::boolean)? == Some(true);
        let chosen = top.read("bind-address", bind_address)?;
        let address = match chosen {
            _ if !allow_lan => Ipv4Addr::LOCALHOST.into(),
            Some(address) => address,
            None => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut listen = Vec::new();
        for key in ["mixed-port", "port", "socks-port"] {
            let port = top.read(key, |value| value.number(0..=u16::MAX))?;
            let wanted = port
                .filter(|port| *port != 0)
                .map(|port| SocketAddr::new(address, port));
            listen.extend(wanted.filter(|wanted| !listen.contains(wanted)));
        }
        let mixed = Self {
            listen,
            users: top.read("authentication", users)?.unwrap_or_default(),
            trusted: top
                .read("skip-auth-prefixes", prefixes)?
                .unwrap_or_default(),
            allowed: top.read("lan-allowed-ips", prefixes)?,
            disallowed: top
                .read("lan-disallowed-ips", prefixes)?
                .unwrap_or_default(),
        };
        let is_open = mixed.users.is_empty() && mixed.allowed.is_none();
        if is_open && address.is_unspecified() && !mixed.listen.is_empty() {
            warnings.add(Warning::new(
                Rank::Security,
                "`allow-lan` opens `mixed-port` to whoever the firewall lets in, on the WAN too; \
                 `authentication`, `bind-address` or `lan-allowed-ips` would narrow that",
            ));
        }
        Ok(mixed)
    }

    pub fn admits(&self, client: IpAddr) -> bool {
        let allowed = self
            .allowed
            .as_ref()
            .is_none_or(|allowed| contains(allowed, client));
        client.is_loopback() || (allowed && !contains(&self.disallowed, client))
    }

    pub fn needs_password(&self, client: IpAddr) -> bool {
        !self.users.is_empty() && !contains(&self.trusted, client)
    }
}

fn contains(prefixes: &[IpNet], address: IpAddr) -> bool {
    prefixes.iter().any(|prefix| prefix.contains(&address))
}

fn bind_address(value: Value<'_>) -> Result<IpAddr, Error> {
    match value.text()?.trim().trim_matches(['[', ']']) {
        "" | "*" => Ok(Ipv6Addr::UNSPECIFIED.into()),
        "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
        text => text
            .parse()
            .map_err(|_| value.error("expected an IP address or `*`")),
    }
}

fn users(value: Value<'_>) -> Result<Vec<Secret>, Error> {
    let user = |entry: Value<'_>| match entry.text() {
        Ok(text) if text.contains(':') => Ok(Some(Secret::new(text))),
        // Templates leave an empty entry for the user to fill in.
        Ok("") => Ok(None),
        _ => Err(entry
            .error("expected `user:password`")
            .fix("put it in quotes, with no space after the colon")),
    };
    Ok(value.each(user)?.into_iter().flatten().collect())
}

fn prefixes(value: Value<'_>) -> Result<Vec<IpNet>, Error> {
    let prefix = |entry: Value<'_>| {
        let text = entry.word()?;
        let prefix = text
            .parse()
            .or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        prefix.map_err(|_| entry.error("expected an address or a prefix, such as 192.168.1.0/24"))
    };
    value.each(prefix)
}
