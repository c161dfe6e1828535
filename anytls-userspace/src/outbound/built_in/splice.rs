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

use crate::flow::{Error, Spliced};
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
pub async fn both_ways(client: Spliced<'_>, remote: &BudgetedStream) -> Result<(), Error> {
    let active = AtomicBool::new(false);
    let moved = |direction: usize, count| {
        active.store(true, Relaxed);
        if let Some(totals) = client.totals {
            totals[direction].add(count);
        }
    };
    let (moved_up, moved_down) = (|count| moved(0, count), |count| moved(1, count));
    let client = End {
        socket: client.socket,
        blame: |error| Error::Client(error.kind()),
    };
    let remote = End {
        socket: remote,
        blame: |error| Error::Direct(error.to_string()),
    };
    let mut up = pin!(one_way(client, remote, &moved_up));
    let mut down = pin!(one_way(remote, client, &moved_down));
    let (mut rest, is_reply_whole) = tokio::select! {
        biased;
        ended = &mut down => ended.map(|()| (up, true))?,
        ended = &mut up => ended.map(|()| (down, false))?,
    };
    loop {
        active.store(false, Relaxed);
        match timeout(HALF_CLOSED_LIMIT, &mut rest).await {
            Err(_) if active.load(Relaxed) => {}
            Err(late) if is_reply_whole => return Err((client.blame)(late.into())),
            Err(late) => return Err((remote.blame)(late.into())),
            // A site that has closed answers the client's last words with a reset.
            Ok(Err(Error::Direct(_))) if is_reply_whole => return Ok(()),
            // The same, in place of its end. The client has finished, and is most likely gone.
            Ok(Err(Error::Direct(_))) => return Err(Error::Client(io::ErrorKind::ConnectionReset)),
            Ok(outcome) => return outcome,
        }
    }
}

#[derive(Clone, Copy)]
struct End<'a> {
    socket: &'a BudgetedStream,
    /// What its socket's errors mean for the flow.
    blame: fn(io::Error) -> Error,
}

async fn one_way(from: End<'_>, to: End<'_>, moved: &(dyn Fn(usize) + Sync)) -> Result<(), Error> {
    loop {
        let filled = (from.socket).async_io(Interest::READABLE, || Pipe::fill(from.socket));
        let mut pipe = filled.await.map_err(from.blame)?;
        if pipe.held == 0 {
            // It fails only on a socket that has been reset, which the other direction finds.
            let _ = SockRef::from(to.socket).shutdown(Shutdown::Write);
            return Ok(());
        }
        while pipe.held > 0 {
            let drained = (to.socket).async_io(Interest::WRITABLE, || pipe.drain(to.socket));
            moved(drained.await.map_err(to.blame)?);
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
