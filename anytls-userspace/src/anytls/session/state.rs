//! Whether a session may take a new flow. docs/architecture.md has the diagram.

use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionState {
    /// The server has not answered the authentication yet. The session takes flows meanwhile.
    Authenticating,
    Ready,
    /// A sibling has failed, or a stream was cut short, and the server has not been heard since.
    Suspect,
    /// An answer is late, and the path or the server may be dead.
    Overdue {
        since: Instant,
    },
    /// An answer is late, but TCP has delivered the heartbeat, and stream bytes went before it.
    /// The server is most likely waiting for a target, which says nothing about other sessions.
    Blocked {
        since: Instant,
    },
}

impl SessionState {
    pub fn takes_flows(self) -> bool {
        matches!(self, Self::Authenticating | Self::Ready)
    }

    pub fn late_since(self) -> Option<Instant> {
        match self {
            Self::Overdue { since } | Self::Blocked { since } => Some(since),
            _ => None,
        }
    }

    pub fn is_late(self) -> bool {
        self.late_since().is_some()
    }
}
