//! The exits that need no node, for flows that the kernel has left to the daemon.

mod relay;
mod splice;
mod tcp;
mod udp;

pub use relay::BuiltIn;
pub use tcp::connect;
