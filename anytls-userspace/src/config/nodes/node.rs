//! One AnyTLS server. Two equal nodes can share a pool, which is how a reload keeps sessions.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::net::IpVersion;
use crate::net::socket::SocketOptions;
use crate::net::tls::{Browser, EchSource, TlsOptions};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub name: Arc<str>,
    /// A host name, or an IP address without brackets.
    pub server: String,
    pub port: u16,
    pub password: Secret,
    pub udp: bool,
    /// The `client` value of the Settings frame.
    pub client_metadata: String,
    pub ip_version: IpVersion,
    pub tls: TlsOptions,
    /// Whose TLS hello to send.
    pub browser: Option<Browser>,
    pub ech: Option<EchSource>,
    pub pool: PoolOptions,
    pub socket: SocketOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolOptions {
    pub idle_check_interval: Duration,
    pub idle_timeout: Duration,
    /// Spares to keep; `None` follows demand.
    pub min_idle: Option<usize>,
    pub max_sessions: usize,
    pub reuse: bool,
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self {
            idle_check_interval: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(30),
            min_idle: None,
            max_sessions: 512,
            reuse: true,
        }
    }
}

/// Text that must never be printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
