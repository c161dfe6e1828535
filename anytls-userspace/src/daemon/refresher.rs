//! When each remote file is fetched: at its interval, sooner after a failure, and on request.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

/// The wait after a failure doubles from the first of these to one of the others.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_mins(5);
const LAST_RETRY_WHILE_MISSING: Duration = Duration::from_mins(1);
/// How soon it is noticed that the clock has been set.
const CLOCK_CHECK: Duration = Duration::from_mins(5);

pub trait RemoteFile: Send + Sync + 'static {
    type Key: Eq + Hash + Send + Sync;

    /// Names it across reloads.
    fn key(&self) -> Self::Key;

    /// Whether a reload has left it as it was.
    fn is_same(&self, other: &Self) -> bool;

    /// `None` to fetch it only while there is no copy.
    fn interval(&self) -> Option<Duration>;

    /// When the copy was fetched, if there is one and its age is known.
    fn fetched_at(&self) -> Option<SystemTime>;

    /// Whether the gateway has to do without it for now.
    fn is_missing(&self) -> bool;

    /// Fetches it, and puts it in force if it has changed.
    fn fetch(&self, reason: Reason) -> impl Future<Output = Result<(), String>> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Due,
    /// The last fetch has failed.
    Retry,
    Request,
}

type Clock = fn() -> SystemTime;

pub struct Refresher<F: RemoteFile> {
    clock: Clock,
    files: Mutex<HashMap<F::Key, Running<F>>>,
}

struct Running<F> {
    entry: Arc<Entry<F>>,
    _task: AbortOnDropHandle<()>,
}

struct Entry<F> {
    file: F,
    clock: Clock,
    schedule: Mutex<Schedule>,
    rescheduled: Notify,
    /// Held during a fetch.
    turn: tokio::sync::Mutex<()>,
}

/// A file is due by whichever of two times comes first. A router with no hardware clock starts
/// where it was switched off, and is set later; one that is off each night never runs for a day.
#[derive(Clone, Copy, Default)]
struct Schedule {
    by_uptime: Option<Instant>,
    by_clock: Option<SystemTime>,
    /// The wait since the last failure, while fetches fail.
    retry: Option<Duration>,
}

impl<F: RemoteFile> Refresher<F> {
    pub fn new(clock: Clock) -> Self {
        let files = Mutex::default();
        Self { clock, files }
    }

    /// Keeps these files fresh from now on, and no others.
    pub fn keep(&self, files: Vec<F>) {
        let mut running = self.files.lock();
        let mut before = std::mem::take(&mut *running);
        for file in files {
            let key = file.key();
            let kept = match before.remove(&key) {
                Some(old) if old.entry.file.is_same(&file) => {
                    if file.is_missing() {
                        old.entry.fetch_within(Duration::ZERO);
                    }
                    old
                }
                edited => self.start(file, edited.is_some()),
            };
            running.insert(key, kept);
        }
    }

    /// Fetches a file now. `None` if none has this key.
    pub async fn update(&self, key: &F::Key) -> Option<Result<(), String>> {
        let entry = self.files.lock().get(key)?.entry.clone();
        Some(entry.fetch(Reason::Request).await)
    }

    /// Fetches a file that has gone missing, unless it is failing and waits for its next try.
    pub fn fetch_if_missing(&self, key: &F::Key) {
        let is_failing = |entry: &Entry<F>| entry.schedule.lock().retry.is_some();
        if let Some(Running { entry, .. }) = self.files.lock().get(key)
            && !is_failing(entry)
            && entry.file.is_missing()
        {
            entry.fetch_within(Duration::ZERO);
        }
    }

    /// Cuts short the wait of the files that have failed, since the network has changed.
    pub fn retry_soon(&self) {
        for Running { entry, .. } in self.files.lock().values() {
            let retry = entry.schedule.lock().retry.as_mut().map(std::mem::take);
            if retry.is_some() {
                // A new address is often ahead of its routes and its DNS.
                entry.fetch_within(FIRST_RETRY / 2);
            }
        }
    }

    fn start(&self, file: F, is_edited: bool) -> Running<F> {
        let fetched_at = file
            .fetched_at()
            .filter(|_| !is_edited && !file.is_missing());
        let schedule = match fetched_at {
            Some(time) => Schedule::after(time, file.interval(), (self.clock)()),
            None => Schedule {
                by_uptime: Some(Instant::now()),
                ..Schedule::default()
            },
        };
        let entry = Arc::new(Entry {
            file,
            clock: self.clock,
            schedule: schedule.into(),
            rescheduled: Notify::new(),
            turn: tokio::sync::Mutex::default(),
        });
        let task = tokio::spawn(entry.clone().run());
        Running {
            entry,
            _task: AbortOnDropHandle::new(task),
        }
    }
}

impl<F: RemoteFile> Entry<F> {
    async fn run(self: Arc<Self>) {
        loop {
            let schedule = *self.schedule.lock();
            match schedule.time_left((self.clock)()) {
                Some(Duration::ZERO) => {
                    let reason = schedule.retry.map_or(Reason::Due, |_| Reason::Retry);
                    // Boxed, so that a file which waits holds no room for a download.
                    let _ = Box::pin(self.fetch(reason)).await;
                }
                Some(left) => {
                    drop(timeout(left.min(CLOCK_CHECK), self.rescheduled.notified()).await);
                }
                None => self.rescheduled.notified().await,
            }
        }
    }

