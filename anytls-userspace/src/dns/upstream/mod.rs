//! Asks DNS servers, directly or through an exit.

mod connection;
mod datagram;
mod error;
mod handshake;
mod http1;
mod list;
mod path;
mod server;
mod streams;
#[cfg(test)]
mod tests;

pub use error::Failure;
pub use list::{AskOptions, TIME_LIMIT, Upstreams, is_on_lan, needs_direct};
