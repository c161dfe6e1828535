//! TLS for every outgoing connection, and the hellos that disguise those to nodes.
//!
//! rustls runs each handshake. To look like a browser, [`shaper`] rewrites its ClientHello on the
//! way out, and [`transcript`] makes rustls hash what was really sent. After a handshake with a
//! node, [`records`] takes over.

mod browser;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod cipher;
mod client;
mod compression;
mod concessions;
mod config;
mod ech;
mod error;
mod hello;
mod hpke;
mod hpke_suites;
mod key_exchange;
mod options;
mod plaintext;
mod random;
mod reality;
mod records;
mod shaper;
mod template;
#[cfg(test)]
mod tests;
mod transcript;
mod verify;
mod x509;

pub use browser::Browser;
pub use cipher::record_length;
pub use client::{Client, Failure, Secured, check_ech_list};
pub use concessions::Concessions;
#[cfg(test)]
pub use config::provider;
pub use config::{client_config, system_roots};
pub use error::Error;
pub use options::{EchSource, TlsOptions, Trust};
pub use plaintext::Plaintext;
pub use reality::RealityKey;
pub use records::Records;
