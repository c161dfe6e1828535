//! UDP flows: each datagram finds its association, or starts one.

pub(super) mod association;
mod held;
mod replies;
mod table;

pub use replies::Replies;
pub use table::{UdpFlows, serve};
