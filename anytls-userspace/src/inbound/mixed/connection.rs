//! What SOCKS5 and HTTP share: who has connected, and whether they may use the port.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ring::digest::{SHA256, digest};

use crate::config::Mixed;
use crate::inbound::Inbound;

/// For a client to say where it wants to go.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);

/// A connection to the port.
pub struct Connection {
    pub inbound: Arc<Inbound>,
    pub config: Arc<Mixed>,
    pub source: SocketAddr,
}

impl Connection {
    pub fn needs_password(&self) -> bool {
        self.config.needs_password(self.source.ip())
    }

    /// Takes `user:password`. Digests are compared, so that the time taken tells nothing.
    pub fn knows(&self, credentials: &[u8]) -> bool {
        let given = digest(&SHA256, credentials);
        let mut known = self
            .config
            .users
            .iter()
            .map(|user| digest(&SHA256, user.expose().as_bytes()));
        known.any(|user| user.as_ref() == given.as_ref())
    }
}
