//! Whether a session may take a new flow. docs/sessions.md has the diagram.

use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionState {
    /// The server has not answered the authentication yet. The session takes flows meanwhile.
    Authenticating,
    Ready,
    /// A sibling has failed, or a stream was cut short. The session must answer before it is used.
    Suspect,
    /// An answer is late.
    Overdue {
        since: Instant,
    },
}

impl SessionState {
    pub fn takes_flows(self) -> bool {
        matches!(self, Self::Authenticating | Self::Ready)
    }

    pub fn late_since(self) -> Option<Instant> {
        match self {
            Self::Overdue { since } => Some(since),
            _ => None,
        }
    }

    pub fn is_late(self) -> bool {
        self.late_since().is_some()
    }
}
