//! Hints to the system that make serving sockets cheaper. None changes what the daemon does.

/// Keeps each arriving packet from making the calling thread preempt another. With a core free
/// nothing changes; on a busy CPU the thread wakes less often and finds more to read.
pub fn prefer_batches() {
    // SAFETY: all zeros is a valid `sched_param`, and the call only reads it. A failure is harmless.
    unsafe {
        let parameters: libc::sched_param = std::mem::zeroed();
        libc::pthread_setschedparam(
            libc::pthread_self(),
            libc::SCHED_BATCH,
            &raw const parameters,
        );
    }
}

/// Asks glibc to give up its free pages, such as those that closed connections have left.
#[cfg(target_env = "gnu")]
pub fn trim_heap() {
    // SAFETY: it takes no pointer, locks the heap itself and touches only free pages.
    unsafe { libc::malloc_trim(0) };
}
