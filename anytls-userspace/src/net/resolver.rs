//! Turns host names into addresses.

use std::io;
use std::net::{IpAddr, ToSocketAddrs};

use tokio::sync::Semaphore;

use super::BoxFuture;
use super::socket::SocketOptions;

/// Finds the addresses of a host, such as a node's `server`, without using any tunnel.
pub trait Resolver: Send + Sync + 'static {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<IpAddr>>>;

    /// The `ECHConfigList` in a name's HTTPS record, which the system's resolver cannot ask for.
    fn ech_list<'a>(
        &'a self,
        _name: &'a str,
        _socket: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<u8>>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }
}

/// Finds the addresses of a destination that is reached without a proxy.
pub trait DirectResolver: Send + Sync {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>>;
}

/// A lookup holds its thread even when nobody waits for it, and reloads need threads too.
static SYSTEM_LOOKUPS: Semaphore = Semaphore::const_new(8);

/// Asks the system's resolver.
pub struct SystemResolver;

impl Resolver for SystemResolver {
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        _: &'a SocketOptions,
    ) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(async move {
            let turn = SYSTEM_LOOKUPS.acquire().await.map_err(io::Error::other)?;
            let host = host.to_owned();
            let look_up = move || {
                let _turn = turn;
                (host, 0).to_socket_addrs()
            };
            let found = tokio::task::spawn_blocking(look_up).await??;
            Ok(found.map(|address| address.ip()).collect())
        })
    }
}
