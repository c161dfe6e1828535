//! The tasks of a pool: one for each session, from its dial to its end, and one for its timer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use portable_atomic::AtomicU64;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::state::PoolState;
use crate::anytls::server_info::ServerInfo;
use crate::anytls::session::{Event, Handle, Owner, Session};
use crate::anytls::transport::Connector;
use crate::cores;
use crate::flow::Error;

pub struct Driver {
    pub server: Arc<ServerInfo>,
    pub connector: Arc<dyn Connector>,
    pub state: Mutex<PoolState>,
    pub tasks: TaskTracker,
    pub stop_dials: CancellationToken,
    rearm: Notify,
}

impl Driver {
    pub fn new(server: Arc<ServerInfo>, connector: Arc<dyn Connector>) -> Self {
        Self {
            state: Mutex::new(PoolState::new(server.clone())),
            server,
            connector,
            tasks: TaskTracker::new(),
            stop_dials: CancellationToken::new(),
            rearm: Notify::new(),
        }
    }

    /// Changes the state, and starts whatever that calls for.
    pub fn update(self: &Arc<Self>, change: impl FnOnce(&mut PoolState, Instant)) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let now = Instant::now();
        let mut state = self.state.lock();
        change(&mut state, now);
        let (dials, round) = (state.settle(now), state.round);
        let mut start_timer = false;
        match (state.next_wake(now), state.timer_at) {
            (Some(wake), None) => (state.timer_at, start_timer) = (Some(wake), true),
            (wake, Some(armed)) if wake.is_none_or(|wake| wake < armed) => {
                state.timer_at = Some(wake.unwrap_or(now));
                self.rearm.notify_one();
            }
            _ => {}
        }
        // A runtime that is shutting down drops new tasks at once, and a slot's drop takes the lock.
        drop(state);

        if start_timer {
            cores::spawn(self.tasks.track_future(self.clone().run_timer()));
        }
        for _ in 0..dials {
            let id = NEXT_ID.fetch_add(1, Relaxed);
            let slot = Slot {
                driver: self.clone(),
                id,
                round,
                released: false,
            };
            cores::spawn(self.tasks.track_future(slot.fill()));
        }
    }

    async fn run_timer(self: Arc<Self>) {
        loop {
            let now = Instant::now();
            self.update(|_, _| {});
            let wake = {
                let mut state = self.state.lock();
                // `now` is from before the update, so a wait that ended during it is not missed.
                state.timer_at = state.next_wake(now);
                state.timer_at
            };
            let Some(wake) = wake else { return };
            let _ = timeout_at(wake, self.rearm.notified()).await;
        }
    }
}

/// A place among `max-sessions`, released however its task ends.
struct Slot {
    driver: Arc<Driver>,
    id: u64,
    round: u32,
    released: bool,
}

impl Slot {
    async fn fill(mut self) {
        let driver = self.driver.clone();
        driver.server.counters.dials.add(1);
        let began = Instant::now();
        let dialled = driver
            .stop_dials
            .run_until_cancelled(driver.connector.connect())
            .await;
        let transport = match dialled.unwrap_or(Err(Error::Retired)) {
            Ok(transport) => transport,
            Err(error) => return self.release(Some(&error)),
        };

        driver.server.counters.dial_time.observe(began.elapsed());
        let handle = Arc::new(Handle::new(self.id, transport.socket()));
        driver.update(|state, now| state.join(now, handle.clone()));
        let mut session = Session::new(&driver.server, &handle, &self, transport, began.elapsed());
        let ended = session.run().await;
        // The pool is told first, so that the flows which come back avoid the suspect siblings.
        driver.update(|state, now| state.leave(now, self.id, self.round, ended.as_ref().err()));
        let error = ended.err().unwrap_or(Error::Closed);
        session.abandon(&error);
        self.released = true;
        for submission in handle.unopened() {
            submission.hand_back(error.clone());
        }
    }

    fn release(&mut self, error: Option<&Error>) {
        if !std::mem::replace(&mut self.released, true) {
            self.driver
                .update(|state, now| state.leave(now, self.id, self.round, error));
        }
    }
}

impl Owner for Slot {
    fn report(&self, event: Event) {
        self.driver
            .update(|state, now| state.on_event(now, self.id, event));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Only a panic or the end of the runtime gets here unreleased. A new dial could do no
        // better in the second case, so the failure makes the pool back off.
        self.release(Some(&Error::Broken("its task ended early".into())));
    }
}
