//! A small HTTP/1.1 client, for subscriptions, rule lists, checks of nodes and DNS.

mod body;
mod client;
mod connection;
mod cookies;
mod error;
mod url;

pub use body::consume;
pub use client::{USER_AGENT, explain_handshake, head, open, secure};
pub use connection::{Connection, Io, read_body};
pub use cookies::Cookies;
pub use error::{Error, MAX_REDIRECTS};
pub use url::Url;
