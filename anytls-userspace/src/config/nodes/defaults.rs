//! The keys that a node, a provider's `override` and the top level of the file all take.

use std::num::NonZeroU32;

use super::disguise;
use super::node::PoolOptions;
use crate::config::reader::{Error, Table, Value};
use crate::net::IpVersion;
use crate::net::socket::SocketOptions;
use crate::net::tls::Browser;

const MAX_SESSIONS: usize = 16_384;

/// Settings that the top level gives every node and that each node may override.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeDefaults {
    pub browser: Option<Browser>,
    pub client_metadata: String,
    pub ip_version: IpVersion,
    pub pool: PoolOptions,
    pub socket: SocketOptions,
}

impl Default for NodeDefaults {
    fn default() -> Self {
        Self {
            browser: None,
            client_metadata: concat!("anytls-gateway/", env!("CARGO_PKG_VERSION")).into(),
            ip_version: IpVersion::default(),
            pool: PoolOptions::default(),
            socket: SocketOptions::default(),
        }
    }
}

impl NodeDefaults {
    /// These settings with the keys of `table` applied.
    pub fn overridden(&self, table: &mut Table<'_>) -> Result<Self, Error> {
        let mut new = self.clone();
        new.read_browser(table, "client-fingerprint")?;
        if let Some(text) = table.read("client-metadata", client_metadata)? {
            new.client_metadata = text.into();
        }
        if let Some(version) = table.read("ip-version", ip_version)? {
            new.ip_version = version;
        }
        if let Some(mark) = table.read("routing-mark", |value| value.number(0..=u32::MAX))? {
            new.socket.routing_mark = NonZeroU32::new(mark);
        }
        let interface = |value: Value<'_>| match value.text()?.trim() {
            "" => Ok(None),
            _ => interface_name(value).map(Some),
        };
        if let Some(interface) = table.read("interface-name", interface)? {
            new.socket.interface = interface;
        }

        let pool = &mut new.pool;
        for (key, setting) in [
            ("idle-session-check-interval", &mut pool.idle_check_interval),
            ("idle-session-timeout", &mut pool.idle_timeout),
        ] {
            // Generated files write 0 for "the default".
            let seconds = table.read(key, |value| value.seconds(0..=86_400))?;
            *setting = seconds.filter(|s| !s.is_zero()).unwrap_or(*setting);
        }
        if let Some(most) = table.read("max-sessions", |value| value.number(1..=MAX_SESSIONS))? {
            pool.max_sessions = most;
            pool.min_idle = pool.min_idle.map(|idle| idle.min(most));
        }
        let spares = table.read("min-idle-session", |it| it.number(0..=pool.max_sessions))?;
        pool.min_idle = spares.or(pool.min_idle);
        if let Some(disable) = table.read("disable-reuse", Value::boolean)? {
            pool.reuse = !disable;
        }
        Ok(new)
    }

    pub fn read_browser(&mut self, table: &mut Table<'_>, key: &'static str) -> Result<(), Error> {
        let name = table.read(key, Value::text)?;
        if let Some(name) = name.filter(|name| !name.trim().is_empty()) {
            self.browser = disguise::browser(name);
        }
        Ok(())
    }
}

/// A name that Linux would accept.
pub fn interface_name(value: Value<'_>) -> Result<String, Error> {
    let name = value.word()?;
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || "/:,".contains(c);
    if name.len() > 15 || name.contains(is_odd) {
        let error = value.error("expected one interface name of at most 15 bytes");
        return Err(error.fix("`ip link` lists the names"));
    }
    Ok(name.into())
}

fn client_metadata(value: Value<'_>) -> Result<&str, Error> {
    let text = value.text()?;
    if text.len() > 255 || text.contains(char::is_control) {
        return Err(value.error("expected one line of at most 255 bytes"));
    }
    Ok(text)
}

fn ip_version(value: Value<'_>) -> Result<IpVersion, Error> {
    value.choice(&[
        ("dual", IpVersion::Dual),
        ("ipv4", IpVersion::V4),
        ("ipv6", IpVersion::V6),
        ("ipv4-prefer", IpVersion::PreferV4),
        ("ipv6-prefer", IpVersion::PreferV6),
    ])
}
