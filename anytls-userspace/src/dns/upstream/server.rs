//! One server as seen through one exit.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::stream::Connections;
use super::{Error, Path, datagram};
use crate::config::{Protocol, Remote, Target};
use crate::dns::loops::LoopChecks;
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::net::race;

/// How long an unanswered query waits before it is sent again, alongside.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long a server is held to be slow, or to be a loop, after the last sign of it.
const PENALTY_TIME: Duration = Duration::from_mins(1);
const PROBE_AFTER: Duration = Duration::from_millis(600);
const PROBE_AGAIN_AFTER: Duration = Duration::from_millis(20);
const FORGET_AFTER: Duration = Duration::from_mins(10);

pub struct Server {
    pub remote: Arc<Remote>,
    pub exit: Target,
    connections: Connections,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    asked: Option<Instant>,
    slow: Option<Instant>,
    looped: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    Datagram,
    AnyConnection,
    NewConnection,
}

impl Server {
    pub fn new(remote: Arc<Remote>, exit: Target) -> Self {
        Self {
            connections: Connections::new(remote.clone()),
            remote,
            exit,
            history: Mutex::default(),
        }
    }

    pub(super) async fn ask(&self, question: &Question, way: Path<'_>) -> Result<Answer, Error> {
        self.history.lock().asked = Some(Instant::now());
        // A datagram in a tunnel cannot be addressed to a name.
        let takes_datagrams = self.remote.protocol == Protocol::Udp
            && (matches!(way, Path::Direct(..)) || self.remote.ip().is_some());
        let attempts: &[_] = if takes_datagrams {
            &[Attempt::Datagram, Attempt::Datagram, Attempt::AnyConnection]
        } else {
            &[Attempt::AnyConnection, Attempt::NewConnection]
        };
        let asked = race(attempts.len(), RETRY_AFTER, |index| {
            Box::pin(async move {
                match self.attempt(attempts[index], question, way).await {
                    // The server has spoken, so asking again is pointless.
                    declined @ Err(Error::Answer(BadAnswer::Failure(_))) => Ok(declined),
                    outcome => outcome.map(Ok),
                }
            })
        });
        asked.await.ok_or(BadAnswer::Unrelated)??.1
    }

    async fn attempt(
        &self,
        attempt: Attempt,
        question: &Question,
        way: Path<'_>,
    ) -> Result<Answer, Error> {
        if attempt == Attempt::Datagram {
            match datagram::ask(&self.remote, question, way).await {
                Err(Error::Answer(BadAnswer::Truncated)) => {}
                outcome => return outcome,
            }
        }
        let reuse = attempt != Attempt::NewConnection;
        Box::pin(self.connections.ask(question, way, reuse)).await
    }

    /// Completes if `question`, which is being asked, turns out to come back to us.
    pub(super) async fn is_loop(&self, question: &Question, way: Path<'_>, probes: &LoopChecks) {
        let is_suspect = is_within(self.history.lock().looped, PENALTY_TIME);
        sleep(if is_suspect {
            PROBE_AGAIN_AFTER
        } else {
            PROBE_AFTER
        })
        .await;
        if let Some(mut probe) = probes.open(&question.name()) {
            let has_returned = tokio::select! {
                biased;
                returned = &mut probe.returned => returned.is_ok(),
                _ = Box::pin(self.ask(&probe.question, way)) => false,
            };
            if has_returned {
                self.history.lock().looped = Some(Instant::now());
                return;
            }
        }
        pending::<()>().await;
    }

    pub fn is_slow(&self) -> bool {
        is_within(self.history.lock().slow, PENALTY_TIME)
    }

    pub fn was_slow(&self) {
        self.history.lock().slow = Some(Instant::now());
    }

    /// Returns whether it is still worth keeping.
    pub fn sweep(&self) -> bool {
        self.connections.sweep();
        is_within(self.history.lock().asked, FORGET_AFTER)
    }
}

fn is_within(event: Option<Instant>, span: Duration) -> bool {
    event.is_some_and(|at| at.elapsed() < span)
}
