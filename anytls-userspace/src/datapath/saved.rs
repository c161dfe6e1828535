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

/// The protocol, the client and the remote end.
type Ends = (u32, SocketAddr, SocketAddr);

#[derive(Default)]
pub struct SavedFlows {
    pub open: Vec<FlowKey>,
    /// Connections whose clients had finished sending.
    pub finished: Vec<FlowKey>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    flows: Vec<Ends>,
    #[serde(default)]
    finished: Vec<Ends>,
}

pub fn store(flows: &SavedFlows) -> io::Result<()> {
    let ends = |key: &FlowKey| -> Ends {
        let client = (IpAddr::from(key.client), key.client_port);
        let remote = (IpAddr::from(key.remote), key.remote_port);
        (key.protocol, client.into(), remote.into())
    };
    let saved = Saved {
        version: VERSION,
        flows: flows.open.iter().map(ends).collect(),
        finished: flows.finished.iter().map(ends).collect(),
    };
    if saved.flows.is_empty() && saved.finished.is_empty() {
        return Ok(());
    }
    file::replace(Path::new(PATH), &serde_json::to_vec(&saved)?)
}

/// Reads them and removes the file.
pub fn take() -> SavedFlows {
    let bytes = std::fs::read(PATH).unwrap_or_default();
    let _ = std::fs::remove_file(PATH);
    let saved = serde_json::from_slice::<Saved>(&bytes).ok();
    let saved = saved.filter(|it| it.version == VERSION);
    let key = |(protocol, client, remote): Ends| FlowKey {
        client: client.ip().into(),
        remote: remote.ip().into(),
        client_port: client.port(),
        remote_port: remote.port(),
        protocol,
    };
    saved.map_or_else(SavedFlows::default, |it| SavedFlows {
        open: it.flows.into_iter().map(key).collect(),
        finished: it.finished.into_iter().map(key).collect(),
    })
}
