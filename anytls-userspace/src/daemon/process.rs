//! The process's own resources: threads, descriptors and memory.

use std::io;
use std::num::NonZero;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

use crate::cores;

/// For name lookups, files and slow kernel calls.
const MAX_BLOCKING_THREADS: usize = 16;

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
        crate::socket::hints::trim_heap();
    }
}