    async fn fetch(&self, reason: Reason) -> Result<(), String> {
        let _turn = self.turn.lock().await;
        let outcome = self.file.fetch(reason).await;
        let (interval, now) = (self.file.interval(), (self.clock)());
        let longest = if self.file.is_missing() {
            LAST_RETRY_WHILE_MISSING
        } else {
            LAST_RETRY
        };
        let mut schedule = self.schedule.lock();
        *schedule = if outcome.is_ok() {
            Schedule::after(now, interval, now)
        } else {
            let wait = (2 * schedule.retry.unwrap_or_default()).clamp(FIRST_RETRY, longest);
            Schedule {
                by_uptime: Some(Instant::now() + wait.min(interval.unwrap_or(wait))),
                by_clock: None,
                retry: Some(wait),
            }
        };
        self.rescheduled.notify_one();
        outcome
    }

    fn fetch_within(&self, wait: Duration) {
        let (due, by_uptime) = (Instant::now() + wait, &mut self.schedule.lock().by_uptime);
        *by_uptime = Some(by_uptime.map_or(due, |earlier| earlier.min(due)));
        self.rescheduled.notify_one();
    }
}

impl Schedule {
    fn after(fetched_at: SystemTime, interval: Option<Duration>, now: SystemTime) -> Self {
        // A copy from the future may be of any age.
        let age = now.duration_since(fetched_at).unwrap_or(Duration::MAX);
        Self {
            by_uptime: interval.map(|interval| Instant::now() + interval.saturating_sub(age)),
            by_clock: interval.and_then(|interval| fetched_at.checked_add(interval)),
            retry: None,
        }
    }

    /// `None` if the file is never due.
    fn time_left(&self, now: SystemTime) -> Option<Duration> {
        let by_uptime = self.by_uptime.map(|due| due - Instant::now());
        let by_clock = self
            .by_clock
            .map(|due| due.duration_since(now).unwrap_or_default());
        by_uptime.into_iter().chain(by_clock).min()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use tokio::time::sleep;

    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    thread_local! {
        /// Stands still unless a test sets it.
        static CLOCK: Cell<SystemTime> = Cell::new(SystemTime::UNIX_EPOCH + 100 * DAY);
    }

    #[derive(Clone)]
    struct File {
        url: &'static str,
        age: Option<Duration>,
        began: Instant,
        fails: Arc<AtomicBool>,
        /// The second of each fetch.
        fetches: Arc<Mutex<Vec<u64>>>,
    }

    impl RemoteFile for File {
        type Key = ();

        fn key(&self) {}

        fn is_same(&self, other: &Self) -> bool {
            self.url == other.url
        }

        fn interval(&self) -> Option<Duration> {
            Some(DAY)
        }

        fn fetched_at(&self) -> Option<SystemTime> {
            Some(CLOCK.get() - self.age?)
        }

        fn is_missing(&self) -> bool {
            self.age.is_none()
        }

        async fn fetch(&self, _: Reason) -> Result<(), String> {
            self.fetches.lock().push(self.began.elapsed().as_secs());
            if self.fails.load(Relaxed) {
                return Err("unreachable".into());
            }
            Ok(())
        }
    }

    fn keep(age: Option<Duration>, fails: bool) -> (Refresher<File>, File) {
        let file = File {
            url: "old",
            age,
            began: Instant::now(),
            fails: Arc::new(fails.into()),
            fetches: Arc::default(),
        };
        let refresher = Refresher::new(|| CLOCK.get());
        refresher.keep(vec![file.clone()]);
        (refresher, file)
    }

    #[tokio::test(start_paused = true)]
    async fn a_copy_is_renewed_by_its_age_and_at_once_if_its_url_changes() {
        let (refresher, file) = keep(Some(DAY / 4), false);
        sleep(DAY / 2).await;
        refresher.keep(vec![file.clone()]);
        sleep(DAY * 3 / 2).await;
        refresher.keep(vec![File {
            url: "new",
            ..file.clone()
        }]);
        sleep(DAY / 2).await;
        refresher.keep(Vec::new());
        sleep(DAY * 2).await;
        assert_eq!(*file.fetches.lock(), [18, 42, 48].map(|hours| hours * 3600));
    }

    #[tokio::test(start_paused = true)]
    async fn a_router_that_learns_the_time_after_it_starts_renews_old_copies() {
        let (_refresher, file) = keep(Some(Duration::ZERO), false);
        sleep(Duration::from_secs(30)).await;
        CLOCK.set(CLOCK.get() + 2 * DAY);
        sleep(Duration::from_hours(8)).await;
        assert_eq!(*file.fetches.lock(), [CLOCK_CHECK.as_secs()]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_wait_longer_and_longer_until_the_network_changes() {
        let (refresher, file) = keep(None, true);
        sleep(Duration::from_secs(190)).await;
        refresher.retry_soon();
        sleep(Duration::from_secs(4)).await;
        file.fails.store(false, Relaxed);
        assert_eq!(refresher.update(&()).await, Some(Ok(())));
        sleep(DAY / 2).await;
        let expected = [0, 2, 6, 14, 30, 62, 122, 182, 191, 193, 194];
        assert_eq!(*file.fetches.lock(), expected);
    }
}
