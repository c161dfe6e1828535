//! Answers DNS queries, each as the rules for its name require. See `docs/dns.md`.
//!
//! [`Dns`] takes a query, `Inquiry` decides which answer its name gets, `Service` has the cache and
//! chooses servers, and `Upstreams` asks them.

mod aliases;
mod bootstrap;
mod cache;
#[cfg(any(test, fuzzing))]
pub mod checks;
mod coverage;
mod framing;
mod host;
mod inquiry;
mod loops;
mod merge;
mod message;
mod names;
mod resolver;
mod service;
#[cfg(test)]
mod tests;
mod upstream;

pub use bootstrap::Bootstrap;
pub use coverage::Blindness;
pub use framing::{framed, read_framed};
pub use inquiry::Entrance;
pub use message::{Carrier, Query, refusal};
pub use resolver::{Dns, Report};
