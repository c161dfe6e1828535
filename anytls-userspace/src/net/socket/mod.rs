//! Sockets in the host's namespace: how they are opened, and what the kernel knows about them.

#![expect(unsafe_code, reason = "no crate wraps these calls")]

mod account;
mod budgeted;
mod buffers;
pub mod hints;
mod ledger;
#[cfg(test)]
mod tests;

use std::io;
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anytls_common::datapath::DAEMON_PRIORITY;
use socket2::{Domain, Socket, Type};

pub use account::UNSENT_LIMIT;
pub use budgeted::BudgetedStream;
pub use buffers::{Direction, start_small};
pub use ledger::ledger;

/// Applied to outgoing sockets, for multi-WAN routers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SocketOptions {
    pub routing_mark: Option<NonZeroU32>,
    pub interface: Option<String>,
}

static IDENTIFIES_OWN: AtomicBool = AtomicBool::new(false);

/// Whether this process's outgoing sockets are to be known by `lan.router`, and left alone.
pub fn identify_own(wanted: bool) {
    IDENTIFIES_OWN.store(wanted, Relaxed);
}

/// A non-blocking socket that leaves by the configured WAN.
pub fn outgoing(to: SocketAddr, kind: Type, options: &SocketOptions) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind.nonblocking(), None)?;
    if IDENTIFIES_OWN.load(Relaxed) {
        // Refused only to a user who could not have started the datapath.
        let _ = socket.set_priority(DAEMON_PRIORITY);
    }
    if let Some(mark) = options.routing_mark {
        socket.set_mark(mark.get())?;
    }
    if let Some(interface) = &options.interface {
        socket.bind_device(Some(interface.as_bytes()))?;
    }
    Ok(socket)
}

pub async fn connect(to: SocketAddr, options: &SocketOptions) -> io::Result<BudgetedStream> {
    let socket = outgoing(to, Type::STREAM, options)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(UNSENT_LIMIT)?;
    BudgetedStream::connect(ledger(), socket, to).await
}

/// The address that a new connection to `to` would come from. Sends nothing.
pub fn source_for(to: SocketAddr, options: &SocketOptions) -> io::Result<IpAddr> {
    let socket = std::net::UdpSocket::from(outgoing(to, Type::DGRAM, options)?);
    socket.connect(to)?;
    Ok(socket.local_addr()?.ip())
}

/// Whether the host has certainly lost an address.
pub fn is_gone(mut address: SocketAddr) -> bool {
    address.set_port(0);
    std::net::UdpSocket::bind(address)
        .is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// Bytes written to a TCP socket that the peer has not acknowledged.
pub fn unacknowledged(socket: &impl AsFd) -> io::Result<u64> {
    let mut queued: libc::c_int = 0;
    // SAFETY: SIOCOUTQ, which shares TIOCOUTQ's number, writes one int to a live local.
    if unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(queued.unsigned_abs().into())
}

/// How long a TCP peer has been ignoring retransmissions, keepalives or window probes, if it is.
pub fn ignored_for(socket: &impl AsFd) -> io::Result<Option<Duration>> {
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    let mut length = libc::socklen_t::try_from(size_of_val(&info)).map_err(io::Error::other)?;
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel writes at most `length` bytes, the size of `info`.
    if unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &raw mut length,
        )
    } < 0
    {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the struct holds only integers, and started as zeros.
    let info = unsafe { info.assume_init() };
    let repeating = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 1;
    Ok(repeating.then(|| Duration::from_millis(info.tcpi_last_ack_recv.into())))
}
