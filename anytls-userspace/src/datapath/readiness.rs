//! Waiting on descriptors for which tokio has no type.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Registers a socket or a map that owns its descriptor.
#[expect(unsafe_code, reason = "tokio cannot tell who owns a descriptor")]
pub fn readable<T: AsFd + AsRawFd + 'static>(owner: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: `owner` keeps its descriptor open, and nothing in this module swaps it for another.
    Ok(unsafe { AsyncFd::register_with_interest(owner, Interest::READABLE) }?)
}
