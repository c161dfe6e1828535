//! The private network namespace. It has no name, and goes away with the process.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};
use tracing::debug;

use super::Problem;

/// All are refinements, so a read-only `/proc/sys` does no harm.
const SYSCTLS: [(&str, &str); 7] = [
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv4/tcp_no_metrics_save", "1"),
    ("ipv4/tcp_slow_start_after_idle", "0"),
    ("ipv6/conf/all/disable_ipv6", "0"),
    ("ipv6/conf/default/accept_ra", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
];

pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Result<Self, Problem> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET)?;
            for (name, value) in SYSCTLS {
                try_sysctl(name, value);
            }
            File::open("/proc/thread-self/ns/net").map(Self)
        })
        .map_err(|error: io::Error| {
            let remedy = "use a kernel built with CONFIG_NET_NS, which small-flash images lack";
            Problem::refused("create a network namespace", &error, remedy)
        })
    }

    /// Runs `work` inside. Sockets that it opens stay there, whichever thread uses them.
    pub fn enter<T: Send>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        on_own_thread(|| {
            setns(self, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Namespaces belong to threads, so one that changes them must not be used again.
pub fn on_own_thread<T: Send, E: From<io::Error> + Send>(
    work: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T, E> {
    thread::scope(|scope| {
        let outcome = thread::Builder::new().spawn_scoped(scope, work)?.join();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Sets a value under `/proc/sys/net` of the calling thread's namespace, if it can.
pub fn try_sysctl(name: &str, value: &str) {
    if let Err(error) = fs::write(format!("/proc/sys/net/{name}"), value) {
        debug!("cannot set {name}: {error}");
    }
}
