//! A relay in front of a server that sees what anyone on the path would.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use super::{Dual, Hello, Lab, Node};

/// Bytes kept of each direction of a connection.
const KEPT: usize = 8192;

type Bytes = Arc<Mutex<Vec<u8>>>;

/// Listens on the port of its server, at an IPv4 address of its own.
pub struct Observer {
    pub address: Dual,
    connections: Arc<Mutex<Vec<[Bytes; 2]>>>,
}

/// The start of one connection.
pub struct Observed {
    pub client: Hello,
    pub server: Hello,
    pub client_bytes: Vec<u8>,
}

impl Lab {
    pub fn observer(&self, server: SocketAddr) -> Observer {
        let address = self.next_server_address();
        let listener = self.internet.listen((address.v4, server.port()));
        let connections = Arc::default();
        let relaying = relay(listener, server, Arc::clone(&connections));
        self.runtime.spawn(relaying);
        Observer {
            address,
            connections,
        }
    }
}

impl Observer {
    /// `node`, reached through it.
    pub fn before(&self, node: Node) -> Node {
        node.set("server", self.address.v4.to_string())
    }

    /// The connections in which both sides have sent a hello, oldest first.
    pub fn seen(&self) -> Vec<Observed> {
        let read = |sides: &[Bytes; 2]| {
            let copy = |side: &Bytes| side.lock().expect("an unpoisoned lock").clone();
            let [client_bytes, server_bytes] = sides.each_ref().map(copy);
            Some(Observed {
                client: Hello::parse(&client_bytes)?,
                server: Hello::parse(&server_bytes)?,
                client_bytes,
            })
        };
        let connections = self.connections.lock().expect("an unpoisoned lock");
        connections.iter().filter_map(read).collect()
    }
}

async fn relay(
    listener: std::net::TcpListener,
    server: SocketAddr,
    connections: Arc<Mutex<Vec<[Bytes; 2]>>>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (near, far) = (
            listener.accept().await?.0,
            TcpStream::connect(server).await?,
        );
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let (near, far) = (near.into_split(), far.into_split());
        let [up, down] = [Bytes::default(), Bytes::default()];
        tokio::spawn(copy(near.0, far.1, up.clone()));
        tokio::spawn(copy(far.0, near.1, down.clone()));
        let mut connections = connections.lock().expect("an unpoisoned lock");
        connections.push([up, down]);
    }
}

async fn copy(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, kept: Bytes) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = from.read(&mut buffer).await? {
        if let Ok(mut kept) = kept.lock() {
            let room = KEPT - kept.len();
            kept.extend(&buffer[..length.min(room)]);
        }
        to.write_all(&buffer[..length]).await?;
    }
    Ok(())
}
