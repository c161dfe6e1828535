//! A TCP socket's buffers in the kernel. Sizes are memory as the kernel counts it, which is up to
//! twice the bytes that fit.

#![expect(unsafe_code, reason = "no crate wraps these calls")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use libc::{c_int, socklen_t};

const SO_MEMINFO: c_int = 55;
const SO_BUF_LOCK: c_int = 72;
/// The largest window that TCP can offer.
const ANY_WINDOW: usize = 1 << 30;
/// Holds the ten segments that a server sends before it waits for an acknowledgement.
pub const SMALL_RECEIVE_BUFFER: usize = 32 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Receive,
    Send,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub size: usize,
    pub queued: usize,
}

/// Indexed by [`Direction`].
pub fn inspect(socket: BorrowedFd<'_>) -> io::Result<[Buffer; 2]> {
    let mut info = [0_u32; 6];
    let mut length = length_of(&info);
    // SAFETY: the kernel writes at most `length` bytes, the size of `info`.
    check(unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_MEMINFO,
            info.as_mut_ptr().cast(),
            &raw mut length,
        )
    })?;
    let [received, receive_size, _, send_size, _, unacknowledged] = info.map(|it| it as usize);
    let buffers = [(receive_size, received), (send_size, unacknowledged)];
    Ok(buffers.map(|(size, queued)| Buffer { size, queued }))
}

/// Sets a buffer's size, which also stops the kernel from tuning it.
pub fn resize(socket: BorrowedFd<'_>, direction: Direction, size: usize) -> io::Result<()> {
    let (privileged, capped) = match direction {
        Direction::Receive => (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        Direction::Send => (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
    };
    // The kernel doubles it. A daemon without `lan` may lack the privilege.
    set(socket, libc::SOL_SOCKET, privileged, size / 2)
        .or_else(|_| set(socket, libc::SOL_SOCKET, capped, size / 2))?;
    if direction == Direction::Receive {
        // Most kernels would keep the window to the old size.
        set(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, size)?;
    }
    Ok(())
}

/// Lets the kernel tune the buffers that are not `fixed`, which is indexed by [`Direction`].
pub fn tune(socket: BorrowedFd<'_>, fixed: [bool; 2]) -> io::Result<()> {
    let [receive, send] = fixed.map(usize::from);
    set(socket, libc::SOL_SOCKET, SO_BUF_LOCK, receive << 1 | send)
}

/// For a listener, or a socket that has yet to connect: the first window is small, and the
/// handshake still agrees on a scale that allows a large one.
pub fn start_small(socket: &impl AsFd) -> io::Result<()> {
    let socket = socket.as_fd();
    resize(socket, Direction::Receive, SMALL_RECEIVE_BUFFER)?;
    set(
        socket,
        libc::IPPROTO_TCP,
        libc::TCP_WINDOW_CLAMP,
        ANY_WINDOW,
    )?;
    tune(socket, [false; 2])
}

/// Resets the connection and frees its buffers. The socket's owner gets an error.
pub fn reset(socket: BorrowedFd<'_>) -> io::Result<()> {
    let nowhere = libc::sockaddr {
        // AF_UNSPEC.
        sa_family: 0,
        sa_data: [0; _],
    };
    // SAFETY: the kernel reads one `sockaddr`.
    check(unsafe { libc::connect(socket.as_raw_fd(), &raw const nowhere, length_of(&nowhere)) })
}

fn set(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: usize) -> io::Result<()> {
    let value = c_int::try_from(value).unwrap_or(c_int::MAX);
    let (fd, pointer) = (socket.as_raw_fd(), (&raw const value).cast());
    // SAFETY: the kernel reads one int.
    check(unsafe { libc::setsockopt(fd, level, name, pointer, length_of(&value)) })
}

fn length_of<T>(value: &T) -> socklen_t {
    size_of_val(value).try_into().unwrap_or(0)
}

fn check(result: c_int) -> io::Result<()> {
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
