//! One server as seen through one exit.

use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use domain::base::iana::Rcode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::connection::RETRY_AFTER;
use super::datagram;
use super::error::Error;
use super::path::Path;
use super::streams::Streams;
use crate::config::{Protocol, Remote};
use crate::dns::cache::Source;
use crate::dns::loops::LoopChecks;
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::net::race;

/// A query over UDP is sent this often, and then over TCP.
const DATAGRAMS: usize = 2;
/// How long a server counts as slow, or as a loop, after the last sign of it.
const PENALTY_TIME: Duration = Duration::from_mins(1);
const LOOP_CHECK_AFTER: Duration = Duration::from_millis(600);
/// For a server that has lately been a loop.
const LOOP_RECHECK_AFTER: Duration = Duration::from_millis(20);
const FORGET_AFTER: Duration = Duration::from_mins(10);

pub struct Server {
    pub remote: Arc<Remote>,
    pub source: Arc<Source>,
    streams: Streams,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    asked: Option<Instant>,
    slow: Option<Instant>,
    looped: Option<Instant>,
}

impl Server {
    pub fn new(remote: Arc<Remote>, source: Source) -> Self {
        Self {
            streams: Streams::new(remote.clone()),
            remote,
            source: source.into(),
            history: Mutex::default(),
        }
    }

    pub async fn ask(
        &self,
        question: &Question,
        device: IpAddr,
        path: Path<'_>,
    ) -> Result<Answer, Error> {
        self.history.lock().asked = Some(Instant::now());
        if self
            .remote
            .disabled_types
            .contains(&question.kind().to_int())
        {
            return Ok(Answer::empty(question, Rcode::NOERROR));
        }
        let located = self.remote.client_subnet.map(|it| question.with_subnet(it));
        let question = located.as_ref().unwrap_or(question);
        // Through a node, a server that is given by name is asked over TCP.
        let takes_datagrams = self.remote.protocol == Protocol::Udp
            && (matches!(path, Path::Direct(..)) || self.remote.ip().is_some());
        let datagrams = if takes_datagrams { DATAGRAMS } else { 0 };
        let asked = race(datagrams + 1, RETRY_AFTER, |attempt| {
            Box::pin(async move {
                match self
                    .attempt(attempt < datagrams, question, device, path)
                    .await
                {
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
        is_datagram: bool,
        question: &Question,
        device: IpAddr,
        path: Path<'_>,
    ) -> Result<Answer, Error> {
        if is_datagram {
            match datagram::ask(&self.remote, question, device, path).await {
                Err(Error::Answer(BadAnswer::Truncated)) => {}
                outcome => return outcome,
            }
        }
        Box::pin(self.streams.ask(question, device, &path)).await
    }

    /// Completes if `question`, which is being asked, turns out to come back to us.
    pub async fn is_loop(
        &self,
        question: &Question,
        device: IpAddr,
        path: Path<'_>,
        checks: &LoopChecks,
    ) {
        let is_suspect = is_within(self.history.lock().looped, PENALTY_TIME);
        sleep(if is_suspect {
            LOOP_RECHECK_AFTER
        } else {
            LOOP_CHECK_AFTER
        })
        .await;
        if let Some(mut check) = checks.open(&question.name()) {
            let has_returned = tokio::select! {
                biased;
                returned = &mut check.returned => returned.is_ok(),
                _ = Box::pin(self.ask(&check.question, device, path)) => false,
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

    pub fn mark_slow(&self) {
        self.history.lock().slow = Some(Instant::now());
    }

    /// Returns whether it is still worth keeping.
    pub fn sweep(&self) -> bool {
        self.streams.sweep();
        is_within(self.history.lock().asked, FORGET_AFTER)
    }
}

fn is_within(event: Option<Instant>, span: Duration) -> bool {
    event.is_some_and(|at| at.elapsed() < span)
}
