//! The AnyTLS client: `pool` over `session` over `transport` and `wire`.

mod closing;
mod datagrams;
mod examine;
mod ftp;
mod pool;
mod remembered;
mod server_info;
mod session;
mod stream_flow;
#[cfg(test)]
pub mod testing;
mod transport;
mod wire;

pub use examine::{Step, examine};
pub use pool::{NodeReport, Patience, Pool, SessionReport};
pub use remembered::Remembered;
#[cfg(test)]
pub use transport::SocketId;
pub use transport::{Connector, TlsConnector};
#[cfg(any(test, fuzzing))]
pub use wire::checks;
