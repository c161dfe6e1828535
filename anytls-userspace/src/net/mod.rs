//! Addresses, sockets, TLS and HTTP: what any part needs to reach the network.

mod address;
mod admission;
pub mod class;
pub mod dial;
pub mod http;
pub mod listen;
mod race;
mod resolver;
pub mod socket;
pub mod tls;
mod url;

use std::pin::Pin;

pub use address::{Address, to_ascii};
pub use admission::{Admission, Permit};
pub use dial::IpVersion;
pub use race::race;
pub use resolver::{DirectResolver, Resolver, SystemResolver};
pub use url::UrlParts;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;
