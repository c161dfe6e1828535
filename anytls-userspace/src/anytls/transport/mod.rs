//! The connection under a session: TLS over TCP, or a pipe in tests on a paused clock.

mod connect;
mod interface;
mod tls;

pub use connect::TlsConnector;
pub use interface::{Connector, Delivery, Path, SocketId, Transport};
