//! Moves bytes between two sockets without bringing them out of the kernel.

use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use nix::fcntl::{OFlag, SpliceFFlags, splice};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::time::timeout;

use crate::flow::Spliced;
use crate::memory::{Held, budget};
use crate::net::socket::{BudgetedStream, Direction};

/// The most that waits in front of a slow receiver, in each direction.
const PIPE_SIZE: usize = 64 * 1024;
const MAX_SPARE_PIPES: usize = 4;
/// How long a flow may be silent after one end has finished, since that end may be gone.
const HALF_CLOSED_LIMIT: Duration = Duration::from_mins(1);
const FLAGS: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK;

/// Lent only while bytes move, so that an idle flow holds no pipe.
static SPARE_PIPES: Mutex<Vec<(OwnedFd, OwnedFd)>> = Mutex::new(Vec::new());

/// Runs until both ends have finished.
pub async fn both_ways(client: Spliced<'_>, remote: &BudgetedStream) -> io::Result<()> {
    let active = AtomicBool::new(false);
    let moved = |direction: usize, count| {
        active.store(true, Relaxed);
        if let Some(totals) = client.totals {
            totals[direction].add(count);
        }
    };
    let (moved_up, moved_down) = (|count| moved(0, count), |count| moved(1, count));
    let mut up = pin!(one_way(client.socket, remote, &moved_up));
    let mut down = pin!(one_way(remote, client.socket, &moved_down));
    let mut rest = tokio::select! {
        ended = &mut up => ended.map(|()| down)?,
        ended = &mut down => ended.map(|()| up)?,
    };
    loop {
        active.store(false, Relaxed);
        match timeout(HALF_CLOSED_LIMIT, &mut rest).await {
            Err(_) if active.load(Relaxed) => {}
            outcome => return outcome?,
        }
    }
}

async fn one_way(
    from: &BudgetedStream,
    to: &BudgetedStream,
    moved: &(dyn Fn(usize) + Sync),
) -> io::Result<()> {
    loop {
        let mut pipe = from
            .async_io(Interest::READABLE, || Pipe::fill(from))
            .await?;
        if pipe.held == 0 {
            return SockRef::from(to).shutdown(Shutdown::Write);
        }
        while pipe.held > 0 {
            moved(to.async_io(Interest::WRITABLE, || pipe.drain(to)).await?);
        }
    }
}

struct Pipe {
    /// The ends for reading and for writing. `None` only while dropping.
    ends: Option<(OwnedFd, OwnedFd)>,
    held: usize,
    _charge: Held,
}

impl Pipe {
    fn fill(from: &BudgetedStream) -> io::Result<Self> {
        let spare = SPARE_PIPES.lock().pop();
        let ends = spare.map_or_else(|| nix::unistd::pipe2(OFlag::O_CLOEXEC), Ok)?;
        let filled = splice(from, None, &ends.1, None, PIPE_SIZE, FLAGS);
        let pipe = Self {
            ends: Some(ends),
            held: filled.unwrap_or(0),
            _charge: budget().hold_kernel(filled.unwrap_or(0)),
        };
        from.record(Direction::Receive, filled?);
        Ok(pipe)
    }

    fn drain(&mut self, to: &BudgetedStream) -> io::Result<usize> {
        let (output, _) = self.ends.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let count = splice(output, None, to, None, self.held, FLAGS)?;
        self.held -= count;
        to.record(Direction::Send, count);
        Ok(count)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let mut spares = SPARE_PIPES.lock();
        if self.held == 0 && spares.len() < MAX_SPARE_PIPES {
            spares.extend(self.ends.take());
        }
    }
}
