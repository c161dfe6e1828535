//! Listens on an address of the host, however long that takes to become free.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::time::sleep;

const RETRY: Duration = Duration::from_secs(2);

/// What to do with an address that the host does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absent {
    /// At boot, the LAN may get its address after we start.
    Bind,
    Fail,
}

/// A non-blocking socket. `[::]` takes both families, or IPv4 alone on a kernel without IPv6.
pub fn bind(address: SocketAddr, kind: Type, absent: Absent) -> io::Result<Socket> {
    let socket = match Socket::new(Domain::for_address(address), kind.nonblocking(), None) {
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind, absent);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // This option holds for IPv6 too.
    socket.set_freebind_v4(absent == Absent::Bind)?;
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// Returns `first`, the outcome of a first try, or else calls `open` until it succeeds.
pub async fn until_open<T>(first: Option<T>, open: impl Fn() -> io::Result<T>) -> T {
    let mut opened = first;
    loop {
        if let Some(opened) = opened {
            return opened;
        }
        sleep(RETRY).await;
        opened = open().ok();
    }
}
