//! The flows that the daemon carries now, for people to list and close.

mod list;
mod metered;
mod record;

pub use list::{Flows, Listed};
pub use record::{Matched, Record};
