//! The proxied flows of a run that has stopped, for a next run that finds no flow tables or has
//! another layout for them. It would take those flows for ones that were always direct.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anytls_common::flow::FlowKey;
use serde::{Deserialize, Serialize};

use crate::file;

/// In memory, so that it ends with the flows at a reboot.
const PATH: &str = "/var/run/anytls-gateway/flows.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    /// The protocol, the client and the remote end.
    flows: Vec<(u32, SocketAddr, SocketAddr)>,
}

pub fn store(keys: impl Iterator<Item = FlowKey>) -> io::Result<()> {
    let ends = |key: FlowKey| {
        let client = (IpAddr::from(key.client), key.client_port);
        let remote = (IpAddr::from(key.remote), key.remote_port);
        (key.protocol, client.into(), remote.into())
    };
    let saved = Saved {
        version: VERSION,
        flows: keys.map(ends).collect(),
    };
    if saved.flows.is_empty() {
        return Ok(());
    }
    file::replace(Path::new(PATH), &serde_json::to_vec(&saved)?)
}

/// Reads them and removes the file.
pub fn take() -> Vec<FlowKey> {
    let bytes = std::fs::read(PATH).unwrap_or_default();
    let _ = std::fs::remove_file(PATH);
    let saved = serde_json::from_slice::<Saved>(&bytes).ok();
    let saved = saved.filter(|it| it.version == VERSION);
    let key = |(protocol, client, remote): (u32, SocketAddr, SocketAddr)| FlowKey {
        client: client.ip().into(),
        remote: remote.ip().into(),
        client_port: client.port(),
        remote_port: remote.port(),
        protocol,
    };
    saved.into_iter().flat_map(|it| it.flows).map(key).collect()
}
