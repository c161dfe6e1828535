//! Takes a flow to the node that a rule has named, or that a group chooses.
//!
//! [`Exits`] holds the nodes and groups in force, [`Outbounds`] carries flows through them,
//! [`Checks`] finds out which work, and each [`Provider`] supplies a list of nodes.

mod blame;
mod built_in;
mod check;
mod context;
mod describe;
pub mod download;
mod exits;
mod group;
mod health;
mod ipv6;
mod node;
mod overview;
mod pools;
mod provider;
mod providers;
mod refusal;
mod relay;
mod resolver;
mod saved;
mod stream;
mod subscription;
mod table;
mod test;
#[cfg(test)]
mod tests;
mod tunnel;
mod watch;

pub use check::Checks;
pub use exits::{Exits, NextExits};
pub use group::Affinity;
pub use node::{Condition, NodeState};
pub use overview::{
    Check, GroupInfo, GroupKind, NodeInfo, Overview, ProviderInfo, ProviderKind, Quota, Skipped,
};
pub use provider::Provider;
pub use providers::Providers;
pub use refusal::Refusal;
pub use relay::Outbounds;
pub use test::{TestOptions, TestResult};
pub use tunnel::Tunnel;

pub use crate::anytls::{NodeReport, SessionReport, Step, examine};
#[cfg(test)]
pub use crate::anytls::{Patience, Pool, SocketId, testing};
