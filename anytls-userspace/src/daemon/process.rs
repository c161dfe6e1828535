//! The process's own resources: threads, descriptors and memory.

use std::io;
use std::num::NonZero;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

use crate::cores;

/// For name lookups, downloads, files and slow kernel calls.
const MAX_BLOCKING_THREADS: usize = 32;

/// The home thread's runtime; see [`cores`].
pub fn runtime() -> io::Result<Runtime> {
    let runtime = Builder::new_current_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_name("anytls-aside")
        .enable_all()
        .build()?;
    cores::start(
        runtime.handle().clone(),
        std::thread::available_parallelism().map_or(1, NonZero::get),
    );
    Ok(runtime)
}

pub fn allow_all_descriptors() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // Limits on flows follow whatever we end up with.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Hands freed memory back to the system. musl does so by itself, but glibc keeps every page that
/// lies below a live allocation, and would stay at its peak for ever.
#[cfg(target_env = "gnu")]
pub async fn return_free_memory() {
    loop {
        tokio::time::sleep(std::time::Duration::from_secs(3)).await;
        crate::net::socket::hints::trim_heap();
    }
}

/// rustls allocates each record, and musl keeps mapping and unmapping memory of a size of which it
/// has none in use. While the returned block lives, the slots beside it stay mapped.
pub fn reserve_record_slots() -> Option<Vec<u8>> {
    const RECORD: usize = 16 * 1024 + 256;
    /// musl maps the first fourteen one by one, and only then a group of slots.
    const BLOCKS: usize = 15;
    if !cfg!(target_env = "musl") {
        return None;
    }
    let blocks = (0..BLOCKS).map(|_| Vec::with_capacity(RECORD));
    std::hint::black_box(blocks.collect::<Vec<_>>()).pop()
}
