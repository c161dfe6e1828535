//! `memory-budget`: what the daemon, its BPF maps and its sockets may take together. See
//! `docs/memory.md`.

mod budget;
pub mod download;
mod limits;
mod system;

pub use budget::{Budget, Claim, Held, budget};
pub use limits::{Limits, MIB};
pub use system::{BpfObjects, budget_bytes, resident_bytes};
