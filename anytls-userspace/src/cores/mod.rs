//! Spreads bulk transfers over the CPU's cores.
//!
//! Everything starts on the home thread, where handing a flow to a session wakes no other thread.
//! A task that turns out to be busy moves to a bulk thread, each of which has a runtime of its own.

mod wake_ups;

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::sync::OnceLock;
use std::task::Poll;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};

pub use wake_ups::{at_most_every, on_the_second, sleep_about};

use crate::net::socket;
use crate::stats::{Gauge, Share};

/// Routers have no more cores, and each thread costs memory.
const MAX_BULK_THREADS: usize = 4;
/// The least time between a bulk thread's wake-ups. Longer ones save no more.
const BULK_PERIOD: Duration = Duration::from_micros(500);

static CORES: OnceLock<Cores> = OnceLock::new();

thread_local! {
    /// Where the task that is being polled has asked to go.
    static DESTINATION: Cell<Option<Handle>> = const { Cell::new(None) };
}

struct Cores {
    home: Handle,
    bulk: Vec<BulkThread>,
}

struct BulkThread {
    runtime: Handle,
    tasks: Gauge,
}

/// A task's place on a bulk thread.
pub struct Away {
    _counted: Share,
}

/// Without this, or with one core, no task moves.
pub fn start(home: Handle, cores: usize) {
    let threads = if cores > 1 {
        cores.min(MAX_BULK_THREADS)
    } else {
        0
    };
    // If a thread cannot be had, the others will do.
    let bulk = (0..threads).flat_map(|_| BulkThread::start()).collect();
    CORES.get_or_init(|| Cores { home, bulk });
}

fn home() -> Handle {
    CORES
        .get()
        .map_or_else(Handle::current, |cores| cores.home.clone())
}

/// Starts a task at home that may call [`leave_home`] and [`return_home`].
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    spawn_on(&home(), Box::pin(task));
}

fn spawn_on(runtime: &Handle, task: std::pin::Pin<Box<dyn Future<Output = ()> + Send>>) {
    let mut task = Some(task);
    runtime.spawn(poll_fn(move |cx| {
        let polled = task
            .as_mut()
            .map_or(Poll::Ready(()), |task| task.as_mut().poll(cx));
        match DESTINATION
            .take()
            .and_then(|runtime| Some((runtime, task.take()?)))
        {
            Some((runtime, task)) => spawn_on(&runtime, task),
            None => return polled,
        }
        Poll::Ready(())
    }));
}

/// Moves the calling task to the emptiest bulk thread, if there is one. Its sockets and timers
/// go on working, but are cheapest once registered anew.
pub async fn leave_home() -> Option<Away> {
    let emptiest = CORES
        .get()?
        .bulk
        .iter()
        .min_by_key(|thread| thread.tasks.get())?;
    let away = Away {
        _counted: emptiest.tasks.hold(1),
    };
    move_to(emptiest.runtime.clone()).await;
    Some(away)
}

pub async fn return_home(away: Away) {
    drop(away);
    move_to(home()).await;
}

async fn move_to(runtime: Handle) {
    let mut runtime = Some(runtime);
    poll_fn(|_| match runtime.take() {
        Some(runtime) => {
            DESTINATION.set(Some(runtime));
            Poll::Pending
        }
        None => Poll::Ready(()),
    })
    .await;
}

impl BulkThread {
    /// It runs until the process ends, since sockets that it has registered may outlive any task.
    fn start() -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread()
            .on_thread_park(at_most_every(BULK_PERIOD))
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("anytls-bulk".into());
        thread.spawn(move || {
            socket::hints::prefer_batches();
            runtime.block_on(pending::<()>());
        })?;
        Ok(Self {
            runtime: handle,
            tasks: Gauge::default(),
        })
    }
}
