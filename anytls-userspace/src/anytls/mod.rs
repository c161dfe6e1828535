//! The AnyTLS client: `pool` over `session` over `transport` and `wire`.

mod buffer;
mod closing;
mod datagrams;
mod error;
mod examine;
mod flow;
mod peer;
mod pool;
mod session;
#[cfg(test)]
pub mod testing;
mod transport;
pub mod wire;

pub use buffer::with_plain;
pub use datagrams::{DatagramQueue, DatagramSink};
pub use error::Error;
pub use examine::{Step, examine};
pub use flow::{Destination, Endpoint, Flow, Sharing, Spliced};
pub use pool::{Dialer, Failure, NodeReport, Patience, SessionReport};
#[cfg(test)]
pub use transport::SocketId;
pub use transport::{BoxFuture, Connector, Resolver, TlsConnector, client_config, system_roots};
