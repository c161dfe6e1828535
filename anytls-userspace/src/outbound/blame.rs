//! Decides whether a failure is the node's doing, and so whether groups should move.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::exits::Exits;
use super::health::Miss;
use super::node::NodeExit;
use crate::flow::Error;

/// A flow that gave up this soon after the server answered another was stuck in our own queue.
const JUST_ANSWERED: Duration = Duration::from_secs(2);
/// Other nodes that are checked when one falls silent, to learn whether the WAN is up.
const WITNESSES: usize = 2;

impl Exits {
    /// A flow could not get through `node`.
    pub(super) fn blame_for_flow(&self, node: &Arc<NodeExit>, error: &Error) {
        let last_answer = node.pool().and_then(|pool| pool.last_answer());
        let is_ours = match error {
            Error::NoUdp | Error::Busy | Error::AddressChanged => true,
            Error::Timeout | Error::Silent => {
                last_answer.is_some_and(|at| at.elapsed() < JUST_ANSWERED)
            }
            _ => is_at_limit(node, error),
        };
        if !is_ours {
            self.blame(node, error, error.to_string());
            self.context.changed();
        }
    }

    /// A check of `node` has failed.
    pub(super) async fn blame_for_check(
        &self,
        node: &Arc<NodeExit>,
        error: &Error,
        message: String,
    ) {
        // A failed check does not count while the node's own sessions work.
        let works = match node.pool() {
            Some(pool) => is_at_limit(node, error) || pool.is_responsive().await,
            None => false,
        };
        if works {
            node.health.lock().excuse(Instant::now());
        } else {
            self.blame(node, error, message);
        }
    }

    fn blame(&self, node: &Arc<NodeExit>, error: &Error, message: String) {
        let now = Instant::now();
        let last_success = node.pool().and_then(|pool| pool.report().last_success);
        // Only the server can have sent a refusal or a certificate. Silence may be the WAN's.
        let is_certain =
            error.is_refusal() || matches!(error, Error::Certificate(_) | Error::Clock(_));
        if is_certain || !node.health.lock().is_trusted(last_success) {
            return node.health.lock().fail(now, message, last_success);
        }
        let table = self.table();
        let miss = Miss {
            last_success,
            // Old sessions that still work are no use to a flow that needs a new one.
            was_dial: matches!(error, Error::Unreachable(..) | Error::HandshakeTimeout),
            wan_seen: table.nodes().filter_map(|any| last_heard(any)).max(),
        };
        if node.health.lock().miss(now, message, miss) {
            let others = table.nodes().filter(|other| !Arc::ptr_eq(other, node));
            let alive = others.filter(|other| other.health.lock().is_alive() == Some(true));
            alive
                .take(WITNESSES)
                .for_each(|other| other.health.lock().doubt());
        }
    }
}

/// Whether the server may have refused a connection only because of those that we hold.
fn is_at_limit(node: &NodeExit, error: &Error) -> bool {
    error.is_refusal() && node.pool().is_some_and(|pool| pool.give_way())
}

fn last_heard(node: &NodeExit) -> Option<Instant> {
    let checked = node.health.lock().standing(None).last_alive;
    checked.max(node.pool().and_then(|pool| pool.last_answer()))
}
