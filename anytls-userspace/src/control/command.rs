//! Changes that people ask for. The daemon carries them out one at a time.

use tokio::sync::{mpsc, oneshot};

use super::fetches::ListKind;
use crate::config::{Mode, Target};
use crate::outbound::Refusal;

/// Further senders wait for room.
const MAX_QUEUED: usize = 16;

pub enum Command {
    Reload,
    /// `None` lets the group choose by itself again.
    Select {
        group: String,
        member: Option<String>,
    },
    /// Lasts until the config is reloaded, as does the next.
    SetMode(Mode),
    /// Where global mode sends everything.
    SetGlobal(Target),
    UpdateProvider(String),
    UpdateList(ListKind, String),
    /// Tells the rules which exits have no IPv6 now.
    FollowIpv6,
}

/// A reload gives its warnings.
pub type Outcome = Result<Vec<String>, Refusal>;

#[derive(Clone)]
pub struct Commands(mpsc::Sender<(Command, oneshot::Sender<Outcome>)>);

impl Commands {
    pub fn channel() -> (Self, mpsc::Receiver<(Command, oneshot::Sender<Outcome>)>) {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        (Self(sender), receiver)
    }

    /// A command that has been sent is carried out whole, even if this future is dropped.
    pub async fn run(&self, command: Command) -> Outcome {
        let (reply, outcome) = oneshot::channel();
        // If this fails, the reply is dropped with it.
        let _ = self.0.send((command, reply)).await;
        let stopping = |_| Err(Refusal::Failed("the daemon is stopping".into()));
        outcome.await.unwrap_or_else(stopping)
    }
}
