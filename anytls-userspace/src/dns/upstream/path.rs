//! How a server is reached.

use std::io;
use std::sync::Arc;

use crate::config::{Remote, Target};
use crate::net::dial::connect_to_any;
use crate::net::http::Io;
use crate::net::socket::SocketOptions;
use crate::net::{Address, BoxFuture, DirectResolver};
use crate::outbound::Outbounds;

#[derive(Clone, Copy)]
pub enum Path<'a> {
    /// The resolver is for a server that is given by name.
    Direct(&'a SocketOptions, &'a dyn DirectResolver),
    Through(&'a Arc<Outbounds>, &'a Target),
}

/// Opens a byte stream to a server. Tests put a simulated wire in place of a [`Path`].
pub trait Connect: Sync {
    fn connect<'a>(&'a self, remote: &'a Remote) -> BoxFuture<'a, io::Result<Box<dyn Io>>>;
}

impl Connect for Path<'_> {
    fn connect<'a>(&'a self, remote: &'a Remote) -> BoxFuture<'a, io::Result<Box<dyn Io>>> {
        Box::pin(async move {
            let Remote { host, port, .. } = remote;
            let stream: Box<dyn Io> = match *self {
                Path::Through(outbounds, exit) => {
                    let address = Address::new(host, *port).ok_or(io::ErrorKind::InvalidInput)?;
                    Box::new(outbounds.connect(exit, address).await?)
                }
                Path::Direct(options, names) => {
                    let addresses = match remote.ip() {
                        Some(ip) => vec![ip],
                        None => names.resolve(host).await?,
                    };
                    Box::new(connect_to_any(&addresses, *port, options).await?)
                }
            };
            Ok(stream)
        })
    }
}
