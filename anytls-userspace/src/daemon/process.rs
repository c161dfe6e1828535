//! The process's own resources: threads, descriptors and memory.

use std::io;
use std::num::NonZero;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

use crate::cores;

/// For name lookups, downloads, files and slow kernel calls.
const MAX_BLOCKING_THREADS: usize = 32;
/// The least time between the home thread's wake-ups, and so about the most delay that this adds.
const HOME_PERIOD: Duration = Duration::from_micros(100);

/// The home thread's runtime; see [`cores`].
pub fn runtime() -> io::Result<Runtime> {
    let runtime = Builder::new_current_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .thread_name("anytls-aside")
        .enable_all()
        .on_thread_park(cores::at_most_every(HOME_PERIOD))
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
        cores::sleep_about(Duration::from_secs(3)).await;
        crate::net::socket::hints::trim_heap();
    }
}
