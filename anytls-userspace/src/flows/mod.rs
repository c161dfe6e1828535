//! The flows that the daemon carries now and those that have failed lately, for people to see.

mod failed;
mod list;
mod metered;
mod record;
#[cfg(test)]
mod tests;

pub use failed::FailedFlow;
pub use list::{Flows, Listed};
pub use record::{Matched, Record};
