//! Config files for the gateway under test.

use std::fmt::{self, Write};
use std::net::SocketAddr;
use std::path::Path;

use serde_json::{Map, Value};

use super::{Dual, LAN_INTERFACE};

/// The name in every lab server's certificate, beside its addresses.
pub const NODE_NAME: &str = "node.test";
pub const NODE_PORT: u16 = 8443;
pub const PASSWORD: &str = "correct-horse-battery";

/// A whole config: `lan`, these `proxies`, then `rest` as it is.
pub fn config(nodes: &[Node], rest: &str) -> String {
    let mut yaml = format!("lan:\n  interfaces: [{LAN_INTERFACE}]\nproxies:\n");
    for node in nodes {
        let _ = writeln!(yaml, "  - {node}");
    }
    yaml + rest + "\n"
}

/// An entry of `proxies`, which prints as one line of YAML.
#[derive(Clone, Debug)]
pub struct Node {
    address: Dual,
    fields: Map<String, Value>,
}

impl Node {
    /// A node named `node` that reaches the server over IPv4 and trusts the lab's authority.
    pub(super) fn new(address: Dual, ca_file: &Path) -> Self {
        let fields = Map::new();
        Self { address, fields }
            .set("name", "node")
            .set("type", "anytls")
            .set("server", address.v4.to_string())
            .set("port", NODE_PORT)
            .set("password", PASSWORD)
            .set("sni", NODE_NAME)
            .set("ca-file", ca_file.display().to_string())
    }

    #[must_use]
    pub fn named(self, name: &str) -> Self {
        self.set("name", name)
    }

    #[must_use]
    pub fn over_ipv6(self) -> Self {
        let server = self.address.v6.to_string();
        self.set("server", server)
    }

    #[must_use]
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(key.to_owned(), value.into());
        self
    }

    #[must_use]
    pub fn without(mut self, key: &str) -> Self {
        self.fields.remove(key);
        self
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.fields.get(key)
    }

    /// Where its sessions go.
    pub fn endpoint(&self) -> SocketAddr {
        let server = self.fields["server"]
            .as_str()
            .and_then(|it| it.parse().ok());
        SocketAddr::new(server.unwrap_or(self.address.v4), NODE_PORT)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = self.fields.iter();
        let fields: Vec<String> = fields.map(|(key, it)| format!("{key}: {it}")).collect();
        write!(f, "{{{}}}", fields.join(", "))
    }
}
